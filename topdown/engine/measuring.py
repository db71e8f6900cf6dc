"""The tasks that touch true counts. They return positions and hashes, and their errors carry no data."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from topdown.batches import Batch
from topdown.engine.job import Job
from topdown.errors import CheckError
from topdown.privacy.store import commit_once
from topdown.privacy.truth import Truth
from topdown.release.parts import encode_answers
from topdown.scratch import Scratch, replacing

CONFIDENTIAL = "confidential"


def truth_of(job: Job) -> Truth:
    return Truth(Scratch(job.workspace / CONFIDENTIAL))


def tally(job: Job, batch: Batch) -> bool:
    """Add up a batch and stage its invariants. Returns whether the input meets its constraints there."""
    areas, rules = job.areas(batch), job.design.rules
    with _censored():
        invariants = truth_of(job).tally(areas, rules)
    if invariants is not None and rules.invariants[batch.depth]:
        sizes = {name: margin.size for name, margin in rules.invariants[batch.depth].items()}
        with replacing(job.staged.path("invariants", batch)) as path:
            path.write_bytes(encode_answers(areas.ids, sizes, invariants))
    return invariants is not None


def measure(job: Job, batch: Batch) -> str:
    """Commit a batch's measurements, unless they are committed already, and return their hash."""
    queries = job.design.budget.levels[batch.depth]
    sizes = {query.name: query.margin.size for query in queries}
    variances = np.array([query.noise.variance for query in queries])

    def draw() -> bytes:
        with _censored():
            answers = truth_of(job).measure(batch, queries, job.seed)
        return encode_answers(job.areas(batch).ids, sizes, answers, variances)

    return commit_once(job.published.path("measurements", batch), job.receipt(batch), draw)


@contextmanager
def _censored() -> Iterator[None]:
    """Workers log the text of exceptions, and a library's message may quote a value or a size."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        error.args, error.__cause__, error.__context__ = (), None, None
        censored = CheckError(
            f"{type(error).__name__} in {place.name}, line {place.lineno}; its text is withheld"
        )
        raise censored from None
