"""Entries that public rules make zero are not drawn, and the parts say which they hold."""

import numpy as np
import pandas as pd
import pytest
from worlds import make_world

import topdown
from topdown.pipeline.rules import split_columns
from topdown.release.measurements import MeasurementLayout, read_measurements
from topdown.release.reader import Release


def ruled_world(seed, **options):
    rng = np.random.default_rng(seed)
    world = make_world(rng, **options)
    world.forbid({"a": [int(rng.integers(4))], "c": [1, 2]})
    for where in {"b": [0]}, {"b": [1]}, {"b": [0], "a": rng.choice(4, 2, replace=False).tolist()}:
        world.bound(where, rng, empty=0.4)
    return world


def possible_cells(world):
    """`(smallest areas, *attributes)`: 1 where no constraint says that there is nobody."""
    possible = np.ones_like(world.truth)
    for each in world.settings["constraints"]:
        empty = world.areas[each["max"]["column"]] == 0 if each["max"] else np.ones(len(possible), bool)
        possible[np.ix_(empty, *(each["where"].get(name, range(size)) for name, size in world._sizes))] = 0
    return possible


@pytest.mark.parametrize("seed", range(10))
def test_an_entry_is_drawn_exactly_if_one_of_its_cells_can_hold_somebody(seed):
    world = ruled_world(seed)
    simulator = world.simulator(**{"privacy.rho": "1/100000000000000"})  # Noise is then never zero.
    [batch] = simulator.batched.batches[-1]
    queries = simulator.design.budget.levels[-1]
    answers = split_columns(simulator.measured(seed).answers(batch), [each.margin.size for each in queries])
    for query, own in zip(queries, answers, strict=True):
        expected = world.margin(possible_cells(world), query.name).reshape(own.shape) > 0
        assert ((own != 0) == expected).all(), query.name


def test_a_parent_leaves_out_what_a_constraint_makes_zero_in_all_its_children():
    rng = np.random.default_rng(0)
    world = make_world(rng)
    world.bound({"b": [0]}, rng, empty=0.8)
    simulator = world.simulator(**{"privacy.rho": "1/100000000000000"})
    [batch] = simulator.batched.batches[1]
    queries = {each.name: each.margin.size for each in simulator.design.budget.levels[1]}
    answers = split_columns(simulator.measured(0).answers(batch), list(queries.values()))
    expected = world.sums(world.margin(possible_cells(world), "b"), "level1") > 0
    assert 0 < expected[:, 0].sum() < len(batch)
    assert ((dict(zip(queries, answers, strict=True))["b"] != 0) == expected).all()


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("largest", "narrowed"), [(2**31, np.int32), (2**45, np.int64)])
def test_a_part_gives_back_what_was_drawn(tmp_path, version, largest, narrowed):
    simulator, rng = ruled_world(1).simulator(), np.random.default_rng(0)
    for batch in simulator.batched.all:
        layout = MeasurementLayout(simulator.design, simulator.batched.areas(batch), version)
        noisy = [
            rng.integers(-largest, largest, m.patterns[m.kinds].sum() if m else (len(batch), q.margin.size))
            for q, m in zip(layout.queries, layout.masks, strict=True)
        ]
        (tmp_path / "part").write_bytes(layout.encode(noisy))
        assert (read_measurements(tmp_path / "part", len(batch)) == layout.dense(noisy)).all()
        narrow = read_measurements(tmp_path / "part", len(batch), narrow=True)
        assert (narrow == layout.dense(noisy)).all()
        assert narrow.dtype == (narrowed if version > 1 else np.int64)


def test_pandas_alone_finds_every_answer_in_its_place(tmp_path):
    world = ruled_world(2, rho=10**9)
    topdown.run(world.settings, tmp_path / "out", **world.frames, workers=1)
    rows = pd.read_parquet(tmp_path / "out/measurements/level2.parquet").query("query == 'abc'")
    table = np.zeros((len(rows), rows["size"].iloc[0]), int)
    for own, row in zip(table, rows.itertuples(), strict=True):
        stretches = [each.split("-") for each in row.entries.split(",") if each]
        own[[k for first, last in stretches for k in range(int(first), int(last) + 1)]] = row.values
    assert rows["area"].tolist() == world.areas["id"].tolist()
    assert (table == world.truth.reshape(table.shape)).all()
    assert rows["values"].map(len).sum() == possible_cells(world).sum() < table.size / 2


def test_a_part_that_claims_other_entries_is_found(tmp_path):
    world = ruled_world(3)
    topdown.run(world.settings, tmp_path / "out", **world.frames, workers=1)
    release = Release.open(tmp_path / "out")
    [batch] = release.batched.batches[-1]
    path, layout = (
        release.part("measurements", batch),
        MeasurementLayout(release.design, release.batched.areas(batch)),
    )
    rows = pd.read_parquet(path)
    forged = rows.assign(entries=rows["entries"].replace("0-0", "")).astype({"area": object, "query": object})
    forged.to_parquet(path, index=False)
    with pytest.raises(topdown.CheckError, match="does not measure each"):
        layout.check(path, np.zeros((len(batch), len(layout.queries))))
    with pytest.raises(topdown.CheckError, match="one value for each of its entries"):
        read_measurements(path, len(batch))
    for beyond in "1-1", "1-0":  # The total has one entry.
        forged.assign(entries=rows["entries"].replace("0-0", beyond)).to_parquet(path, index=False)
        with pytest.raises(topdown.CheckError, match="entries that its query does not have"):
            read_measurements(path, len(batch))


def test_a_part_is_read_the_same_in_pieces_of_any_size(tmp_path, monkeypatch):
    world = ruled_world(4)
    topdown.run(world.settings, tmp_path / "out", **world.frames, workers=1)
    release = Release.open(tmp_path / "out")
    [batch] = release.batched.batches[-1]
    whole = release.measurements(batch)
    for size in 1, 7, 50:
        monkeypatch.setattr("topdown.release.measurements._VALUES_AT_ONCE", size)
        assert (release.measurements(batch) == whole).all()
