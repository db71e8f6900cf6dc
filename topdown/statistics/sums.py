"""Sums of an amount, made to add up the hierarchy and to fit the published counts.

Each entry of a sum's margin is a problem of its own. Going up, an area's measurement is averaged with the
sum of its children's estimates. Going down, a parent's sum is shared among its children by least squares.

The noisy ones, in `sum_measurements/`, are of amounts less their query's centre. A file of `sums/` has a row
for each area, sum and entry that has published records: `area`, `sum`, a column for each attribute that some
sum is by, and `value`. A replicate has such a file of each sum's lowest level, and `sum-1.parquet` is the
first. Here a sum is a table `(areas, entries)` of whole units.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from scipy.sparse import csr_array

from topdown.common import limits
from topdown.common.arrays import Bools, Counts, Floats, Ints, run_starts
from topdown.common.errors import CheckError, UserError, unknown
from topdown.engine.driver import Driver, Pass
from topdown.engine.simulation import seeded_answers
from topdown.engine.storage import BatchStore
from topdown.geography.batches import Areas, Batch
from topdown.geography.tree import Geography
from topdown.pipeline.budget import amounts_of
from topdown.pipeline.crosstabs import Crosstab
from topdown.pipeline.design import Design
from topdown.pipeline.determined import Determined
from topdown.pipeline.draft import Draft
from topdown.pipeline.model import Pipeline
from topdown.pipeline.moments import variance_of
from topdown.pipeline.statistics import Sum
from topdown.pipeline.tables import Table
from topdown.postprocess.pooling import Pooled, pool
from topdown.publish.breakdown import Breakdown, example_cells
from topdown.publish.exports.notes import condition, spoken, title_of
from topdown.publish.figures import Block, Spilled, into_groups
from topdown.publish.groups import holders_of
from topdown.publish.questions import Publication
from topdown.publish.replicates.folder import Replicates, run_folder
from topdown.publish.replicates.margins import LEAST_PART_INFLATION, Replicated
from topdown.publish.replicates.steps import ReplicateStore
from topdown.publish.statistics import FigureColumn, StatisticFigures
from topdown.reading.fields import KeyProblem
from topdown.release.parts import Tables, difference, key_columns, positions_in, read_keys, read_part
from topdown.release.reader import Release
from topdown.statistics import CountsOf, Exported, StatisticKind

_ARRAYS = 8  # About so many arrays of a family's size are held while it is fitted.
_LEAST_VARIANCE = 1e-9  # At a huge budget a variance underflows to 0, which has no inverse.
_HALVINGS = 60  # Enough to narrow a bracket to the last bit of a float.


class Sums(StatisticKind[Sum]):
    """A sum is published at its lowest level and at every level above."""

    section = dict[str, Sum]
    subject = "sum"
    advice = "A mean's noise is about its sum's, divided by the number of records in it."

    def check_declared(self, pipeline: Draft) -> None:
        super().check_declared(pipeline)
        for name, each in self.declared(pipeline):
            if pipeline.sums[name] is not each:
                raise KeyProblem("another section sums an amount of this name", name)
        if pipeline.input and (pipeline.input.count or pipeline.input.wide):
            raise KeyProblem(
                "each amount is clipped, so sums need a row for each record and not a table of counts. A "
                "survey weight is a sum of its own, and not input.count"
            )

    def refuse_unfit(self, design: Design, geography: Geography, known: Determined | None) -> None:
        """A sum must not rest on invented counts, and must fit in memory."""
        pipeline, known = design.pipeline, known or Determined.of(design, geography)
        for name, each in self.declared(pipeline):
            depth = each.depth(pipeline.levels)
            support = known.support(each.by, each.where, pipeline.levels[depth])
            if not support.complete:
                raise UserError(
                    f"{self.draw}.{name}: a sum is fitted to the number of its records. {support.reason}. "
                    f"{support.remedy}"
                )
            most = limits.FAMILY // (_ARRAYS * pipeline.cells.margin(each.by).size)
            for level in geography.levels[1 : depth + 1]:
                if (children := np.bincount(level.parents).max()) > most:
                    raise UserError(
                        f"{self.draw}.{name}: one parent has {children:,} areas of {level.name}; with this "
                        f"margin the limit is {most:,}. Add a level in between, or sum by fewer attributes"
                    )

    def has_tables(self, design: Design, depth: int, version: int) -> bool:
        return bool(self._at(design.pipeline, depth))

    def fit(self, driver: Driver, release: Release) -> None:
        driver.run(Pass("Estimating the sums", self._estimate_sums, "light"))
        driver.run(Pass("Fitting the sums", self._split_sums, "downward"))

    def write(self, path: Path, store: BatchStore, areas: Areas, counts: Counts) -> None:
        names = self._at(store.design.pipeline, areas.batch.depth)
        pq.write_table(self._rows(store, areas, names), path, compression="zstd")

    def read(self, path: Path, design: Design, areas: Areas) -> Tables:
        declared = self._at(design.pipeline, areas.batch.depth)
        return _read_sums(path, areas.official[0], design.pipeline, declared)

    def check(self, release: Release, areas: Areas, children: Sequence[Tables]) -> Tables:
        """Every sum fits its count and is the sum of its children's."""
        pipeline, batch = release.pipeline, areas.batch
        if not self._at(pipeline, batch.depth):
            return {}
        self.check_draw(release, areas)
        level, (ids, official) = pipeline.levels[batch.depth], areas.official
        cells, sums = release.counts(areas), self.published(release, areas)
        for name, own in sums.items():
            each = pipeline.sums[name]
            counts = each.entries(pipeline.cells, cells).summed()
            if not (np.array_equal(own.areas, counts.areas) and np.array_equal(own.cells, counts.cells)):
                raise CheckError(f"sums of {level}: {name} should have a row for each entry with records")
            low, high = (counts.counts * end for end in each.ends)
            beyond = (own.counts < low) | (own.counts > high)
            faults = {"is not within its count times its ends": own.areas[beyond]}
            if batch.depth < each.depth(pipeline.levels):
                below = Counts.join([child[name] for child in children]).into(official)
                faults["is not the sum of its children's"] = difference(below, own).areas
            for fault, faulty in faults.items():
                if len(faulty):
                    raise CheckError(f"the sum {name} of {level} {ids[int(faulty[0])]} {fault}")
        return {name: own.into(areas.parents[run_starts(official)]) for name, own in sums.items()}

    def replicate(self, driver: Driver, release: Release, folder: Path) -> None:
        driver.run(Pass("Measuring the sums", self._measure_sums, "light"))
        driver.run(Pass("Fitting the sums", self._split_sums, "downward"))
        pipeline, batched = release.pipeline, release.batched
        for name, each in self.declared(pipeline):
            batches = map(batched.areas, batched.batches[each.depth(pipeline.levels)])
            rows = pa.concat_tables(self._rows(driver.store, areas, {name: each}) for areas in batches)
            pq.write_table(rows, _replica(folder, pipeline, name), compression="zstd")

    def exported(self, publication: Publication, counts: CountsOf) -> Iterator[Exported]:
        """Each is in the geographies that are made of the areas that have it."""
        for name, each in self.declared(publication.pipeline):
            title = title_of(f"Sum and mean of {spoken(name)}", each.by)
            table = Table(title=title, by=each.by, where=each.where, note=_about(name, each))
            figures = {where: SumFigures(counts(table, where), name) for where in publication.geographies}
            yield name, table, {where: own for where, own in figures.items() if own.reaches_all}

    def methods(self, pipeline: Pipeline) -> Iterator[str]:
        return (_about(name, each) for name, each in self.declared(pipeline))

    def _at(self, pipeline: Pipeline, depth: int) -> dict[str, Sum]:
        """The sums that are published at a level."""
        return {name: each for name, each in self.declared(pipeline) if depth <= each.depth(pipeline.levels)}

    def _estimate_sums(self, store: BatchStore, batch: Batch, answers: Ints | None = None) -> None:
        """Merge a batch's noisy sums with its children's. Counts come from below, as pieces have none."""
        pipeline, areas = store.design.pipeline, store.areas(batch)
        queries, noisy = self.queries(store.design, areas), {}
        if queries:
            answers = store.answers(self.draw, batch) if answers is None else answers
            parts = self.by_query(queries, answers)
            noisy = {query.name: (query, own) for query, own in zip(queries, parts, strict=True)}
        for name, each in self.declared(pipeline):
            work, lowest = _Work(store, name), each.depth(pipeline.levels)
            if batch.children:
                counts = Counts(*work.from_children("counts", batch))
            else:
                counts = each.entries(pipeline.cells, Counts(*store.work.load(f"tables-{batch.key}")))
            work.save("counts", batch, counts.into(areas.parents))
            if batch.depth > lowest:
                continue
            records = counts.dense(len(areas), pipeline.cells.margin(each.by).size)
            estimates = [Pooled(*work.from_children("families", batch))] if batch.depth < lowest else []
            if name in noisy:
                query, centred = noisy[name]
                assert query.amount
                variances = np.full((len(areas), 1), max(variance_of(query.noise), _LEAST_VARIANCE))
                # Each record was measured less the centre, which the published count puts back.
                estimates.append(Pooled(centred + float(query.amount.centre) * records, variances))
            estimate = pool(estimates) if len(estimates) > 1 else estimates[0]
            work.save("estimates", batch, [records, *estimate])
            work.save("families", batch, estimate.into(areas.families, areas.family_count))

    def _split_sums(self, store: BatchStore, batch: Batch) -> None:
        """Share each parent's fitted sums among a batch's areas, within what their counts allow."""
        for name, each in self._at(store.design.pipeline, batch.depth).items():
            work, areas, parents = _Work(store, name), store.areas(batch), None
            records, *estimate = work.load("estimates", batch.key)
            if batch.depth:
                _, above = work.load("fitted", batch.parent_key)
                parents = above[areas.parents[0] : areas.parents[-1] + 1]
            low, high = (records * end for end in each.ends)
            fitted = fit_sums(Pooled(*estimate), low, high, areas.families, parents)
            work.save("fitted", batch, [records, fitted])

    def _measure_sums(self, store: ReplicateStore, batch: Batch) -> None:
        """Draw and estimate a replicate's sums. Its truth is the release's, spread over any pieces."""
        design, areas, truth = store.design, store.areas(batch), store.original.truth(batch)
        pipeline, centred = design.pipeline, {}
        for name, each in self._at(pipeline, batch.depth).items():
            work, records = _Work(store, name), each.entries(pipeline.cells, truth).summed()
            if batch.depth < each.depth(pipeline.levels):
                sums = Counts(*work.from_children("truth", batch))
            else:
                official = self.read(store.original.published.path(self.fitted, batch), design, areas)[name]
                sums = spread_sums(official, records, areas.official[1], pipeline.cells.margin(each.by).size)
            work.save("truth", batch, sums.into(areas.parents))
            centres = records._replace(counts=amounts_of(pipeline)[name].centre * records.counts)
            centred[name] = difference(sums, centres)
        self._estimate_sums(
            store, batch, seeded_answers(design, areas, self.draw, store.seed, truth, centred)
        )

    def _rows(self, store: BatchStore, areas: Areas, declared: Mapping[str, Sum]) -> pa.Table:
        """The fitted sums of those entries of the official areas that have records."""
        (ids, official), tables = areas.official, []
        for name, each in declared.items():
            by_piece = _Work(store, name).load("fitted", areas.batch.key)
            records, fitted = (np.add.reduceat(own, run_starts(official)) for own in by_piece)
            rows, entries = np.nonzero(records)
            sums = Counts(rows, entries, fitted[rows, entries])
            columns = key_columns(ids, store.design.pipeline.cells.margin(each.by).axes, sums)
            columns |= {"sum": pa.repeat(name, len(sums.areas)), "value": each.values(sums.counts)}
            tables.append(pa.table(columns))
        return pa.concat_tables(tables, promote_options="permissive").select(_headings(declared))


