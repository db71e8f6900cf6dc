"""The map of a synthetic country: its hierarchy, places and districts."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.random import Generator
from scipy.special import ndtri

from topdown.common.arrays import Ints
from topdown.us.census import padded

# The United States in 2020, in round numbers. Blocks are those with living quarters.
_STATES, _COUNTIES, _TRACTS, _BLOCK_GROUPS, _BLOCKS = 51, 3_100, 85_000, 240_000, 5_900_000
_BLOCKS_PER_PLACE, _BLOCKS_PER_DISTRICT = 125, 1_200
_RAGGED_EDGE = 5  # How many blocks deep two neighbours on an overlay interlock.


@dataclass(frozen=True)
class Country:
    """Blocks are numbered from zero in the order of their ids, and near numbers are neighbours."""

    ancestors: tuple[Ints, ...]
    """The number of each block group's state, county and tract: three `(block groups,)`."""
    ids: Ints
    """Each block group's 12-digit id."""
    starts: Ints
    """Each block group's first block, then the number of blocks: `(block groups + 1,)`."""
    places: Ints
    """The first block of each run that is one place or, every third time, in none."""
    districts: Ints
    """The first block of each district."""


def draw_country(blocks: int, rng: Generator) -> Country:
    """A country with the fan-outs of the United States, as far as this many blocks allow."""
    states, counties, tracts, groups = _area_counts(blocks)
    # The spreads give the nation a Texas of 250 counties and a Los Angeles of 2,500 tracts. The
    # caps keep a tract's block groups within one digit, and a block group's blocks within three.
    fan_outs = (
        _apportion(counties, states, rng, spread=0.71),
        _apportion(tracts, counties, rng, spread=1.63),
        _apportion(groups, tracts, rng, spread=0.5, cap=2.5),
    )
    ids = np.arange(1, states + 1)
    ancestors: list[Ints] = []
    for fan_out, digits in zip(fan_outs, (3, 6, 1), strict=True):
        parents = np.repeat(np.arange(len(ids)), fan_out)
        ancestors = [*(above[parents] for above in ancestors), parents]
        ids = ids[parents] * 10**digits + _ranks(fan_out) + 1
    starts = _starts(_apportion(blocks, groups, rng, spread=0.7, cap=3.5))
    places = _runs(blocks, _BLOCKS_PER_PLACE, rng, spread=1.4)
    districts = _runs(blocks, _BLOCKS_PER_DISTRICT, rng, spread=0.2)
    return Country(tuple(ancestors), ids, starts, places, districts)


def draw_blocks(country: Country, groups: slice, rng: Generator) -> dict[str, pa.Array]:
    """The `geoid`, `place` and `district` of the blocks in a run of block groups."""
    sizes = np.diff(country.starts[groups.start : groups.stop + 1])
    blocks = country.starts[groups.start] + np.arange(sizes.sum())
    states = country.ancestors[0]
    state = np.repeat(states[groups], sizes)
    first_in_state = country.starts[np.searchsorted(states, state)]

    def run_within_state(runs: Ints) -> Ints:
        position = np.maximum(blocks + rng.normal(0, _RAGGED_EDGE, len(blocks)), first_in_state)
        first_run = np.searchsorted(runs, first_in_state, "right")
        return np.asarray(np.searchsorted(runs, position, "right") - first_run + 1)

    place, district = run_within_state(country.places), run_within_state(country.districts)
    return {
        "geoid": padded(np.repeat(country.ids[groups], sizes) * 1000 + _ranks(sizes)),
        "place": pc.if_else(place % 3 == 2, None, padded((state + 1) * 10**5 + place, 7)),
        "district": padded((state + 1) * 10**4 + district, 6),
    }


def _area_counts(blocks: int) -> tuple[int, int, int, int]:
    """States, counties, tracts and block groups. Even a small country has several of each."""
    scale = blocks / _BLOCKS
    groups, tracts = max(1, round(_BLOCK_GROUPS * scale)), max(1, round(_TRACTS * scale))
    states = min(max(2, round(_STATES * scale**0.5)), _STATES, max(1, tracts // 4))
    counties = max(round(_COUNTIES * scale), min(2 * states, tracts))
    return states, counties, tracts, groups


def _apportion(total: int, parts: int, rng: Generator, spread: float, cap: float = np.inf) -> Ints:
    """`parts` positive sizes that sum to `total`, lognormal up to `cap` standard deviations.

    They are shuffled quantiles, not draws, so that the largest is as large for every seed.
    """
    scores = np.minimum(ndtri((np.arange(parts) + 0.5) / parts), cap)
    shares = np.cumsum(np.exp(spread * rng.permutation(scores)))
    ends: Ints = np.rint(shares / shares[-1] * (total - parts)).astype(np.int64)
    return 1 + np.diff(ends, prepend=0)


def _runs(blocks: int, mean: int, rng: Generator, spread: float) -> Ints:
    count = min(blocks, max(6, blocks // mean))
    return _starts(_apportion(blocks, count, rng, spread))[:-1]


def _starts(sizes: Ints) -> Ints:
    return np.concatenate([[0], np.cumsum(sizes)])


def _ranks(sizes: Ints) -> Ints:
    """Each item's position within its run, given the runs' sizes."""
    return np.arange(sizes.sum()) - np.repeat(_starts(sizes)[:-1], sizes)
