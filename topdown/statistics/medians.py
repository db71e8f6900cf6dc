"""Medians. Each is drawn by the exponential mechanism, and stands unless its count shows it to be chance.

Those drawn are in `median_measurements/`, and those to publish in `medians/`. A file has a row for each
official area, median and group: `area`, `of`, a column for each attribute that makes groups, and `median` as
text. To publish, a median that says nothing is null, and a `note` says why. Here a median is
`(areas, groups)`, of positions among its attribute's values.

Before format version 3 there was only the draw, and a lone median had only `area` and `median`, not as text.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import ValidatorFunctionWrapHandler, WrapValidator

from topdown.common import limits
from topdown.common.arrays import Bools, Counts, Floats, Ints
from topdown.common.errors import CheckError
from topdown.common.margins import Axis
from topdown.common.schema import Schema
from topdown.common.terminal import listed
from topdown.engine.driver import Driver
from topdown.engine.storage import BatchStore
from topdown.geography.batches import Areas
from topdown.pipeline.design import Design
from topdown.pipeline.draft import Draft
from topdown.pipeline.model import Pipeline
from topdown.pipeline.statistics import Statistic, WithStatistics
from topdown.pipeline.tables import Table
from topdown.privacy import mechanisms
from topdown.privacy.proposal import Budget, Query
from topdown.publish.breakdown import example_cells
from topdown.publish.exports.notes import spoken, title_of
from topdown.publish.figures import Block, Spilled
from topdown.publish.questions import Publication
from topdown.publish.replicates.margins import Replicated
from topdown.publish.statistics import FigureColumn, StatisticFigures
from topdown.reading.fields import KeyProblem, at
from topdown.release.determination import determined
from topdown.release.parts import FITTED_MEDIANS_SINCE, Encoding, Tables, key_columns, read_part
from topdown.release.reader import Release
from topdown.statistics import CountsOf, Exported, StatisticKind

TOO_FEW, UNDETERMINED = -1, -2
"""What stands for the position of a median that is left null."""
NOTES = {
    TOO_FEW: "Left empty: the release counts nobody there, or too few for a median to be more than chance",
    UNDETERMINED: "Left empty: the release does not determine how many are there, so there may be nobody",
}
_REASONS, _NOTES = pa.array(list(NOTES)), pa.array(list(NOTES.values()))
_ABOUT = "Medians are drawn at random near the true ones, and may disagree with the counts."
_LEAST_LOG_ODDS = 2
"""With lower odds of the true median against the farthest value, a draw is nearly uniform."""


class DeclaredMedian(Statistic):
    """The median of an attribute or a recode. To have one for each of many groups costs no more."""

    output_columns = ("of", "median")

    attribute: str

    @property
    def axes(self) -> list[str]:
        return [*self.by, self.attribute]

    @property
    def name(self) -> str:
        return f"{self.attribute} by {', '.join(self.by)}" if self.by else self.attribute

    def records_name(self, name: str) -> str:
        return f"median_{self.attribute}"

    def check(self, schema: Schema, levels: Sequence[str]) -> None:
        with at("attribute"):
            schema.axis(self.attribute)
        super().check(schema, levels)
        if (size := schema.margin(self.axes).size) > limits.ENTRIES:
            raise KeyProblem(f"its groups times its values are {size:,}; the limit is {limits.ENTRIES:,}")


def _one_or_many(given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    return validate(given) if isinstance(given, list | tuple) else (DeclaredMedian.model_validate(given),)


class Medians(StatisticKind[DeclaredMedian]):
    section = Annotated[tuple[DeclaredMedian, ...], WrapValidator(_one_or_many)]
    subject = "attribute"

    def declared(self, pipeline: WithStatistics) -> list[tuple[str, DeclaredMedian]]:
        """Two may have one name, at different levels."""
        return [(each.name, each) for each in pipeline.section(self.draw)]

    def check_declared(self, pipeline: Draft) -> None:
        medians, asked = self.declared(pipeline), set()
        for number, (name, median) in enumerate(medians):
            with at(number) if len(medians) > 1 else at():
                median.check(pipeline.cells, pipeline.levels)
                for level in median.levels:
                    if (question := (median.attribute, frozenset(median.by), level)) in asked:
                        raise KeyProblem(f"the median of {name} in each {level} is asked for twice")
                    asked.add(question)

    def propose(self, pipeline: Pipeline, budget: Budget, level: str, name: str, each: Statistic) -> Query:
        """Its exponential mechanism spends its share, or a trace less."""
        margin, part = pipeline.cells.margin(each.axes), each.level_share * budget.whole
        epsilon = part if budget.pure else _root_below(8 * part)  # Its bounded range makes it ε²/8-zCDP.
        noise = mechanisms.Median(epsilon / budget.contribution.sensitivity(margin).l1, margin.shape[-1])
        return Query(name, margin, each.level_share, noise)

    def planned(self, name: str, each: DeclaredMedian, query: Query) -> dict[str, Any]:
        return {"attribute": each.attribute}

    def width(self, query: Query) -> int:
        return _groups(query)

    def encoding(self, design: Design, areas: Areas, version: int) -> Encoding:
        """Medians are of official areas, as those of pieces could not be put together."""
        return Encoding(partial(self._layout(design, areas).encode, version), groups=areas.official[1])

    def read_draw(self, path: Path, design: Design, areas: Areas) -> Ints:
        return np.hstack(self._layout(design, areas).read(path, noted=False))

    def has_tables(self, design: Design, depth: int, version: int) -> bool:
        return version >= FITTED_MEDIANS_SINCE and bool(design.budget.queries(self.draw, depth))

    def fit(self, driver: Driver, release: Release) -> None:
        """Tell each batch which of its groups have counts that are no guess. That takes all the geography."""
        known = determined(release)
        for depth, level in enumerate(release.pipeline.levels):
            if not (queries := release.design.budget.queries(self.draw, depth)):
                continue
            groups = ([axis.name for axis in query.margin.axes[:-1]] for query in queries)
            supports = [known.support(by, None, level) for by in groups]
            official = release.geography.official(depth)[1]
            for batch in release.batched.batches[depth]:
                rows = slice(official[batch.start], official[batch.stop - 1] + 1)
                marks = [np.ones(1, bool) if each.complete else each.figures(rows) for each in supports]
                driver.store.work.save(f"median-determined-{batch.key}", marks)

    def write(self, path: Path, store: BatchStore, areas: Areas, counts: Counts) -> None:
        layout = self._layout(store.design, areas)
        drawn = self.by_query(layout.queries, store.answers(self.draw, areas.batch))
        marks = store.work.load(f"median-determined-{areas.batch.key}")
        positions = [_to_publish(counts, *each) for each in zip(layout.queries, drawn, marks, strict=True)]
        notes = _NOTES.take(pc.index_in(np.concatenate(positions, axis=None), _REASONS))
        pq.write_table(layout.rows(positions).append_column(layout.note, notes), path, compression="zstd")

    def read(self, path: Path, design: Design, areas: Areas) -> Tables:
        layout = self._layout(design, areas)
        medians = zip(layout.queries, layout.read(path, noted=True), strict=True)
        return {query.name: _every_entry(positions) for query, positions in medians}

    def check(self, release: Release, areas: Areas, children: Sequence[Tables]) -> Tables:
        """Each published median is the drawn one, unless it is of too few. Medians do not add up.

        A later version may find more or less to be determined, so that reason is taken on trust.
        """
        drawn = self.drawn(release, areas)
        if self.has_tables(release.design, areas.batch.depth, release.format_version):
            path, layout = release.part(self.fitted, areas.batch), self._layout(release.design, areas)
            counts = release.counts(areas)
            for query, own, shown in zip(layout.queries, drawn, layout.read(path, noted=True), strict=True):
                if (shown != _to_publish(counts, query, own, shown != UNDETERMINED)).any():
                    problem = f"a median of {query.name} does not follow from its draw and count"
                    raise CheckError(f"{path}: {problem}")
        return {}

    def exported(self, publication: Publication, counts: CountsOf) -> Iterator[Exported]:
        """Each is in the words of the first table that labels its values, if any does."""
        pipeline, budget = publication.pipeline, publication.release.design.budget
        labels: dict[str, dict[str, str]] = {}
        for table in publication.tables.values():
            labels = table.labels | labels
        medians = dict(self.declared(pipeline))
        for name, each in medians.items():
            title = title_of(f"Median {spoken(each.attribute)}", each.by)
            table = Table(title=title, by=each.by, labels=labels, totals=False, note=_ABOUT)
            figures: dict[str, StatisticFigures] = {
                level: MedianFigures(counts(table, level), each.attribute, self, depth, query)
                for depth, level in enumerate(pipeline.levels)
                for query in budget.queries(self.draw, depth)
                if query.name == name
            }
            yield "medians" if len(medians) == 1 else f"median {name}", table, figures

    def methods(self, pipeline: Pipeline) -> Iterator[str]:
        yield (
            f"The medians of {spoken(listed(dict(self.declared(pipeline))))} were drawn at random, favouring "
            "values near the true median. They do not come from the published counts and may disagree with "
            "them. Where the release counts nobody, or too few for a median to be more than chance, it is "
            "left empty."
        )

    def _layout(self, design: Design, areas: Areas) -> "_Layout":
        return _Layout(areas.official[0], self.queries(design, areas))


class _Layout:
    """The rows of a batch's files. `keys` are the columns that say which median a row holds."""

    def __init__(self, ids: pa.Array, queries: Sequence[Query]) -> None:
        self.ids, self.queries, tables = ids, queries, []
        for query in queries:
            *by, of = query.margin.axes
            table = pa.table(key_columns(ids, by, _every_entry(np.zeros((len(ids), _groups(query)), int))))
            tables.append(table.add_column(1, "of", pa.repeat(of.name, len(table))))
        self.keys = pa.concat_tables(tables, promote_options="default")
        self.is_lone = len(queries) == 1 and len(queries[0].margin.axes) == 1
        self.note = "note"
        while self.note in self.keys.column_names:  # An attribute may have that name.
            self.note += "_"

    def rows(self, positions: Sequence[Ints]) -> pa.Table:
        texts = [
            _values(query).cast(pa.string()).take(pa.array(own.ravel(), mask=own.ravel() < 0))
            for query, own in zip(self.queries, positions, strict=True)
        ]
        return self.keys.append_column("median", pa.concat_arrays(texts))

    def encode(self, version: int, positions: Sequence[Ints]) -> bytes:
        table, sink = self.rows(positions), pa.BufferOutputStream()
        if version < FITTED_MEDIANS_SINCE and self.is_lone:  # The run's other parts may be so already.
            medians = _values(self.queries[0]).take(positions[0].ravel())
            table = pa.table({"area": table["area"], "median": medians})
        pq.write_table(table, sink, compression="zstd")
        return bytes(sink.getvalue().to_pybytes())

    def read(self, path: Path, noted: bool) -> list[Ints]:
        """Each query's medians. One must be null if it has a note, and only then."""
        table = read_part(path)
        is_old = self.is_lone and not noted and "of" not in table.column_names
        keys = self.keys.drop_columns("of") if is_old else self.keys
        names, others = keys.column_names, ["median", self.note] if noted else ["median"]
        if table.column_names != names + others or not table.select(names).cast(keys.schema).equals(keys):
            raise CheckError(f"{path} does not give each of its areas one median")
        notes = table[self.note] if noted else pa.nulls(len(table), pa.string())
        reasons, found, start = _REASONS.take(pc.index_in(notes, _NOTES)), [], 0
        for query in self.queries:
            rows = slice(start, start + len(self.ids) * _groups(query))
            texts = table["median"][rows].cast(pa.string())
            positions = pc.coalesce(reasons[rows], pc.index_in(texts, _values(query).cast(pa.string())))
            if positions.null_count:
                raise CheckError(f"{path}: a median is not a value of {query.margin.axes[-1].name}")
            if texts.null_count + reasons[rows].null_count != len(texts):
                raise CheckError(f"{path}: a median is given where its note says that it is left empty")
            found.append(np.array(positions, np.int64).reshape(len(self.ids), -1))
            start = rows.stop
        return found


