"""New questions for a finished release: other recodes, labels, tables and overlays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from pydantic import Field, model_validator

from topdown.common.errors import UserError
from topdown.geography.tree import Geography
from topdown.inputs.geography import read_geography
from topdown.pipeline.attributes import Recode
from topdown.pipeline.document import Document
from topdown.pipeline.fields import Section, Where, at
from topdown.pipeline.model import PathName, Pipeline, PipelineSource, open_document
from topdown.pipeline.sources import GeographySource
from topdown.pipeline.tables import Table
from topdown.publish.breakdown import Breakdown
from topdown.publish.groups import Groups
from topdown.publish.lists import read_list
from topdown.release.reader import Release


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
    return extended, Breakdown(extended.cells, tuple(by), question.where)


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
                old = pipeline.labels or {}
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

        others = dict.fromkeys(Pipeline.model_fields.keys() - Tables.model_fields.keys())
        read = open_document(given).changed(others).validate(Tables)
        return Publication(release, read.extended(), read.tables, areas, read.geography)

    @property
    def geographies(self) -> list[str]:
        """Those of a table that names none."""
        return list(
            dict.fromkeys([*self.pipeline.geographies, *(self.geography.overlays if self.geography else ())])
        )

    def groups(self, name: str) -> Groups:
        if name in self.pipeline.geographies:
            return Groups.named(self.release.geography, name)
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