class _Work:
    """One sum's scratch arrays. They go by its number, as a user's name may not suit a file."""

    def __init__(self, store: BatchStore, name: str) -> None:
        self._work = store.work
        self._prefix = f"sum{list(store.design.pipeline.sums).index(name)}"

    def save(self, what: str, batch: Batch, arrays: Sequence[Any]) -> None:
        self._work.save(f"{self._prefix}-{what}-{batch.key}", arrays)

    def load(self, what: str, key: str) -> Sequence[Any]:
        return self._work.load(f"{self._prefix}-{what}-{key}")

    def from_children(self, what: str, batch: Batch) -> list[Any]:
        parts = (self.load(what, key) for key in batch.child_keys)
        return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]


def fit_sums(estimate: Pooled, low: Ints, high: Ints, families: Ints, parents: Ints | None) -> Ints:
    """Whole sums `(areas, entries)` from `low` to `high`, as near to the estimate as their parents allow.

    Area `i` is a child of `parents[families[i]]`, which must lie between its children's summed bounds. The
    top level has no parents.
    """
    if parents is None:
        return np.rint(np.clip(estimate.means, low, high)).astype(np.int64).clip(low, high)
    fitted = _project(estimate, low, high, families, parents)
    # Rounding running totals moves each sum by less than 1, and keeps the family's total.
    floors = np.floor(fitted)
    carried = np.rint(np.cumsum(fitted - floors, axis=0))
    rounded = (floors + np.diff(carried, axis=0, prepend=0)).astype(np.int64).clip(low, high)
    return _settle(rounded, low, high, families, parents)


