"""Doing the runs that are not stored yet, here or on Dask. A failure ends its own variant and no other."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

import dask

from topdown.common.schedule import progress, worker_count
from topdown.engine.cluster import SMALL_JOB_SECONDS, open_scheduler
from topdown.lab.experiments.arms import Arm
from topdown.lab.experiments.store import Store
from topdown.lab.experiments.trials import Data, Outcome, attempt

Run = tuple[Arm, int]
"""An arm and a seed."""

_SCORING_SECONDS = 0.2
_KILLED = "it ended every worker that tried it, which usually means too little memory"


def run_missing(
    arms: Sequence[Arm], seeds: Sequence[int], store: Store, workers: int | None, address: str | None
) -> dict[str, str]:
    """Store the scores of every arm and seed. Returns why some arms failed, by their digests."""
    distinct = {arm.digest: arm for arm in arms}.values()
    runs = [(arm, seed) for arm in distinct for seed in seeds if store.load(arm.digest, seed) is None]
    if done := len(distinct) * len(seeds) - len(runs):
        logging.getLogger("topdown").info("Runs already done: %d. Left: %d", done, len(runs))
    if not runs:
        return {}
    small = workers is None and sum(arm.seconds + _SCORING_SECONDS for arm, _ in runs) < SMALL_JOB_SECONDS
    failures: dict[str, str] = {}
    wanted = (run for run in runs if run[0].digest not in failures)  # Lazy, so it sees each failure.
    with (
        open_scheduler(1 if small else min(worker_count(workers), len(runs)), address) as scheduler,
        progress("Running the variants", len(runs)) as advance,
    ):
        for (arm, seed), outcome in (
            _on_cluster(scheduler.client, wanted) if scheduler.client else _here(wanted)
        ):
            if outcome.failure:
                failures.setdefault(arm.digest, outcome.failure)
            else:
                store.save(arm.digest, seed, outcome.scores)
            advance()
    return failures


def _here(runs: Iterable[Run]) -> Iterator[tuple[Run, Outcome]]:
    return (((arm, seed), attempt(arm.recipe, arm.data, seed)) for arm, seed in runs)


def _on_cluster(client: Any, runs: Iterable[Run]) -> Iterator[tuple[Run, Outcome]]:
    """Dask blames all of a dead worker's tasks. So a blamed variant is put off, and then tried alone."""
    sent: dict[Data, Any] = {}
    suspects: set[Arm] = set()
    later: list[Run] = []

    def trusted() -> Iterator[Run]:
        for run in runs:
            if run[0] in suspects:
                later.append(run)
            else:
                yield run

    for run, outcome in _submit(client, trusted(), 2 * sum(client.nthreads().values()), sent):
        if outcome:
            yield run, outcome
        else:
            suspects.add(run[0])
            later.append(run)
    failed: set[Arm] = set()
    for run, outcome in _submit(client, (run for run in later if run[0] not in failed), 1, sent):
        outcome = outcome or Outcome(failure=f"seed {run[1]}: {_KILLED}")
        if outcome.failure:
            failed.add(run[0])
        yield run, outcome


def _submit(
    client: Any, runs: Iterator[Run], at_once: int, sent: dict[Data, Any]
) -> Iterator[tuple[Run, Outcome | None]]:
    """Outcomes as they arrive, and None for a run whose workers died."""
    from distributed import KilledWorker, as_completed
    from distributed.comm.core import CommClosedError

    waiting = as_completed(loop=client.loop)
    started: dict[Any, Run] = {}
    while True:
        for arm, seed in itertools.islice(runs, max(at_once, 1) - len(started)):
            if arm.data not in sent:
                sent[arm.data] = _send(client, arm.data)
            future = client.submit(attempt, arm.recipe, sent[arm.data], seed, pure=False)
            started[future] = arm, seed
            waiting.add(future)
        if not started:
            return
        future = next(waiting)
        run, outcome = started.pop(future), None
        try:
            outcome = future.result()
        except KilledWorker:
            sent.pop(run[0].data, None)  # It may have been blamed too.
        except (CancelledError, CommClosedError):
            raise ConnectionError(
                "the Dask scheduler went away; run the same command again to finish"
            ) from None
        yield run, outcome


def _send(client: Any, data: Data) -> Any:
    """As a task, which the scheduler can repeat. Scattered data would be lost with its workers."""
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
        return client.submit(_same, data, pure=False)


def _same(data: Data) -> Data:
    return data
