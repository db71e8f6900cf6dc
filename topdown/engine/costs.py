"""What a run will take, estimated from public facts.

The times are those of one core of a reference machine, fitted to the stages of runs on census data.
Memory is an upper bound. `benchmarks/plan_time.py` compares both with real runs.
"""

import math
import resource
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from topdown.common.errors import UserError
from topdown.geography.batches import BatchedGeography
from topdown.geography.tree import Geography
from topdown.pipeline import zeros
from topdown.pipeline.design import Design
from topdown.pipeline.moments import variance_of
from topdown.postprocess.deal.dealer import SHIFT_BYTES, capacity, record_bytes
from topdown.postprocess.estimators import ESTIMATORS

_START_SECONDS, _CLUSTER_SECONDS = 2.5, 3.0
_BUSY = 0.85
"""The part of the time in which a cluster's workers are not waiting for each other."""
_SECONDS = {
    "drawn value": 7.5e-8,
    "answer": 5e-9,
    "area": 1.5e-5,
    "row": 2e-6,
    "record": 1.5e-7,
    "family": 3.5e-4,
    "parent's number": 2e-7,
    "unknown": 8e-7,
    "unknown's sweep": 4e-8,
    "dealt attribute": 7e-8,
    "sum": 1e-6,
}
"""Per unit of each kind of work, in all stages together."""
_PROCESS_BYTES = 450 * 2**20
_SMALL_BATCH_BYTES = 2**27
"""With less, a run needs little more than its libraries, which are loaded already."""
_BYTES = {"stored answer": 28, "number": 24, "row": 130, "unknown": 100, "prior's count": 200}
"""At the peak of the step that holds the most of each."""
_ROWS_PER_BUNDLE = 3
"""A dealt table gains rows in each stage, beyond those that it takes from its parent."""
_CROWDING = 4
"""A batch is allowed so many times the records of as many average areas."""
_CROWDED_ROWS = 2**23
"""Whatever the average, one family is allowed so many rows."""
_SORTED_ROWS = 3e6
"""The input is sorted so many rows at a time."""

_RECORDS_PER_AREA, _RECORDS_PER_SIZE, _LARGEST_COUNTRY = (10, 5000), (1, 4), 1e9
"""From city blocks to tracts, and from one to four persons in a dwelling."""
_CACHED_CELLS = 100_000
"""Least squares on a larger table outgrows the processor's cache, and takes three times as long a step."""
_FEWEST_ROUNDS, _MOST_TOP_ROUNDS, _TOP_RECORD_ROUNDS = 6, 60, 1.5e6
"""Dealing a top area goes on while rounds are cheap: until about so many records have had a turn."""
_SAMPLED_BATCHES = 16


@dataclass(frozen=True)
class Costs:
    values: int
    """Noisy values drawn. For a large geography with public zeros, it is scaled from a sample of batches."""
    core_seconds: float
    batches: int
    """Those of the smallest areas, and so the most workers that can be kept busy."""
    main_bytes: int
    worker_bytes: int
    release_bytes: int
    scratch_bytes: int

    def seconds(self, workers: int) -> float:
        if workers == 1:
            return _START_SECONDS + self.core_seconds
        return (
            _START_SECONDS + _CLUSTER_SECONDS + self.core_seconds / max(_BUSY * min(workers, self.batches), 1)
        )

    def memory_bytes(self, workers: int) -> int:
        others = 0 if workers == 1 else workers  # One worker is the main process itself.
        busy = min(workers, self.batches)
        return self.main_bytes + others * _PROCESS_BYTES + busy * (self.worker_bytes - _PROCESS_BYTES)

    @property
    def disk_bytes(self) -> int:
        return self.release_bytes + self.scratch_bytes


def likely_records(design: Design, geography: Geography) -> tuple[float, float]:
    """The fewest and the most records that the geography suggests."""
    if size := design.pipeline.geography.size:
        units = max(float(geography.table[size].to_numpy().sum()), 1)
        return units * _RECORDS_PER_SIZE[0], units * _RECORDS_PER_SIZE[1]
    fewest, most = (len(geography.table) * each for each in _RECORDS_PER_AREA)
    return fewest, max(min(most, _LARGEST_COUNTRY), fewest)