def spread_sums(sums: Counts, records: Counts, official: Ints, size: int) -> Counts:
    """Share the sums of `official` areas among their pieces, evenly by record. Both have `size` entries."""
    entries, firsts, rows = np.unique(
        official[records.areas] * size + records.cells, return_index=True, return_inverse=True
    )
    totals = np.zeros(len(entries), np.int64)
    totals[np.searchsorted(entries, sums.areas * size + sums.cells)] = sums.counts
    means, left = np.divmod(totals, np.bincount(rows, records.counts, len(entries)).astype(np.int64))
    shares = means[rows] * records.counts
    shares[firsts] += left
    return records._replace(counts=shares)


def _project(estimate: Pooled, low: Ints, high: Ints, families: Ints, parents: Ints) -> Floats:
    """The weighted least squares solution: each child moves by its variance times its family's multiplier.

    A family's total rises with the multiplier, so bisection finds it.
    """
    starts = run_starts(families)
    variance = estimate.variances
    least = np.minimum.reduceat((low - estimate.means) / variance, starts)
    most = np.maximum.reduceat((high - estimate.means) / variance, starts)
    for _ in range(_HALVINGS):
        middle = (least + most) / 2
        fitted: Floats = np.clip(estimate.means + variance * middle[families], low, high)
        short = np.add.reduceat(fitted, starts) < parents
        least, most = np.where(short, middle, least), np.where(short, most, middle)
    return fitted


