"""A ledger's account: what a run owes it, and what `topdown ledger` shows that it has spent."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR
from fractions import Fraction
from functools import cached_property
from pathlib import Path

import pandas as pd
from pydantic import TypeAdapter, ValidationError

from topdown.common.errors import UserError
from topdown.common.terminal import Displayed, printable, table
from topdown.pipeline.design import Design
from topdown.privacy import ledger as ledgers
from topdown.privacy.accounting import REPORTING_DELTA, epsilon_for, figure, shortened, surprise_of
from topdown.privacy.inversion import decay
from topdown.privacy.ledger import Account, Charge, Part, Terms, Unit, read
from topdown.privacy.statement import Statement, cost_to
from topdown.privacy.store import Run
from topdown.reading.fields import Positive
from topdown.release.guarantee import statement_of, whole_statement
from topdown.release.reader import Release

_PRECISION = 128  # Bits of the bounds on exp and on a root, far more than the 12 digits that are kept.


def run_of(design: Design, run_id: str, out: Path, private: bool, product: bool = False) -> Run:
    source = design.pipeline.input
    return Run(run_id.encode(), out, not private and not (source and source.public), product)


@dataclass(frozen=True)
class Bill:
    """What a run, of one product or of several, owes its ledger if it has one."""

    terms: Terms | None
    statement: Statement
    parts: Sequence[Part]

    @staticmethod
    def of(releases: Sequence[Release], runs: Sequence[Run]) -> "Bill":
        """For releases that are about to be drawn together, each by its run."""
        statement = whole_statement(releases) if runs[0].product else statement_of(releases[0])
        products = zip(releases, runs, statement.get("products", [statement]), strict=True)
        parts = [Part(each.design.budget, run, "household_rows" in terms) for each, run, terms in products]
        return Bill(releases[0].pipeline.privacy.ledger_terms, statement, parts)

    @cached_property
    def charge(self) -> Charge:
        return Charge.of_all(self.parts)

    def check(self) -> None:
        """Refuse what the ledger would refuse now. Nothing is written or reserved."""
        if self.terms:
            ledgers.check(self.terms, self.charge)
            self._arrears(self.terms)

    def pay_arrears(self) -> None:
        if self.terms:
            for owed in self._arrears(self.terms):
                ledgers.charge(self.terms, owed)

    def _arrears(self, terms: Terms) -> list[Charge]:
        """What the ledger is still owed for ancestors that it charged as if their rows were persons.

        Each is owed once, whichever run finds it. Raises a `UserError` if the run cannot pay them and itself.
        """
        account = read(terms.path) if self.statement["ancestors"] else None
        if not account:
            return []
        charges = {entry.charge.run_id: entry.charge for entry in account.entries}
        if self.charge.run_id in charges:  # It may have drawn already, so it must be able to finish.
            return []
        # Folders are renamed, so an ancestor is known by its budget. A chance match can only overcharge.
        budgets = {(charge.rho, charge.epsilon is None) for charge in charges.values()}
        owed = [
            _arrear(each, self.statement, account.unit)
            for each in self.statement["ancestors"]
            if "household_rows" in each and (Fraction(each["exact"]["rho"]), each["delta"] > 0) in budgets
        ]
        unpaid = [each for each in owed if each and each.run_id not in charges]
        total = account.spent + sum(each.cost(account.unit) for each in (self.charge, *unpaid))
        if unpaid and total > account.limit:
            raise UserError(
                f"privacy.ledger.limit: this run would bring {terms.path} to {account.unit} {figure(total)}, "
                f"past its limit of {figure(account.limit)}. That includes more for {unpaid[0].release}: one "
                "person who moves changes two households, but it was charged for one row. Nothing was spent"
            )
        return unpaid


def _arrear(ancestor: Statement, ours: Statement, unit: Unit) -> Charge | None:
    """The difference between what an ancestor costs a person and what it was charged."""
    cost, exact = cost_to(ancestor, ours), {name: Fraction(x) for name, x in ancestor["exact"].items()}
    if unit == "epsilon":
        rho, epsilon = (cost - exact["epsilon"]) ** 2 / 2, cost - exact["epsilon"]
    else:
        rho, epsilon = (cost if exact["delta"] else cost**2 / 2) - exact["rho"], None
    if rho <= 0 or (epsilon is not None and epsilon <= 0):
        return None
    name = f"{ancestor['name']}, whose rows are households"
    return Charge(f"{name} {ancestor['manifest_sha256']}", name, rho, epsilon, ours["neighbours"])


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
        headings = ["charged (UTC)", "release", "rho", "pure epsilon", "records per person"]
        return pd.DataFrame(rows, columns=headings)

    def __str__(self) -> str:
        charges, results = self.charges, self.compositions
        together = f"For information, all releases together at delta {figure(self.delta)}:\n"
        together += table([["epsilon", *map(figure, results.values())]], ["composition", *results])
        listed = table(charges.to_numpy(), list(charges.columns))
        return "\n\n".join([self._balance, listed, together, *self._disclosures()])

    def _brief(self) -> tuple[str, pd.DataFrame]:
        return "\n".join([self._balance, *self._disclosures()]), self.charges

    def _disclosures(self) -> list[str]:
        """A paragraph for each kind of disclosure that no budget covers."""
        seeded = ["Unprotected uses (seeded, so whoever guesses the seed can subtract the noise):"]
        exact = ["Exact disclosures (outside the guarantee):"]
        for charge in (entry.charge for entry in self.entries):
            if charge.unprotected:
                seeded.append(charge.release)
            areas = ["each respondent's area"] if charge.neighbours == "local" else []
            if shown := [*charge.invariants, *areas]:
                exact.append(f"{charge.release} ({'; '.join(shown)})")
        return ["\n  ".join(map(printable, lines)) for lines in (seeded, exact) if len(lines) > 1]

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
