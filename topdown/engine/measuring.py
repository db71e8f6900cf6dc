"""The stages that touch true counts. Their tasks return flags and hashes, and their errors carry no data."""

import hashlib
import os
import traceback
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from topdown.common.arrays import Counts, Ints
from topdown.common.errors import CheckError
from topdown.common.files import replacing
from topdown.engine.counting import check_input_bounds, meets_input_bounds
from topdown.engine.driver import estimate, on_one_thread
from topdown.engine.stages import Stages
from topdown.engine.storage import Job
from topdown.geography.batches import Batch, BatchedGeography
from topdown.privacy.curator import Curator, Measurer, store_input
from topdown.privacy.measure import InputRows
from topdown.privacy.proposal import Budget, Draw, Partition
from topdown.release.measurements import MeasurementLayout
from topdown.release.parts import Encoding, encode_answers
from topdown.release.statistics import stored

_Result = TypeVar("_Result")


def store_with_fingerprint(
    folder: Path, budget: Budget, chunks: Iterable[Counts | InputRows], salt: str, randomised: bool
) -> str:
    """Hand the input to the kernel, and return the fingerprint of its counts and of each clipped amount."""
    of_counts = _Fingerprint(salt)
    of_amounts = {amount: _Fingerprint(salt) for amount in budget.amounts}

    def watched(chunk: Counts | InputRows) -> InputRows:
        rows = chunk if isinstance(chunk, InputRows) else InputRows(chunk, {})
        of_counts.add(rows.counts)
        for amount, fingerprint in of_amounts.items():
            fingerprint.add(rows.weighted(amount))
        return rows

    store_input(folder, budget, map(watched, chunks), randomised)
    return "".join(map(str, [of_counts, *of_amounts.values()]))


def partitions(batched: BatchedGeography) -> list[Partition]:
    """The areas, as the kernel takes them."""
    return [
        Partition(level.parents, [range(batch.start, batch.stop) for batch in batches])
        for level, batches in zip(batched.geography.levels, batched.batches, strict=True)
    ]


def add_up(stages: Stages, curator: Curator, source: str) -> None:
    """Add the input up the tree, and refuse it if it breaks its constraints."""
    job, batched = stages.job, stages.batched
    met = stages.scheduler.over("Adding up", batched.all, tally, (job, curator), "light")
    for batch in batched.batches[-1]:
        if not met[batch]:  # The message quotes a count, so it is made here and not on a worker.
            check_input_bounds(
                curator.smallest_counts(batch.number), batched.areas(batch), job.design.rules, source
            )


def draw_all(stages: Stages, measurer: Measurer) -> dict[Path, str]:
    """Commit all that is drawn, and return the hash of each part."""
    parts = stages.drawn_parts()
    hashes = stages.scheduler.over(
        "Measuring", stages.batched.all, measure, (stages.job, measurer, stages.waits)
    )
    return {part: hashes[batch][kind] for (kind, batch), part in parts.items()}


def tally(shared: tuple[Job, Curator], batch: Batch) -> bool:
    """Add up a batch and stage its invariants. Returns whether the input meets its constraints there."""
    job, curator = shared
    areas, rules = job.areas(batch), job.design.rules
    invariants = _censored(lambda: curator.tally(batch.depth, batch.number))
    if invariants:
        sizes = {name: margin.size for name, margin in rules.invariants[batch.depth].items()}
        with replacing(job.staged.path("invariants", batch)) as path:
            path.write_bytes(encode_answers(areas.ids, sizes, np.hstack(invariants)))
    if batch.children or curator.randomised or not rules.bounded:  # No constraint holds for reports.
        return True
    return _censored(lambda: meets_input_bounds(curator.smallest_counts(batch.number), areas, rules))


def measure(shared: tuple[Job, Measurer, bool], batch: Batch) -> dict[Draw, str]:
    """Commit each of a batch's draws, unless it is committed already, and return their hashes.

    The smallest areas are then estimated, unless their ties are yet to come, which spares reading their part
    once. That takes the noisy answers in hand only if they are the ones that were committed.
    """
    job, measurer, waits = shared
    design, areas, hashes = job.design, job.areas(batch), {}
    offered: dict[str, Sequence[Ints]] = {}

    def encode(how: Encoding, noisy: Sequence[Ints]) -> bytes:
        content = how.encode(noisy)
        offered[hashlib.sha256(content).hexdigest()] = noisy
        return content

    for draw in design.budget.draws(batch.depth):
        how = stored(design.pipeline)[draw].encoding(design, areas, job.format_version)
        commit = partial(measurer.commit, draw, batch.depth, batch.number, job.published.path(draw, batch))
        hashes[draw] = _censored(partial(commit, partial(encode, how), how.masks, how.groups))
    if not (batch.children or waits) and (noisy := offered.get(hashes["measurements"])):
        answers = MeasurementLayout(design, areas, job.format_version).dense(noisy, narrow=True)
        on_one_thread(partial(estimate, answers=answers), job, batch)
    return hashes


class _Fingerprint:
    """A sum of salted hashes of the records, so the same however they are ordered or grouped into rows.

    A resumed run compares it, to refuse input that has changed. It is confidential.
    """

    def __init__(self, salt: str) -> None:
        self._salts = np.frombuffer(hashlib.sha256(salt.encode()).digest(), np.uint64)[:2]
        self._sums = np.zeros(2, np.uint64)

    def add(self, chunk: Counts) -> None:
        areas, cells, counts = (column.astype(np.uint64) for column in chunk)
        # The upper half of a cell's number is scrambled, so that it cannot cancel the area's.
        keys = ((areas << 32) | (cells & 0xFFFFFFFF)) + (cells >> 32) * np.uint64(0x9E3779B97F4A7C15)
        mixed = keys + self._salts[:, None]
        for multiplier in np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB):  # SplitMix64's
            mixed ^= mixed >> 30
            mixed *= multiplier
        mixed ^= mixed >> 31
        self._sums += mixed @ counts

    def __str__(self) -> str:
        return self._sums.tobytes().hex()


def _censored(work: Callable[[], _Result]) -> _Result:
    """Workers log the text of exceptions, and a library's message may quote a value or a size."""
    try:
        return work()
    except CheckError:  # The store's own, which name a file and nothing in it.
        raise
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