def _settle(sums: Ints, low: Ints, high: Ints, families: Ints, parents: Ints) -> Ints:
    """Give what floating point has left over to the first children that have room, in exact integers."""
    starts = run_starts(families)
    left = (parents - np.add.reduceat(sums, starts))[families]
    room = np.where(left > 0, high - sums, sums - low)
    before = np.cumsum(room, axis=0) - room
    taken = np.clip(np.abs(left) - (before - before[starts][families]), 0, room)
    return np.asarray(sums + np.sign(left) * taken)


@dataclass(frozen=True, eq=False)
class SumFigures(StatisticFigures):
    """The sum called `amount`, and its mean. They are known for unions of the areas of its lowest level."""

    kinds = ("sum", "mean")

    @property
    def reason(self) -> str:
        if self.counts.reason or self.reaches_all:
            return self.counts.reason
        return f"Nothing measures the sum {self.amount} below the level {self._level}"

    @property
    def about(self) -> str:
        return _about(self.amount, self.source.release.pipeline.sums[self.amount])

    @property
    def reaches_all(self) -> bool:
        """Whether each of the table's areas is made of areas that have the sum."""
        _, whole = self._holders
        return bool(whole.all())

    def columns(self, headings: tuple[str, ...], among: str) -> list[FigureColumn]:
        return [
            FigureColumn((*headings, "sum"), f"The sum of {self.amount}{among}", "sum"),
            FigureColumn((*headings, "mean"), f"The mean of {self.amount}{among}, if there is any", "mean"),
        ]

    def figures(self, block: Block) -> dict[str, Replicated]:
        declared = self.source.release.pipeline.sums[self.amount]
        units, _ = self.counts.gather(self._stored, block.rows)
        sums = declared.values(units)
        means = sums / np.where(block.tallies > 0, block.tallies, np.nan)
        _, whole = self._holders
        determined = block.counts.determined & whole[block.rows, None]
        inflation = np.maximum(block.counts.inflation, LEAST_PART_INFLATION)
        return {
            "sum": Replicated(sums, determined, inflation, step=float(declared.unit)),
            "mean": Replicated(means, determined, inflation, widest=float(declared.high - declared.low)),
        }

    @property
    def _level(self) -> str:
        pipeline = self.source.release.pipeline
        return pipeline.levels[pipeline.sums[self.amount].depth(pipeline.levels)]

    @cached_property
    def _holders(self) -> tuple[csr_array, Bools]:
        _, larger = self.source.release.geography.areas_of(self._level)
        return holders_of(self.counts.tables.groups.members, larger)

    @cached_property
    def _stored(self) -> list[Spilled]:
        """Each entry of the sum is stored as one of its cells, so that it is read as counts are."""
        source, (holders, _) = self.source, self._holders
        schema, declared = source.release.pipeline.cells, source.release.pipeline.sums[self.amount]
        cells = example_cells(schema.margin(declared.by), schema.chosen(declared.where))

        def terms(run: int) -> Iterator[Counts]:
            if run and source.replicates:
                sums = replicated_sums(source.replicates, run, self.amount)
            else:
                sums = lowest_sums(source.release, self.amount)
            yield into_groups(sums._replace(cells=cells[sums.cells]), holders)

        return source.spilled(terms, source.runs)


