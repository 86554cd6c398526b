"""What a GPU run does, most important first."""

import sys
from collections.abc import Collection

from benchmarks.gpu.runner import Command, Stage

_SCORING = ("tests/scoring/test_nats.py", "tests/scoring/test_token_logprobs.py")
_SUITE = ("tests/kernels", "tests/sampling", *_SCORING, "tests/test_docs.py")


def chosen(names: Collection[str], rehearsal: bool, keywords: str) -> list[Stage]:
    """With no names, all but the sanitizer's. `keywords` narrow the cases, as pytest's -k does."""
    stages = _checks(rehearsal, keywords)
    if names:
        known = {stage.name: stage for stage in (*stages, *_sanitizer_tools(keywords))}
        if unknown := set(names) - set(known):
            raise ValueError(f"there is no stage {min(unknown)!r}: choose from {', '.join(known)}")
        stages = [stage for name, stage in known.items() if name in names]
    if rehearsal:
        return stages
    builds = [
        [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"],
        _module("benchmarks.kernel_resources"),  # It leaves every variant in Triton's cache.
    ]
    return [Stage("prepare", 90, builds), *stages]


def _checks(rehearsal: bool, keywords: str) -> list[Stage]:
    def tests(*paths: str, workers: int = 1, among: str = "") -> Command:
        """Even one worker is xdist's, which replaces a process that dies and goes on."""
        count = 1 if rehearsal else workers
        options = (f"-n{count}", "--maxschedchunk=1", "--max-worker-restart=30", "--maxfail=60")
        return _pytest([*options, *paths], among, keywords)

    def cases(*names: str, workers: int = 1, among: str = "") -> Command:
        paths = (f"benchmarks/gpu/test_{name}.py" for name in names)
        return tests(*paths, workers=workers, among=among)

    for_sweep = [] if rehearsal else [["nice", "-n19", *_module("benchmarks.gpu.precompile")]]
    suite = ["tests/kernels/test_launches.py"] if rehearsal else _SUITE
    return [
        Stage("tokens", 60, [cases("tokens", workers=4)], for_sweep),
        Stage(
            "tests", 90, [tests(*suite, workers=8, among="triton or cuda or kernels")], for_sweep
        ),
        # From here on the cases are timed, so each has the machine to itself.
        Stage("steps", 50, [cases("floors", "steps")]),
        Stage("peers", 40, [cases("peers", among="not test_compiled")]),
        Stage("features", 40, [cases("features", "step_with_logprobs", "speculation")]),
        *(Stage("precompile", 0, [job], may_be_cut=True) for job in for_sweep),
        Stage("sweep", 50, [cases("sweep")], may_be_cut=True),
        Stage("compiled", 0, [cases("peers", among="test_compiled")], may_be_cut=True),
    ]


def _sanitizer_tools(keywords: str) -> list[Stage]:
    """A stage for each tool of compute-sanitizer, with its tests shared among processes."""
    long_rows = "benchmarks/gpu/test_tokens.py::test_one_row"
    # A race shows the first time that its code runs, and racecheck is by far the slowest tool.
    each_path = [
        (["tests/kernels/test_paths.py", "tests/kernels/test_launches.py"], ""),
        (["tests/kernels/test_speculation.py"], ""),
        *(([path], "triton") for path in _SCORING),
        ([long_rows], "eager and top-k"),
        ([long_rows], "eager and not top-k"),
    ]
    batches = "tests/sampling/test_agreement.py::test_random_batches"
    with_batches = [*each_path, *(([batches], f"triton-{seed}") for seed in range(6))]

    def stage(tool: str, reserved: float, parts: list[tuple[list[str], str]]) -> Stage:
        # Without torch's cache each tensor is an allocation of its own, so a stray access shows.
        sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer"]
        sanitizer += ["--tool", tool, "--error-exitcode", "1"]
        return Stage(tool, reserved, [[*sanitizer, *_pytest(*part, keywords)] for part in parts])

    others = (stage(tool, 70, with_batches) for tool in ("memcheck", "synccheck", "initcheck"))
    return [stage("racecheck", 200, each_path), *others]


def _pytest(arguments: list[str], *keywords: str) -> Command:
    options = ("-q", "--tb=short", "-p", "benchmarks.gpu.plugin", "-p", "no:cacheprovider")
    wanted = " and ".join(f"({each})" for each in keywords if each)
    return _module("pytest", *options, "-k", wanted, *arguments)


def _module(*arguments: str) -> Command:
    return [sys.executable, "-m", *arguments]
