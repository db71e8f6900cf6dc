"""Rounding against brute force, and against the whole linear program."""

import itertools

import numpy as np
import pytest

from topdown.postprocess.family import Region
from topdown.postprocess.round import rounding
from topdown.postprocess.round.rounding import FittedFamily, number_chain, round_table, round_tables

CHAIN = number_chain(np.array([[0, 0, 0, 0], [0, 0, 0, 1]]))
FIRST_TWO = np.array([[0, 0, -1, -1]])


def family(rng, children=3, most=4, offset=0):
    parent = rng.integers(1, most, 4)
    table = parent[:, None] * rng.dirichlet(np.ones(children), 4) + offset
    sums = table[:2].sum(axis=0)[None]
    bounds = np.floor(sums), np.ceil(sums) + rng.integers(0, 2, children)
    return table, Region(parent + children * offset, np.ones(table.shape, bool), FIRST_TWO, *bounds)


def errors(rounded, table):
    """Of the cells, the totals and the chain's other margin."""
    change = rounded - table
    return np.abs(np.vstack([change, change.sum(axis=0), change[:3].sum(axis=0)]))


def distance(rounded, table):
    return errors(rounded, table).sum()


def controlled_roundings(table, region):
    floors = np.floor(table).astype(int)
    shares = [
        [share for share in itertools.product(*zip(own, own + 1, strict=True)) if sum(share) == count]
        for count, own in zip(region.parent, floors, strict=True)
    ]
    tables = map(np.array, itertools.product(*shares))
    return [each for each in tables if region.holds(each) and errors(each, table).max() < 1]


def exactly(table, region, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(rounding, "_TRIES", 0)
        return round_table(table, region, CHAIN)


@pytest.mark.parametrize("seed", range(30))
def test_rounding_is_the_nearest_table_of_floors_and_ceilings(seed):
    table, region = family(np.random.default_rng(seed), offset=50_000_000 * (seed % 2))
    rounded = round_table(table, region, CHAIN)
    assert region.holds(rounded) and errors(rounded, table).max() < 1
    best = min(distance(each, table) for each in controlled_roundings(table, region))
    assert distance(rounded, table) == pytest.approx(best, abs=1e-5)


def test_an_integer_table_comes_back_unchanged():
    table = np.arange(12).reshape(4, 3)
    region = family(np.random.default_rng(0))[1].without_rows()._replace(parent=table.sum(axis=1))
    assert (round_table(table + 1e-9, region, CHAIN) == table).all()


def test_no_rounding_is_given_when_no_floor_or_ceiling_meets_the_bounds():
    table, region = family(np.random.default_rng(0))
    table[:2] = region.parent[:2, None] * np.array([0.0, 0.3, 0.7])
    region = region._replace(low=np.array([[2.0, 0, 0]]), high=np.full((1, 3), np.inf))
    assert round_table(table, region, CHAIN) is None


@pytest.mark.parametrize("seed", range(5))
def test_deciding_only_the_doubtful_choices_is_nearly_as_good_as_deciding_all(seed, monkeypatch):
    table, region = family(np.random.default_rng(seed), children=300, most=400)
    best = distance(exactly(table, region, monkeypatch), table)
    monkeypatch.setattr(rounding, "minimise_in_tiles", None)
    rounded = round_table(table, region, CHAIN)
    assert region.holds(rounded) and errors(rounded, table).max() < 1
    assert best - 1e-6 <= distance(rounded, table) <= 1.01 * best


@pytest.mark.parametrize("seed", range(5))
def test_a_large_family_is_rounded_in_tiles_nearly_as_well_as_whole(seed, monkeypatch):
    table, region = family(np.random.default_rng(seed), children=300, most=400)
    best = distance(exactly(table, region, monkeypatch), table)
    monkeypatch.setattr(rounding, "TILE", 150)
    rounded = exactly(table, region, monkeypatch)
    assert region.holds(rounded) and errors(rounded, table).max() < 1
    assert best - 1e-6 <= distance(rounded, table) <= 1.03 * best


def test_a_table_of_equal_fractions_is_rounded():
    table, region = np.full((4, 900), 1 / 3), family(np.random.default_rng(0), 900)[1].without_rows()
    rounded = round_table(table, region := region._replace(parent=np.full(4, 300)), CHAIN)
    assert region.holds(rounded) and errors(rounded, table).max() < 1


def test_stacked_families_are_rounded_nearly_as_each_would_be_alone(monkeypatch):
    rng = np.random.default_rng(0)
    families = [FittedFamily(*family(rng, rng.integers(2, 12), 30), np.arange(4)) for _ in range(60)]
    families[::3] = [each._replace(region=each.region.without_rows()) for each in families[::3]]
    ours = best = 0
    for (table, region, _), rounded in zip(families, round_tables(families, CHAIN), strict=True):
        assert region.holds(rounded) and errors(rounded, table).max() < 1
        ours += distance(rounded, table)
        best += distance(exactly(table, region, monkeypatch), table)
    assert best - 1e-6 <= ours <= 1.01 * best