@dataclass(frozen=True, eq=False)
class MedianFigures(StatisticFigures):
    """The median that `query` drew at `depth`, as a position among its attribute's values."""

    kind: Medians
    depth: int
    query: Query
    kinds = ("median",)
    fitted = False
    why_empty = NOTES[TOO_FEW]

    @property
    def axis(self) -> Axis:
        return self.query.margin.axes[-1]

    @property
    def reason(self) -> str:
        return f"{self.counts.reason}, so a group may have nobody" if self.counts.reason else ""

    def columns(self, headings: tuple[str, ...], among: str) -> list[FigureColumn]:
        meaning = f"The middle value of {self.amount}{among}, in the order in which its values are listed"
        group = headings if self.query.margin.axes[:-1] else ()
        return [FigureColumn((f"Median {self.amount}", *group), meaning, "number")]

    def figures(self, block: Block) -> dict[str, Replicated]:
        known = self.counts.determined(block.rows)
        ranks, _ = self.counts.gather(self._stored, block.rows)
        positions = np.where(known & _too_few(self.query, block.tallies[0]), np.nan, ranks - 1)
        return {"median": Replicated(positions, known)}

    @cached_property
    def _stored(self) -> list[Spilled]:
        """Each median is stored as a count of its group: its position, from 1."""
        release = self.source.release
        cells = example_cells(release.pipeline.cells.margin(self.counts.parts[-1].by))
        number = release.design.budget.queries(self.kind.draw, self.depth).index(self.query)

        def terms(run: int) -> Iterator[Counts]:
            start, rows = 0, np.argsort(release.geography.declared_order(release.pipeline.levels[self.depth]))
            for batch in release.batched.batches[self.depth]:
                positions = self.kind.drawn(release, release.batched.areas(batch))[number]
                areas, groups, ranks = _every_entry(positions + 1)
                yield Counts(rows[start + areas], cells[groups], ranks)
                start += len(positions)

        return self.source.spilled(terms, range(1))


