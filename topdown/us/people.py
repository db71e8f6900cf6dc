"""The people of a synthetic country: how many live in each block, and in which cells.

A block's shares by race and Hispanic origin follow a multinomial logit model. Each of the six races, and
Hispanic origin, has a random effect of the state, county, tract, block group and block, so
neighbours are alike. benchmarks/realism.py compares the result with real data.
"""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from topdown.common.arrays import Counts, Floats, Ints
from topdown.us.census import FACILITY_COLUMNS, RACES, SHAPE
from topdown.us.country import Country

_HOUSEHOLD_PEOPLE_PER_BLOCK = 54.7  # With group quarters, some 330 million in 5.9 million blocks.
_PEOPLE_PER_UNIT = 2.35
_EMPTY_BLOCKS = 0.03
_MINORS = 0.22
_MINORS_CONCENTRATION = 30  # Of a beta law, so that blocks' shares of minors are 7 points from the mean.

# For each type of group quarters: the share of blocks with one, its mean size, and its share under 18.
_GROUP_QUARTERS = (
    (0.0015, 220, 0.005),
    (0.0012, 13, 0.85),
    (0.0045, 61, 0.0),
    (0.0004, 30, 0.05),
    (0.0020, 235, 0.005),
    (0.0003, 185, 0.005),
    (0.0140, 16, 0.06),
)

_DEVIATIONS = (0.4, 0.7, 0.9, 0.35)  # Of the random effects of a state, county, tract and block group.
_BLOCK_DEVIATION = 0.9
_SEGREGATION = np.array([1.0, 1.6, 0.9, 1.1, 0.9, 0.3, 1.1])  # Scales the effects: six races, then Hispanic.

# Rough shares where all effects are zero, for people who are not and who are Hispanic: each race alone, each
# other race with White, and the odds whose product gives every other combination its share.
_ALONE = ((0.72, 0.035, 0.001, 0.018, 0.0002, 0.002), (0.016, 0.001, 0.002, 0.0003, 0.0001, 0.04))
_WITH_WHITE = ((0.004, 0.005, 0.004, 0.0002, 0.004), (0.0004, 0.0005, 0.0002, 0.00003, 0.024))
_ODDS = ((0.35, 0.13, 0.06, 0.05, 0.02, 0.035), (0.35, 0.1, 0.1, 0.035, 0.012, 0.4))
_COMBINED = (0.03, 0.006)
_RAREST = 1.5e-6  # A large state has somebody in nearly every combination.


@dataclass(frozen=True)
class Residents:
    """A run of blocks: the public geography columns `(blocks,)`, and the counts on the 2020 schema."""

    columns: dict[str, Ints]
    counts: Counts


def draw_effects(country: Country, rng: Generator) -> Floats:
    """The sum of the random effects of each block group and its ancestors: `(block groups, 7)`."""
    levels = (*country.ancestors, np.arange(len(country.ids)))
    effects = np.zeros((len(country.ids), len(_SEGREGATION)))
    for areas, deviation in zip(levels, _DEVIATIONS, strict=True):
        effects += rng.normal(0, deviation, (areas[-1] + 1, len(_SEGREGATION)))[areas]
    return effects


def draw_residents(sizes: Ints, effects: Floats, rng: Generator) -> Residents:
    """Populate block groups that have `sizes` blocks each. The result obeys the 2020 constraints."""
    effects = np.repeat(effects, sizes, axis=0)
    mix = _mix(effects + rng.normal(0, _BLOCK_DEVIATION, effects.shape))
    facilities, housed = _group_quarters(len(mix), rng)
    # Some blocks are a prison or a campus and nothing else.
    no_homes = facilities.any(axis=0) & (rng.random(len(mix)) < 0.2)
    at_home = np.where(no_homes, 0, _household_population(sizes, rng))
    units = np.where(no_homes, 0, 1 + rng.poisson(np.maximum(at_home / _PEOPLE_PER_UNIT - 1, 0.3)))
    minors = rng.beta(_MINORS_CONCENTRATION * _MINORS, _MINORS_CONCENTRATION * (1 - _MINORS), len(mix))
    parts = [_draw_cells(0, at_home, minors, mix, rng)]
    for kind, (people, (_, _, share)) in enumerate(zip(housed, _GROUP_QUARTERS, strict=True), start=1):
        parts.append(_draw_cells(kind, people, np.full(len(mix), share), mix, rng))
    columns = {"housing_units": units, **dict(zip(FACILITY_COLUMNS, facilities, strict=True))}
    return Residents(columns, Counts.join(parts).summed())


