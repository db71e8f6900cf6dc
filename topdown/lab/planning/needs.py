"""The time, memory and disk that a run will need on this machine."""

import math
import timeit
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from topdown.common import limits
from topdown.engine.cluster import processes_for
from topdown.engine.costs import estimate_costs, likely_records
from topdown.geography.batches import BatchedGeography
from topdown.pipeline.design import Design
from topdown.postprocess.deal.exchanging import exchange
from topdown.postprocess.fit.native import descend
from topdown.release.products import Promised
from topdown.release.reader import Release

_REFERENCE_SECONDS = 0.025
"""What `_sample_work` takes on the machine on which the costs were measured."""
_SAMPLES = 7
"""Their median is not moved by a few that were interrupted."""
_COMPILING_SECONDS = 9
"""For the loops of least squares and rounding, and as much again for those of dealing."""
_LEAST_PART = 0.1
"""The part of its source that a tie with a `where` may keep."""
_HOUSEHOLD = 3
"""The persons that a household stands for."""
_VARIETY = 3
"""Records may fill so many times more cells, or fewer, than a census's do."""
_MODEL_ERROR = 1.3
"""The factor by which estimates miss, either way, even when the input is as they assume."""


@dataclass(frozen=True)
class Needs:
    """Estimates of what the run will take. `disk_bytes` includes its scratch files."""

    noisy_values: int
    workers: int
    seconds: float
    memory_bytes: int
    disk_bytes: int
    release_bytes: int
    seconds_range: list[float]
    """The least and the most, for as few and as many records as are likely."""
    likely_memory_bytes: int
    """`memory_bytes` is a bound for any input, or for any of the given number of records."""


def find_needs(
    design: Design, batched: BatchedGeography, tied: list[Release], workers: int | None, records: int | None
) -> Needs:
    """`tied` are the releases that it rests on. `workers` and `records` are None if the user has not said."""
    costs = partial(estimate_costs, design, batched)
    fewest, most = (records, records) if records else _records(design, batched, tied)
    low, middle, high = costs(fewest, 1 / _VARIETY), costs(math.sqrt(fewest * most)), costs(most, _VARIETY)
    blind = costs()
    workers = processes_for(blind, workers)  # As `run` decides it.
    # Where no folder is writable, every run is a first one, and waits for these loops to be compiled.
    loops: list[Any] = [descend, exchange] if design.dealt else [descend]
    slowness, compiling = machine_slowness(), _COMPILING_SECONDS * sum(not _is_cached(each) for each in loops)
    least, likely, longest = (slowness * (each.seconds(workers) + compiling) for each in (low, middle, high))
    return Needs(
        noisy_values=middle.values,
        workers=workers,
        seconds=likely,
        memory_bytes=(high if records else costs(limits.POPULATION)).memory_bytes(workers),
        disk_bytes=middle.disk_bytes,
        release_bytes=middle.release_bytes,
        seconds_range=[least / _MODEL_ERROR, longest * _MODEL_ERROR],
        likely_memory_bytes=(high if records else blind).memory_bytes(workers),
    )


def machine_slowness() -> float:
    """How many times longer work takes here and now than on the reference machine. Nothing is stored."""
    return median(timeit.repeat(_sample_work, number=1, repeat=_SAMPLES)) / _REFERENCE_SECONDS


def _sample_work() -> None:
    """A run's mix: sorting, scattered sums over large arrays, and interpreted Python."""
    keys = np.random.default_rng(0).integers(0, 2**18, 2**18)
    np.bincount(keys, np.sqrt(keys)).cumsum()
    np.argsort(keys[: 2**16], kind="stable")
    sorted({str(key): key for key in range(2**15)})


def _records(design: Design, batched: BatchedGeography, tied: list[Release]) -> tuple[float, float]:
    """A tie's source has published how many there are."""
    if not design.pipeline.ties or isinstance(tied[0], Promised):
        return likely_records(design, batched.geography)
    tie, source = design.pipeline.ties[0], tied[0]
    tables = (source.counts(source.batched.areas(batch)) for batch in source.batched.batches[0])
    total = max(sum(int(each.counts.sum()) for each in tables), 1)
    return total * (_LEAST_PART if tie.where else 1), total * (_HOUSEHOLD if tie.persons else 1)


def _is_cached(loop: Any) -> bool:
    folder = loop.stats.cache_path
    return bool(folder and any(Path(folder).glob(f"*.{loop.__name__}-*.nbi")))
