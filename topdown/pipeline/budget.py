"""From a budget and its split to the noise that is proposed for every query. All of it is exact."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from decimal import ROUND_FLOOR
from fractions import Fraction

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.common.errors import UserError
from topdown.common.margins import Margin
from topdown.pipeline.draft import LevelSplit, Privacy
from topdown.pipeline.households import contribution_of, member_amounts
from topdown.pipeline.model import Pipeline
from topdown.pipeline.moments import spread_of, variance_of
from topdown.privacy import accounting
from topdown.privacy.accounting import REPORTING_DELTA, epsilon_for
from topdown.privacy.mechanisms import Exact, Gaussian, Geometric, RandomisedResponse, Rappor, Response
from topdown.privacy.proposal import Budget, Query
from topdown.privacy.samplers import MAX_STD
from topdown.privacy.sensitivity import Amount


def allocate(pipeline: Pipeline) -> Budget:
    """The proposal for the kernel, which checks it for itself."""
    margins = {name: pipeline.cells.margin(axes) for name, axes in pipeline.queries.items()}
    invariants = {
        level: {name: margins[name] for name in pipeline.invariants.get(level, ())}
        for level in pipeline.levels
    }
    guarantee, nothing = guarantee_of(pipeline.privacy), ((),) * len(pipeline.levels)
    unspent = Budget(*guarantee, contribution_of(pipeline), invariants, nothing, populated=pipeline.populated)
    if pipeline.privacy.local:
        return _spent_on_reports(pipeline, unspent)
    counts = tuple(
        tuple(noisy_query(unspent, level, name, margins[name], share) for name, share in shares.items())
        for level, shares in _shares(pipeline).items()
    )
    statistics = {kind.draw: kind.proposal(pipeline, unspent) for kind in pipeline.kinds}
    if pipeline.member_counts:
        statistics["members"] = tuple(tuple(_member_queries(pipeline, unspent, at)) for at in pipeline.levels)
    return replace(unspent, levels=counts, statistics=statistics)


def _member_queries(pipeline: Pipeline, budget: Budget, level: str) -> Iterator[Query]:
    total, levels = pipeline.cells.margin([]), pipeline.levels
    for name, amount in member_amounts(pipeline).items():
        each = pipeline.member_counts[name]
        below = levels[levels.index(each.exact) + 1 :] if each.exact else levels
        if level == each.exact:
            yield Query(amount.name, total, Fraction(0), Exact(Fraction(0)), amount)
        elif each.share and level in below:
            yield noisy_query(budget, level, amount.name, total, each.share / len(below), amount)


def amounts_of(pipeline: Pipeline) -> dict[str, Amount]:
    """Each sum's amount, as the kernel is told of it."""
    shared = pipeline.joined.shared_sums if pipeline.joined else ()
    return {
        name: Amount(name, *each.ends, name in shared, _centre_offset(pipeline.privacy, *each.ends))
        for name, each in pipeline.sums.items()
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
    found = np.empty((len(answers), len(queries)))
    for column, query in enumerate(queries):
        found[:, column] = variance_of(query.noise) * (totals if isinstance(query.noise, Response) else 1)
    return found


def guarantee_of(privacy: Privacy) -> tuple[Fraction, Fraction, Fraction]:
    """ρ, ε and δ, of which the user gives one or two."""
    if privacy.rho is not None:
        delta = privacy.delta or REPORTING_DELTA
        return privacy.rho, epsilon_for(privacy.rho, delta), delta
    assert privacy.epsilon is not None
    if privacy.delta is not None:
        return rho_for(privacy.epsilon, privacy.delta), privacy.epsilon, privacy.delta
    return privacy.epsilon**2 / 2, privacy.epsilon, Fraction(0)


def rho_for(epsilon: Fraction, delta: Fraction) -> Fraction:
    """A ρ, of 10 significant digits and rounded down, with `epsilon_for(ρ, δ) ≤ ε`."""
    if epsilon <= 0:
        raise ValueError(f"epsilon must be positive, not {epsilon}")
    target = accounting.shortened(epsilon, 12, ROUND_FLOOR)
    surprise = accounting.surprise_of(delta)

    def reaches_target(order: Fraction) -> bool:
        return order * accounting.suited_rho(order, surprise) + accounting.overhead(order, surprise) <= target

    order = accounting.first_order(reaches_target)
    rho = accounting.shortened((target - accounting.overhead(order, surprise)) / order, 10, ROUND_FLOOR)
    while epsilon_for(rho, delta) > epsilon:  # Its own search may end on a slightly worse order.
        rho = accounting.shortened(rho * (1 - Fraction(1, 10**10)), 10, ROUND_FLOOR)
    return rho


def _shares(pipeline: Pipeline) -> dict[str, dict[str, Fraction]]:
    """For each level, the shares of the queries that it measures. With the statistics', they sum to 1."""
    split = pipeline.privacy.split or dict.fromkeys(pipeline.levels, LevelSplit(weight=Fraction(1)))
    per_weight = pipeline.share_of_counts / sum(own.weight for own in split.values())
    shares = {}
    for level in pipeline.levels:
        weights = split[level].queries or dict.fromkeys(pipeline.queries, Fraction(1))
        part, whole = per_weight * split[level].weight, sum(weights.values())
        measured = [name for name in pipeline.queries if part and weights.get(name)]
        shares[level] = {name: part * weights[name] / whole for name in measured}
    return shares


def _spent_on_reports(pipeline: Pipeline, unspent: Budget) -> Budget:
    """The local model has two queries, in the smallest areas: the exact total, and the randomised cells.

    That total implies every invariant that could be declared. Each of a person's k records gets ε / k.
    """
    privacy, schema = pipeline.privacy, pipeline.cells
    mechanism = Rappor if privacy.mechanism == Rappor.name else RandomisedResponse
    response = mechanism(unspent.epsilon / privacy.records_per_person, schema.size)
    if response.parameter * MAX_STD < 1 or spread_of(response) > MAX_STD**2:
        raise UserError(
            f"privacy.epsilon: {unspent.epsilon} is so small that one report's noise would pass the limit of "
            f"{MAX_STD:,}"
        )
    total = Query("respondents", schema.margin([]), Fraction(0), Exact(Fraction(0)))
    reports = Query("reports", schema.margin(list(pipeline.attributes)), Fraction(1), response)
    invariants: dict[str, dict[str, Margin]] = {level: {} for level in pipeline.levels}
    invariants[pipeline.levels[-1]] = {total.name: total.margin}
    return replace(unspent, invariants=invariants, levels=(*unspent.levels[:-1], (total, reports)))
