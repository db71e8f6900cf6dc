"""Where a run's tasks execute: in this process, on a local cluster on loopback, or on a given cluster."""

import logging
import os
import signal
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import dask
import psutil

from topdown.common.errors import UserError
from topdown.common.schedule import Scheduler, worker_count
from topdown.engine import forking
from topdown.engine.costs import MORE_MEMORY, PROCESS_BYTES, Costs
from topdown.release.manifest import versions

_SETTINGS = {
    **{f"distributed.nanny.pre-spawn-environ.{name}": value for name, value in forking.ENVIRONMENT.items()},
    "distributed.worker.profile.enabled": False,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    # Timers that only feed a dashboard would take a tenth of a core.
    "distributed.admin.tick.interval": "10s",
    "distributed.admin.tick.limit": "1h",
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.admin.system-monitor.gil.enabled": False,
}
_CONNECT_SECONDS = 10
_TLS_SCHEMES = ("tls://", "wss://")
SMALL_JOB_SECONDS = 10
"""Below this much work, starting a cluster costs more than it saves."""
_log = logging.getLogger("topdown")


def processes_for(costs: Costs, asked: int | None) -> int:
    small = asked is None and costs.core_seconds < SMALL_JOB_SECONDS
    return 1 if small else workers_that_fit(asked, costs.memory_bytes)


def workers_that_fit(asked: int | None, memory_bytes: Callable[[int], int]) -> int:
    """By default one for each core, as far as the memory goes. Dask knows a container's limits on both."""
    if asked is not None:
        return worker_count(asked)
    from distributed.system import memory_limit

    limit, counts = memory_limit(), range(1, worker_count(None) + 1)
    return max((count for count in counts if memory_bytes(count) <= limit), default=1)


@contextmanager
def open_scheduler(
    workers: int, address: str | None = None, folder: Path | None = None, *, public: bool = False
) -> Iterator[Scheduler]:
    """The cluster at `address`, or else `workers` processes. One worker means this process.

    `folder` is the scratch folder, which every worker must be able to use. Unless all that the tasks read
    is `public`, a given cluster must require TLS, and keep its workers' data in memory.
    """
    if address is None and workers == 1:
        yield Scheduler()
        return
    opening = _local_client(workers, folder) if address is None else _given_client(address, folder, public)
    with opening as client:
        yield Scheduler(client)


@contextmanager
def _local_client(workers: int, folder: Path | None) -> Iterator[Any]:
    forking.prepare_workers()
    from distributed import Client, LocalCluster  # Slow to import; small jobs do without.

    with ExitStack() as stack:
        temporary = stack.enter_context(TemporaryDirectory(prefix="dask-", dir=folder))
        own = {"temporary-directory": temporary, "distributed.worker.multiprocessing-method": forking.method}
        stack.enter_context(dask.config.set(_SETTINGS | own))
        stack.enter_context(_ready_to_spawn())
        with forking.interrupts_held():
            cluster = LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                host="127.0.0.1",
                security=True,  # Without TLS, any user of this machine could run code on our workers.
                dashboard_address=None,
                scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
                memory_limit=0,  # No spilling, which would write a worker's data to disk.
                silence_logs=logging.CRITICAL,
            )
            stack.enter_context(cluster)
            client = stack.enter_context(Client(cluster, set_as_default=False))
        stack.callback(_kill_workers, cluster)
        # Spawned workers load their code while we read the input.
        Scheduler(client).warm_up(import_module, forking.PRELOAD)
        yield client


@contextmanager
def _given_client(address: str, folder: Path | None, public: bool) -> Iterator[Any]:
    from distributed import Client
    from distributed.utils import silence_logging_cmgr

    if not public:
        _require_tls("the scheduler", address)
    try:
        client = Client(address, set_as_default=False, timeout=_CONNECT_SECONDS)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"cannot use the Dask scheduler at {address!r}: {error}") from None
    with silence_logging_cmgr(logging.CRITICAL), client:  # Dask logs a lost scheduler with a traceback.
        # An adaptive cluster starts a worker only for a waiting task, and keeps it while it holds the result.
        call_for_worker = client.submit(int, pure=False)
        if not client.nthreads():
            _log.warning("The scheduler at %s has no workers yet; waiting for one", address)
            client.wait_for_workers(1)
        _check_versions(client)
        if not public:
            _check_confidential(client)
        usable = client.run(os.access, folder, os.R_OK | os.W_OK | os.X_OK) if folder else {}
        if barred := [worker for worker, can in usable.items() if not can]:
            raise UserError(
                f"the worker {barred[0]} cannot use {folder}. Every worker needs this storage at the same "
                "path, and must run as the user who runs topdown"
            )
        yield client
        call_for_worker.release()


