"""What a run will take, from public sizes and a number of records.

The times are those of one core of a reference machine, fitted to the stages of runs on census data.
Memory is an upper bound: a process holds one batch at a time, and no table has more rows than it has records
or cells, or than dealing makes. `benchmarks/plan_time.py` compares both with real runs.
"""

import math
import resource
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import psutil

from topdown.common.arrays import Floats, Ints
from topdown.common.errors import UserError
from topdown.geography.batches import BatchedGeography
from topdown.geography.tree import Geography
from topdown.pipeline import zeros
from topdown.pipeline.design import Design
from topdown.pipeline.moments import variance_of
from topdown.postprocess.deal.dealer import SHIFT_BYTES, capacity, record_bytes
from topdown.postprocess.estimators import ESTIMATORS
from topdown.privacy.proposal import Draw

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
PROCESS_BYTES = 450 * 2**20
"""The libraries and the compiled loops, with the buffers of a reader."""
_BYTES = {
    "smallest area": 300,  # Its ids, its place in each level and its hash, in the main process.
    "held row": 24,  # An area, a cell and a count.
    "row": 130,  # As a table is joined and sorted, five copies and their order.
    "cell": 600,  # The design's indices of every margin and rule.
    "answer": 28,  # True, noisy, and as Arrow encodes it.
    "median's entry": 48,  # The true counts, their running totals and the scores, in six arrays.
    "sum": 160,  # The bounds, the estimate, the fit and its rounding, in twenty arrays.
    "number": 24,  # An estimate as it is stored, loaded and merged.
    "unknown": 100,  # A dozen arrays in the least squares and the rounding of one family.
    "dealt entry": 16,  # Of the family that is annealed: two more arrays, to find what is in excess.
    "prior's entry": 200,  # Its answer, expected value and posterior, and the terms made from them.
}
"""At the peak of the step that holds the most of each."""
_SORTED_ROWS, _PRIOR_ENTRIES = 3e6, 2**23
"""The most rows of the input that `common/runs.py` holds, and entries that `bayes` gives a prior."""
_ROWS_PER_BUNDLE = 3
"""A dealt table gains rows in each stage, beyond those that it takes from its parent."""
_SMALL_BATCH_BYTES = 2**27
"""With less, a run needs little more than its libraries, which are loaded already."""
MORE_MEMORY = "Use more memory, add a level so that parents have fewer children, or declare smaller tables"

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
    batch_bytes: Sequence[int]
    """For every batch, the largest first."""
    release_bytes: int
    scratch_bytes: int

    def seconds(self, workers: int) -> float:
        if workers == 1:
            return _START_SECONDS + self.core_seconds
        busy = max(_BUSY * min(workers, self.batches), 1)
        return _START_SECONDS + _CLUSTER_SECONDS + self.core_seconds / busy

    def memory_bytes(self, workers: int) -> int:
        others = 0 if workers == 1 else workers  # One worker is the main process itself.
        return self.main_bytes + others * PROCESS_BYTES + sum(self.batch_bytes[:workers])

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
    design: Design,
    batched: BatchedGeography,
    records: float | Sequence[int] | None = None,
    variety: float = 1,
) -> Costs:
    """For so many `records`, which fill `variety` times as many cells as those of a census would.

    `records` are those of each batch of smallest areas, or else those in all, which might lie in any batch.
    Without them the memory is no bound: it is for the most that are likely, spread evenly.
    """
    smallest = len(batched.geography.table)
    if isinstance(records, Sequence):
        held = np.array(records, float)
        fewest = most = max(held.sum(), 1)
    else:
        fewest, most = (records, records) if records else likely_records(design, batched.geography)
        held = np.array([records or most * len(batch) / smallest for batch in batched.batches[-1]], float)
    typical = math.sqrt(fewest * most)
    levels = [_Level(design, batched, depth, typical, variety) for depth in range(len(batched.batches))]
    # A run is refused for lack of disk, so that is reckoned for the fewest records.
    rows = sum(level.areas * _filled(fewest / level.areas, design.pipeline.cells.size, 1) for level in levels)
    sums = sum(level.areas * level.sums for level in levels)
    scratch = 48 * rows + 200 * smallest + 20 * sums + (40 * fewest if design.pipeline.joined else 0)
    sorting = min(most, _SORTED_ROWS) * (_BYTES["row"] + _BYTES["held row"] * len(design.budget.amounts))
    return Costs(
        values=round(sum(level.areas * sum(level.drawn) for level in levels)),
        core_seconds=sum(_SECONDS[kind] * units for level in levels for kind, units in level.work.items()),
        batches=len(batched.batches[-1]),
        main_bytes=PROCESS_BYTES + _BYTES["smallest area"] * smallest + int(sorting),
        batch_bytes=_batch_bytes(levels, held, most),
        release_bytes=int(sum(level.noise_bytes for level in levels) + 4 * rows + 20 * smallest + 10 * sums),
        scratch_bytes=int(scratch + 4 * sum(level.areas * level.numbers for level in levels[:-1])),
    )


