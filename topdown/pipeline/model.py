"""The whole pipeline file, and the checks that span its sections."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Literal, Self

from pydantic import Field, model_validator

from topdown.common import limits
from topdown.common.errors import UserError, unknown
from topdown.common.margins import Axis
from topdown.common.schema import Schema
from topdown.pipeline.constraints import Constraint, Tie
from topdown.pipeline.fields import KeyProblem, Positive, Section, Values, typed_values
from topdown.pipeline.privacy import Medians, Privacy
from topdown.pipeline.sources import GeographySource, Input
from topdown.pipeline.tables import Table

OUTPUT_COLUMNS = ("area", "count", "estimate", "std_error", "lower", "upper")


class Recode(Section):
    of: str
    groups: dict[str, Values] = Field(min_length=1)


class Postprocess(Section):
    estimator: Literal["full", "classic", "bayes"] = "full"
    solver: Literal["native", "cvxpy"] = "native"


class Target(Section):
    geography: str
    query: str
    error: Positive


class Pipeline(Section):
    version: int = Field(default=1, ge=1, le=1)
    input: Input | None = None
    geography: GeographySource
    attributes: dict[str, Values] = Field(min_length=1)
    recodes: dict[str, Recode] = Field(default_factory=dict)
    queries: dict[str, tuple[str, ...]] = Field(min_length=1)
    privacy: Privacy
    medians: Medians | None = None
    invariants: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    constraints: tuple[Constraint, ...] = ()
    ties: tuple[Tie, ...] = ()
    postprocess: Postprocess = Postprocess()
    targets: tuple[Target, ...] = ()
    tables: dict[str, Table] = Field(default_factory=dict)

    @cached_property
    def cells(self) -> Schema:
        """The schema that `attributes` and `recodes` declare."""
        attributes = tuple(
            Axis(name, values, number, tuple(range(len(values))))
            for number, (name, values) in enumerate(self.attributes.items())
        )
        recodes = []
        for name, recode in self.recodes.items():
            with _at("recodes", name):
                recodes.append(_recode(name, recode, Schema(attributes).axis(recode.of)))
        return Schema(attributes, tuple(recodes))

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

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self._check_schema()
        self._check_split()
        self._check_rules()
        self._check_local()
        self._check_medians()
        self._check_products()
        return self

    def _check_schema(self) -> None:
        cells = math.prod(map(len, self.attributes.values()))
        if cells > limits.CELLS:
            raise KeyProblem(f"the schema has {cells:,} cells; the limit is {limits.CELLS:,}", "attributes")
        for section, names in ("attributes", self.attributes), ("recodes", self.recodes):
            for name in names:
                if name in OUTPUT_COLUMNS:
                    raise KeyProblem(f"{name!r} is the name of an output column", section, name)
        for name in self.recodes.keys() & self.attributes.keys():
            raise KeyProblem(f"{name!r} is already an attribute", "recodes", name)
        schema = self.cells
        for name, axes in self.queries.items():
            with _at("queries", name):
                schema.margin(axes)
        if self.input:
            _known("attribute", self.input.columns, self.attributes, "input", "columns")

    def _check_split(self) -> None:
        split = self.privacy.split
        if split is None:
            return
        _known("level", split, self.levels, "privacy", "split")
        for level in self.levels:
            if level not in split:
                raise KeyProblem(f"no weight for level {level!r}; 0 leaves it unmeasured", "privacy", "split")
            _known("query", split[level].queries or (), self.queries, "privacy", "split", level, "queries")

    def _check_rules(self) -> None:
        _known("level", self.invariants, self.levels, "invariants")
        for level, queries in self.invariants.items():
            _known("query", queries, self.queries, "invariants", level)
        if self.privacy.neighbours == "add-remove" and any(self.invariants.values()):
            raise KeyProblem(
                "add-remove cannot go with invariants: an exact count shows that a person was added. "
                "Use replace, or drop the invariants",
                "privacy",
                "neighbours",
            )
        for number, rule in enumerate(self.constraints):
            for key in ("where", "if_any", "then_some"):
                with _at("constraints", number, key):
                    self.cells.select(getattr(rule, key) or {})
        for number, tie in enumerate(self.ties):
            with _at("ties", number, "by"):
                self.cells.margin(tie.by)

    def _check_local(self) -> None:
        if not self.privacy.local:
            if self.input and self.input.reports:
                raise KeyProblem("reports need privacy.neighbours: local", "input", "reports")
            return
        if self.medians:
            raise KeyProblem("medians need true records, so they cannot go with neighbours: local", "medians")
        for level, queries in self.invariants.items():
            for name in queries:
                if self.queries[name]:
                    raise KeyProblem(
                        f"with neighbours: local, only totals are known exactly, and {name!r} is not one",
                        "invariants",
                        level,
                    )

    def _check_medians(self) -> None:
        if self.medians:
            _known("level", self.medians.levels, self.levels, "medians", "levels")
            with _at("medians", "attribute"):
                self.cells.axis(self.medians.attribute)

    def _check_products(self) -> None:
        for number, target in enumerate(self.targets):
            _known("level or overlay", [target.geography], self.geographies, "targets", number)
            _known("query", [target.query], self.queries, "targets", number)
        self.check_tables(self.tables)

    def check_tables(self, tables: Mapping[str, Table]) -> None:
        """Raise a `KeyProblem` unless these tables can be made from this pipeline's release."""
        for name, table in tables.items():
            with _at("tables", name):
                table.check(self.cells, self.geographies)


def _recode(name: str, recode: Recode, of: Axis) -> Axis:
    codes: dict[int, int] = {}
    for code, values in enumerate(recode.groups.values()):
        for position in of.positions(values):
            if codes.setdefault(position, code) != code:
                raise UserError(f"the value {of.values[position]!r} of {of.name} is in two groups")
    for position, value in enumerate(of.values):
        if position not in codes:
            raise UserError(f"the value {value!r} of {of.name} is in no group")
    return Axis(name, typed_values(list(recode.groups)), of.attribute, tuple(codes[k] for k in of.codes))


def _known(kind: str, names: Iterable[str], valid: Iterable[str], *keys: str | int) -> None:
    for name in names:
        if name not in valid:
            raise KeyProblem(unknown(kind, name, valid), *keys, name)


@contextmanager
def _at(*keys: str | int) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise KeyProblem(str(error), *keys) from None
