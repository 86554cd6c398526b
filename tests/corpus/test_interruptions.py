"""Real kills and a full disk: nothing looks finished that is not, and the same command resumes."""

import contextlib
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.corpus.support import (
    COMMAND,
    ENVIRONMENT,
    PATIENCE,
    assert_same_corpus,
    faults_in,
    json_lines,
    numbered,
    run,
    snapshot,
    write,
    write_large,
)

OPTIONS = ["--dedupe", "--shuffle", "--shard-ids", "1000000"]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """The arguments of a build of a dozen shards, and the folder of an undisturbed one."""
    folder = tmp_path_factory.mktemp("large")
    arguments = [
        "corpus",
        *(str(write_large(folder / f"{n}.jsonl", n)) for n in (3, 4, 5)),
        *OPTIONS,
    ]
    assert run(*arguments, "--workers", 1, "--out", folder / "expected").exit_code == 0
    yield arguments, folder / "expected"
    shutil.rmtree(folder)


def assert_only_whole_files(folder, *corpora):
    """What shows in the folder is all from one of the corpora, and with a manifest is all of it."""
    found = snapshot(folder)
    is_marked = found.pop(".incomplete", None) is not None
    assert is_marked or not found or "manifest.json" in found, "they would open as bare shards"
    sound = any(found.items() <= snapshot(corpus).items() for corpus in corpora)
    assert sound, f"{folder} has {sorted(found)}"
    if "manifest.json" in found:
        assert faults_in(folder) == []


def assert_resumes(arguments, expected, folder="out"):
    result = run(*arguments, "--workers", 1, "--out", folder)
    assert result.exit_code == 0, f"{folder}: {result.output}"
    assert_same_corpus(folder, expected)


def unfinished_bytes():
    total = 0
    for folder, _, names in os.walk("out/.unfinished"):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.stat(Path(folder, name)).st_blocks * 512
    return total


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def assert_all_end(processes):
    deadline = time.monotonic() + PATIENCE / 10
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert list(filter(is_alive, processes)) == []


