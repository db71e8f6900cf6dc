"""A synthetic country of any size, in the schemas of the 2020 US census: its map, and then its people.

A block's shares by race and Hispanic origin follow a multinomial logit model. Each of the six races, and
Hispanic origin, has a random effect of the state, county, tract, block group and block, so neighbours are
alike. benchmarks/realism.py compares the result with real data.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.random import Generator
from scipy.special import ndtri
from tqdm import tqdm

from topdown.common import limits
from topdown.common.arrays import Counts, Floats, Ints
from topdown.common.errors import UserError, unknown
from topdown.pipeline.model import PathName
from topdown.publish.exports.files import row_writer
from topdown.release.outputs import new_folder
from topdown.us.census import FACILITY_COLUMNS, RACES, SHAPE, counts_table, padded
from topdown.us.dhc import detailed_counts
from topdown.us.pipelines import PIPELINE, write_census, write_pipeline

FORMATS = ("parquet", "csv")
SCHEMAS = ("pl94", "dhc")
_BLOCK_GROUPS_PER_BATCH = 800


def synth(
    blocks: int, out: PathName, *, seed: int = 0, format: str = "parquet", schema: str = "pl94"
) -> Path:
    """Write a country of exactly `blocks` blocks into a new or empty folder. Returns its pipeline's path.

    That pipeline is the redistricting release. With the `schema` "dhc" there is a second beside it,
    `detailed.yaml`, for detailed tables of the same people that are tied to that release, and
    `census.yaml` has both as products.
    """
    if not 1 <= blocks <= limits.AREAS:
        raise UserError(f"--blocks must be from 1 to {limits.AREAS:,}, not {blocks:,}")
    if seed < 0:
        raise UserError(f"--seed must not be negative, not {seed}")
    if format not in FORMATS:
        raise UserError(unknown("format", format, FORMATS))
    if schema not in SCHEMAS:
        raise UserError(unknown("schema", schema, SCHEMAS))
    detailed = schema == "dhc"
    templates = {PIPELINE: "synth"} | ({"detailed.yaml": "dhc"} if detailed else {})
    people = 0
    rng = np.random.default_rng([seed, 1])  # The details' own, so a seed gives one country in both schemas.
    with (
        new_folder(Path(out)) as folder,
        row_writer(folder / f"areas.{format}") as append_areas,
        row_writer(folder / f"counts.{format}") as append_counts,
        row_writer(folder / f"detailed.{format}") as append_detailed,
        tqdm(total=blocks, desc="synth", unit=" blocks", unit_scale=True, disable=None) as progress,
    ):
        for areas, counts in batches(blocks, seed):
            append_areas(areas)
            append_counts(counts)
            if detailed:
                append_detailed(detailed_counts(counts, rng))
            people += int(counts["count"].to_numpy().sum())
            progress.update(len(areas))
        for name, template in templates.items():
            write_pipeline(folder / name, template, areas.column_names, format, detailed=detailed)
        if detailed:
            write_census(folder, {"redistricting": PIPELINE, "detailed": "detailed.yaml"})
    written = ", then ".join(str(Path(out) / name) for name in templates)
    logging.getLogger("topdown").info(f"Made up {people:,} people in {blocks:,} blocks: {written}")
    return Path(out) / PIPELINE


def batches(blocks: int, seed: int = 0) -> Iterator[tuple[pa.Table, pa.Table]]:
    """The rows of the areas file and of the counts file, some 20,000 blocks at a time, in order of id."""
    rng = np.random.default_rng(seed)
    country = draw_country(blocks, rng)
    effects, sizes = _draw_effects(country, rng), np.diff(country.starts)
    for start in range(0, len(sizes), _BLOCK_GROUPS_PER_BATCH):
        groups = slice(start, start + _BLOCK_GROUPS_PER_BATCH)
        ids = _draw_blocks(country, groups, rng)
        quarters, people = _draw_residents(sizes[groups], effects[groups], rng)
        yield pa.table(ids | quarters), counts_table(ids["geoid"], people)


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
    """A country with the fan-outs of the United States. Even a small one has several areas at each level."""
    scale = blocks / _BLOCKS
    groups, tracts = max(1, round(_BLOCK_GROUPS * scale)), max(1, round(_TRACTS * scale))
    states = min(max(2, round(_STATES * scale**0.5)), _STATES, max(1, tracts // 4))
    counties = max(round(_COUNTIES * scale), min(2 * states, tracts))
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


def _draw_blocks(country: Country, groups: slice, rng: Generator) -> dict[str, pa.Array]:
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


def _draw_effects(country: Country, rng: Generator) -> Floats:
    """The sum of the random effects of each block group and its ancestors: `(block groups, 7)`."""
    levels = (*country.ancestors, np.arange(len(country.ids)))
    effects = np.zeros((len(country.ids), len(_SEGREGATION)))
    for areas, deviation in zip(levels, _DEVIATIONS, strict=True):
        effects += rng.normal(0, deviation, (areas[-1] + 1, len(_SEGREGATION)))[areas]
    return effects


def _draw_residents(sizes: Ints, effects: Floats, rng: Generator) -> tuple[dict[str, Ints], Counts]:
    """The living quarters and the people of block groups of `sizes` blocks, within the 2020 constraints."""
    effects = np.repeat(effects, sizes, axis=0)
    effects += rng.normal(0, _BLOCK_DEVIATION, effects.shape)
    # Shares by Hispanic origin and race, in `_ORDER`: `(blocks, 126)`.
    mix = np.exp(np.einsum("bf,fc->bc", effects * _SEGREGATION, _LOADINGS)) * _SHARES
    mix /= mix.sum(axis=1, keepdims=True)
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
    return columns, Counts.join(parts).summed()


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
    return [by_race if race in races else 0 for race in range(6)] + [hispanic]


_GROUPS = [(hispanic, races) for hispanic in range(2) for races in RACES]
# Commonest first: a multinomial draw stops as soon as it has placed everybody.
_ORDER = np.argsort([-_share(*group) for group in _GROUPS], kind="stable")
_SHARES = np.array([_share(*_GROUPS[k]) for k in _ORDER])
_LOADINGS = np.array([_loading(*_GROUPS[k]) for k in _ORDER]).T.copy()
