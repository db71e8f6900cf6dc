"""Where a run's tasks execute: in this process, on a local cluster on loopback, or on a given cluster."""

import logging
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import dask

from topdown.errors import UserError
from topdown.schedule import Scheduler

_SETTINGS = {
    # Dask's default returns freed memory to the system at once, and every array then pays for new pages.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 2**28,
    "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": 2**25,
    "distributed.worker.multiprocessing-method": "spawn",
    "distributed.worker.profile.enabled": False,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.admin.tick.limit": "1h",
    "distributed.admin.system-monitor.gil.enabled": False,
}


@contextmanager
def open_scheduler(workers: int, address: str | None = None) -> Iterator[Scheduler]:
    """One worker means this process."""
    if address is None and workers == 1:
        yield Scheduler()
        return
    from distributed import Client, LocalCluster  # Slow to import, and small jobs do without.

    if address is not None:
        try:
            client = Client(address, set_as_default=False, timeout=15)
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"cannot use the Dask scheduler at {address}: {error}") from None
        with client:
            if not client.nthreads():
                logging.getLogger("topdown").warning("The scheduler at %s has no workers yet", address)
            yield Scheduler(client)
        return
    with (
        TemporaryDirectory(prefix="topdown-") as temporary,
        dask.config.set({**_SETTINGS, "temporary-directory": str(Path(temporary))}),
        _script_hidden(),
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
            memory_limit=0,  # No spilling, which would write a worker's data to disk.
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield Scheduler(client)


@contextmanager
def _script_hidden() -> Iterator[None]:
    """A spawned worker imports the main script, which would start the run again if it has no main guard."""
    script = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script
