"""A dealt release is made, resumed and checked as any other is."""

import numpy as np
import pandas as pd
import pytest
from wide_worlds import make_wide_world

import topdown
from topdown.postprocess.deal.dealer import Dealing
from topdown.release.manifest import read_manifest


@pytest.fixture(scope="module")
def world():
    world = make_wide_world(np.random.default_rng(0), fan_out=5)
    world.forbid({"age": [0, 1, 2, 3], "job": [1, 2, 3, 4, 5]})
    world.bound({"home": [0]}, np.random.default_rng(0))
    world.settings |= {"invariants": {"level0": ["total"]}, "postprocess": {"estimator": "bayes"}}
    return world


@pytest.fixture(scope="module")
def release(world, tmp_path_factory):
    return world.run(tmp_path_factory.mktemp("dealt") / "release")


def test_a_replay_and_a_simulation_give_the_same_tables(world, release):
    assert "replay" in topdown.verify(release, replay=True, workers=1).checks
    pd.testing.assert_frame_equal(world.simulate(), world.published(release), check_dtype=False)


@pytest.mark.slow
def test_a_seeded_run_is_the_same_on_a_cluster(world, release, tmp_path):
    assert read_manifest(world.run(tmp_path / "out", workers=2))["files"] == read_manifest(release)["files"]


def test_a_run_that_stopped_while_dealing_is_finished_with_the_same_tables(
    world, release, tmp_path, monkeypatch
):
    deal = Dealing.deal

    def stop_at_the_smallest(self, *others, **options):
        if not self.areas.batch.children:
            raise MemoryError
        return deal(self, *others, **options)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Dealing, "deal", stop_at_the_smallest)
        world.run(tmp_path / "out")
    assert read_manifest(world.run(tmp_path / "out"))["files"] == read_manifest(release)["files"]


def test_verify_finds_a_record_in_a_zero_outside_the_core(world, tmp_path, monkeypatch):
    deal = Dealing.deal
    schema = world.simulator().design.pipeline.cells

    def make_everyone_a_baby(*others, **options):
        counts = deal(*others, **options)
        return counts._replace(cells=counts.cells % (schema.size // schema.shape[0])).summed()

    monkeypatch.setattr(Dealing, "deal", make_everyone_a_baby)
    with pytest.raises(topdown.CheckError, match="breaks a structural zero, constraint 1"):
        world.run(tmp_path / "out")


def test_aligned_geographies_are_dealt_too(world, tmp_path):
    world.areas["zone"] = np.arange(len(world.areas)) % 2
    geography = world.settings["geography"] | {"overlays": ["zone"], "align": ["zone"]}
    world.check_rules(world.published(world.run(tmp_path / "out", geography=geography)))


@pytest.mark.slow
def test_a_dense_release_ties_to_a_dealt_one_and_back(world, release, tmp_path):
    narrow = {"attributes": {name: world.settings["attributes"][name] for name in ("age", "home")}}
    narrow |= {"queries": {"all": ["age", "home"]}, "invariants": {}, "constraints": []}
    narrow["input"] = world.settings["input"] | {"ignore": ["*"]}
    dense = world.run(tmp_path / "dense", **narrow, ties=[{"release": release, "by": ["band", "home"]}])
    again = world.run(tmp_path / "again", 2, ties=[{"release": dense, "by": ["age", "home"]}])
    first, second, third = (world.published(each) for each in (release, dense, again))
    assert world.table(first, "level2", ["band", "home"]) == world.table(second, "level2", ["band", "home"])
    assert world.table(second, "level2", ["age", "home"]) == world.table(third, "level2", ["age", "home"])
