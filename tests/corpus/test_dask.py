"""A real scheduler and two worker processes, with every port on 127.0.0.1."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import distributed
import psutil
import pytest

from atom_fast.corpus import CorpusError
from tests.corpus.support import (
    ENVIRONMENT,
    PATIENCE,
    assert_same_corpus,
    build,
    json_lines,
    numbered,
    run,
    sizes,
    write,
)

# Even with no dashboard Dask serves HTTP, and by default on every interface.
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Its processes work in another folder than the tests, as they would on other machines."""
    folder, processes = tmp_path_factory.mktemp("cluster"), []
    contact = folder / "scheduler.json"

    def start(program, *options):
        command = [sys.executable, "-m", f"distributed.cli.dask_{program}", *LOOPBACK, *options]
        environment = {**ENVIRONMENT, "DASK_TEMPORARY_DIRECTORY": str(folder)}
        processes.append(subprocess.Popen(command, cwd=folder, env=environment))

    try:
        start("scheduler", "--port", "0", "--scheduler-file", contact)
        address = None
        while address is None:
            assert processes[0].poll() is None
            time.sleep(0.05)
            with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
                address = json.loads(contact.read_text())["address"]
        for _ in range(2):
            start("worker", address, "--no-nanny", "--nthreads", "1")
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=PATIENCE)
            for process in processes:
                sockets = psutil.Process(process.pid).net_connections()
                assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
            yield address, client, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_broken_input_is_reported_as_it_is_locally(cluster):
    write("a.jsonl", json_lines(numbered(20)) + "{\n")
    with sizes(TASK_BYTES=300), pytest.raises(CorpusError) as local:
        build("a.jsonl")
    with sizes(TASK_BYTES=300), pytest.raises(CorpusError) as remote:
        build("a.jsonl", workers=None, scheduler=cluster[0])
    assert str(remote.value) == str(local.value)
    assert list(Path("out").rglob("*")) == []


def test_a_worker_killed_on_the_way_changes_no_byte(cluster):
    address, client, workers = cluster
    write("in/a.jsonl", json_lines(numbered(400)))
    write("in/b.txt", "|".join(numbered(400)[200:] + numbered(300)))
    arguments = ["corpus", "in", "--separator", "|", "--dedupe", "--shuffle", "--shard-ids", 4000]
    assert run(*arguments, "--workers", 1, "--out", "expected").exit_code == 0

    def die_while_writing(folder):
        """In the middle of a task, just before the second of its files takes its name."""
        import os
        import sys

        renames = []

        def hook(event, arguments):
            if event == "os.rename" and str(arguments[0]).startswith(folder):
                renames.append(arguments)
                if len(renames) == 2:
                    os.kill(os.getpid(), 9)

        sys.addaudithook(hook)

    victim = min(client.scheduler_info()["workers"])
    client.run(die_while_writing, str(Path("out").resolve()), workers=[victim])
    with sizes(TASK_BYTES=2000):
        result = run(*arguments, "--scheduler", address, "--out", "out")
    assert result.exit_code == 0, result.output
    assert {worker.poll() for worker in workers} == {None, -signal.SIGKILL}
    assert_same_corpus("out", "expected")


def test_a_scheduler_that_does_not_answer(monkeypatch):
    monkeypatch.setattr("atom_fast.corpus._run._CONNECT_SECONDS", 0.2)
    write("a.txt", "a")
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # Held, so that nobody else can listen there.
        address = f"tcp://127.0.0.1:{ours.getsockname()[1]}"
        result = run("corpus", "a.txt", "--out", "out", "--scheduler", address)
    assert result.exit_code == 1
    assert address in result.output
