"""What a ledger holds, and how that reads in a terminal. `topdown.ledgers` stores it."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import ROUND_FLOOR
from fractions import Fraction
from typing import Literal

from topdown.common.terminal import printable, table
from topdown.privacy import accounting
from topdown.privacy.accounting import figure

Unit = Literal["rho", "epsilon"]

DELTA = Fraction(1, 10**10)
"""The δ at which compositions are shown unless another is asked for."""


@dataclass(frozen=True)
class Charge:
    """What one run spends on each person."""

    run_id: str
    """Random, and the same each time that the run resumes."""
    release: str
    """The name of the release's folder."""
    rho: Fraction
    epsilon: Fraction | None
    """Given for pure DP only."""
    neighbours: str
    records_per_person: int = 1
    unprotected: bool = False
    """Whether the run was seeded although its input is not public."""
    invariants: Sequence[str] = ()
    """Each as "level: query"."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "invariants", tuple(self.invariants))
        if self.rho <= 0 or (self.epsilon is not None and self.epsilon <= 0):
            raise ValueError(f"a charge must be positive, not rho {self.rho}, epsilon {self.epsilon}")

    def cost(self, unit: Unit) -> Fraction:
        """What the run adds to a sum in this unit. Pure ε counts as ρ = ε²/2."""
        if self.epsilon is not None:
            return self.epsilon if unit == "epsilon" else self.epsilon**2 / 2
        if unit == "epsilon":
            raise ValueError("a zCDP run has no pure epsilon")
        return self.rho


@dataclass(frozen=True)
class Entry:
    """A charge, and when it was made."""

    time: datetime
    charge: Charge


@dataclass(frozen=True)
class Statement:
    """A ledger's terms and entries. `limit`, `spent` and `left` are exact, and in `unit`."""

    unit: Unit
    limit: Fraction
    neighbours: str
    entries: tuple[Entry, ...] = ()
    delta: Fraction = DELTA

    @property
    def spent(self) -> Fraction:
        return sum((entry.charge.cost(self.unit) for entry in self.entries), Fraction(0))

    @property
    def left(self) -> Fraction:
        return self.limit - self.spent

    @property
    def compositions(self) -> dict[str, Fraction]:
        """The ε at `delta` of all entries together, by each theorem. The limit uses none of these."""
        charges = [entry.charge for entry in self.entries]
        epsilons = [charge.epsilon for charge in charges if charge.epsilon is not None]
        rhos = [charge.rho for charge in charges if charge.epsilon is None]
        return {
            "basic": accounting.basic_composition(epsilons, rhos, self.delta),
            "advanced": accounting.advanced_composition(epsilons, rhos, self.delta),
            "Rényi": accounting.renyi_composition(epsilons, rhos, self.delta),
        }

    def __str__(self) -> str:
        balance = (
            f"Limit: {self.unit} {figure(self.limit, ROUND_FLOOR)}, with {self.neighbours} neighbours\n"
            f"Spent: {self.unit} {figure(self.spent)}\n"
            f"Left:  {self.unit} {figure(self.left, ROUND_FLOOR)}"
        )
        return "\n\n".join([balance, _entries(self), _compositions(self), *_disclosures(self)])


def _entries(statement: Statement) -> str:
    rows = [
        [
            f"{entry.time:%Y-%m-%d %H:%M}",
            entry.charge.release,
            figure(entry.charge.cost("rho")),
            "-" if entry.charge.epsilon is None else figure(entry.charge.epsilon),
            str(entry.charge.records_per_person),
        ]
        for entry in statement.entries
    ]
    return table(rows, ["charged (UTC)", "release", "rho", "pure epsilon", "records per person"])


def _compositions(statement: Statement) -> str:
    results = statement.compositions
    shown = table([["epsilon", *map(figure, results.values())]], ["composition", *results])
    return f"For information, all releases together at delta {figure(statement.delta)}:\n{shown}"


def _disclosures(statement: Statement) -> list[str]:
    """A paragraph for each kind of disclosure that no budget covers."""
    charges = [entry.charge for entry in statement.entries]
    kinds = {
        "Unprotected uses (seeded, so whoever guesses the seed can subtract the noise):": [
            charge.release for charge in charges if charge.unprotected
        ],
        "Exact disclosures (outside the guarantee):": [
            f"{charge.release} ({'; '.join(exact)})" for charge in charges if (exact := _exact(charge))
        ],
    }
    return ["\n  ".join([title, *map(printable, lines)]) for title, lines in kinds.items() if lines]


def _exact(charge: Charge) -> list[str]:
    return [*charge.invariants, *(["each respondent's area"] if charge.neighbours == "local" else [])]
