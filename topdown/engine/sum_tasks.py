"""The tasks that fit a run's sums. Each reads and writes files, and may be run again at no harm."""

from topdown.common.files import replacing
from topdown.common.schedule import Scheduler, downward_graph
from topdown.engine.job import Job
from topdown.engine.sums import SumFit, sum_distance
from topdown.geography.batches import Batch, BatchedGeography
from topdown.pipeline.sums import sums_at
from topdown.release.parts import read_counts
from topdown.release.sums import read_noisy_sums, read_sums, write_sums


def stage_sums(job: Job, batched: BatchedGeography, scheduler: Scheduler) -> None:
    """Fit the sums to the staged counts, and stage them."""
    pipeline = job.design.pipeline
    if pipeline.sums:
        scheduler.run_light("Estimating the sums", "estimate_sums", batched.all, _estimate, job)
        published = [batch for batch in batched.all if sums_at(pipeline, batch.depth)]
        scheduler.run("Fitting the sums", downward_graph("fit_sums", published, _fit, job))


def replayed_sum_distance(job: Job, batch: Batch) -> int:
    """How far a batch's staged sums are from the release's, in units."""
    pipeline, ids = job.design.pipeline, job.areas(batch).official[0]
    if not sums_at(pipeline, batch.depth):
        return 0
    paths = (parts.path("fitted_sums", batch) for parts in (job.published, job.staged))
    return sum_distance(*(read_sums(path, ids, pipeline, batch.depth) for path in paths))


def _estimate(job: Job, batch: Batch) -> None:
    areas, queries = job.areas(batch), job.design.budget.sums[batch.depth]
    smallest = None
    if not batch.children:
        smallest = read_counts(job.staged.path("counts", batch), areas.ids, job.design.pipeline.cells)
    noisy = read_noisy_sums(job.published.path("sums", batch), len(batch), queries) if queries else []
    SumFit(job.design, job.work).upward(areas, smallest, noisy)


def _fit(job: Job, batch: Batch) -> None:
    areas, part = job.areas(batch), job.staged.path("fitted_sums", batch)
    part.parent.mkdir(parents=True, exist_ok=True)
    with replacing(part) as path:
        write_sums(path, areas.official[0], job.design.pipeline, SumFit(job.design, job.work).downward(areas))
