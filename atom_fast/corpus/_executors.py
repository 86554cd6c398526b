"""Where tasks run: in this process, in local ones or on a Dask cluster. Each is an `Executor`."""

import concurrent.futures
import contextlib
import os
import signal
import threading
import time
import warnings
from collections.abc import Iterator

from atom_fast._base.extras import import_extra
from atom_fast._base.printable import printable
from atom_fast.corpus._errors import CorpusError

_RESUME = "Run the same command to resume"
_CONNECT_SECONDS = 10


def executor_for(
    workers: int, scheduler: str | None
) -> contextlib.AbstractContextManager[concurrent.futures.Executor]:
    if scheduler is not None:
        return _cluster(scheduler)
    return concurrent.futures.ThreadPoolExecutor(1) if workers == 1 else _processes(workers)


def usable_cores() -> int:
    import loky

    return int(loky.cpu_count())  # It knows of a container's quota.


@contextlib.contextmanager
def _processes(workers: int) -> Iterator[concurrent.futures.Executor]:
    # Unlike the standard pool, loky's neither forks a process that may have threads nor runs the
    # caller's script again.
    import loky

    pool = loky.ProcessPoolExecutor(
        workers,
        initializer=_follow_parent,
        initargs=(os.getpid(),),
        env={"OPENBLAS_NUM_THREADS": "1"},
    )
    try:
        yield pool
    except BaseException as error:
        pool.shutdown(kill_workers=True)
        if isinstance(error, concurrent.futures.BrokenExecutor):
            raise CorpusError(f"a worker was killed. {_RESUME}") from error
        raise
    pool.shutdown()


def _follow_parent(parent: int) -> None:
    """The parent decides what Ctrl-C means, and no worker outlives it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextlib.contextmanager
def _cluster(address: str) -> Iterator[concurrent.futures.Executor]:
    dask = import_extra("distributed", "dask", "a scheduler")
    try:
        client = dask.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise CorpusError(printable(f"no Dask scheduler answers at {address}: {error}")) from error
    with client:
        if not client.nthreads():
            warnings.warn(f"waiting for the first worker of {address}", stacklevel=1)
        executor = client.get_executor(pure=False)
        try:
            yield executor
        except (dask.KilledWorker, concurrent.futures.CancelledError) as error:
            raise CorpusError(f"the cluster lost its workers or scheduler. {_RESUME}") from error
        finally:
            executor.shutdown(wait=False)
