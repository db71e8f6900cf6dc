"""Whatever the tree, schema and rules, a run ends in a correct release or in a refusal before any noise."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from worlds import check_tables, make_world, random_rules, random_where, random_world

import topdown


def release(world, seed):
    """Run, read the release with pandas alone, and check it. Gives its fallbacks."""
    with TemporaryDirectory() as folder:
        out = Path(folder) / "release"
        try:
            topdown.run(world.settings, out, **world.frames, seed=seed, workers=1)
        except topdown.UserError:
            assert not list(Path(folder).iterdir())
            raise
        smallest = world.published(out, world.levels[-1])
        for level in world.levels:
            assert (world.published(out, level) == world.sums(smallest, level)).all()
        check_tables(world, smallest)
        return json.loads((out / "manifest.json").read_text())["fallbacks"]


def simulate(world, seed):
    """The same steps in memory, which is several times as quick."""
    check_tables(world, world.dense(world.simulator().run(seed)))


@pytest.mark.parametrize(
    ("make", "seeds"),
    [(simulate, range(30)), pytest.param(release, range(30, 90), marks=pytest.mark.slow)],
)
def test_random_rules_are_met_or_refused_up_front_and_most_are_met(make, seeds):
    refusals = []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        try:
            make(random_rules(random_world(rng), rng), seed)
        except topdown.UserError as error:
            refusals.append(str(error))
    assert all("cannot be guaranteed" in each or "cannot be met" in each for each in refusals)
    assert 0 < len(refusals) < len(seeds) / 2


@pytest.mark.parametrize("seed", range(12))
def test_census_rules_with_totals_invariant_at_any_level_are_accepted(seed):
    rng = np.random.default_rng(seed)
    world = make_world(rng, 4, (5, 2, 2), mean=rng.choice([0.5, 20]), rho=rng.choice(["0.001", "1"]))
    world.forbid({"a": [3], "b": [0]})
    for kind in range(5):
        world.bound({"a": [kind]}, rng, empty=0.6)
    world.settings["invariants"] = {rng.choice(world.levels): ["total"]}
    world.settings["postprocess"] = {"estimator": rng.choice(["full", "classic"])}
    if rng.random() < 0.5:
        world.settings["constraints"].append({"if_any": {"b": [0]}, "then_some": {"b": [1]}})
    simulate(world, seed)


@pytest.mark.parametrize("seed", range(12))
def test_any_one_margin_may_be_invariant_at_any_level(seed):
    rng = np.random.default_rng(seed)
    world = random_world(rng)
    world.forbid(random_where(world, rng))
    world.settings["invariants"] = {rng.choice(world.levels): [rng.choice(list(world.settings["queries"]))]}
    simulate(world, seed)


@pytest.mark.parametrize("estimator", ["full", "classic", "bayes"])
@pytest.mark.parametrize("budget", [{"rho": "1e9"}, {"epsilon": "1e9"}])
@pytest.mark.parametrize("mean", [2, 1e7])
def test_a_huge_budget_returns_the_input(estimator, budget, mean):
    rng = np.random.default_rng(3)
    world = make_world(rng, mean=mean)
    world.bound({"a": [0]}, rng)
    world.settings |= {"privacy": budget, "postprocess": {"estimator": estimator}}
    assert (world.dense(world.simulator().run(1)) == world.truth).all()


@pytest.mark.slow
def test_a_parent_is_never_given_a_table_that_its_blocks_cannot_share():
    """Two blocks of exactly 10 that allow the types {0, 1} and {2, 3} cannot share (9, 9, 1, 1)."""
    world = make_world(np.random.default_rng(0), 3, (4,), fan_out=1, rho="0.001")
    world.areas = world.areas.iloc[[0, 0, 0]].assign(
        id=["x000", "x001", "x010"], level1=["x00", "x00", "x01"]
    )
    world.areas["level2"], world.truth = (
        world.areas["id"],
        np.array([[5, 5, 0, 0], [0, 0, 5, 5], [9, 9, 9, 9]]),
    )
    for kind in range(4):
        world.areas[f"low{kind}"], world.areas[f"high{kind}"] = 0, 99 * world.truth[:, kind]
        bounds = {"min": {"column": f"low{kind}"}, "max": {"column": f"high{kind}"}}
        world.settings["constraints"].append({"where": {"a": [kind]}, **bounds})
    world.settings |= {"invariants": {"level2": ["total"]}, "postprocess": {"estimator": "classic"}}
    for seed in range(4):
        assert release(world, seed) == {}