def _too_few(query: Query, records: Ints | Floats) -> Bools:
    """Which medians say nothing, given the published numbers of their records.

    Every group gets a median, or the draw would show who is there. So the published counts must tell which
    are of nobody. Noise may put a few records in an empty group, but so few would not move the draw
    either: the values' scores differ by about half the records.
    """
    return np.asarray(records / 2 * float(query.noise.parameter) < _LEAST_LOG_ODDS)


def _to_publish(counts: Counts, query: Query, drawn: Ints, known: Bools) -> Ints:
    """`counts` are the areas' published tables, and `known` says for which groups they are no guess."""
    groups = query.margin.entries(counts.cells) // query.margin.shape[-1]
    records = counts._replace(cells=groups).dense(*drawn.shape)
    return np.where(known, np.where(_too_few(query, records), TOO_FEW, drawn), UNDETERMINED)


def _root_below(square: Fraction) -> Fraction:
    """The square root, exact if it is a fraction, and otherwise less by under a part in 10^12."""
    scale = square.denominator * 10**12
    return Fraction(math.isqrt(int(square * scale**2)), scale)


def _values(query: Query) -> pa.Array:
    return pa.array(query.margin.axes[-1].values)


def _groups(query: Query) -> int:
    return math.prod(query.margin.shape[:-1])


def _every_entry(positions: Ints) -> Counts:
    areas, groups = np.indices(positions.shape).reshape(2, -1)
    return Counts(areas, groups, positions.ravel())
