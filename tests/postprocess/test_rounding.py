"""Rounding against brute force."""

import itertools

import numpy as np
import pytest

from topdown.postprocess.family import Region
from topdown.postprocess.implications import Implication, obey
from topdown.postprocess.round import rounding, tiles
from topdown.postprocess.round.nearest import nearest_table
from topdown.postprocess.round.rounding import round_table

CHAIN = np.array([[0, 0, 0, 0], [0, 0, 0, 1]])


def family(rng, offset=0):
    parent = rng.integers(1, 4, 4)
    table = parent[:, None] * rng.dirichlet(np.ones(3), 4) + offset
    sums = table[:2].sum(axis=0)[None]
    rows = np.array([0, 2]), np.array([0, 1]), np.floor(sums), np.ceil(sums) + rng.integers(0, 2, 3)
    return table, Region(parent + 3 * offset, np.ones((4, 3), bool), *rows)


def candidates(region, low, high):
    shares = [
        [share for share in itertools.product(*map(range, least, most + 1)) if sum(share) == count]
        for count, least, most in zip(region.parent, low, high, strict=True)
    ]
    return [table for table in map(np.array, itertools.product(*shares)) if region.holds(table)]


def margins(table):
    return np.vstack([table, table.sum(axis=0), table[:3].sum(axis=0)])


def distance(rounded, table):
    return np.abs(rounded - table).sum() + np.abs((rounded - table).sum(axis=0)).sum()


@pytest.mark.parametrize("seed", range(30))
def test_rounding_is_the_nearest_table_of_floors_and_ceilings(seed):
    table, region = family(np.random.default_rng(seed), offset=50_000_000 * (seed % 2))
    floors = np.floor(table).astype(int)
    errors = [np.abs(margins(each) - margins(table)) for each in candidates(region, floors, floors + 1)]
    rounded = round_table(table, region, CHAIN)
    error = np.abs(margins(rounded) - margins(table))
    assert region.holds(rounded) and error.max() < 1
    assert error.sum() == pytest.approx(min(each.sum() for each in errors if each.max() < 1), abs=1e-5)


def test_an_integer_table_comes_back_unchanged():
    table = np.arange(12).reshape(4, 3)
    region = family(np.random.default_rng(0))[1]._replace(parent=table.sum(axis=1))
    region = region._replace(low=region.low * 0, high=region.high * np.inf)
    assert (round_table(table + 1e-9, region, CHAIN) == table).all()


@pytest.mark.parametrize("seed", range(5))
def test_rounding_widens_when_no_floor_or_ceiling_meets_the_bounds(seed):
    table, region = family(np.random.default_rng(seed))
    table[:2] = region.parent[:2, None] * np.array([0.0, 0.3, 0.7])
    region = region._replace(low=np.array([[2.0, 0, 0]]), high=np.full((1, 3), np.inf))
    assert round_table(table, region, CHAIN) is None
    best = min(
        distance(each, table) for each in candidates(region, np.zeros((4, 3), int), np.full((4, 3), 3))
    )
    assert distance(nearest_table(table, region), table) <= best + 0.5


@pytest.mark.parametrize("seed", range(10))
def test_an_if_any_rule_is_met_by_a_table_near_the_best(seed):
    table, region = family(np.random.default_rng(seed))
    table[3], region.parent[3] = [0, 0.2, 1.8], 2
    region = region._replace(low=region.low * 0, high=region.high * np.inf)
    rule = Implication("rule", np.arange(4) < 3, np.arange(4) == 3)

    def obeys(each):
        return not (each[:3].any(axis=0) & (each[3] == 0)).any()

    mended = obey(round_table(table, region, CHAIN), table, region, np.arange(4), [rule])
    assert region.holds(mended) and obeys(mended)
    everything = candidates(region, np.zeros((4, 3), int), np.full((4, 3), 3))
    assert distance(mended, table) <= min(distance(each, table) for each in everything if obeys(each)) + 0.5


@pytest.mark.parametrize("seed", range(5))
def test_a_large_family_is_rounded_in_tiles_nearly_as_well_as_whole(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    parent = rng.integers(1, 400, 4)
    table = parent[:, None] * rng.dirichlet(np.ones(300), 4)
    sums = table[:2].sum(axis=0)[None]
    rows = np.array([0, 2]), np.array([0, 1]), np.floor(sums), np.ceil(sums)
    region = Region(parent, np.ones(table.shape, bool), *rows)
    best = np.abs(margins(round_table(table, region, CHAIN)) - margins(table)).sum()
    monkeypatch.setattr(tiles, "TILE", 150)
    monkeypatch.setattr(rounding, "minimise", None)  # The whole program is never solved.
    rounded = round_table(table, region, CHAIN)
    error = np.abs(margins(rounded) - margins(table))
    assert region.holds(rounded) and error.max() < 1
    assert best - 1e-6 <= error.sum() <= 1.03 * best
