"""The whole pipeline file."""

import math
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from pydantic import Field, field_validator, model_validator

from topdown.common import limits
from topdown.common.schema import Schema
from topdown.pipeline.attributes import Attribute, Recode, build_schema
from topdown.pipeline.constraints import Constraint, Tie
from topdown.pipeline.default_queries import with_default_queries
from topdown.pipeline.document import Document
from topdown.pipeline.fields import KeyProblem, Section, at, known
from topdown.pipeline.households import Joined, check_households, with_joined
from topdown.pipeline.privacy import LevelSplit, Privacy
from topdown.pipeline.sources import GeographySource, Input
from topdown.pipeline.statistics import MediansSection, Sum, check_medians, check_sums
from topdown.pipeline.tables import Table, Target, Text


class Postprocess(Section):
    estimator: Literal["full", "classic", "bayes"] = "full"
    solver: Literal["native", "cvxpy"] = "native"


OUTPUT_COLUMNS = ("area", "count", "estimate", "std_error", "lower", "upper")


def check_sections(pipeline: "Pipeline") -> None:
    _check_schema(pipeline)
    _check_labels(pipeline)
    _check_queries(pipeline)
    _check_split(pipeline)
    _check_rules(pipeline)
    _check_local(pipeline)
    check_medians(pipeline.medians or (), pipeline.cells, pipeline.levels)
    check_sums(pipeline)
    check_households(pipeline)
    _check_products(pipeline)


def _check_schema(pipeline: "Pipeline") -> None:
    cells = math.prod(len(attribute.values) for attribute in pipeline.attributes.values())
    if cells > limits.CELLS:
        raise KeyProblem(f"the schema has {cells:,} cells; the limit is {limits.CELLS:,}", "attributes")
    for section, names in ("attributes", pipeline.attributes), ("recodes", pipeline.recodes):
        for name in names:
            if name in OUTPUT_COLUMNS:
                raise KeyProblem(f"{name!r} is the name of an output column", section, name)
    for name in pipeline.recodes.keys() & pipeline.attributes.keys():
        raise KeyProblem(f"{name!r} is already an attribute", "recodes", name)
    if pipeline.input:
        known("attribute", pipeline.input.columns, pipeline.attributes, "input", "columns")


def _check_labels(pipeline: "Pipeline") -> None:
    schema = pipeline.cells
    for name, labels in (pipeline.labels or {}).items():
        with at("labels", name):
            schema.axis(name).positions(labels)
        label, times = Counter(pipeline.labels_of(name)).most_common(1)[0]
        if times > 1:
            raise KeyProblem(f"two values of {name} would be labelled {label!r}", "labels", name)


def _check_queries(pipeline: "Pipeline") -> None:
    schema = pipeline.cells
    for name, axes in pipeline.queries.items():
        with at("queries", name):
            entries = schema.margin(axes).size
        if entries > limits.ENTRIES:
            problem = f"has {entries:,} entries; the limit is {limits.ENTRIES:,}. Measure smaller tables"
            raise KeyProblem(problem, "queries", name)


def _check_split(pipeline: "Pipeline") -> None:
    split = pipeline.privacy.split
    if split is None:
        return
    known("level", split, pipeline.levels, "privacy", "split")
    for level in pipeline.levels:
        if level not in split:
            raise KeyProblem(f"no weight for level {level!r}; 0 leaves it unmeasured", "privacy", "split")
        known("query", split[level].queries or (), pipeline.queries, "privacy", "split", level, "queries")


def _check_rules(pipeline: "Pipeline") -> None:
    known("level", pipeline.invariants, pipeline.levels, "invariants")
    for level, queries in pipeline.invariants.items():
        known("query", queries, pipeline.queries, "invariants", level)
    if pipeline.privacy.neighbours == "add-remove" and any(pipeline.invariants.values()):
        raise KeyProblem(
            "add-remove cannot go with invariants: an exact count shows that a person was added. "
            "Use replace, or drop the invariants",
            "privacy",
            "neighbours",
        )
    for number, rule in enumerate(pipeline.constraints):
        for key in ("where", "if_any", "then_some"):
            with at("constraints", number, key):
                pipeline.cells.chosen(getattr(rule, key) or {})
    for number, tie in enumerate(pipeline.ties):
        with at("ties", number, "by"):
            pipeline.cells.margin(tie.by)
        with at("ties", number, "head"):
            pipeline.cells.chosen(tie.head or {})


def _check_local(pipeline: "Pipeline") -> None:
    if not pipeline.privacy.local:
        if pipeline.input and pipeline.input.reports:
            raise KeyProblem("reports need privacy.neighbours: local", "input", "reports")
        return
    if pipeline.medians:
        raise KeyProblem("medians need true records, so they cannot go with neighbours: local", "medians")
    for level, queries in pipeline.invariants.items():
        for name in queries:
            if pipeline.queries[name]:
                raise KeyProblem(
                    f"with neighbours: local, only totals are known exactly, and {name!r} is not one",
                    "invariants",
                    level,
                )


