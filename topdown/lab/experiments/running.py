"""Doing the runs that are not stored yet, here or on Dask. A failure ends its own variant and no other."""

import logging
from collections.abc import Sequence

from topdown.common.schedule import worker_count
from topdown.engine.cluster import SMALL_JOB_SECONDS, open_scheduler
from topdown.lab.experiments.arms import Arm
from topdown.lab.experiments.store import Store
from topdown.lab.experiments.trials import Outcome, attempt

_SCORING_SECONDS = 0.2
_KILLED = "it ended every worker that tried it, which usually means too little memory"


def run_missing(
    arms: Sequence[Arm],
    seeds: Sequence[int],
    store: Store,
    workers: int | None,
    address: str | None,
    public: bool,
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
    processes = 1 if small else min(worker_count(workers), len(runs))
    with open_scheduler(processes, address, public=public) as scheduler:
        for (arm, seed), outcome in scheduler.each(
            "Running the variants",
            attempt,
            {(arm, seed): (arm.data, arm.recipe, seed) for arm, seed in runs},
            skip=lambda run: run[0].digest in failures,
            if_killed=lambda run: Outcome(failure=f"seed {run[1]}: {_KILLED}"),
        ):
            if outcome.failure:
                failures.setdefault(arm.digest, outcome.failure)
            else:
                store.save(arm.digest, seed, outcome.scores)
    return failures
