"""An invented country in which one run of the measuring stage makes many trials of two neighbouring inputs.

Each trial has a small tree of its own. At every level it has a *target* area, a *sibling* of the target,
and a distant *origin*.

On the first input one person lives in the origin, in the first cell, and on the second in the target, in the
last cell. Under add-remove the first input lacks the person. In the local model nobody may move, so the
person changes cell within the target. Amounts lie beyond their ends, for the kernel to clip.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from topdown.common.arrays import Counts, Floats, Ints
from topdown.common.schedule import Scheduler
from topdown.engine.measuring import add_up, draw_all, partitions
from topdown.engine.stages import Stages, stage_geography
from topdown.engine.storage import Job
from topdown.geography.batches import Batch, BatchedGeography
from topdown.geography.tree import Geography, from_table
from topdown.inputs.households import read_joined
from topdown.pipeline.design import Design
from topdown.pipeline.model import Pipeline
from topdown.pipeline.statistics import KINDS
from topdown.privacy.curator import Curator, store_input
from topdown.privacy.measure import InputRows, answer
from topdown.privacy.proposal import Query
from topdown.privacy.store import Run
from topdown.reading.sources import Input, Joined
from topdown.release.manifest import public_pipeline, restore_pipeline
from topdown.release.statistics import stored

TARGET, SIBLING, ORIGIN = 0, 1, -1
"""Positions among a trial's areas of one level."""
INPUTS = 3
"""The trials come in three batches: of the first input, of the second, and of the first again."""
_CROWDING = 3
"""A household has this many times the cap, so that a join which keeps too many shows."""


class _Homes(NamedTuple):
    """A household in each of `areas`. What members share is at its `last` values, or else at its first."""

    areas: Ints
    last: bool
    newcomers: int = 0
    """Further members, whose own attributes are at their last values."""


def invent(pipeline: Pipeline, geography: Geography, areas: Ints) -> list[InputRows]:
    """`areas` numbers the smallest areas: `(inputs, trials, areas of a trial)`."""
    if pipeline.joined:
        return list(_joined(pipeline, pipeline.joined, geography, areas))
    last = np.full(areas.shape, -1)  # 1 for a person in the last cell, 0 in the first, and -1 for nobody.
    if pipeline.privacy.local:
        last[:] = 0
    elif pipeline.privacy.neighbours == "replace":
        last[::2, :, ORIGIN] = 0
    last[1, :, TARGET] = 1
    areas, last = areas[last >= 0], last[last >= 0]
    records = np.full(len(last), pipeline.privacy.records_per_person)
    amounts = {name: np.take(_beyond(*each.ends), last) for name, each in pipeline.sums.items()}
    return [InputRows(Counts(areas, last * (pipeline.cells.size - 1), records), amounts)]


def _joined(pipeline: Pipeline, joined: Joined, geography: Geography, areas: Ints) -> Iterator[InputRows]:
    """The person moves between two crowded households and changes all that their members share, or else a
    whole household moves. The records come through the real join."""
    values = {
        f"attribute {k}": (axis.values[0], axis.values[-1])
        for k, axis in enumerate(pipeline.cells.attributes)
    }
    headings = dict(zip(pipeline.attributes, values, strict=True))
    shared = [headings[name] for name in joined.shared]
    sums = {}
    for k, (name, each) in enumerate(pipeline.sums.items()):
        sums[name] = each.replacing(column=f"amount {k}")
        values[f"amount {k}"] = tuple(each.values(np.array(_beyond(*each.ends))))
        if name in joined.shared_sums:
            shared.append(f"amount {k}")

    def columns(last: bool, of_household: bool) -> dict[str, object]:
        return {name: pair[last] for name, pair in values.items() if (name in shared) == of_household}

    households, persons = [], []
    size = _CROWDING * (joined.max_persons or 1)
    for number, homes in enumerate(_homes(pipeline, areas) * pipeline.privacy.records_per_person):
        ids = geography.levels[-1].ids.take(homes.areas.ravel()).to_pandas()
        keys = f"home {number} in " + ids
        households.append(pd.DataFrame({"key": keys, "area": ids, **columns(homes.last, True)}))
        for members, last in (size, homes.last and not homes.newcomers), (homes.newcomers, True):
            persons.append(pd.DataFrame({"key": keys.repeat(members), **columns(last, False)}))
    homes_table, persons_table = pd.concat(households), pd.concat(persons)
    if joined.record == "household":
        files = {"path": homes_table, "members": {"path": persons_table, "key": "key"}}
    else:
        other = {"path": homes_table, "key": "key", "max_persons": joined.max_persons, "columns": shared}
        files = {"path": persons_table, "households": other}
    source = Input.model_validate({"area": "area", "columns": headings, **files})
    return read_joined(pipeline.replacing(input=source).with_sums(sums), geography)


def _homes(pipeline: Pipeline, areas: Ints) -> list[_Homes]:
    first, second = areas[::2], areas[1]
    if pipeline.privacy.protect == "household":
        at_target = [_Homes(second[..., TARGET], True)]
        at_origin = [_Homes(first[..., ORIGIN], False)]
    else:
        at_target = [_Homes(first[..., TARGET], False), _Homes(second[..., TARGET], True, newcomers=1)]
        at_origin = [_Homes(first[..., ORIGIN], True, newcomers=1), _Homes(second[..., ORIGIN], False)]
    return at_target + at_origin if pipeline.privacy.neighbours == "replace" else at_target


