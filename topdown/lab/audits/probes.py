"""An invented country in which one run of the measuring stage makes many trials of two neighbouring inputs.

Each trial has a small tree of its own. At every level it has a *target* area, a *sibling* of the target,
and a distant *origin*. `neighbours` puts the records there.
"""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa

from topdown.common.arrays import Floats, Ints
from topdown.common.schedule import Scheduler
from topdown.engine.job import Job
from topdown.engine.measuring import add_up, draw_all, partitions
from topdown.engine.stages import Stages, stage_geography
from topdown.geography.batches import Batch, BatchedGeography
from topdown.geography.tree import from_table
from topdown.lab.audits.neighbours import INPUTS, invent
from topdown.pipeline.design import Design
from topdown.pipeline.model import Pipeline
from topdown.pipeline.rules import split_columns
from topdown.privacy.curator import Curator, store_input
from topdown.privacy.ledger import Run
from topdown.privacy.measure import Rows, answer
from topdown.privacy.proposal import DRAWS, Query
from topdown.release.manifest import public_pipeline, restore_pipeline
from topdown.release.measurements import read_measurements
from topdown.release.medians import read_medians
from topdown.release.parts import read_answers

_TITLES = {"measurements": "", "medians": "median of ", "sums": "sum of "}


@dataclass(frozen=True, eq=False)
class Claimed:
    """One query at one level, and its true answers on the first two inputs: `(2, areas, entries)`."""

    level: str
    name: str
    query: Query
    truth: Floats


def probed(pipeline: Pipeline) -> Design:
    """The same schema, levels and budget. Rules are dropped, as they are outside the guarantee."""
    public = public_pipeline(pipeline)
    sections = ("attributes", "recodes", "queries", "privacy", "medians", "joined")
    kept: dict[str, Any] = {key: public[key] for key in sections if key in public}
    if "sums" in public:
        kept["sums"] = {name: each | {"where": {}} for name, each in public["sums"].items()}
    levels = [{"name": level, "column": level} for level in pipeline.levels]
    return Design.of(restore_pipeline({**kept, "geography": {"area": pipeline.levels[-1], "levels": levels}}))


def values_per_trial(design: Design) -> int:
    depths = range(len(design.budget.levels))
    sizes = (sum(query.margin.size for query in design.budget.at(depth)) for depth in depths)
    return INPUTS * sum(_areas(depth) * (size + 8) for depth, size in enumerate(sizes))


@dataclass(frozen=True, eq=False)
class Probe:
    design: Design
    trials: int

    @cached_property
    def queries(self) -> list[Claimed]:
        """In the order of `measure`."""
        return [
            Claimed(level, _TITLES[draw] + query.name, query, self._truth(depth, query))
            for depth, level in enumerate(self.design.pipeline.levels)
            for draw in DRAWS
            for query in self.design.budget.queries(draw, depth)
        ]

    def measure(self) -> list[Ints]:
        """Run the measuring stage with fresh keys. For each query: `(inputs, trials, areas, entries)`."""
        with TemporaryDirectory(prefix="topdown-audit-") as name:
            pipeline = json.dumps(public_pipeline(self.design.pipeline))
            job, folder = Job(Path(name) / "release", Path(name), pipeline), Path(name) / "confidential"
            stages, budget = Stages(job, self._batched, Scheduler()), self.design.budget
            store_input(folder, budget, self._rows, salt="")
            curator = Curator.open(folder, budget, partitions(self._batched))
            stage_geography(job, self._batched)
            stages.prepare()
            add_up(stages, curator, "the audit's invented input")
            draw_all(stages, curator.charge(None, Run("audit", "audit"), job.receipts, seed=None))
            tables = []
            for depth, batches in enumerate(self._batched.batches):
                for each in zip(*(self._read(job, batch) for batch in batches), strict=True):
                    tables.append(np.stack(each).reshape(INPUTS, self.trials, _areas(depth), -1))
            return tables

    def _read(self, job: Job, batch: Batch) -> list[Ints]:
        tables = []
        for draw in DRAWS:
            queries, path = self.design.budget.queries(draw, batch.depth), job.published.path(draw, batch)
            sizes = [query.margin.size for query in queries]
            if queries and draw == "medians":
                tables += read_medians(path, self._batched.areas(batch).ids, queries)
            elif queries:
                read = read_measurements if draw == "measurements" else read_answers
                tables += split_columns(read(path, len(batch)), sizes)
        return tables

    def _truth(self, depth: int, query: Query) -> Floats:
        """Averaged over the trials, since whom a cap leaves out differs between them."""
        tables = (rows.weighted(query.amount) if query.amount else rows.counts for rows in self._rows)
        ancestors, areas = self._batched.geography.ancestors(depth), _areas(depth)
        places = ancestors // (self.trials * areas) * areas + ancestors % areas
        totals = answer((table.into(places) for table in tables), INPUTS * areas, query.margin)
        return totals.reshape(INPUTS, areas, -1)[:2] / self.trials

    @cached_property
    def _batched(self) -> BatchedGeography:
        """Smallest area k of a trial leaves the target's line k levels from the bottom."""
        levels = self.design.pipeline.levels
        leaves = _areas(len(levels) - 1)
        rows = np.arange(INPUTS * self.trials * leaves)
        k = rows % leaves
        ids = {
            level: pa.array(np.where(k < len(levels) - depth, rows - k, rows)).cast(pa.string())
            for depth, level in enumerate(levels)
        }
        starts = [[n * self.trials * _areas(depth) for n in range(INPUTS)] for depth in range(len(levels))]
        return BatchedGeography(from_table(pa.table(ids), levels, aligned=False), starts, [])

    @cached_property
    def _rows(self) -> list[Rows]:
        geography = self._batched.geography
        areas = np.arange(len(geography.levels[-1])).reshape(INPUTS, self.trials, -1)
        return invent(self.design.pipeline, geography, areas)


def _areas(depth: int) -> int:
    """How many areas a trial has at this depth."""
    return depth + 3