def summed_records(pipeline: Pipeline, name: str, table: Breakdown) -> Breakdown:
    """The table, counting only the records that the sum does. It is refused if the sum cannot give it."""
    if name not in pipeline.sums:
        raise UserError(f"--mean: {unknown('sum', name, pipeline.sums)}")
    declared, where = pipeline.sums[name], dict(table.where)
    for axis, values in declared.where.items():
        where[axis] = tuple(each for each in values if str(each) in map(str, where.get(axis, values)))
    summed = Crosstab.of(table.schema, declared.by, declared.where)
    if not summed.covers(Crosstab.of(table.schema, table.by, where)):
        measured = f"by {', '.join(declared.by)}" if declared.by else "for whole areas"
        raise UserError(
            f"--mean: {name} was summed {measured} alone, so --by and --where cannot divide it further"
        )
    return Breakdown(table.schema, table.by, where)


def lowest_sums(release: Release, name: str) -> Counts:
    """One sum at its lowest level, with areas as positions among that level's official ones."""
    pipeline, parts = release.pipeline, []
    kind = next(own for own in pipeline.kinds if isinstance(own, Sums) and name in pipeline.section(own.draw))
    depth = pipeline.sums[name].depth(pipeline.levels)
    official = release.geography.official(depth)[1]
    for batch in release.batched.batches[depth]:
        sums = kind.published(release, release.batched.areas(batch))[name]
        parts.append(sums._replace(areas=sums.areas + official[batch.start]))
    return Counts.join(parts)


def replicated_sums(replicates: Replicates, run: int, name: str) -> Counts:
    """As `lowest_sums`, in one of the runs."""
    pipeline = replicates.release.pipeline
    path = replicates.checked(_replica(run_folder(replicates.folder, run), pipeline, name))
    ids, _ = replicates.release.geography.official(pipeline.sums[name].depth(pipeline.levels))
    return _read_sums(path, ids, pipeline, {name: pipeline.sums[name]})[name]


def _replica(folder: Path, pipeline: Pipeline, name: str) -> Path:
    return folder / f"sum-{list(pipeline.sums).index(name) + 1}.parquet"


def _read_sums(path: Path, ids: pa.Array, pipeline: Pipeline, declared: Mapping[str, Sum]) -> Tables:
    """Rows stay as they stand, those with a sum of 0 too."""
    table, sums = read_part(path), {}
    if table.column_names != _headings(declared):
        raise CheckError(f"{path}: the columns should be {', '.join(_headings(declared))}")
    positions_in(path, table, "sum", pa.array(list(declared)))
    for name, each in declared.items():
        rows = table.filter(pc.equal(table["sum"], name))
        areas, entries = read_keys(path, rows, ids, pipeline.cells.margin(each.by).axes)
        sums[name] = Counts(areas, entries, _units(path, rows["value"], each))
    return sums


def _headings(declared: Mapping[str, Sum]) -> list[str]:
    return ["area", "sum", *dict.fromkeys(name for each in declared.values() for name in each.by), "value"]


def _units(path: Path, column: pa.ChunkedArray, declared: Sum) -> Ints:
    values, unit = column.to_numpy(), declared.unit
    if pa.types.is_integer(column.type):
        units = values // unit.numerator
    else:
        units = np.rint(np.nan_to_num(values * unit.denominator / unit.numerator).clip(-(2.0**62), 2.0**62))
    if column.null_count or (declared.values(units.astype(np.int64)) != values).any():
        raise CheckError(f"{path}: a value is not a whole number of its sum's units")
    return np.asarray(units, np.int64)


def _about(name: str, declared: Sum) -> str:
    """Clipping is part of what a sum means."""
    low, high = (f"{float(end):,.15g}" for end in (declared.low, declared.high))
    among = f", and only records where {condition(declared.where)} are counted" if declared.where else ""
    return (
        f"Each amount of {spoken(name)} was clipped to between {low} and {high} before it was summed{among}. "
        "Sums and means have noise, and no margin of error covers what clipping took away. A mean is left "
        "empty where the release counts nobody."
    )