def _household_population(sizes: Ints, rng: Generator) -> Ints:
    """Block groups are of like population, so one with few blocks has crowded ones."""
    groups = np.repeat(np.arange(len(sizes)), sizes)
    weights = _lognormal(1.0, len(groups), rng)
    weights *= _lognormal(0.4, len(sizes), rng)[groups] / np.bincount(groups, weights)[groups]
    expected = weights * _HOUSEHOLD_PEOPLE_PER_BLOCK * sizes.mean() / (1 - _EMPTY_BLOCKS)
    return np.asarray(rng.poisson(expected * (rng.random(len(groups)) >= _EMPTY_BLOCKS)))


def _group_quarters(blocks: int, rng: Generator) -> tuple[Ints, Ints]:
    """The facilities, and the people in them: both `(7, blocks)`."""
    facilities, people = np.zeros((2, len(_GROUP_QUARTERS), blocks), np.int64)
    for kind, (share, mean, _) in enumerate(_GROUP_QUARTERS):
        at = np.flatnonzero(rng.random(blocks) < share)
        facilities[kind, at] = 1 + rng.poisson(0.3, len(at))
        sizes = np.minimum(mean * _lognormal(1.1, len(at), rng), 15_000)
        people[kind, at] = np.maximum(facilities[kind, at], np.rint(sizes))
    return facilities, people


def _draw_cells(gq_type: int, people: Ints, minors: Floats, mix: Floats, rng: Generator) -> Counts:
    """Draw the cells of each block's people of one type."""
    inhabited = np.flatnonzero(people)
    table = rng.multinomial(people[inhabited], mix[inhabited])
    rows, columns = np.nonzero(table)
    blocks, counts = inhabited[rows], table[rows, columns]
    young = rng.binomial(counts, minors[blocks])
    cells = gq_type * SHAPE[1] * len(_ORDER) + _ORDER[columns]
    return Counts.join([Counts(blocks, cells, young), Counts(blocks, cells + len(_ORDER), counts - young)])


def _mix(effects: Floats) -> Floats:
    """Shares by Hispanic origin and race, in `_ORDER`: `(blocks, 126)`."""
    weights: Floats = np.exp(np.einsum("bf,fc->bc", effects * _SEGREGATION, _LOADINGS)) * _SHARES
    weights /= weights.sum(axis=1, keepdims=True)
    return weights


def _lognormal(spread: float, size: int, rng: Generator) -> Floats:
    """Draws whose mean is one."""
    return rng.lognormal(-(spread**2) / 2, spread, size)


def _share(hispanic: int, races: tuple[int, ...]) -> float:
    if len(races) == 1:
        return _ALONE[hispanic][races[0]]
    if len(races) == 2 and races[0] == 0:
        return _WITH_WHITE[hispanic][races[1] - 1]
    return _RAREST + _COMBINED[hispanic] * float(np.prod([_ODDS[hispanic][race] for race in races]))


def _loading(hispanic: int, races: tuple[int, ...]) -> list[float]:
    """How much each effect moves this group's share."""
    by_race = (0.3 if hispanic else 1) / len(races)
    return [by_race * (race in races) for race in range(6)] + [hispanic]


_GROUPS = [(hispanic, races) for hispanic in range(2) for races in RACES]
# Commonest first: a multinomial draw stops as soon as it has placed everybody.
_ORDER = np.argsort([-_share(*group) for group in _GROUPS], kind="stable")
_SHARES = np.array([_share(*_GROUPS[k]) for k in _ORDER])
_LOADINGS = np.array([_loading(*_GROUPS[k]) for k in _ORDER]).T.copy()