@contextlib.contextmanager
def frozen(arguments, when, workers=2):
    """A build, stopped as soon as `when()` holds. It runs only between looks."""
    for _ in range(5):
        shutil.rmtree("out", ignore_errors=True)
        with subprocess.Popen(
            [*COMMAND, *arguments, "--workers", str(workers), "--out", "out"],
            env=ENVIRONMENT,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                while process.poll() is None:
                    os.killpg(process.pid, signal.SIGSTOP)
                    if when() and not Path("out/manifest.json").exists():
                        yield process, psutil.Process(process.pid).children(recursive=True)
                        return
                    os.killpg(process.pid, signal.SIGCONT)
                    time.sleep(0.004)
                assert process.returncode == 0, process.stderr.read()
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    pytest.fail("every build finished before the moment came")


def after(megabytes):
    return lambda: Path("out/.unfinished").exists() and unfinished_bytes() >= megabytes * 10**6


@pytest.mark.parametrize("megabytes", [0, 3, 20])
def test_a_killed_build_leaves_no_worker_and_resumes(large, megabytes):
    arguments, expected = large
    with frozen(arguments, after(megabytes)) as (process, children):
        assert children or not megabytes
        process.kill()
        os.killpg(process.pid, signal.SIGCONT)
        assert process.wait() == -signal.SIGKILL
        assert_all_end(children)
    assert_only_whole_files("out", expected)
    assert_resumes(arguments, expected)


def test_a_resumed_build_keeps_the_work_that_was_done(large):
    arguments, expected = large
    with frozen(arguments, after(25), workers=1) as (process, children):
        os.killpg(process.pid, signal.SIGKILL)
        assert_all_end(children)
    done = {path.stat().st_mtime_ns for path in Path("out/.unfinished").rglob("*")}
    assert_resumes(arguments, expected)
    assert done & {path.stat().st_mtime_ns for path in Path("out").glob("*.i16")}


def test_a_killed_worker_does_not_spoil_the_build(large):
    arguments, expected = large
    with frozen(arguments, after(8)) as (process, children):
        # Workers have no children, and have done more than multiprocessing's own helpers.
        leaves = [child for child in children if not child.children()]
        max(leaves, key=lambda child: child.memory_info().rss).kill()
        os.killpg(process.pid, signal.SIGCONT)
        message = process.communicate(timeout=PATIENCE)[1]
        assert_all_end(children)
    assert "Traceback" not in message
    assert process.returncode == 0 or "worker" in message
    assert_only_whole_files("out", expected)
    assert_resumes(arguments, expected)


def test_ctrl_c_is_quiet_and_keeps_the_work(large):
    arguments, expected = large
    with frozen(arguments, after(8)) as (process, children):
        os.killpg(process.pid, signal.SIGINT)
        os.killpg(process.pid, signal.SIGCONT)
        message = process.communicate(timeout=PATIENCE)[1]
        assert_all_end(children)
    assert process.returncode != 0
    assert "Traceback" not in message
    assert unfinished_bytes() > 0
    assert_resumes(arguments, expected)


def test_two_builds_cannot_share_a_folder(large):
    arguments, expected = large
    with frozen(arguments, after(3), workers=1) as (process, _):
        second = run(*arguments, "--overwrite", "--workers", 1, "--out", "out")
        os.killpg(process.pid, signal.SIGCONT)
        assert process.wait(PATIENCE) == 0
    assert second.exit_code == 1
    assert "another" in second.output
    assert_same_corpus("out", expected)


@pytest.mark.parametrize("change", ["settings", "input"])
def test_an_unfinished_build_notices_changes(change):
    arguments = ["corpus", str(write_large("a.jsonl", 4)), *OPTIONS]
    with frozen(arguments, after(2), workers=1) as (process, children):
        os.killpg(process.pid, signal.SIGKILL)
        assert_all_end(children)
    if change == "settings":
        arguments += ["--min-bytes", "500"]
    else:
        write("a.jsonl", Path("a.jsonl").read_bytes().replace(b"ferry", b"FERRY"))
    refused = run(*arguments, "--workers", 1, "--out", "out")
    assert refused.exit_code == 1
    assert "--overwrite" in refused.output
    run(*arguments, "--workers", 1, "--out", "expected")
    assert_resumes([*arguments, "--overwrite"], "expected")


@pytest.mark.parametrize("overwriting", [False, True], ids=["new", "overwriting"])
def test_a_kill_before_each_change_to_the_folder(overwriting):
    write("in/a.jsonl", json_lines(numbered(3) * 2))
    write("in/b.txt", "one\r\n|two")
    arguments = ["corpus", "in", "--separator", "|", "--dedupe", "--shuffle", "--shard-ids", "100"]
    Path("before").mkdir()
    if overwriting:
        assert (
            run(*arguments[:4], "--shard-ids", 1, "--workers", 1, "--out", "before").exit_code == 0
        )
        arguments.append("--overwrite")

    script = Path(__file__).with_name("kill_at_each_step.py")
    command = [sys.executable, script, *arguments, "--workers", "1"]
    subprocess.run(command, env=ENVIRONMENT, check=True, timeout=PATIENCE)
    assert Path("expected/train_001.i16").exists()
    folders = sorted(Path("killed").iterdir(), key=lambda path: int(path.name))
    assert len(folders) > 10
    for folder in folders:
        assert_only_whole_files(folder, "before", "expected")
        assert_resumes(arguments, "expected", folder)


@pytest.mark.parametrize(("limit", "workers"), [(100, "1"), (5000, "1"), (60_000, "2")])
def test_a_full_disk(limit, workers):
    """The limits strike the first file, the copy of the text, and the shard."""
    source = write("a.jsonl", json_lines(numbered(800)))
    arguments = ["corpus", str(source)]
    result = subprocess.run(
        [*COMMAND, *arguments, "--workers", workers, "--out", "out"],
        env={**ENVIRONMENT, "PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert result.returncode == 1
    assert "File too large" in result.stderr
    assert "Traceback" not in result.stderr
    assert snapshot() == {}
    run(*arguments, "--workers", 1, "--out", "expected")
    assert_resumes(arguments, "expected")
