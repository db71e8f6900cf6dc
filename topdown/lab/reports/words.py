"""Figures, names and budgets in words that a reader who is no methodologist can follow."""

import math
import re
from collections.abc import Sequence

from topdown.common.terminal import listed
from topdown.pipeline.model import Pipeline
from topdown.pipeline.tables import Target
from topdown.privacy.accounting import figure
from topdown.privacy.statement import Statement
from topdown.reading.fields import Where
from topdown.release.guarantee import invariants

TABLE_ERROR = "An area's error in a table is the sum of its figures' errors, whatever their signs."
SIZE_BIAS = "Counts cannot be negative, so noise tends to move people from large areas into small ones."
_MOST_NAMED = 3
"""A full table of more attributes than this is not named by them."""
_LONGEST_EPSILON = 27
"""Past this, e to that power has more than twelve digits, and is given as a power of ten."""


def number(value: float, signed: bool = False, figures: int = 3) -> str:
    """So many significant figures, or a whole number, and never an exponent."""
    if math.isnan(value):
        return "n/a"
    if abs(value) < 0.0005:
        return "0"
    whole_digits = math.floor(math.log10(abs(value))) + 1
    decimals = 0 if value == round(value) else min(3, max(0, figures - whole_digits))
    return f"{value:{'+' if signed else ''},.{decimals}f}".replace("-", "−")


def percent(share: float) -> str:
    """Only all is 100%."""
    if math.isnan(share):
        return "n/a"
    if share < 0.01 or share >= 1:
        return f"{number(100 * share, figures=2)}%"
    return f"{min(share, 0.999):.1%}"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def verdict(met: bool | None) -> str:
    return "covers no area" if met is None else "met" if met else "missed"


def spaced(name: str) -> str:
    """A name from the pipeline as it would be spoken: "block group" for block_group."""
    return re.sub(r"(?<=\w)_(?=\w)", " ", name)


def table_title(pipeline: Pipeline, axes: Sequence[str]) -> str:
    """The title of the declared table that has these axes, or else what they cross, as in "age by sex".

    A query's own name is not used, because it may be one that we made up.
    """
    if not axes:
        return "total"
    for table in pipeline.tables.values():
        if table.title and not table.where and set(table.by) == set(axes):
            return table.title
    if len(axes) > _MOST_NAMED and set(axes) == set(pipeline.attributes):
        return "all attributes crossed"
    return " by ".join(map(spaced, axes))


def labelled(pipeline: Pipeline, where: Where) -> Where:
    """Conditions with labels in the place of their values, to be shown."""
    conditions: Where = {}
    for name, values in where.items():
        labels = pipeline.labels_of(name)
        conditions[spaced(name)] = tuple(labels[k] for k in pipeline.cells.axis(name).positions(values))
    return conditions


def target(pipeline: Pipeline, target: Target) -> str:
    """A target's own words, with titles and labels in them."""
    table = pipeline.tables.get(target.name)
    if table and (target.table or target.name not in pipeline.queries):
        title = table.title or spaced(target.name)
    else:
        title = table_title(pipeline, pipeline.queries.get(target.name, ()))
    names = {"geography": spaced(target.geography), "query": title, "where": labelled(pipeline, target.where)}
    return str(target.model_copy(update=names))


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
    exact = [spaced(each) for each in invariants(terms)]
    if terms["neighbours"] == "local":
        exact.append("each respondent's area")
    together = " with the releases that it rests on" if "combined" in terms else ""
    outside = f" Published exactly, and so outside that promise: {listed(exact)}." if exact else ""
    return (
        f"At ε = {figure(epsilon, digits=4)}{together}, what one {unit} answered can move an attacker's odds "
        f"about that {unit} by a factor of at most {_exponential(epsilon)}{allowance}: {effect}.{outside}"
    )


def _exponential(epsilon: float) -> str:
    """e to the power of ε, rounded up."""
    if epsilon > _LONGEST_EPSILON:
        return f"10 to the power of {math.ceil(epsilon / math.log(10)):,}"
    return number(float(figure(math.exp(epsilon), digits=3)))
