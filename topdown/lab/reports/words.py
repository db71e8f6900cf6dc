"""Figures and budgets in words that a reader who is no methodologist can follow."""

import math
from collections.abc import Sequence

from topdown.privacy.accounting import figure
from topdown.privacy.statement import Statement
from topdown.release.wording import invariants

MET, MISSED = "met", "missed"
_LONGEST_EPSILON = 27
"""Past this, e to that power has more than twelve digits, and is given as a power of ten."""


def number(value: float, signed: bool = False, figures: int = 3) -> str:
    """So many significant figures, or a whole number, and never an exponent."""
    if math.isnan(value):
        return "n/a"
    if abs(value) < 0.0005:
        return "0"
    decimals = (
        0 if value == round(value) else min(3, max(0, figures - 1 - math.floor(math.log10(abs(value)))))
    )
    return f"{value:{'+' * signed},.{decimals}f}".replace("-", "−")


def percent(share: float) -> str:
    """Only all is 100%."""
    if math.isnan(share):
        return "n/a"
    if share < 0.01 or share >= 1:
        return f"{number(100 * share, figures=2)}%"
    return f"{min(share, 0.999):.1%}"


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def verdict(met: bool | None) -> str:
    return "covers no area" if met is None else MET if met else MISSED


def odds(terms: Statement) -> str:
    """What a privacy statement means for one person. Earlier releases that it rests on count too."""
    loss, unit = terms.get("combined", terms), terms["protect"]
    epsilon, delta = loss["epsilon"], loss["delta"]
    if not loss.get("complete", True):
        return f"It rests on releases whose history is incomplete, so ε is at least {figure(epsilon)}."
    sure = math.ceil(1000 / (1 + math.exp(-epsilon))) / 10
    effect = (
        f"somebody who was 50% sure can become at most {sure:g}% sure"
        if sure < 100
        else "so large a bound does not by itself rule out near certainty"
    )
    allowance = f", with an allowance of δ = {figure(delta)} on any probability" if delta else ""
    exact = invariants(terms) + ["each respondent's area"] * (terms["neighbours"] == "local")
    together = " with the releases that it rests on" * ("combined" in terms)
    outside = f" Published exactly, and so outside that promise: {listed(exact)}." if exact else ""
    return (
        f"At ε = {figure(epsilon, digits=4)}{together}, what one {unit} answered can move an attacker's odds "
        f"about that {unit} by a factor of at most {_exponential(epsilon)}{allowance}: {effect}.{outside}"
    )


def attack(level: str, attributes: Sequence[str], unique: float, sure: float, guessed: float) -> str:
    """The certainty about so many `unique` records that the attack gave, and that a guess alone does."""
    if math.isnan(sure):
        return f"No record in the attack's sample is the only one of its kind in its {level}."
    kind = listed(attributes) or "area alone"
    return (
        f"Take a record that is the only one of its kind in its {level}, going by {kind}. Somebody who saw "
        f"the true records would be 100% sure of that. Over {counted(round(unique), 'such record')}, our "
        f"attack on these tables was {percent(sure)} sure on average, and a guess from the surrounding area "
        f"alone was {percent(guessed)} sure. Another attack may do better."
    )


def _exponential(epsilon: float) -> str:
    """e to the power of ε, rounded up."""
    if epsilon > _LONGEST_EPSILON:
        return f"10 to the power of {math.ceil(epsilon / math.log(10)):,}"
    return number(float(figure(math.exp(epsilon), digits=3)))
