"""Runs `atom-fast ARGUMENTS --out killed/N` for N = 0, 1, ..., until a run is not killed.

Run N gets SIGKILL just before its Nth change to the folder, which begins as a copy of `before`.
Polling from outside would miss most of these moments. An undisturbed run fills `expected`.
"""

import itertools
import os
import shutil
import signal
import sys

from atom_fast.cli import main

CHANGES = {"os.mkdir", "os.rename", "os.link", "os.remove", "os.rmdir", "os.truncate"}


def die_at(step):
    steps = itertools.count()

    def hook(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in CHANGES) and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    os.fsync = lambda descriptor: None  # A kill, unlike a power cut, cannot tell.
    main([*sys.argv[1:], "--out", "expected"], standalone_mode=False)  # Imports, once for all.
    for step in itertools.count():
        shutil.copytree("before", f"killed/{step}")
        if os.fork() == 0:
            die_at(step)
            main([*sys.argv[1:], "--out", f"killed/{step}"])
        code = os.waitstatus_to_exitcode(os.wait()[1])
        if code != -signal.SIGKILL:
            sys.exit(code)
