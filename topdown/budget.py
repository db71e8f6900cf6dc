"""From a budget and its split to the noise on every query, and back. All of it is exact."""

from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from topdown.accounting import epsilon_for, rho_for, round_up
from topdown.errors import UserError
from topdown.noise import Noise
from topdown.pipeline.model import Pipeline
from topdown.pipeline.privacy import LevelSplit, Privacy
from topdown.schema import Margin

REPORTING_DELTA = Fraction(1, 10**10)
"""The δ at which a ρ is reported when the pipeline names none."""
LARGEST_NOISE = 10**9
"""The largest σ, or geometric scale."""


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

    @property
    def pure(self) -> bool:
        return self.delta == 0


def allocate(pipeline: Pipeline) -> Budget:
    privacy = pipeline.privacy
    rho, epsilon, delta = _guarantee(privacy)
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
    return Budget(rho, epsilon, delta, tuple(levels))


def spent(privacy: Privacy, noises: Iterable[Noise]) -> Fraction:
    """The ρ of discrete Gaussian noises on margins, or the ε of geometric ones."""
    return sum((_sensitivity(privacy, n.mechanism == "geometric") / n.parameter for n in noises), Fraction())


def describe(pipeline: Pipeline, budget: Budget) -> dict[str, Any]:
    """The `privacy` entry of a manifest. Numbers are rounded up, and the fractions are exact."""
    exact = {"rho": budget.rho, "epsilon": budget.epsilon, "delta": budget.delta}
    privacy = pipeline.privacy
    change = "replaced by others, in any area" if privacy.neighbours == "replace" else "added or removed"
    return {
        **{name: round_up(value) for name, value in exact.items()},
        "exact": {name: str(value) for name, value in exact.items()},
        "neighbours": privacy.neighbours,
        "records_per_person": privacy.records_per_person,
        "invariants": {level: list(queries) for level, queries in pipeline.invariants.items() if queries},
        "guarantee": (
            f"The measurements are {'pure epsilon-DP' if budget.pure else 'rho-zCDP, and so (epsilon, delta)-DP'}"
            f" for inputs that differ by one person's records being {change}. The tables are computed from "
            "them and from the exact disclosures. records_per_person is the publisher's assertion, and is "
            "unchecked. The guarantee holds only where private is true."
        ),
        "exact_disclosures": (
            "The invariants, the list of areas and the columns of geography.parquet are published exactly. "
            "They are outside the guarantee, and so is the fact that the input met its min and max constraints."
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
    """For each level, the share of each measured query. All of them sum to 1."""
    split = pipeline.privacy.split or dict.fromkeys(pipeline.levels, LevelSplit(weight=Fraction(1)))
    whole = sum(level.weight for level in split.values())
    shares = []
    for level in (split[name] for name in pipeline.levels):
        weights = level.queries or dict.fromkeys(pipeline.queries, Fraction(1))
        measured = [name for name in pipeline.queries if level.weight and weights.get(name)]
        total = sum(weights.values())
        shares.append({name: level.weight / whole * weights[name] / total for name in measured})
    return shares


def _noise(privacy: Privacy, part: Fraction, pure: bool) -> Noise:
    return Noise("geometric" if pure else "discrete_gaussian", _sensitivity(privacy, pure) / part)


def _sensitivity(privacy: Privacy, pure: bool) -> Fraction:
    """The L1 sensitivity of a margin over all of a level's areas, or half its squared L2 sensitivity.

    A person's k records change one entry by at most k, or two entries where they are replaced.
    """
    entries, k = 2 if privacy.neighbours == "replace" else 1, privacy.records_per_person
    return Fraction(entries * k) if pure else Fraction(entries * k**2, 2)
