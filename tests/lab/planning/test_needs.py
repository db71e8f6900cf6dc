from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from worlds import make_world

from topdown import plan, run
from topdown.lab.planning import needs

WIDE = {f"attributes.x{k}": {"from": 1, "to": 50} for k in range(6)}


@pytest.fixture
def world(monkeypatch):
    monkeypatch.setattr(needs, "machine_slowness", lambda: 1.0)
    return make_world(np.random.default_rng(4), shape=(3, 2))


def costs(world, overrides=None, **options):
    return plan(world.settings, overrides=overrides, geography=world.areas, workers=1, **options).costs


def test_the_time_follows_the_machine(world, monkeypatch):
    here = costs(world)
    monkeypatch.setattr(needs, "machine_slowness", lambda: 3.0)
    assert costs(world).seconds == pytest.approx(3 * here.seconds)


def test_hints_of_size_narrow_the_range_of_a_dealt_job(world):
    world.areas["homes"] = 10**6
    sized = costs(world, WIDE | {"geography.size": "homes"})
    told = costs(world, WIDE | {"geography.size": "homes"}, records=3 * 10**6 * len(world.areas))
    assert costs(world, WIDE).seconds < sized.seconds_range[0] < told.seconds_range[0] < told.seconds
    assert told.seconds < told.seconds_range[1] < sized.seconds_range[1]


def test_a_tie_gives_the_number_of_records(world, tmp_path):
    run(world.settings, tmp_path / "first", **world.frames, workers=1)
    total = int(world.published(tmp_path / "first", "level0").sum())
    tied = WIDE | {"ties": [{"release": tmp_path / "first", "by": []}]}
    assert costs(world, tied).seconds_range == pytest.approx(costs(world, tied, records=total).seconds_range)


def test_the_noisy_values_are_those_that_a_run_stores(world, tmp_path):
    world.bound({"a": [2]}, np.random.default_rng(0), empty=0.6)
    run(world.settings, tmp_path / "out", **world.frames, workers=1)
    parts = (tmp_path / "out" / "measurements").iterdir()
    stored = sum(pd.read_parquet(part)["values"].map(len).sum() for part in parts)
    assert costs(world).noisy_values == stored < costs(world, {"constraints": None}).noisy_values


def test_compiling_is_counted_where_nothing_can_be_cached(world, monkeypatch):
    monkeypatch.setattr(needs, "descend", SimpleNamespace(stats=SimpleNamespace(cache_path=None)))
    uncached = costs(world).seconds
    monkeypatch.setattr(needs, "_is_cached", lambda loop: True)
    assert uncached - costs(world).seconds > 5


def test_the_memory_is_bounded_for_any_input_and_a_number_of_records_narrows_it(world):
    blind, told = (
        plan(world.settings, overrides=WIDE, geography=world.areas, records=n) for n in (None, 1000)
    )
    assert blind.costs.memory_bytes >= costs(world, WIDE, records=10**9).memory_bytes
    assert told.costs.likely_memory_bytes == told.costs.memory_bytes < min(2**31, blind.costs.memory_bytes)
    assert "for any input" in str(blind) and "for any input" not in str(told)
