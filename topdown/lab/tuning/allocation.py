"""Between the search's floating-point allocations and the exact `privacy` settings of a pipeline."""

from decimal import ROUND_CEILING, ROUND_HALF_EVEN, Context, Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from topdown.common.arrays import Floats
from topdown.pipeline.design import Design
from topdown.pipeline.model import Pipeline
from topdown.privacy.accounting import epsilon_for

Changes = dict[str, Any]
"""Dotted keys of a pipeline, and their new values."""


def allocation_of(design: Design) -> Floats:
    """`(levels, queries)`: the ρ, or the pure ε, of each measurement. Medians and sums are not part of it."""
    shares = [{query.name: query.share for query in level} for level in design.budget.levels]
    table = [[level.get(name, 0) for name in design.pipeline.queries] for level in shares]
    return np.asarray(np.array(table) * design.budget.whole, float)


def split_for(pipeline: Pipeline, allocation: Floats) -> Changes:
    """Weights in percent, of three digits. A level's weight is the exact sum of its queries'."""
    split: dict[str, Any] = {}
    for level, row in zip(pipeline.levels, 100 * allocation / allocation.sum(), strict=True):
        weights = {
            name: _short(Fraction(percent), 3, ROUND_HALF_EVEN)
            for name, percent in zip(pipeline.queries, row, strict=True)
            if percent
        }
        queries = {name: _text(weight) for name, weight in weights.items()}
        split[level] = (
            {"weight": _text(sum(weights.values(), Decimal())), "queries": queries} if queries else "0"
        )
    return {"privacy.split": split}


def budget_for(design: Design, allocation: Floats) -> Changes:
    """A budget of four digits, in the pipeline's own terms, that covers the allocation, medians and sums."""
    privacy = design.pipeline.privacy
    whole = Fraction(allocation.sum()) / sum(query.share for own in design.budget.levels for query in own)
    if privacy.rho is None and privacy.delta is not None:
        whole = epsilon_for(whole, privacy.delta) or whole  # A large δ covers a small ρ at any ε.
    key = "privacy.epsilon" if privacy.rho is None else "privacy.rho"
    return {key: _text(_short(whole, 4, ROUND_CEILING))}


def _short(number: Fraction, digits: int, rounding: str) -> Decimal:
    return Context(digits, rounding).divide(number.numerator, number.denominator)


def _text(number: Decimal) -> str:
    return f"{number.normalize():f}"
