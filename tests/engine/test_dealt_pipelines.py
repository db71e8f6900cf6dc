"""Whatever its rules and ties, a wide pipeline ends in a correct release or a refusal before any noise."""

from collections import Counter

import numpy as np
import pytest
from wide_worlds import QUERIES, make_wide_world, random_set

import topdown


def random_world(rng):
    copies = int(rng.choice([*[1] * 9, 301]))
    world = make_wide_world(rng, rng.integers(1, 5), people=rng.choice([1, 30]), copies=copies)
    world.settings["privacy"] = {rng.choice(["rho", "epsilon"]): rng.choice(["0.01", "1", "300"])}
    world.settings["postprocess"] = {"estimator": rng.choice(["full", "classic", "bayes"])}
    split = {level: {"weight": int(rng.integers(level == world.levels[-1], 4))} for level in world.levels}
    for level in split.values():
        level["queries"] = {name: int(rng.integers(0, 3)) for name in QUERIES} | {
            rng.choice(list(QUERIES)): 1
        }
    world.settings["privacy"]["split"] = split
    for _ in range(rng.integers(0, 4)):
        world.forbid(random_set(rng, rng.integers(2, 4)))
    for home in rng.permutation(4)[: rng.integers(0, 3)].tolist():
        world.bound({"home": [home]} if rng.random() < 0.8 else random_set(rng, 2), rng)
    if rng.random() < 0.4:
        world.settings["constraints"].append({"if_any": {"age": [0, 1, 2]}, "then_some": {"age": [18, 19]}})
    return world


def try_random_pipeline(seed, folder):
    rng = np.random.default_rng(seed)
    world, tie = random_world(rng), None
    for level in rng.choice(world.levels, rng.integers(0, 3)).tolist():
        world.settings["invariants"][level] = [rng.choice(["total", "total", "home_band", "faith"])]
    try:
        if seed % 3 == 0:
            earlier = world.run(folder / "earlier", seed + 1)
            tie = {"release": earlier, "by": [["home"], ["band", "home"], ["age", "home"], []][seed % 4]}
        world.run(folder / "later", seed, ties=[tie] if tie else [])
    except topdown.UserError as error:
        assert any(why in str(error) for why in ("cannot be guaranteed", "cannot be met", "would be guesses"))
        assert not (folder / "later").exists()
        return "refused"
    published = world.published(folder / "later")
    world.check_rules(published)
    if tie:
        ours, theirs = (
            world.table(each, world.levels[-1], tie["by"]) for each in (published, world.published(earlier))
        )
        assert ours == theirs
        assert (
            "ties to earlier releases"
            in topdown.verify(folder / "later", tied_to=[earlier], workers=1).checks
        )
    return "tied" if tie else "released"


@pytest.mark.slow
def test_random_rules_and_ties_are_met_or_refused_up_front(tmp_path):
    seeds = range(36)
    outcomes = Counter(try_random_pipeline(seed, tmp_path / str(seed)) for seed in seeds)
    assert outcomes["refused"] < len(seeds) / 2
    assert outcomes["tied"] and outcomes["released"]


def test_zeros_that_link_too_much_are_refused_by_name(tmp_path):
    sizes = {"age": 20} | {f"a{k}": 12 for k in range(8)}
    world = make_wide_world(np.random.default_rng(0), sizes=sizes)
    for value in range(12):
        world.forbid({name: [value] for name in sizes})
    with pytest.raises(topdown.UserError, match=r"constraint 1 \(where age is 0 .* cannot be guaranteed"):
        world.run(tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_rules_that_need_too_large_a_core_are_refused_with_their_attributes(tmp_path):
    world = make_wide_world(np.random.default_rng(0))
    with pytest.raises(topdown.UserError, match=r"by age, sex, .*faith they tell apart 1,008,000 cells"):
        world.run(tmp_path / "out", invariants={"level0": list(QUERIES)})


@pytest.mark.slow
def test_thirty_attributes_are_released_and_more_are_refused_on_loading(tmp_path):
    sizes = {"age": 20} | {f"a{k}": 2 + (k < 28) for k in range(29)}
    world = make_wide_world(np.random.default_rng(0), sizes=sizes, rho="1e4")
    world.settings["queries"] |= {f"q{k}": [f"a{k}", f"a{k + 1}"] for k in range(28)}
    for k in range(29):  # As many questions are not put to children.
        world.records[f"a{k}"] *= world.records["age"] >= 4
        world.forbid({"age": [0, 1, 2, 3], f"a{k}": list(range(1, sizes[f"a{k}"]))})
    published = world.published(world.run(tmp_path / "out"))
    world.check_rules(published)
    assert world.error(published, "level0", ["a27", "a28"]) < 0.03 * len(world.records)
    world.settings["attributes"]["one more"] = [0]
    with pytest.raises(topdown.UserError, match="31 attributes; the limit is 30"):
        world.run(tmp_path / "more")