def _batch_bytes(levels: Sequence["_Level"], held: Floats, records: float) -> list[int]:
    """If each batch of smallest areas has at most `held` of the `records`."""
    # A published table is the sum of the smallest areas', so it may have the rows that any level made.
    made = sum(level.dealt_rows for level in levels) if levels[0].design.dealt else math.inf
    sizes: list[int] = []
    for level in reversed(levels):
        batches = level.batched.batches[level.depth]
        if batches[0].children:
            held = np.add.reduceat(held, [batch.children.start for batch in batches])
        rows = np.minimum(np.minimum(held, records) + levels[0].invented, made)
        sizes += map(int, level.peak_bytes(rows))
    return sorted(sizes, reverse=True)


@dataclass(frozen=True)
class _Level:
    design: Design
    batched: BatchedGeography
    depth: int
    records: float
    variety: float

    @cached_property
    def areas(self) -> int:
        return len(self.batched.geography.levels[self.depth])

    @cached_property
    def family_sizes(self) -> Ints:
        """At the top, each area is a family of its own."""
        parents = self.batched.geography.levels[self.depth].parents
        return np.bincount(parents) if self.depth else np.ones(self.areas, np.int64)

    def entries(self, *draws: Draw) -> int:
        """Those that an area answers for these draws."""
        return sum(
            query.margin.size for draw in draws for query in self.design.budget.queries(draw, self.depth)
        )

    @cached_property
    def drawn(self) -> list[float]:
        """For each query, the entries that public zeros leave to be drawn in an average area."""
        batches, queries = self.batched.batches[self.depth], self.design.budget.levels[self.depth]
        sample = batches[:: math.ceil(len(batches) / _SAMPLED_BATCHES)]
        drawn = np.zeros(len(queries))
        for batch in sample:
            drawn += [
                mask.patterns.sum(axis=1)[mask.kinds].sum() if mask else len(batch) * query.margin.size
                for query, mask in zip(
                    queries, zeros.masks(self.design, self.batched.areas(batch)), strict=True
                )
            ]
        return [float(each) / sum(map(len, sample)) for each in drawn]

    @property
    def numbers(self) -> int:
        """Those of one area's estimate."""
        return self.design.core.schema.size + math.prod(self.design.symmetry.shape)

    @property
    def sums(self) -> int:
        """Those that are fitted in one area."""
        pipeline = self.design.pipeline
        published = (each for each in pipeline.sums.values() if self.depth <= each.depth(pipeline.levels))
        return sum(pipeline.cells.margin(each.by).size for each in published)

    @property
    def work(self) -> dict[str, float]:
        """The units of each kind of work."""
        pipeline, is_lowest = self.design.pipeline, self.depth == len(self.batched.batches) - 1
        parents, cells = len(self.family_sizes), self.design.core.schema.size
        fitted = _filled(self.records / parents, cells, self.variety) if self.depth else cells
        unknowns = self.areas * fitted
        fitting = (3 if cells > _CACHED_CELLS else 1) * (20 if pipeline.postprocess.solver == "cvxpy" else 1)
        dealt = self.records if self.design.dealt else 0
        by_row = is_lowest and not (pipeline.input and pipeline.input.count)
        return {
            "drawn value": self.areas * sum(self.drawn),
            "answer": self.areas * self.entries("measurements"),
            "area": self.areas,
            "row": self.areas * _filled(self.records / self.areas, pipeline.cells.size, self.variety),
            "record": self.records * (4 if pipeline.joined else 1) if by_row else 0,
            "family": parents * fitting,
            "parent's number": parents * self.numbers,
            "unknown": unknowns * fitting,
            "unknown's sweep": unknowns * fitting * self._sweeps,
            "dealt attribute": dealt * self._rounds * (len(pipeline.attributes) + 2),
            "sum": self.areas * self.sums,
        }

    @property
    def _sweeps(self) -> float:
        """How many sweeps least squares takes: more, as the most detailed query gets less of the budget."""
        queries, core = self.design.budget.levels[self.depth], self.design.core
        whole = sum(query.share for query in queries)
        detailed = sum(each.share for each in queries if core.restrict(each.margin).size == core.schema.size)
        sweeps = min(8 * math.sqrt(whole / detailed), 500) if detailed else 150
        return sweeps * ESTIMATORS[self.design.pipeline.postprocess.estimator].relative_work

    @property
    def _rounds(self) -> float:
        """How many rounds dealing takes. They grow as the noise falls, and at the top for few records."""
        error = min(self._errors, default=3) + 1e-9
        if (
            self.depth
        ):  # The steps of `Annealing.exchange`, each of which takes longer than a round at the top.
            steps = max(4 / error**2, min(len(self.design.informed(self.depth)) // 2, _FEWEST_ROUNDS), 1)
            return 1.4 * (1 + min(steps, 20))
        affordable = _TOP_RECORD_ROUNDS / (self.records / self.areas)
        return max(min(16 / error, 20), min(affordable, _MOST_TOP_ROUNDS), _FEWEST_ROUNDS)

    @cached_property
    def _errors(self) -> list[float]:
        """The standard error of each query's answers."""
        return [math.sqrt(variance_of(query.noise)) for query in self.design.budget.levels[self.depth]]

    @property
    def noise_bytes(self) -> float:
        queries = zip(self.drawn, self._errors, strict=True)
        bits = sum(16 + drawn * (4 + math.log2(1 + error**2) / 2) for drawn, error in queries)
        return self.areas * bits / 8

    @property
    def invented(self) -> float:
        """The records that noise may add to the level: a standard error in each entry of its best query."""
        queries = zip(self.design.budget.levels[self.depth], self._errors, strict=True)
        return self.areas * min((query.margin.size * error for query, error in queries), default=0)

    @property
    def dealt_rows(self) -> int:
        """The most that dealing adds to the level's tables, however many records they hold."""
        queries, families = (
            list(self.design.informed(self.depth).values()),
            Counter(self.family_sizes.tolist()),
        )
        return _ROWS_PER_BUNDLE * sum(count * capacity(size, queries) for size, count in families.items())

    def peak_bytes(self, most_rows: Floats) -> Floats:
        """For each batch, if its table has at most so many rows."""
        design, batches, cells = self.design, self.batched.batches[self.depth], self.design.core.schema.size
        areas = np.array([len(batch) for batch in batches], float)
        rows = np.minimum(most_rows, areas * design.pipeline.cells.size)
        family = np.minimum(areas, self.family_sizes.max())
        queries = list(design.informed(self.depth).values())
        entries = sum(margin.size for margin in queries)
        # A child is fitted on the cells that its parent fills, and the top level on all.
        unknowns = family * (np.minimum(rows, cells) if self.depth else cells)
        pooled = entries if design.dealt or design.rules.has_weighted_sums else 0
        # Above the smallest areas, each has an estimate of its own and one from its children.
        numbers = 2 * (self.numbers + pooled) if batches[0].children else cells + pooled
        fitting = _BYTES["number"] * areas * numbers + _BYTES["unknown"] * unknowns
        if design.dealt:
            fitting += _BYTES["dealt entry"] * family * entries
            # One shift's records are made while the last one's are still held.
            fitting += np.minimum(2 * SHIFT_BYTES, rows * record_bytes(design.core.margin, queries))
        if ESTIMATORS[design.pipeline.postprocess.estimator].has_prior:
            fitting += _BYTES["prior's entry"] * np.minimum(areas * entries, _PRIOR_ENTRIES)
        others = (
            _BYTES["answer"] * self.entries(*design.budget.draws(self.depth)),
            _BYTES["median's entry"] * self.entries("medians"),
            _BYTES["sum"] * self.sums,
        )
        step = np.maximum(fitting, areas * max(others))
        return np.asarray(_BYTES["cell"] * cells + _BYTES["row"] * rows + step)


def _filled(records: float, cells: int, variety: float) -> float:
    """The cells that so many records fill. In censuses it goes with their root, until cells are plenty."""
    return min(0.7 * variety * math.sqrt(records) * max(1, cells / 5000), (records + 1) / 2, cells)


def spare_addresses() -> float:
    """The bytes that a limit on each process's address space leaves for a batch."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    taken = psutil.Process().memory_info().vms + PROCESS_BYTES
    return math.inf if limit == resource.RLIM_INFINITY else limit - taken


def check_memory(costs: Costs, workers: int, addresses: float) -> None:
    """`addresses` are those that were spare before any cluster started its threads."""
    if (largest := costs.batch_bytes[0]) < _SMALL_BATCH_BYTES:
        return
    from distributed.system import memory_limit  # Slow to import; small jobs do without.

    if largest > addresses:
        raise UserError(
            f"the run may need {(largest - addresses) / 2**30:,.2f} GiB more memory than the "
            f"limit on address space (ulimit -v) allows. {MORE_MEMORY}"
        )
    if (needed := costs.memory_bytes(workers)) > (limit := memory_limit()):
        fewer = [count for count in range(1, workers) if costs.memory_bytes(count) <= limit]
        raise UserError(
            f"the run may need {needed / 2**30:,.1f} GiB of memory, but this machine or container has "
            f"{limit / 2**30:,.1f} GiB. {f'Give --workers {fewer[-1]}' if fewer else MORE_MEMORY}"
        )


def check_disk(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise UserError(
            f"{folder}: the run needs about {needed / 1e6:,.1f} MB of disk, but {free / 1e6:,.1f} MB is free"
        )
