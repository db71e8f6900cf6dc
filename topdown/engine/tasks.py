"""The tasks of post-processing. Each reads and writes files, and may be run again at no harm."""

import json
from collections import Counter
from functools import partial

from topdown.common.arrays import Counts
from topdown.common.files import replacing
from topdown.common.schema import Bounds
from topdown.engine import steps
from topdown.engine.job import Job
from topdown.engine.memory import thread_pools
from topdown.engine.passes import downward, upward
from topdown.geography.batches import Batch
from topdown.release.parts import encode_answers, write_counts


def stage_borrowed(job: Job, batch: Batch) -> None:
    """Write the counts that a batch of smallest areas takes from earlier releases."""
    sizes = {each.name: each.size for each in job.design.rules.borrowed}
    size = sum(sizes.values())
    answers = job.work.gather("borrowed", batch.start, batch.stop).dense(len(batch), size)
    with replacing(job.staged.path("ties", batch)) as path:
        path.write_bytes(encode_answers(job.areas(batch).ids, sizes, answers))


def bound(job: Job, batch: Batch) -> str | None:
    """Pass the bounds up. Returns what is wrong if they cannot be met, in terms of public facts."""
    facts = job.facts(batch)
    children = [Bounds(*job.work.load(f"summed-bounds-{key}")) for key in batch.child_keys]
    bounds, fault = steps.bound(job.design, facts, children)
    job.work.save(f"bounds-{batch.key}", bounds)
    job.work.save(f"summed-bounds-{batch.key}", steps.sum_bounds(facts.areas, bounds))
    return fault


def estimate(job: Job, batch: Batch) -> None:
    """A batch's sums are a third of a run's scratch files, so they are removed once its parent is merged."""
    done = (
        [f"merged-{batch.key}"]
        if batch.children
        else [f"estimates-{batch.key}", f"merged-{batch.parent_key}"]
    )
    if any(map(job.work.has, done)):
        return
    children = [job.work.load(f"estimates-{key}") for key in batch.child_keys]
    with thread_pools().limit(limits=1):
        sums, kept = upward(job.design, job.facts(batch), job.measurements(batch), children)
    job.work.save(f"estimates-{batch.key}", sums)
    if kept:
        job.work.save(f"merged-{batch.key}", kept)
    for key in batch.child_keys:
        job.work.remove(f"estimates-{key}")


def split(job: Job, batch: Batch) -> Counter[str]:
    """Fit and round a batch. Returns the count of its unusual events."""
    record = job.work.folder / f"events-{batch.key}"
    if not record.exists():
        areas, bounds = job.areas(batch), Bounds(*job.work.load(f"bounds-{batch.key}"))
        kept = job.work.load(f"merged-{batch.key}") if batch.children else ()
        above = job.work.load_counts(f"tables-{batch.parent_key}") if batch.depth else None
        with thread_pools().limit(limits=1):
            counts, events = downward(
                job.design, areas, partial(job.measurements, batch), kept, bounds, above
            )
        job.work.save(f"tables-{batch.key}", counts)
        with replacing(record) as path:
            path.write_text(json.dumps(events))
    return Counter(json.loads(record.read_text()))


def publish(job: Job, batch: Batch) -> None:
    """Stage a batch's counts. Every table is a sum of the smallest areas' tables."""
    part = job.staged.path("counts", batch)
    if not part.exists():
        areas = job.areas(batch)
        names = [f"totals-{key}" for key in batch.child_keys] or [f"tables-{batch.key}"]
        counts = Counts.join([job.work.load_counts(name) for name in names])
        job.work.save(f"totals-{batch.key}", counts.into(areas.parents))
        ids, official = areas.official
        with replacing(part) as path:
            write_counts(path, ids, job.design.pipeline.cells, counts.into(official))
