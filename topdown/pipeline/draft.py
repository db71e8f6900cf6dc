"""All the sections of a pipeline file, before they are checked against one another."""

from collections.abc import Mapping
from fractions import Fraction
from functools import cached_property, reduce
from typing import Any, Literal, Self, TypeVar

from pydantic import (
    Field,
    ModelWrapValidatorHandler,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from topdown.common import limits
from topdown.common.schema import Schema
from topdown.geography.overlays import measured_levels
from topdown.pipeline.attributes import Attribute, Recode, build_schema
from topdown.pipeline.constraints import Bound, Constraint, MemberCount, Tie
from topdown.pipeline.crosstabs import Crosstab
from topdown.pipeline.statistics import WithStatistics
from topdown.pipeline.tables import Table, Target, Text
from topdown.postprocess.estimators import ESTIMATORS
from topdown.privacy.ledger import Terms
from topdown.privacy.proposal import POPULATED
from topdown.reading.fields import KeyProblem, Location, Positive, Section, Weight, optional
from topdown.reading.sources import GeographySource, Input, Joined
from topdown.reading.trees import refuse_confidential, tree_files, with_tree


class LevelSplit(Section):
    weight: Weight
    queries: dict[str, Weight] | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_weight(cls, given: Any) -> Any:
        return given if isinstance(given, dict | cls) else {"weight": given}

    @model_validator(mode="after")
    def _spent_on_something(self) -> Self:
        if self.weight and self.queries is not None and not any(self.queries.values()):
            raise KeyProblem("the level has a weight, but none of its queries has", "queries")
        return self


Split = dict[str, LevelSplit]


class RhoOrEpsilon(Section):
    rho: Positive | None = None
    epsilon: Positive | None = None

    @model_validator(mode="after")
    def _just_one(self) -> Self:
        if (self.rho is None) == (self.epsilon is None):
            what = "budget" if isinstance(self, Privacy) else "limit"
            raise ValueError(f"give the {what} as exactly one of rho and epsilon")
        return self


class LedgerSettings(Section):
    path: Location
    limit: RhoOrEpsilon


class Privacy(RhoOrEpsilon):
    delta: Positive | None = None
    neighbours: Literal["replace", "add-remove", "local"] = "replace"
    mechanism: Literal["randomised-response", "rappor"] | None = None
    """How each record is randomised in the local model. The first is the default."""
    records_per_person: PositiveInt = Field(default=1, le=10**6)
    protect: Literal["person", "household"] | None = None
    """The unit that is hidden. The first is the default. With no join, each row is that unit's own."""
    split: Split | None = None
    ledger: LedgerSettings | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.delta is not None and self.delta >= 1:
            raise KeyProblem(f"must be below 1, not {self.delta}", "delta")
        if self.split is not None and not any(level.weight for level in self.split.values()):
            raise KeyProblem("every weight is 0, so nothing would be measured", "split")
        if self.mechanism and not self.local:
            raise KeyProblem(f"{self.mechanism} needs neighbours: local", "mechanism")
        if self.local and self.protect == "household":
            raise KeyProblem("cannot go with neighbours: local, where each person reports alone", "protect")
        for key in ("rho", "delta", "split"):
            if self.local and getattr(self, key) is not None:
                raise KeyProblem(
                    "cannot go with neighbours: local, where a pure epsilon is all spent on each "
                    "respondent's report. Give epsilon, and remove this key",
                    key,
                )
        return self

    @property
    def ledger_terms(self) -> Terms | None:
        if self.ledger is None:
            return None
        path, limit = self.ledger.path, self.ledger.limit
        return Terms(path, "rho" if limit.rho else "epsilon", limit.rho or limit.epsilon or Fraction(0))

    @property
    def local(self) -> bool:
        return self.neighbours == "local"


class Postprocess(Section):
    estimator: Literal[*ESTIMATORS] = "full"  # type: ignore[valid-type]
    solver: Literal["native", "cvxpy"] = "native"


class Draft(WithStatistics):
    version: int = Field(default=1, ge=1, le=1)
    input: Input | None = None
    geography: GeographySource
    attributes: dict[str, Attribute] = Field(default_factory=dict)
    recodes: dict[str, Recode] = Field(default_factory=dict)
    labels: dict[str, dict[str, Text]] = optional(dict)
    """For an attribute or a recode, the words that stand for its values in what is exported."""
    queries: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """If there are none, validation chooses those that the tables need."""
    privacy: Privacy
    member_counts: dict[str, MemberCount] = optional(dict)
    """By the attribute that each is."""
    invariants: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    populated: tuple[str, ...] = optional(tuple)
    """Validation moves here the geographies whose invariants list `populated`, and puts the finest last."""
    constraints: tuple[Constraint, ...] = ()
    ties: tuple[Tie, ...] = ()
    postprocess: Postprocess = Postprocess()
    targets: tuple[Target, ...] = ()
    tables: dict[str, Table] = Field(default_factory=dict)
    dealt: Literal[True] | None = None
    """Set once the geography is read, if its families are too large for the whole table to be fitted."""
    joined: Joined | None = None
    """Validation works it out from `input`. Only a release's pipeline, which has no `input`, gives it."""
    _declared_split: Split | None = None
    """If validation chose the queries, the split that it was given, which may be empty."""

    @model_validator(mode="wrap")
    @classmethod
    def _with_trees(cls, given: Any, validate: ModelWrapValidatorHandler[Self], info: ValidationInfo) -> Self:
        files = tree_files(given.get("attributes"), info.context) if isinstance(given, dict) else {}
        for name, file in files.items():
            given = with_tree(given, name, file)
        draft = validate(given)
        refuse_confidential(files, draft.input)
        return draft

    @field_validator("attributes", mode="before")
    @classmethod
    def _few_enough(cls, given: Any) -> Any:
        if isinstance(given, dict) and len(given) > limits.ATTRIBUTES:
            raise ValueError(f"there are {len(given):,} attributes; the limit is {limits.ATTRIBUTES}")
        return given

    @model_validator(mode="before")
    @classmethod
    def _populated_apart(cls, given: Any) -> Any:
        """It is no margin, and may be of an overlay. A query or a table may have taken its name."""
        try:
            if any(POPULATED in (given.get(key) or ()) for key in ("queries", "tables")):
                return given
            invariants = given["invariants"]
            populated = [name for name, own in invariants.items() if POPULATED in list(own)]
        except (AttributeError, KeyError, TypeError):  # The fields say what is wrong.
            return given
        rest = {name: [each for each in invariants[name] if each != POPULATED] for name in populated}
        rest = {name: own for name, own in (invariants | rest).items() if own or name not in populated}
        return given | {"invariants": rest, "populated": populated} if populated else given

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Pydantic copies the cached schema too, which is dropped here if it is out of date."""
        copy = super().model_copy(update=update, deep=deep)
        if update and update.keys() & {"attributes", "recodes"}:
            copy.__dict__.pop("cells", None)
        return copy

    def refuse(self, problem: str, *dotted_keys: str) -> None:
        """Raise a `KeyProblem` at the first of these keys that is set."""
        for keys in (dotted.split(".") for dotted in dotted_keys):
            if reduce(lambda section, key: section and getattr(section, key), keys, self):
                raise KeyProblem(problem, *keys)

    @cached_property
    def cells(self) -> Schema:
        """The schema that `attributes` and `recodes` declare."""
        return build_schema(self.attributes, self.recodes)

    @property
    def levels(self) -> list[str]:
        """The names of the measured levels, top to bottom: the declared ones, and any further ones."""
        return measured_levels(self.geography.levels, self.geography.cuts)

    @property
    def geographies(self) -> list[str]:
        """The names of the declared levels and the overlays."""
        return [*self.geography.levels, *self.geography.overlays]

    @property
    def share_of_counts(self) -> Fraction:
        """The part of the budget that the statistics leave."""
        of_members = sum(each.share for each in self.member_counts.values())
        return Fraction(1) - sum(each.share for each in self.statistics) - of_members

    @property
    def variables(self) -> dict[str, Attribute]:
        """The attributes and the recodes."""
        return self.attributes | self.recodes

    @property
    def tied_tables(self) -> list[Crosstab]:
        """Those that the ties give in every area."""
        return [table for tie in self.ties for table in tie.fixes(self.cells)]

    @property
    def bounds(self) -> list[Bound]:
        """Every min and max of the constraints."""
        return [bound for rule in self.constraints for bound in (rule.min, rule.max) if bound]

    @property
    def bound_columns(self) -> list[str]:
        """The geography columns that constraints name."""
        return list(dict.fromkeys(bound.column for bound in self.bounds if bound.column))

    @property
    def populated_column(self) -> str | None:
        """The geography's column that is 0 in the smallest areas which `populated` shows to be empty."""
        return f"{self.populated[-1]}.{POPULATED}" if self.populated else None

    def labels_of(self, name: str) -> list[str]:
        """The heading of each value of an attribute or a recode."""
        values = self.cells.axis(name).values
        labels = self.variables[name].labels | self.labels.get(name, {})
        return [labels.get(str(value), str(value)) for value in values]


AnyDraft = TypeVar("AnyDraft", bound=Draft)
"""For a step that completes a draft, and gives back the class that it was given."""
