"""From a budget and its split to the noise that is proposed for every query. All of it is exact."""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.common.errors import UserError
from topdown.common.margins import Margin
from topdown.pipeline.households import contribution_of
from topdown.pipeline.model import Pipeline
from topdown.pipeline.privacy import LevelSplit, Privacy
from topdown.pipeline.statistics import median_queries, side_share
from topdown.privacy.accounting import REPORTING_DELTA, epsilon_for, rho_for
from topdown.privacy.mechanisms import Exact, Gaussian, Geometric, RandomisedResponse, Rappor
from topdown.privacy.proposal import Budget, Query
from topdown.privacy.samplers import MAX_STD
from topdown.privacy.sensitivity import Amount

RESPONDENTS, REPORTS = "respondents", "reports"
"""The local model's two queries, in the smallest areas: the exact total, and the randomised cells."""


def allocate(pipeline: Pipeline) -> Budget:
    """The proposal for the kernel, which checks it for itself."""
    privacy, nothing = pipeline.privacy, ((),) * len(pipeline.levels)
    contribution = contribution_of(pipeline)
    budget = Budget(*guarantee_of(privacy), contribution, _invariants(pipeline), nothing, nothing, nothing)
    if privacy.local:
        return replace(budget, levels=(*nothing[1:], _reports(pipeline, budget.epsilon)))
    margins = {name: pipeline.cells.margin(axes) for name, axes in pipeline.queries.items()}
    levels = tuple(
        tuple(noisy_query(budget, level, name, margins[name], share) for name, share in shares.items())
        for level, shares in zip(pipeline.levels, _shares(pipeline), strict=True)
    )
    medians = median_queries(pipeline.medians or (), pipeline.cells, budget)
    return replace(budget, levels=levels, medians=medians, sums=_sums(pipeline, budget))


def amounts_of(pipeline: Pipeline) -> dict[str, Amount]:
    """Each sum's amount, as the kernel is told of it."""
    shared = pipeline.joined.shared_sums if pipeline.joined else ()
    return {
        name: Amount(name, *each.ends, name in shared, _centre_offset(pipeline.privacy, *each.ends))
        for name, each in (pipeline.sums or {}).items()
    }


def _centre_offset(privacy: Privacy, low: int, high: int) -> int:
    """The centre is as near to 0 as it can be without more noise, since a count's error is multiplied by it.

    Gaussian noise for a replaced record is the same for any centre within range / √2 of both ends.
    """
    if privacy.neighbours != "replace" or (privacy.rho is None and privacy.delta is None):
        return 0
    reach, middle = math.isqrt((high - low) ** 2 // 2), (low + high) // 2
    return min(max(0, high - reach), low + reach) - middle if 2 * reach >= high - low else 0


def noisy_query(
    budget: Budget, level: str, name: str, margin: Margin, share: Fraction, amount: Amount | None = None
) -> Query:
    """A query with the added noise that spends exactly its share."""
    sensitivity, part = budget.contribution.sensitivity(margin, amount), share * budget.whole
    noise = Geometric(sensitivity.l1 / part) if budget.pure else Gaussian(sensitivity.l2_squared / (2 * part))
    if noise.parameter > (MAX_STD if budget.pure else MAX_STD**2):
        raise UserError(
            f"privacy: {level} {name} gets so little of the budget that its noise would pass the limit of "
            f"{MAX_STD:,}; give it more, or {'a larger unit' if amount else 'a weight of 0'}"
        )
    return Query(name, margin, share, noise, amount)


def variances(queries: Sequence[Query], answers: Ints) -> Floats:
    """The variance of a level's unbiased answers, `(areas, queries)`, from its stored ones.

    Where it depends on the area's total, that is the first answer.
    """
    totals = answers[:, :1].sum(axis=1)
    return np.array([query.noise.variances(totals) for query in queries]).reshape(-1, len(answers)).T


def _sums(pipeline: Pipeline, budget: Budget) -> tuple[tuple[Query, ...], ...]:
    """Each level's queries of sums."""
    amounts = amounts_of(pipeline)
    levels: dict[str, tuple[Query, ...]] = dict.fromkeys(pipeline.levels, ())
    for name, each in (pipeline.sums or {}).items():
        margin, share = pipeline.cells.margin(each.by), each.share / len(each.levels)
        for level in each.levels:
            levels[level] += (noisy_query(budget, level, name, margin, share, amounts[name]),)
    return tuple(levels.values())


def guarantee_of(privacy: Privacy) -> tuple[Fraction, Fraction, Fraction]:
    if privacy.rho is not None:
        delta = privacy.delta or REPORTING_DELTA
        return privacy.rho, epsilon_for(privacy.rho, delta), delta
    assert privacy.epsilon is not None
    if privacy.delta is not None:
        return rho_for(privacy.epsilon, privacy.delta), privacy.epsilon, privacy.delta
    return privacy.epsilon**2 / 2, privacy.epsilon, Fraction(0)


def _shares(pipeline: Pipeline) -> list[dict[str, Fraction]]:
    """For each level, the share of each measured query. With those of sums and medians, they sum to 1."""
    split = pipeline.privacy.split or dict.fromkeys(pipeline.levels, LevelSplit(weight=Fraction(1)))
    whole = sum(level.weight for level in split.values())
    whole /= 1 - side_share(pipeline)
    shares = []
    for level in (split[name] for name in pipeline.levels):
        weights = level.queries or dict.fromkeys(pipeline.queries, Fraction(1))
        measured = [name for name in pipeline.queries if level.weight and weights.get(name)]
        total = sum(weights.values())
        shares.append({name: level.weight / whole * weights[name] / total for name in measured})
    return shares


def _invariants(pipeline: Pipeline) -> dict[str, dict[str, Margin]]:
    """The local model's totals of the smallest areas imply all that could be declared."""
    margin = pipeline.cells.margin
    if pipeline.privacy.local:
        return {level: {} for level in pipeline.levels} | {pipeline.levels[-1]: {RESPONDENTS: margin([])}}
    return {
        level: {name: margin(pipeline.queries[name]) for name in pipeline.invariants.get(level, ())}
        for level in pipeline.levels
    }


def _reports(pipeline: Pipeline, epsilon: Fraction) -> tuple[Query, Query]:
    """Each of a person's k records is randomised at ε / k."""
    privacy, schema = pipeline.privacy, pipeline.cells
    mechanism = Rappor if privacy.mechanism == Rappor.name else RandomisedResponse
    response = mechanism(epsilon / privacy.records_per_person, schema.size)
    if response.parameter * MAX_STD < 1 or response.spread > MAX_STD**2:
        raise UserError(
            f"privacy.epsilon: {epsilon} is so small that one report's noise would pass the limit of "
            f"{MAX_STD:,}"
        )
    return (
        Query(RESPONDENTS, schema.margin([]), Fraction(0), Exact(Fraction(0))),
        Query(REPORTS, schema.margin(list(pipeline.attributes)), Fraction(1), response),
    )
