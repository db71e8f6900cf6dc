"""The model file of `topdown fit`. Every range and category is declared here, and is public."""

import math
from dataclasses import replace
from fractions import Fraction
from typing import Any, Self, TypeVar

from pydantic import Field, model_validator

from topdown.common.arrays import Floats
from topdown.common.errors import UserError, unknown
from topdown.common.margins import Margin
from topdown.pipeline.attributes import Attribute
from topdown.pipeline.budget import guarantee_of, noisy_query
from topdown.pipeline.draft import Privacy
from topdown.pipeline.moments import variance_of
from topdown.privacy.proposal import Budget
from topdown.privacy.sensitivity import Amount, Person
from topdown.reading.fields import Exact, KeyProblem, Positive, Section, Values
from topdown.reading.sources import TableFile

_Values = TypeVar("_Values", float, Floats)

MOST_TERMS = 2000
_GRADIENT = Amount("gradient", -(2**16), 2**16)
"""The longest gradient is this many whole units, so rounding loses under a part in 10,000 of a term."""
SCALING_EPOCHS, _SCALING_SHARE = 3, Fraction(1, 40)
"""The epochs that find the numbers' scales before training, and the share of the budget that each takes."""


class Number(Section):
    """A numeric column, clipped to its ends."""

    low: Exact = Field(alias="from")
    high: Exact = Field(alias="to")
    missing: Exact | None = None
    """What an empty cell, or a mark for not stated, is read as."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if float(self.low) >= float(self.high):
            raise KeyProblem(f"must be above from, which is {self.low}", "to")
        return self

    @property
    def width(self) -> float:
        return float(self.high - self.low)

    @property
    def origin(self) -> float:
        """The value nearest to zero. Measured from there, values keep their digits in any range."""
        return min(max(0.0, float(self.low)), float(self.high))

    def position(self, value: _Values) -> _Values:
        """The distance from the origin, in widths."""
        return (value - self.origin) / self.width


class Variable(Section):
    """Either a `number` or `categories`. Its column has its name unless another is given."""

    column: str | None = None
    number: Number | None = None
    categories: Attribute | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.number is None) == (self.categories is None):
            raise ValueError("give exactly one of number and categories")
        return self

    @property
    def labels(self) -> list[str]:
        return list(map(str, self.categories.values)) if self.categories else []


class Outcome(Variable):
    """A number makes the model linear. Categories make it logistic, for the chance of those in `event`."""

    column: str
    event: Values | None = None

    @model_validator(mode="after")
    def _splits_the_categories(self) -> Self:
        if (self.event is None) != (self.categories is None):
            raise ValueError("categories and event go together: event lists the categories that count as 1")
        if strays := set(map(str, self.event or ())) - set(self.labels):
            raise KeyProblem(unknown("category", min(strays), self.labels), "event")
        if self.event and len(self.event) == len(self.labels):
            raise KeyProblem("holds every category, so there is nothing to predict", "event")
        return self


class Training(Section):
    epochs: int = Field(default=200, ge=1, le=5000)
    batches: int = Field(default=1, ge=1, le=1000)
    """In each epoch. Each gets noise of its own, so more batches save time and cost accuracy."""
    learning_rate: Positive = Fraction(1, 10)
    clip: Positive = Fraction(1)
    """The residual past which a record's gradient may be cut, as a probability or in the outcome's reach."""


class Regression(Section):
    version: int = Field(default=1, ge=1, le=1)
    input: TableFile = TableFile()
    outcome: Outcome
    predictors: dict[str, Variable] = Field(min_length=1)
    privacy: Privacy
    training: Training = Training()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.privacy.local or self.privacy.protect == "household" or self.privacy.split:
            raise KeyProblem("a model takes no split, no local neighbours and no households", "privacy")
        if self.privacy.rho is None and self.privacy.delta is None:
            raise KeyProblem("a model's noise is Gaussian, so give delta with epsilon, or rho", "privacy")
        if self.outcome.column in self.columns[1:]:
            raise KeyProblem(f"{self.outcome.column!r} is a predictor too", "outcome", "column")
        if self.terms > MOST_TERMS:
            raise KeyProblem(f"these make {self.terms:,} terms; the limit is {MOST_TERMS:,}", "predictors")
        return self

    @property
    def variables(self) -> list[Variable]:
        """The outcome, and then the predictors."""
        return [self.outcome, *self.predictors.values()]

    @property
    def columns(self) -> list[str]:
        return [self.outcome.column, *(each.column or name for name, each in self.predictors.items())]

    @property
    def terms(self) -> int:
        """The intercept, each number, and each category."""
        return 1 + sum(len(each.labels) or 1 for each in self.predictors.values())

    @property
    def public(self) -> dict[str, Any]:
        """The settings without the input and without any path."""
        hidden: Any = {"input": True, "privacy": {"ledger": {"path"}}}
        return self.model_dump(mode="json", exclude=hidden, exclude_none=True, by_alias=True)

    def noise(self, epoch: int) -> float:
        """The standard deviation of the noise on a batch's sum, where the longest gradient is 1."""
        return math.sqrt(variance_of(self.budget().every_query[epoch].noise)) / _GRADIENT.reach

    def budget(self) -> Budget:
        """The proposal for the kernel: each epoch is one sum, of histograms or of gradients."""
        unit = Person(self.privacy.neighbours, self.privacy.records_per_person)
        scalings = SCALING_EPOCHS if any(each.number for each in self.variables) else 0
        share = (1 - scalings * _SCALING_SHARE) / self.training.epochs
        budget = Budget(*guarantee_of(self.privacy), unit, {"model": {}}, ((),))
        try:
            scaling = noisy_query(budget, "model", "scales", Margin((), ()), _SCALING_SHARE, _GRADIENT)
            epoch = noisy_query(budget, "model", "epoch", Margin((), ()), share, _GRADIENT)
        except UserError:
            raise UserError("privacy: the budget is too small for any noise that can be drawn") from None
        queries = (scaling,) * scalings + (epoch,) * self.training.epochs
        return replace(budget, statistics={"sums": (queries,)})
