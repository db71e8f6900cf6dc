"""From a budget and its split to the noise on every query, and back. All of it is exact."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.common.errors import UserError
from topdown.common.margins import Margin
from topdown.pipeline.model import Pipeline
from topdown.pipeline.privacy import LevelSplit, Privacy
from topdown.privacy.accounting import epsilon_for, rho_for, round_up
from topdown.privacy.mechanisms import Noise, Response

REPORTING_DELTA = Fraction(1, 10**10)
"""The δ at which a ρ is reported when the pipeline names none."""
LARGEST_NOISE = 10**9
"""The largest σ, or geometric scale."""
RESPONDENTS, REPORTS = "respondents", "reports"
"""The local model's two queries, in the smallest areas: the exact total, and the randomised cells."""
_LOCAL_DISCLOSURE = " Each respondent's area is disclosed, and so is every area's total."


@dataclass(frozen=True, eq=False)
class Query:
    """A margin that is measured in every area of one level, with `share` of the whole budget."""

    name: str
    margin: Margin
    share: Fraction
    noise: Noise


@dataclass(frozen=True, eq=False)
class Budget:
    """The guarantee, which is ρ-zCDP and (ε, δ)-DP at once, and each level's measured queries."""

    rho: Fraction
    epsilon: Fraction
    delta: Fraction
    levels: tuple[tuple[Query, ...], ...]
    medians: tuple[Query | None, ...]
    """For each level, the margin whose median is drawn there, if any."""

    @property
    def response(self) -> Response | None:
        """How each record is randomised, if this is the local model."""
        return next((q.noise for q in self.levels[-1] if isinstance(q.noise, Response)), None)

    @property
    def pure(self) -> bool:
        return self.delta == 0


def allocate(pipeline: Pipeline) -> Budget:
    privacy = pipeline.privacy
    rho, epsilon, delta = _guarantee(privacy)
    medians = _medians(pipeline, rho if delta else epsilon, pure=not delta)
    if privacy.local:
        return Budget(rho, epsilon, delta, (*[()] * (len(medians) - 1), _reports(pipeline, epsilon)), medians)
    margins = {name: pipeline.cells.margin(axes) for name, axes in pipeline.queries.items()}
    levels = []
    for level, shares in zip(pipeline.levels, _shares(pipeline), strict=True):
        queries = []
        for name, share in shares.items():
            noise = _noise(privacy, share * (rho if delta else epsilon), pure=not delta)
            if noise.parameter > (LARGEST_NOISE**2 if delta else LARGEST_NOISE):
                raise UserError(
                    f"privacy: {level} {name} gets so little of the budget that its noise would pass the "
                    f"limit of {LARGEST_NOISE:,}; give it more, or a weight of 0"
                )
            queries.append(Query(name, margins[name], share, noise))
        levels.append(tuple(queries))
    return Budget(rho, epsilon, delta, tuple(levels), medians)


def spent(privacy: Privacy, noises: Iterable[Noise]) -> Fraction:
    """What some mechanisms cost together: their ε if the budget is pure, and otherwise their ρ."""
    return sum((_cost(privacy, noise) for noise in noises), Fraction())


def variances(queries: Sequence[Query], answers: Ints) -> Floats:
    """The variance of a level's unbiased answers, `(areas, queries)`, from its stored ones.

    That of debiased reports grows with the area's respondents, which are its first answer.
    """
    stated = np.tile([query.noise.variance for query in queries], (len(answers), 1))
    return stated * answers[:, :1] if any(isinstance(query.noise, Response) for query in queries) else stated


def describe(pipeline: Pipeline, budget: Budget) -> dict[str, Any]:
    """The `privacy` entry of a manifest. Numbers are rounded up, and the fractions are exact."""
    exact = {"rho": budget.rho, "epsilon": budget.epsilon, "delta": budget.delta}
    privacy = pipeline.privacy
    change = {
        "replace": "replaced by others, in any area",
        "add-remove": "added or removed",
        "local": "replaced by others in the same areas, and so are that person's reports on their own",
    }[privacy.neighbours]
    invariants = {level: list(queries) for level, queries in pipeline.invariants.items() if queries}
    return {
        **{name: round_up(value) for name, value in exact.items()},
        "exact": {name: str(value) for name, value in exact.items()},
        "neighbours": privacy.neighbours,
        "records_per_person": privacy.records_per_person,
        "invariants": {pipeline.levels[-1]: [RESPONDENTS]} if privacy.local else invariants,
        "guarantee": (
            f"The measurements {'and the medians ' if pipeline.medians else ''}are "
            f"{'pure epsilon-DP' if budget.pure else 'rho-zCDP, and so (epsilon, delta)-DP'}"
            f" for inputs that differ by one person's records being {change}. The tables are computed from "
            "them and from the exact disclosures. records_per_person is the publisher's assertion, and is "
            "unchecked. The guarantee holds only where private is true."
        ),
        "exact_disclosures": (
            "The invariants, the list of areas and the columns of geography.parquet are published exactly. "
            "They are outside the guarantee, and so is the fact that the input met its min and max "
            f"constraints.{_LOCAL_DISCLOSURE if privacy.local else ''}"
        ),
    }


