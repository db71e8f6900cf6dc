"""How local workers are started. This module loads no library, so that a command can use it first.

Loading the libraries takes longer than all else in a worker's start. So one clean process, Python's fork
server, loads them while the command loads its own, and every worker is a fork of that process.
"""

import os
import resource
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from multiprocessing import forkserver, resource_tracker

PRELOAD = "topdown.engine.preload"
ENVIRONMENT = {
    # Dask's default returns freed memory to the system at once, and every array then pays for new pages.
    "MALLOC_TRIM_THRESHOLD_": str(2**29),
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_ARENA_MAX": "1",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
"""Of the workers, unless the user has set these."""
method = "spawn"
"""As `multiprocessing` names it. A spawned worker loads the libraries for itself."""


def claim_fork_server() -> None:
    """A program has only one, so this is for the `topdown` command, and never for a caller's own program."""
    global method
    if sys.platform == "linux":  # The system libraries of macOS do not survive a fork.
        method = "forkserver"
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        # Arrow's own pool reserves 1 GiB of addresses.
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")


def prepare_workers() -> None:
    """Start what workers are made from, unless it runs already. It returns at once, and ends with us."""
    global method
    # After a forced exit, the tracker removes the cluster's semaphores and need not say so.
    with _environment({"PYTHONWARNINGS": "ignore:resource_tracker"}):
        resource_tracker.ensure_running()  # It lets signals through as it starts, so it comes first.
    if method == "forkserver":
        # The server must find the same code as we did, and nothing else in the working folder.
        path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PYTHONSAFEPATH": "1"}
        forkserver.set_forkserver_preload([PRELOAD])
        with _environment({**ENVIRONMENT, **os.environ, **path}), interrupts_held():
            try:
                forkserver.ensure_running()
            except OSError:  # Its socket lies under TMPDIR, and a socket's path holds only 108 bytes.
                method = "spawn"


@contextmanager
def interrupts_held() -> Iterator[None]:
    """Threads and processes started here never see Ctrl-C, so this thread alone stops them, in order."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
