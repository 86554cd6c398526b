"""The release that today's kernels are measured against, as a tree that a subprocess can import.

python -m benchmarks.baseline
"""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

COMMIT = "15c5930"
ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "build" / "baseline"


class BaselineUnavailable(RuntimeError):
    """The release is not unpacked, and git cannot supply it."""


def tree() -> Path:
    """The release's source, with its extension built for this Python.

    A process imports the release if this folder comes first on its `sys.path`.
    """
    if not (FOLDER / "setup.py").exists():
        _unpack()
    if not (FOLDER / "atom_fast" / f"_native{sysconfig.get_config_var('EXT_SUFFIX')}").exists():
        build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
        subprocess.run(build, cwd=FOLDER, check=True)
    return FOLDER


def _unpack() -> None:
    try:
        archive = subprocess.run(
            ["git", "archive", COMMIT], cwd=ROOT, capture_output=True, check=True
        ).stdout
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        raise BaselineUnavailable(
            f"{FOLDER} does not hold commit {COMMIT}, and git cannot unpack it here. Run "
            "`python -m benchmarks.baseline` in a clone with that commit, and copy the folder."
        ) from error
    # Renamed once whole, so that an interrupted run leaves no half tree to be trusted.
    unfinished = FOLDER.with_suffix(".part")
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir(parents=True)
    subprocess.run(["tar", "-x"], input=archive, cwd=unfinished, check=True)
    shutil.rmtree(FOLDER, ignore_errors=True)
    unfinished.rename(FOLDER)


if __name__ == "__main__":
    try:
        print(tree())
    except BaselineUnavailable as error:
        sys.exit(str(error))