def _guarantee(privacy: Privacy) -> tuple[Fraction, Fraction, Fraction]:
    if privacy.rho is not None:
        delta = privacy.delta or REPORTING_DELTA
        return privacy.rho, epsilon_for(privacy.rho, delta), delta
    assert privacy.epsilon is not None
    if privacy.delta is not None:
        return rho_for(privacy.epsilon, privacy.delta), privacy.epsilon, privacy.delta
    return privacy.epsilon**2 / 2, privacy.epsilon, Fraction(0)


def _shares(pipeline: Pipeline) -> list[dict[str, Fraction]]:
    """For each level, the share of each measured query. With the medians' share, they sum to 1."""
    split = pipeline.privacy.split or dict.fromkeys(pipeline.levels, LevelSplit(weight=Fraction(1)))
    whole = sum(level.weight for level in split.values())
    if pipeline.medians:
        whole /= 1 - pipeline.medians.share
    shares = []
    for level in (split[name] for name in pipeline.levels):
        weights = level.queries or dict.fromkeys(pipeline.queries, Fraction(1))
        measured = [name for name in pipeline.queries if level.weight and weights.get(name)]
        total = sum(weights.values())
        shares.append({name: level.weight / whole * weights[name] / total for name in measured})
    return shares


def _reports(pipeline: Pipeline, epsilon: Fraction) -> tuple[Query, Query]:
    """Each of a person's k records is randomised at ε / k."""
    privacy, schema = pipeline.privacy, pipeline.cells
    response = Response(
        privacy.mechanism or "randomised-response", epsilon / privacy.records_per_person, schema.size
    )
    if response.parameter * LARGEST_NOISE < 1 or response.spread > LARGEST_NOISE**2:
        raise UserError(
            f"privacy.epsilon: {epsilon} is so small that one report's noise would pass the limit of "
            f"{LARGEST_NOISE:,}"
        )
    return (
        Query(RESPONDENTS, schema.margin([]), Fraction(0), Noise("exact", Fraction(0))),
        Query(REPORTS, schema.margin(list(pipeline.attributes)), Fraction(1), response),
    )


def _medians(pipeline: Pipeline, whole: Fraction, pure: bool) -> tuple[Query | None, ...]:
    """The inverse of `_cost` for the exponential mechanism. A square root is rounded down."""
    medians = pipeline.medians
    if medians is None:
        return (None,) * len(pipeline.levels)
    share = medians.share / len(medians.levels)
    width = share * whole if pure else _root_below(8 * share * whole)
    noise = Noise("exponential", width / _sensitivity(pipeline.privacy, pure=True))
    query = Query(medians.attribute, pipeline.cells.margin([medians.attribute]), share, noise)
    return tuple(query if level in medians.levels else None for level in pipeline.levels)


def _root_below(square: Fraction) -> Fraction:
    """The square root, exact if it is a fraction, and otherwise less by under a part in 10^12."""
    scale = square.denominator * 10**12
    return Fraction(math.isqrt(int(square * scale**2)), scale)


def _cost(privacy: Privacy, noise: Noise) -> Fraction:
    match noise.mechanism:
        case "discrete_gaussian" | "geometric":
            return _sensitivity(privacy, noise.mechanism == "geometric") / noise.parameter
        case "randomised-response" | "rappor":
            return privacy.records_per_person * noise.parameter
        case "exponential":
            # The privacy loss lies in an interval this wide. docs/privacy.md derives both costs from that.
            width = _sensitivity(privacy, pure=True) * noise.parameter
            return width if privacy.rho is None and privacy.delta is None else width**2 / 8
        case "exact" if privacy.local:
            return Fraction(0)
    raise ValueError(f"no budget covers the mechanism {noise.mechanism!r}")


def _noise(privacy: Privacy, part: Fraction, pure: bool) -> Noise:
    return Noise("geometric" if pure else "discrete_gaussian", _sensitivity(privacy, pure) / part)


def _sensitivity(privacy: Privacy, pure: bool) -> Fraction:
    """The L1 sensitivity of a margin over all of a level's areas, or half its squared L2 sensitivity.

    A person's k records change one entry by at most k, or two entries where they are replaced.
    """
    entries, k = 2 if privacy.neighbours == "replace" else 1, privacy.records_per_person
    return Fraction(entries * k) if pure else Fraction(entries * k**2, 2)