def _require_tls(name: str, address: str) -> None:
    if not address.startswith(_TLS_SCHEMES):
        raise UserError(
            f"--scheduler: {name} at {address} does not use TLS, so whoever can connect to it could read "
            "confidential data. Start the cluster with TLS and give its tls:// address, or leave out "
            "--scheduler. If the input is public, say so with input.public: true"
        )


def _check_confidential(client: Any) -> None:
    """A scheduler can listen at several addresses, and each worker listens at one of its own."""
    for address in client.run_on_scheduler(
        lambda dask_scheduler: [each.contact_address for each in dask_scheduler.listeners]
    ):
        _require_tls("the scheduler", address)
    for worker, spills in client.run(lambda dask_worker: not isinstance(dask_worker.data, dict)).items():
        _require_tls("the worker", worker)
        if spills:
            raise UserError(
                f"--scheduler: the worker at {worker} may spill its memory to disk, which would leave "
                "confidential data there unencrypted. Start every worker with --memory-limit 0"
            )


def _check_versions(client: Any) -> None:
    """The manifest states the noise of this process's code, so other code may not draw it."""
    ours = versions()
    try:
        found = {"the scheduler": client.run_on_scheduler(versions), **client.run(versions)}
    except ImportError as error:
        raise UserError(f"topdown must be installed on the scheduler and on every worker: {error}") from None
    for name, theirs in found.items():
        if theirs["topdown-dp"] != ours["topdown-dp"]:
            raise UserError(f"{name} has topdown {theirs['topdown-dp']}, but this is {ours['topdown-dp']}")
    del found["the scheduler"]
    if other := sorted({key for theirs in found.values() for key in ours if theirs.get(key) != ours[key]}):
        _log.warning("Some workers differ in %s, so a replay may not match the tables", ", ".join(other))


def check_workers(costs: Costs, client: Any) -> None:
    """Refuse a given cluster if a worker, or the workers of one machine together, may run out of memory."""
    threads, sharing = client.nthreads(), defaultdict(list)
    for worker, places in client.run(_memories).items():
        for place in places:
            sharing[place].append(threads.get(worker, 1))
    for (name, limit), own in sharing.items():
        if (needed := len(own) * PROCESS_BYTES + sum(costs.batch_bytes[: sum(own)])) > limit:
            remedy = "Start fewer workers or threads there" if sum(own) > 1 else MORE_MEMORY
            raise UserError(
                f"the run may need {needed / 2**30:,.1f} GiB of memory on {name}, which has "
                f"{limit / 2**30:,.1f} GiB. {remedy}"
            )


def _memories(dask_worker: Any) -> list[tuple[str, int]]:
    """The limit of its container, which it may have to itself, and the memory of its machine."""
    from distributed.system import memory_limit

    whole = psutil.virtual_memory().total
    return [(f"the worker {dask_worker.address}", memory_limit()), (f"the host {dask_worker.ip}", whole)]


def _kill_workers(cluster: Any) -> None:
    """Dask would wait for running tasks. A worker holds nothing that is not on disk or can be made again."""
    for nanny in cluster.workers.values():
        nanny.close_gracefully()  # So that it starts no other worker.
        with suppress(ProcessLookupError):
            if pid := nanny.pid:
                os.kill(pid, signal.SIGKILL)


@contextmanager
def _ready_to_spawn() -> Iterator[None]:
    """Hide the main script, which a spawned worker would run again if it has no main guard.

    Dask sets the workers' environment variables in this process too, so they are put back afterwards.
    """
    script, environment = sys.modules["__main__"], set(os.environ)
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script
        for name in dask.config.get("distributed.nanny.pre-spawn-environ").keys() - environment:
            os.environ.pop(name, None)
