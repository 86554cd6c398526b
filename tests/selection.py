"""Which tests run, and in what order: `--quick`, and a Python that has no torch."""

import importlib.util
import os
import tempfile
from unittest import mock

import pytest

HAS_TORCH = importlib.util.find_spec("torch") is not None
WHOLE_IN_QUICK = ("tests/release/", "tests/test_imports.py")
# Most tests of these start processes, load real models or interpret long rows.
NOT_IN_QUICK = (
    "tests/cli/test_check.py",
    "tests/cli/test_demo.py",
    "tests/cli/test_generate.py",
    "tests/cli/test_generate_options.py",
    "tests/cli/test_output.py",
    "tests/cli/test_score.py",
    "tests/corpus/test_dask.py",
    "tests/corpus/test_interruptions.py",
    "tests/corpus/test_memory.py",
    "tests/kernels/test_paths.py",
    "tests/sampling/test_agreement.py",
    # Each of these takes about two seconds.
    "tests/atoms/test_command.py::test_streams_and_ends_quietly_on_a_closed_pipe",
    "tests/atoms/test_drop_in.py::test_the_packages_load_neither_torch_nor_the_extension",
    "tests/atoms/test_golden.py::test_reference",
    "tests/atoms/test_id_stream.py::test_ranges_and_chunks_match_the_reference",
    "tests/atoms/test_limits.py::test_the_process_exits_cleanly",
    "tests/corpus/test_dataset.py::test_a_thousand_shards",
    "tests/interventions/test_json.py::test_reading_needs_no_transformers",
    "tests/decoding/test_logits_processor.py::test_transformers_is_not_imported",
    "tests/grammar/test_against_reference.py::test_random_grammars_with_runs_of_any_text",
)


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="one case of each test that is not slow, offline"
    )


def pytest_configure(config):
    if config.option.quick:
        # The cache is empty too, so a test that needs a download cannot pass on just some machines.
        folder = tempfile.TemporaryDirectory()
        offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": folder.name, "HF_HUB_CACHE": folder.name}
        environment = mock.patch.dict(os.environ, offline)
        environment.start()
        config.add_cleanup(environment.stop)
        config.add_cleanup(folder.cleanup)


def pytest_collection_modifyitems(config, items):
    # Started last, a long test would leave the other workers idle.
    items.sort(key=lambda item: not item.get_closest_marker("slow"))
    if config.option.quick:
        kept = _one_case_of_each(filter(_is_quick, items))
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]


def _is_quick(item):
    return not item.get_closest_marker("slow") and not item.nodeid.startswith(NOT_IN_QUICK)


def _one_case_of_each(items):
    """Successive tests take different cases, so that every backend gets its share."""
    cases = {}
    for item in items:
        is_whole = item.nodeid.startswith(WHOLE_IN_QUICK)
        cases.setdefault(item.nodeid if is_whole else item.nodeid.partition("[")[0], []).append(
            item
        )
    return {each[turn % len(each)] for turn, each in enumerate(cases.values())}


def _what_is_missing(error, config):
    """Names what this run does without, if that is the cause of the error."""
    while error is not None:
        needs_torch = ("torch", "transformers", "tokenizers", "llguidance")
        if not HAS_TORCH and isinstance(error, ModuleNotFoundError) and error.name in needs_torch:
            return error.name
        if config.option.quick and type(error).__name__ == "LocalEntryNotFoundError":
            return "a download"
        error = error.__cause__ or error.__context__
    return None


def _skip_if_missing(report, call, node):
    if (
        report.failed
        and call.excinfo
        and (name := _what_is_missing(call.excinfo.value, node.config))
    ):
        report.outcome, report.longrepr = "skipped", (str(node.path), 0, f"needs {name}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return _skip_if_missing((yield), call, item)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    return _skip_if_missing(report, getattr(report, "call", None), collector)
