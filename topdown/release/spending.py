"""`topdown ledger`: what a ledger holds, and how that reads in a terminal."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR
from fractions import Fraction
from pathlib import Path

import pandas as pd
from pydantic import TypeAdapter, ValidationError

from topdown.common.errors import UserError
from topdown.common.terminal import Displayed, printable, table
from topdown.privacy.accounting import REPORTING_DELTA, epsilon_for, figure, shortened, surprise_of
from topdown.privacy.inversion import decay
from topdown.privacy.ledger import Account, Charge, read
from topdown.reading.fields import Positive

_PRECISION = 128  # Bits of the bounds on exp and on a root, far more than the 12 digits that are kept.


@dataclass(frozen=True, repr=False)
class Spending(Displayed, Account):
    delta: Fraction = REPORTING_DELTA

    @property
    def compositions(self) -> dict[str, Fraction]:
        """The ε at `delta` of all entries together, by each theorem. The limit uses none of these."""
        charges = [entry.charge for entry in self.entries]
        epsilons = [charge.epsilon for charge in charges if charge.epsilon is not None]
        rhos = [charge.rho for charge in charges if charge.epsilon is None]
        return {
            "basic": basic_composition(epsilons, rhos, self.delta),
            "advanced": advanced_composition(epsilons, rhos, self.delta),
            "Rényi": renyi_composition(epsilons, rhos, self.delta),
        }

    @property
    def charges(self) -> pd.DataFrame:
        """A row for each charge. Budgets are text, rounded up."""
        rows = [
            [
                f"{entry.time:%Y-%m-%d %H:%M}",
                entry.charge.release,
                figure(entry.charge.cost("rho")),
                "-" if entry.charge.epsilon is None else figure(entry.charge.epsilon),
                entry.charge.records_per_person,
            ]
            for entry in self.entries
        ]
        return pd.DataFrame(
            rows, columns=["charged (UTC)", "release", "rho", "pure epsilon", "records per person"]
        )

    def __str__(self) -> str:
        charges, results = self.charges, self.compositions
        together = f"For information, all releases together at delta {figure(self.delta)}:\n"
        together += table([["epsilon", *map(figure, results.values())]], ["composition", *results])
        listed = table(charges.to_numpy(), list(charges.columns))
        return "\n\n".join([self._balance, listed, together, *_disclosures(self)])

    def _brief(self) -> tuple[str, pd.DataFrame]:
        return "\n".join([self._balance, *_disclosures(self)]), self.charges

    @property
    def _balance(self) -> str:
        return (
            f"Limit: {self.unit} {figure(self.limit, ROUND_FLOOR)}, with {self.neighbours} neighbours\n"
            f"Spent: {self.unit} {figure(self.spent)}\n"
            f"Left:  {self.unit} {figure(self.left, ROUND_FLOOR)}"
        )


def ledger(path: str | os.PathLike[str], *, delta: Fraction | float | str = REPORTING_DELTA) -> Spending:
    """What a ledger has spent, on what, and what is left. Compositions are shown at `delta`."""
    file, reported_at = Path(path), _delta(delta)
    account = read(file)
    if account is None:
        raise UserError(f"{file}: there is no ledger here. The first run that names one creates it")
    return Spending(**vars(account), delta=reported_at)


def _delta(given: Fraction | float | str) -> Fraction:
    with suppress(ValidationError):
        if (delta := Fraction(TypeAdapter(Positive).validate_python(given))) < 1:
            return delta
    raise UserError(f"delta: must be a number between 0 and 1, such as 1e-10, not {str(given)!r}")


def _disclosures(statement: Spending) -> list[str]:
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


def basic_composition(epsilons: Sequence[Fraction], rhos: Sequence[Fraction], delta: Fraction) -> Fraction:
    """The ε at δ of some pure and some zCDP releases, by adding up. The latter share δ equally."""
    return sum(_each_epsilon(epsilons, rhos, delta), Fraction(0))


def advanced_composition(epsilons: Sequence[Fraction], rhos: Sequence[Fraction], delta: Fraction) -> Fraction:
    """The same by advanced composition: Σ ε tanh(ε/2) + √(2 ln(1/δ') Σ ε²).

    δ' is all of δ if every release is pure. Otherwise it is half, and the zCDP releases share the rest.
    """
    slack = delta / 2 if rhos else delta
    one = 1 << _PRECISION
    each = _each_epsilon(epsilons, rhos, delta - slack)
    drift = sum(e * (Fraction(2 * one, one + decay(e, _PRECISION)[0]) - 1) for e in each)
    square = math.ceil(2 * surprise_of(slack) * sum(e * e for e in each) * one * one)
    root = Fraction(math.isqrt(square - 1) + 1 if square else 0, one)
    return shortened(drift + root, 12, ROUND_CEILING)


def renyi_composition(epsilons: Sequence[Fraction], rhos: Sequence[Fraction], delta: Fraction) -> Fraction:
    """The same by adding Rényi divergences, of which αρ is a bound, with ρ = ε²/2 for a pure release."""
    return epsilon_for(sum((*rhos, *(e * e / 2 for e in epsilons)), Fraction(0)), delta)


def _each_epsilon(epsilons: Sequence[Fraction], rhos: Sequence[Fraction], delta: Fraction) -> list[Fraction]:
    converted = {rho: epsilon_for(rho, delta / len(rhos)) for rho in set(rhos)}
    return [*epsilons, *(converted[rho] for rho in rhos)]