def estimate_costs(
    design: Design, batched: BatchedGeography, records: float | None = None, variety: float = 1
) -> Costs:
    """For so many `records`, which fill `variety` times as many cells as those of a census would.

    Memory allows for every record to differ and, unless `records` are given, for a family of any population.
    """
    fewest, most = (records, records) if records else likely_records(design, batched.geography)
    levels = [
        _Level(design, batched, depth, math.sqrt(fewest * most), variety, _drawn(design, batched, depth))
        for depth in range(len(batched.batches))
    ]
    smallest = levels[-1].areas
    # A run is refused for lack of disk, so that is reckoned for the fewest records.
    rows = sum(level.areas * _filled(fewest / level.areas, design.pipeline.cells.size, 1) for level in levels)
    sums = sum(level.sums for level in levels)
    scratch = 48 * rows + 200 * smallest + 20 * sums
    if design.pipeline.joined:
        scratch += 40 * fewest
    return Costs(
        values=round(sum(level.areas * sum(level.drawn) for level in levels)),
        core_seconds=sum(_SECONDS[kind] * units for level in levels for kind, units in level.work.items()),
        batches=len(batched.batches[-1]),
        main_bytes=_PROCESS_BYTES + 300 * smallest + int(_BYTES["row"] * min(most, _SORTED_ROWS)),
        worker_bytes=_PROCESS_BYTES + max(level.batch_bytes(most, records or math.inf) for level in levels),
        release_bytes=int(sum(level.noise_bytes for level in levels) + 4 * rows + 20 * smallest + 10 * sums),
        scratch_bytes=int(scratch + 4 * sum(level.areas * level.numbers for level in levels[:-1])),
    )


@dataclass(frozen=True)
class _Level:
    design: Design
    batched: BatchedGeography
    depth: int
    records: float
    variety: float
    drawn: list[float]
    """For each query, the entries that are drawn in an average area."""

    @property
    def areas(self) -> int:
        return len(self.batched.geography.levels[self.depth])

    @property
    def answers(self) -> int:
        return sum(query.margin.size for query in self.design.budget.levels[self.depth])

    @property
    def numbers(self) -> int:
        """Those of one area's estimate."""
        return self.design.core.schema.size + math.prod(self.design.symmetry.shape)

    @property
    def sums(self) -> int:
        pipeline = self.design.pipeline
        return self.areas * sum(
            pipeline.cells.margin(each.by).size
            for each in pipeline.sums.values()
            if self.depth <= each.depth(pipeline.levels)
        )

    @property
    def work(self) -> dict[str, float]:
        """The units of each kind of work."""
        pipeline, is_lowest = self.design.pipeline, self.depth == len(self.batched.batches) - 1
        parents = len(self.batched.geography.levels[self.depth - 1]) if self.depth else self.areas
        cells = self.design.core.schema.size
        # A child is fitted on the cells that its parent fills, and the top level on all.
        unknowns = self.areas * (
            _filled(self.records / parents, cells, self.variety) if self.depth else cells
        )
        fitting = (3 if cells > _CACHED_CELLS else 1) * (20 if pipeline.postprocess.solver == "cvxpy" else 1)
        dealt = self.records if self.design.dealt else 0
        by_row = is_lowest and not (pipeline.input and pipeline.input.count)
        return {
            "drawn value": self.areas * sum(self.drawn),
            "answer": self.areas * self.answers,
            "area": self.areas,
            "row": self.areas * _filled(self.records / self.areas, pipeline.cells.size, self.variety),
            "record": self.records * (4 if pipeline.joined else 1) if by_row else 0,
            "family": parents * fitting,
            "parent's number": parents * self.numbers,
            "unknown": unknowns * fitting,
            "unknown's sweep": unknowns * fitting * self._sweeps,
            "dealt attribute": dealt * self._rounds * (len(pipeline.attributes) + 2),
            "sum": self.sums,
        }

    @property
    def _sweeps(self) -> float:
        """How many sweeps least squares takes: more, as the most detailed query gets less of the budget."""
        queries, core = self.design.budget.levels[self.depth], self.design.core
        detailed = sum(
            query.share for query in queries if core.restrict(query.margin).size == core.schema.size
        )
        sweeps = (
            min(8 * math.sqrt(sum(query.share for query in queries) / detailed), 500) if detailed else 150
        )
        return sweeps * ESTIMATORS[self.design.pipeline.postprocess.estimator].relative_work

    @property
    def _rounds(self) -> float:
        """How many rounds dealing takes. They grow as the noise falls, and at the top for few records."""
        least: float = _FEWEST_ROUNDS
        if not self.depth:
            affordable = _TOP_RECORD_ROUNDS / (self.records / self.areas)
            least = max(min(affordable, _MOST_TOP_ROUNDS), least)
        variance = min(
            (variance_of(query.noise) for query in self.design.budget.levels[self.depth]), default=9
        )
        return max(min(16 / math.sqrt(variance + 1e-9), 20), least)

    @property
    def noise_bytes(self) -> float:
        queries = zip(self.design.budget.levels[self.depth], self.drawn, strict=True)
        bits = sum(16 + drawn * (4 + math.log2(1 + variance_of(query.noise)) / 2) for query, drawn in queries)
        return self.areas * bits / 8

    def batch_bytes(self, likely: float, most: float) -> int:
        """Of the largest batch, if there are `likely` records in all, and certainly no more than `most`."""
        design, batches = self.design, self.batched.batches[self.depth]
        areas, cells = max(map(len, batches)), design.core.schema.size
        family = (
            int(np.bincount(self.batched.geography.levels[self.depth].parents).max()) if self.depth else 1
        )
        queries = list(design.informed(self.depth).values())
        entries = [margin.size for margin in queries]
        room = _ROWS_PER_BUNDLE * capacity(family, queries) if design.dealt else family * cells
        crowded = min(likely * min(_CROWDING * areas / self.areas, 1), room * math.ceil(areas / family))
        rows = min(max(crowded, min(room, _CROWDED_ROWS)), most, areas * design.pipeline.cells.size)
        numbers = areas * (2 * self.numbers if batches[0].children else cells)
        fitting = _BYTES["row"] * rows + _BYTES["unknown"] * family * min(
            cells, most if self.depth else cells
        )
        if design.dealt:
            numbers += areas * sum(entries)
            fitting += min(2 * SHIFT_BYTES, rows * record_bytes(design.core.margin, queries))
        if ESTIMATORS[design.pipeline.postprocess.estimator].has_prior:
            fitting += _BYTES["prior's count"] * min(areas * sum(entries), 2**23)
        storing = _BYTES["stored answer"] * areas * self.answers
        return int(600 * cells + max(storing, _BYTES["number"] * numbers + fitting))


