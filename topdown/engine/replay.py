"""Make a release's tables again from its measurements, with a run's own stages, and compare them."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from topdown.common.arrays import Counts
from topdown.common.errors import CheckError, UserError
from topdown.common.schedule import flat_graph
from topdown.engine.cluster import open_scheduler, processes_for
from topdown.engine.costs import check_disk, estimate_costs
from topdown.engine.job import Job
from topdown.engine.stages import Stages
from topdown.engine.sum_tasks import replayed_sum_distance
from topdown.geography.batches import Batch
from topdown.release.parts import read_counts
from topdown.release.reader import Release


def replay_distances(release: Release, workers: int | None) -> dict[str, int]:
    """For each level, the sum over areas and cells of |published - replayed|. The release is only read."""
    batched, costs = release.batched, estimate_costs(release.design, release.batched)
    with TemporaryDirectory(prefix="topdown-replay-") as folder:
        check_disk(Path(folder), costs.scratch_bytes)
        job = Job(
            release.folder.resolve(),
            Path(folder),
            json.dumps(release.manifest["pipeline"]),
            release.format_version,
        )
        with open_scheduler(processes_for(costs, workers), folder=Path(folder)) as scheduler:
            stages = Stages(job, batched, scheduler)
            stages.prepare()
            stages.adopt_facts(release)
            try:
                stages.bound()
            except UserError as error:
                raise CheckError(f"{release.folder} cannot be replayed: {error}") from None
            stages.postprocess()
            distances = scheduler.run("Comparing", flat_graph("compare", batched.all, _distance, job))
    return {
        level: sum(distances[f"compare-{batch.key}"] for batch in batches)
        for level, batches in zip(release.pipeline.levels, batched.batches, strict=True)
    }


def _distance(job: Job, batch: Batch) -> int:
    ids, cells = job.areas(batch).official[0], job.design.pipeline.cells
    published, replayed = (
        read_counts(parts.path("counts", batch), ids, cells) for parts in (job.published, job.staged)
    )
    difference = Counts.join([published, replayed._replace(counts=-replayed.counts)]).summed()
    return int(np.abs(difference.counts).sum()) + replayed_sum_distance(job, batch)
