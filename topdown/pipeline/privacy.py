"""The `privacy` section."""

from fractions import Fraction
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from topdown.privacy.ledger import Terms
from topdown.reading.fields import KeyProblem, Location, Positive, Section, Weight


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


class LedgerLimit(Section):
    rho: Positive | None = None
    epsilon: Positive | None = None

    @model_validator(mode="after")
    def _one_limit(self) -> Self:
        if (self.rho is None) == (self.epsilon is None):
            raise ValueError("give the limit as exactly one of rho and epsilon")
        return self


class LedgerSettings(Section):
    path: Location
    limit: LedgerLimit


class Privacy(Section):
    rho: Positive | None = None
    epsilon: Positive | None = None
    delta: Positive | None = None
    neighbours: Literal["replace", "add-remove", "local"] = "replace"
    mechanism: Literal["randomised-response", "rappor"] | None = None
    """How each record is randomised in the local model. The first is the default."""
    records_per_person: PositiveInt = Field(default=1, le=10**6)
    protect: Literal["person", "household"] | None = None
    """The unit that is hidden. The first is the default. With no join, each row is that unit's own."""
    split: dict[str, LevelSplit] | None = None
    ledger: LedgerSettings | None = None

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if (self.rho is None) == (self.epsilon is None):
            raise ValueError("give the budget as exactly one of rho and epsilon")
        if self.delta is not None and self.delta >= 1:
            raise KeyProblem(f"must be below 1, not {self.delta}", "delta")
        if self.split is not None and not sum((level.weight for level in self.split.values()), Fraction()):
            raise KeyProblem("every weight is 0, so nothing would be measured", "split")
        return self

    @model_validator(mode="after")
    def _one_model(self) -> Self:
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
        if limit.rho:
            return Terms(path, "rho", limit.rho)
        assert limit.epsilon is not None
        return Terms(path, "epsilon", limit.epsilon)

    @property
    def local(self) -> bool:
        return self.neighbours == "local"