def _filled(records: float, cells: int, variety: float) -> float:
    """The cells that so many records fill. In censuses it goes with their root, until cells are plenty."""
    return min(0.7 * variety * math.sqrt(records) * max(1, cells / 5000), (records + 1) / 2, cells)


def _drawn(design: Design, batched: BatchedGeography, depth: int) -> list[float]:
    """For each query, the entries that public zeros leave to be drawn in an average area."""
    batches, queries = batched.batches[depth], design.budget.levels[depth]
    sample = batches[:: math.ceil(len(batches) / _SAMPLED_BATCHES)]
    drawn = [0] * len(queries)
    for batch in sample:
        for k, (query, mask) in enumerate(
            zip(queries, zeros.masks(design, batched.areas(batch)), strict=True)
        ):
            drawn[k] += (
                int(mask.patterns.sum(axis=1)[mask.kinds].sum()) if mask else len(batch) * query.margin.size
            )
    return [each / sum(map(len, sample)) for each in drawn]


def spare_addresses() -> float:
    """The bytes that a limit on each process's address space leaves for a batch."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    taken = psutil.Process().memory_info().vms + _PROCESS_BYTES
    return math.inf if limit == resource.RLIM_INFINITY else limit - taken


def check_memory(costs: Costs, workers: int, addresses: float) -> None:
    """`addresses` are those that were spare before any cluster started its threads."""
    if (batch := costs.worker_bytes - _PROCESS_BYTES) < _SMALL_BATCH_BYTES:
        return
    from distributed.system import memory_limit  # Slow to import; small jobs do without.

    remedy = "Use more memory, add a level so that parents have fewer children, or declare smaller tables"
    if batch > addresses:
        raise UserError(
            f"the run may need {(batch - addresses) / 2**30:,.2f} GiB more memory than the limit on address "
            f"space (ulimit -v) allows. {remedy}"
        )
    if (needed := costs.memory_bytes(workers)) > (limit := memory_limit()):
        fewer = [count for count in range(1, workers) if costs.memory_bytes(count) <= limit]
        raise UserError(
            f"the run may need {needed / 2**30:,.1f} GiB of memory, but this machine or container has "
            f"{limit / 2**30:,.1f} GiB. {f'Give --workers {fewer[-1]}' if fewer else remedy}"
        )


def check_disk(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise UserError(
            f"{folder}: the run needs about {needed / 1e6:,.1f} MB of disk, but {free / 1e6:,.1f} MB is free"
        )