def _beyond(low: int, high: int) -> tuple[int, int]:
    return 2 * low - high, 2 * high - low


@dataclass(frozen=True, eq=False)
class Claimed:
    """One query at one level, and its true answers on the first two inputs: `(2, areas, entries)`."""

    level: str
    name: str
    query: Query
    truth: Floats


def probed(pipeline: Pipeline) -> Design:
    """The same schema, levels and budget. Rules are dropped, as they are outside the guarantee."""
    sums = {name: each.replacing(where={}) for name, each in pipeline.sums.items()}
    public = public_pipeline(pipeline.with_sums(sums))
    sections = ("attributes", "recodes", "queries", "privacy", *KINDS, "joined")
    kept: dict[str, Any] = {key: public[key] for key in sections if key in public}
    levels = [{"name": level, "column": level} for level in pipeline.geography.levels]
    areas: dict[str, Any] = {"area": pipeline.levels[-1], "levels": levels}
    areas["overlays"] = pipeline.geography.overlays
    areas["cuts"] = [each for each in pipeline.geography.cuts if each.further]
    return Design.of(restore_pipeline({**kept, "geography": areas}))


def values_per_trial(design: Design) -> int:
    depths = range(len(design.budget.levels))
    sizes = (sum(query.margin.size for query in design.budget.at(depth)) for depth in depths)
    return INPUTS * sum(_areas(depth) * (size + 8) for depth, size in enumerate(sizes))


class Probe:
    def __init__(self, design: Design, trials: int) -> None:
        self.design = design
        self.trials = trials
        self._batched = _country(design.pipeline.levels, trials)
        geography = self._batched.geography
        areas = np.arange(len(geography.levels[-1])).reshape(INPUTS, trials, -1)
        self._rows = invent(design.pipeline, geography, areas)
        titles = {kind.draw: f"{kind.singular} of " for kind in design.pipeline.kinds}
        self.queries = [
            Claimed(level, titles.get(draw, "") + query.name, query, self._truth(depth, query))
            for depth, level in enumerate(design.pipeline.levels)
            for draw in design.budget.draws(depth)
            for query in design.budget.queries(draw, depth)
        ]
        """In the order of `measure`."""

    def measure(self) -> list[Ints]:
        """Run the measuring stage with fresh keys. For each query: `(inputs, trials, areas, entries)`."""
        with TemporaryDirectory(prefix="topdown-audit-") as name:
            pipeline = json.dumps(public_pipeline(self.design.pipeline))
            run = Run(b"audit", Path(name) / "release")
            run.receipts.mkdir(parents=True)
            job, folder = Job(run.out, run.folder, pipeline), run.folder / "confidential"
            stages, budget = Stages(job, self._batched, Scheduler()), self.design.budget
            store_input(folder, budget, self._rows)
            curator = Curator.open(folder, budget, partitions(self._batched))
            stage_geography(job, self._batched)
            stages.prepare()
            add_up(stages, curator, "the audit's invented input")
            draw_all(stages, curator.charge(None, run, seed=None))
            tables = []
            for depth, batches in enumerate(self._batched.batches):
                for each in zip(*(self._read(job, batch) for batch in batches), strict=True):
                    tables.append(np.stack(each).reshape(INPUTS, self.trials, _areas(depth), -1))
            return tables

    def _read(self, job: Job, batch: Batch) -> list[Ints]:
        tables = []
        for draw, each in stored(self.design.pipeline).items():
            if queries := self.design.budget.queries(draw, batch.depth):
                tables += each.by_query(queries, job.answers(draw, batch).astype(np.int64))
        return tables

    def _truth(self, depth: int, query: Query) -> Floats:
        """Averaged over the trials, since whom a cap leaves out differs between them."""
        tables = (rows.weighted(query.amount) if query.amount else rows.counts for rows in self._rows)
        ancestors, areas = self._batched.geography.ancestors(depth), _areas(depth)
        places = ancestors // (self.trials * areas) * areas + ancestors % areas
        totals = answer((table.into(places) for table in tables), INPUTS * areas, query.margin)
        return totals.reshape(INPUTS, areas, -1)[:2] / self.trials


def _country(levels: list[str], trials: int) -> BatchedGeography:
    """Smallest area k of a trial leaves the target's line k levels from the bottom."""
    leaves = _areas(len(levels) - 1)
    rows = np.arange(INPUTS * trials * leaves)
    k = rows % leaves
    ids = {
        level: pa.array(np.where(k < len(levels) - depth, rows - k, rows)).cast(pa.string())
        for depth, level in enumerate(levels)
    }
    starts = [[n * trials * _areas(depth) for n in range(INPUTS)] for depth in range(len(levels))]
    return BatchedGeography(from_table(pa.table(ids), levels), starts, [])


def _areas(depth: int) -> int:
    """How many areas a trial has at this depth."""
    return depth + 3
