"""An invented country in which one run of the measuring stage makes many trials of two neighbouring inputs.

Each trial has a small tree of its own. At every level it has a *target* area, a *sibling* of the target,
and a distant *origin*. On the first input, one person lives in the origin, in the first cell, and on the
second in the target, in the last cell. Under add-remove the first input lacks the person. In the local
model nobody may move, so the person changes cell within the target.
"""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa

from topdown.common.arrays import Counts, Ints
from topdown.common.schedule import Scheduler
from topdown.engine.job import Job
from topdown.engine.measuring import add_up, draw_all, partitions
from topdown.engine.stages import Stages, stage_geography
from topdown.geography.batches import Batch, BatchedGeography
from topdown.geography.tree import from_table
from topdown.pipeline.design import Design
from topdown.pipeline.model import Pipeline
from topdown.pipeline.rules import split_columns
from topdown.privacy.curator import Curator, store_input
from topdown.privacy.ledger import Run
from topdown.privacy.proposal import Query
from topdown.release.manifest import public_pipeline, restore_pipeline
from topdown.release.measurements import read_measurements
from topdown.release.medians import read_medians

TARGET, SIBLING, ORIGIN = 0, 1, -1
"""Positions among a trial's areas of one level."""
INPUTS = 3
"""Each level has three batches: trials of the first input, of the second, and of the first again."""


@dataclass(frozen=True, eq=False)
class Part:
    """One mechanism of a release: a query at a level, or a level's medians."""

    level: str
    name: str
    query: Query


def probed(pipeline: Pipeline) -> Design:
    """The same schema, levels and budget. Rules are dropped, as they are outside the guarantee."""
    public = public_pipeline(pipeline)
    kept: dict[str, Any] = {
        key: public[key]
        for key in ("attributes", "recodes", "queries", "privacy", "medians")
        if key in public
    }
    levels = [{"name": level, "column": level} for level in pipeline.levels]
    return Design.of(restore_pipeline({**kept, "geography": {"area": pipeline.levels[-1], "levels": levels}}))


def values_per_trial(design: Design) -> int:
    sizes = (sum(query.margin.size for query in queries) for queries in design.budget.levels)
    return INPUTS * sum(_areas(depth) * (size + 8) for depth, size in enumerate(sizes))


@dataclass(frozen=True, eq=False)
class Probe:
    design: Design
    trials: int

    @cached_property
    def parts(self) -> list[Part]:
        """In the order of `measure`."""
        budget, parts = self.design.budget, []
        for level, queries, medians in zip(
            self.design.pipeline.levels, budget.levels, budget.medians, strict=True
        ):
            parts += [Part(level, query.name, query) for query in queries]
            parts += [Part(level, f"median of {query.name}", query) for query in medians]
        return parts

    def measure(self) -> list[Ints]:
        """Run the measuring stage with fresh keys. For each part: `(inputs, trials, areas, entries)`."""
        with TemporaryDirectory(prefix="topdown-audit-") as name:
            pipeline = json.dumps(public_pipeline(self.design.pipeline))
            job, folder = Job(Path(name) / "release", Path(name), pipeline), Path(name) / "confidential"
            stages, budget = Stages(job, self._batched, Scheduler()), self.design.budget
            store_input(folder, budget, [self._records()], salt="")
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
        budget = self.design.budget
        sizes = [query.margin.size for query in budget.levels[batch.depth]]
        answers = read_measurements(job.published.path("measurements", batch), len(batch))
        tables = split_columns(answers, sizes)
        if medians := budget.medians[batch.depth]:
            ids = self._batched.areas(batch).ids
            tables += read_medians(job.published.path("medians", batch), ids, medians)
        return tables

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

    def _records(self) -> Counts:
        pipeline = self.design.pipeline
        cells = np.full((INPUTS, self.trials, _areas(len(pipeline.levels) - 1)), -1)
        if pipeline.privacy.local:
            cells[:] = 0
        elif pipeline.privacy.neighbours == "replace":
            cells[::2, :, ORIGIN] = 0
        cells[1, :, TARGET] = pipeline.cells.size - 1
        areas = np.flatnonzero(cells >= 0)
        return Counts(areas, cells.ravel()[areas], np.full(len(areas), pipeline.privacy.records_per_person))


def _areas(depth: int) -> int:
    """How many areas a trial has at this depth."""
    return depth + 3
