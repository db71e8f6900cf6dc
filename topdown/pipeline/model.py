"""The whole pipeline file."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from pydantic import Field, field_validator, model_validator

from topdown.common import limits
from topdown.common.schema import Schema
from topdown.pipeline.attributes import Attribute, Recode, build_schema
from topdown.pipeline.checks import check_sections
from topdown.pipeline.constraints import Constraint, Tie
from topdown.pipeline.default_queries import with_default_queries
from topdown.pipeline.fields import KeyProblem, Section, at
from topdown.pipeline.households import Joined, with_joined
from topdown.pipeline.medians import MediansSection
from topdown.pipeline.postprocess import Postprocess
from topdown.pipeline.privacy import LevelSplit, Privacy
from topdown.pipeline.sources import GeographySource, Input
from topdown.pipeline.sums import Sum
from topdown.pipeline.tables import Table, Text
from topdown.pipeline.targets import Target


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
