"""New questions for a finished release: other recodes, labels, tables, overlays and lists of areas."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, model_validator

from topdown.common.arrays import Ints
from topdown.common.errors import UserError
from topdown.geography.tree import Geography
from topdown.inputs.geography import read_geography
from topdown.pipeline.attributes import Recode
from topdown.pipeline.document import Document
from topdown.pipeline.households import narrowed, within_the_cap
from topdown.pipeline.model import PathName, Pipeline, PipelineSource, open_document
from topdown.pipeline.statistics import KINDS
from topdown.pipeline.tables import Table
from topdown.postprocess.groups import tally
from topdown.publish.breakdown import Breakdown
from topdown.publish.groups import Groups
from topdown.reading.chunks import read_headings, table_name
from topdown.reading.columns import Column
from topdown.reading.fields import Section, Where, at
from topdown.reading.formats.text import fold
from topdown.reading.ids import AreaIndex, larger_ids, read_whole
from topdown.reading.sources import GeographySource, TableSource
from topdown.release.reader import GEOGRAPHY, Release

_WHOLE_LIST = "all"


class _Options(Section):
    areas: TableSource


def read_list(release: Release, settings: Mapping[str, Any], group_column: str | None) -> Groups:
    """`settings` are a `TableSource`'s. With no `group_column`, the whole list is one group.

    An empty value in that column means "in none".
    """
    given = {"area": release.pipeline.geography.area} | {k: v for k, v in settings.items() if v is not None}
    source = Document({"areas": given}).validate(_Options).areas
    columns = [group_column] if group_column else []
    if settings.get("area") is None:
        source = source.model_copy(update={"area": _id_column(release, source, columns)})
    ids, read = read_whole(source, columns, "areas")
    name, areas = _areas(release, ids, source.area)
    units = Groups.named(release.geography, name).members
    if not group_column:
        listed = tally(np.zeros_like(areas), areas, 1, units.shape[0])
        return Groups(pa.array([_WHOLE_LIST]), (listed @ units).sign())
    groups = larger_ids(read[group_column])
    blank = int(groups.values[0].as_py() == "")  # It sorts first.
    kept = groups.codes >= blank
    if not kept.any():
        raise UserError(f"{table_name(source.path, 'areas')}: the column {group_column} is empty")
    listed = tally(groups.codes[kept] - blank, areas[kept], len(groups.values) - blank, units.shape[0])
    return Groups(groups.values[blank:].cast(pa.string()), (listed @ units).sign())


def _headings(release: Release) -> dict[str, list[str]]:
    """For each level from the lowest, and then each overlay, the headings that its ids go by."""
    geography = release.pipeline.geography
    levels = {name: [*filter(None, [level.column]), name] for name, level in geography.levels.items()}
    return dict(reversed(levels.items())) | {name: [name] for name in geography.overlays}


def _id_column(release: Release, source: TableSource, others: Sequence[str]) -> object:
    """The heading of the smallest areas that the file has. Our own tables head theirs `area`."""
    present = set(fold(read_headings(source, others, "areas"))) - set(fold(others))
    if present >= set(fold(source.area_columns)) or set(source.area_columns) <= set(others):
        return source.area
    known = [heading for own in _headings(release).values() for heading in own] + ["area"]
    return next((each for each, key in zip(known, fold(known), strict=True) if key in present), source.area)


def _areas(release: Release, ids: Column, heading: object) -> tuple[str, Ints]:
    """The level or overlay that the heading names, or else the lowest with the most of these ids.

    Also each id's position in it.
    """
    headings, geography = _headings(release), release.geography
    usual = heading == release.pipeline.geography.area
    named = [name for name, own in headings.items() if not usual and fold([str(heading)])[0] in fold(own)]
    found: dict[str, Ints] = {}
    for name in named[:1] or reversed(release.geography.declared):
        found[name] = AreaIndex(geography.areas_of(name)[0]).positions(ids, wider=True)
        if (found[name] >= 0).all():
            if name != release.pipeline.levels[-1]:
                logging.getLogger("topdown").info("The list's areas are taken to be those of %s.", name)
            return name, found[name]
    name = max(found, key=lambda name: np.count_nonzero(found[name] >= 0))
    raise ids.error(
        int(np.argmax(found[name] < 0)),
        f"is not a {name} of this release. Valid: the column {name} of {release.folder / GEOGRAPHY}, "
        f"such as {', '.join(geography.areas_of(name)[0][:3].to_pylist())}",
    )


def ask(
    pipeline: Pipeline, by: Sequence[str], where: Mapping[str, Any] | None, recodes: Mapping[str, Any] | None
) -> tuple[Pipeline, Breakdown]:
    """The pipeline with these recodes, and the table. `where` and `recodes` are written as in its file."""

    class Question(Section):
        where: Where = Field(default_factory=dict)
        recodes: dict[str, Recode] = Field(default_factory=dict)

        @model_validator(mode="after")
        def _fit_the_release(self) -> Self:
            schema = pipeline.with_recodes(self.recodes).cells
            with at("where"):
                _ = Breakdown(schema, (), self.where).shown
            return self

    question = Document({"where": where, "recodes": recodes}, name="").validate(Question)
    extended = pipeline.with_recodes(question.recodes)
    extended.cells.margin(by)
    return extended, Breakdown(extended.cells, tuple(by), within_the_cap(extended, by, question.where))


@dataclass(frozen=True, eq=False)
class Publication:
    """The tables to export. `pipeline` is the release's, with any new recodes and labels.

    A geography that the release lacks is a column of the list `areas`, or an overlay of `geography`.
    """

    release: Release
    pipeline: Pipeline
    tables: Mapping[str, Table]
    areas: PathName | pd.DataFrame | None = None
    geography: GeographySource | None = None

    @staticmethod
    def of(
        release: Release, given: PipelineSource | None, areas: PathName | pd.DataFrame | None
    ) -> "Publication":
        """`given` may be a whole pipeline, whose other sections are passed over."""
        pipeline = release.pipeline
        if given is None:
            if areas is not None:
                raise UserError("--areas goes with --tables, whose geographies name the list's columns")
            return Publication(release, pipeline, pipeline.tables)

        class Tables(Section):
            tables: dict[str, Table] = Field(min_length=1)
            recodes: dict[str, Recode] = Field(default_factory=dict)
            labels: dict[str, dict[str, str]] = Field(default_factory=dict)
            geography: GeographySource | None = None

            def extended(self) -> Pipeline:
                old = pipeline.labels
                labels = old | {name: old.get(name, {}) | new for name, new in self.labels.items()}
                return pipeline.model_copy(update={"labels": labels}).with_recodes(self.recodes)

            @model_validator(mode="after")
            def _fit_the_release(self) -> Self:
                schema, new = self.extended().cells, self.geography.overlays if self.geography else ()
                for name, table in self.tables.items():
                    listed = () if areas is None else table.geographies or ()
                    with at("tables", name):
                        table.check(schema, list(dict.fromkeys([*pipeline.geographies, *new, *listed])))
                return self

        others = dict.fromkeys({*Pipeline.model_fields, *KINDS} - Tables.model_fields.keys())
        read = open_document(given).changed(others).validate(Tables)
        extended = read.extended()
        return Publication(release, extended, narrowed(extended, read.tables), areas, read.geography)

    @property
    def geographies(self) -> list[str]:
        """Those of a table that names none."""
        return list(
            dict.fromkeys([*self.pipeline.geographies, *(self.geography.overlays if self.geography else ())])
        )

    def groups(self, name: str) -> Groups:
        """The rows of a geography. Areas have their parents, unless their ids show them already."""
        groups = self._listed(name).with_rest()
        levels = self.pipeline.geography.levels
        names = list(levels)
        if name not in names[1:] or not any(levels[each].column for each in names[:-1]):
            return groups
        above, positions = self.release.geography.areas_of(names[names.index(name) - 1])
        first_members = groups.members.indices[groups.members.indptr[:-1]]
        return replace(groups, parents=above.cast(pa.string()).take(positions[first_members]))

    def _listed(self, name: str) -> Groups:
        if name in self.pipeline.geographies:
            return Groups.published(self.release.geography, name)
        if name not in self.geographies:
            return read_list(self.release, {"path": self.areas}, name)
        ours, theirs = self.release.geography, self._new_geography
        rows = pc.index_in(ours.levels[-1].ids, theirs.levels[-1].ids)
        if rows.null_count:
            missing = ours.levels[-1].ids.filter(rows.is_null())[0]
            raise UserError(f"the geography of --tables lacks the release's {ours.levels[-1].name} {missing}")
        own = Groups.named(theirs, name)
        return Groups(own.ids, own.members[:, np.array(rows)], own.names)

    @cached_property
    def _new_geography(self) -> Geography:
        return read_geography(
            self.pipeline.model_copy(update={"geography": self.geography, "constraints": ()})
        )