def _check_products(pipeline: "Pipeline") -> None:
    pipeline.check_tables(pipeline.tables)
    for number, target in enumerate(pipeline.targets):
        with at("targets", number):
            target.check(pipeline.cells, pipeline.geographies, pipeline.queries, pipeline.tables)


class Pipeline(Section):
    version: int = Field(default=1, ge=1, le=1)
    input: Input | None = None
    geography: GeographySource
    attributes: dict[str, Attribute] = Field(default_factory=dict)
    recodes: dict[str, Recode] = Field(default_factory=dict)
    labels: dict[str, dict[str, Text]] | None = None
    """For an attribute or a recode, the words that stand for its values in what is exported."""
    queries: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """If there are none, validation chooses those that the tables need."""
    privacy: Privacy
    medians: MediansSection | None = None
    sums: dict[str, Sum] | None = None
    invariants: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    constraints: tuple[Constraint, ...] = ()
    ties: tuple[Tie, ...] = ()
    postprocess: Postprocess = Postprocess()
    targets: tuple[Target, ...] = ()
    tables: dict[str, Table] = Field(default_factory=dict)
    joined: Joined | None = None
    """Validation works it out from `input`. Only a release's pipeline, which has no `input`, gives it."""
    _declared_split: dict[str, LevelSplit] | None = None
    """If validation chose the queries, the split that it was given, which may be empty."""

    @field_validator("attributes", mode="before")
    @classmethod
    def _few_enough(cls, given: Any) -> Any:
        if isinstance(given, dict) and len(given) > limits.ATTRIBUTES:
            raise ValueError(f"there are {len(given):,} attributes; the limit is {limits.ATTRIBUTES}")
        return given

    @model_validator(mode="after")
    def _consistent(self) -> "Pipeline":
        pipeline = self if self.queries else with_default_queries(self)
        check_sections(pipeline)
        return with_joined(pipeline)

    @cached_property
    def cells(self) -> Schema:
        """The schema that `attributes` and `recodes` declare."""
        return build_schema(self.attributes, self.recodes)

    @property
    def levels(self) -> list[str]:
        """The names of the levels, top to bottom."""
        return list(self.geography.levels)

    @property
    def geographies(self) -> list[str]:
        """The names of the levels and the overlays."""
        return [*self.geography.levels, *self.geography.overlays]

    @property
    def bound_columns(self) -> list[str]:
        """The geography columns that constraints name."""
        bounds = [bound for rule in self.constraints for bound in (rule.min, rule.max) if bound]
        return list(dict.fromkeys(bound.column for bound in bounds if bound.column))

    def labels_of(self, name: str) -> list[str]:
        """The heading of each value of an attribute or a recode."""
        declared = self.attributes.get(name) or self.recodes.get(name)
        labels = declared.labels if declared else {}
        labels |= (self.labels or {}).get(name, {})
        return [labels.get(str(value), str(value)) for value in self.cells.axis(name).values]

    def with_recodes(self, recodes: Mapping[str, Recode]) -> "Pipeline":
        """This pipeline with further recodes. Raises a `KeyProblem` for one that does not fit it."""
        for name in recodes.keys() & self.recodes.keys():
            if recodes[name].model_dump() != self.recodes[name].model_dump():
                raise KeyProblem(f"{name!r} is already a recode with other groups", "recodes", name)
        extended = self.model_copy(update={"recodes": {**self.recodes, **recodes}})
        extended.__dict__.pop("cells", None)  # The copy holds the cached schema too.
        check_sections(extended)
        return extended

    def check_tables(self, tables: Mapping[str, Table]) -> None:
        """Raise a `KeyProblem` unless these tables can be made from this pipeline's release."""
        for name, table in tables.items():
            with at("tables", name):
                table.check(self.cells, self.geographies)


PathName = str | PathLike[str]
PipelineSource = PathName | Mapping[str, Any]
"""The path of a pipeline file, or its content as a mapping."""


def open_document(
    pipeline: PipelineSource,
    overrides: Mapping[str, Any] | None = None,
    input: pd.DataFrame | None = None,
    geography: pd.DataFrame | None = None,
) -> Document:
    """A DataFrame takes the place of that section's `path`, as one more override."""
    document = Document(dict(pipeline)) if isinstance(pipeline, Mapping) else Document.read(Path(pipeline))
    frames = {"input.path": input, "geography.path": geography}
    given = {key: frame for key, frame in frames.items() if frame is not None}
    return document.changed(
        {key: value for key, value in (overrides or {}).items() if key not in given} | given
    )


def load_pipeline(
    pipeline: PipelineSource,
    overrides: Mapping[str, Any] | None = None,
    input: pd.DataFrame | None = None,
    geography: pd.DataFrame | None = None,
) -> Pipeline:
    """Read and validate a pipeline."""
    return open_document(pipeline, overrides, input, geography).validate(Pipeline)
