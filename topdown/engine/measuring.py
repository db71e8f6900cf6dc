"""The stages that touch true counts. Their tasks return flags and hashes, and their errors carry no data."""

import os
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from topdown.common.errors import CheckError
from topdown.common.files import replacing
from topdown.common.schedule import flat_graph
from topdown.engine.job import Job
from topdown.engine.stages import Stages
from topdown.geography.batches import Batch
from topdown.pipeline.budget import variances
from topdown.privacy.store import commit_once
from topdown.privacy.truth import Truth
from topdown.release.parts import Kind, encode_answers, encode_medians
from topdown.release.reader import drawn_kinds

_Result = TypeVar("_Result")


def truth_of(job: Job) -> Truth:
    return Truth.open(job.confidential)


def add_up(stages: Stages, source: str) -> None:
    """Add the input up the tree, and refuse it if it breaks its constraints."""
    job, batched = stages.job, stages.batched
    met = stages.scheduler.run_light("Adding up", "tally", batched.all, tally, job)
    for batch in batched.batches[-1]:
        if not met[batch]:
            truth_of(job).complain(batched.areas(batch), job.design.rules, source)


def draw_all(stages: Stages) -> dict[Path, str]:
    """Commit all measurements and medians, and return their hashes."""
    parts = stages.drawn_parts()
    hashes = stages.scheduler.run("Measuring", flat_graph("measure", stages.batched.all, measure, stages.job))
    return {part: hashes[f"measure-{batch.key}"][kind] for (kind, batch), part in parts.items()}


def tally(job: Job, batch: Batch) -> bool:
    """Add up a batch and stage its invariants. Returns whether the input meets its constraints there."""
    areas, rules = job.areas(batch), job.design.rules
    invariants = _censored(lambda: truth_of(job).tally(areas, rules))
    if invariants is not None and rules.invariants[batch.depth]:
        sizes = {name: margin.size for name, margin in rules.invariants[batch.depth].items()}
        with replacing(job.staged.path("invariants", batch)) as path:
            path.write_bytes(encode_answers(areas.ids, sizes, invariants))
    return invariants is not None


def measure(job: Job, batch: Batch) -> dict[Kind, str]:
    """Commit each of a batch's draws, unless it is committed already, and return their hashes."""
    return {
        kind: commit_once(
            job.published.path(kind, batch), job.receipt(kind, batch), partial(_draw, job, kind, batch)
        )
        for kind in drawn_kinds(job.design.budget, batch)
    }


def _draw(job: Job, kind: Kind, batch: Batch) -> bytes:
    """A part's content, with fresh noise."""
    areas, budget, truth = job.areas(batch), job.design.budget, truth_of(job)
    queries, median = budget.levels[batch.depth], budget.medians[batch.depth]
    if kind == "medians" and median:
        medians = _censored(lambda: truth.medians(areas, median, job.seed))
        return encode_medians(areas.official[0], median.margin.axes[0], medians)
    answers = _censored(lambda: truth.measure(batch, queries, job.seed))
    sizes = {query.name: query.margin.size for query in queries}
    return encode_answers(areas.ids, sizes, answers, variances(queries, answers))


def _censored(work: Callable[[], _Result]) -> _Result:
    """Workers log the text of exceptions, and a library's message may quote a value or a size."""
    try:
        return work()
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        censored = (
            OSError(error.errno, os.strerror(error.errno))
            if isinstance(error, OSError) and error.errno
            else CheckError(
                f"{type(error).__name__} in {place.name}, line {place.lineno}; its text is withheld"
            )
        )
    raise censored  # Inside the handler it would carry the original along, and Dask sends that too.
