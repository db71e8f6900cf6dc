import math
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from worlds import make_world, random_split

from topdown.common.errors import UserError
from topdown.engine.simulation import Simulator
from topdown.inputs.geography import read_geography
from topdown.inputs.layout import is_open, read_and_choose
from topdown.inputs.records import read_truth
from topdown.lab.evaluation.metrics import mean_error
from topdown.lab.tuning.goals import FIRST_SEED, Goals
from topdown.lab.tuning.optimize import optimize
from topdown.lab.tuning.search import RESERVE
from topdown.lab.tuning.solving import Aim, ClosedForm, Problem
from topdown.pipeline.design import Design
from topdown.pipeline.model import load_pipeline

NORMAL = math.sqrt(2 / math.pi)
AREAS = pd.DataFrame(
    [(f"{a}{b:02}", f"p{(a + b // 7) % 3}") for a in range(8) for b in range(25)], columns=["id", "place"]
)
SPARSE = pd.DataFrame(
    [(area, k % 3, 1 + k % 7) for k, area in enumerate(AREAS["id"][::2])], columns=["id", "kind", "n"]
)


def settings(*targets, **sections):
    return {
        "input": {"area": "id", "count": "n"},
        "geography": {
            "area": "id",
            "levels": {"tract": {"prefix": 1}, "block": {"prefix": 3}},
            "overlays": ["place"],
        },
        "attributes": {"kind": list(range(8))},
        "queries": {"total": [], "cells": ["kind"]},
        "privacy": {"rho": "1/10"},
        "targets": [dict(zip(("geography", "query", "error"), each, strict=True)) for each in targets],
    } | sections


def tuned(*targets, smallest=False, **sections):
    return optimize(settings(*targets, **sections), geography=AREAS, smallest_budget=smallest)


def shares(optimum):
    return {(row.level, row.query): row.after for row in optimum.split.itertuples() if row.after}


ONE_LEVEL = {"area": "id", "levels": {"block": {"prefix": 3}}}


@pytest.mark.parametrize(
    ("privacy", "variance"),
    [
        ({"rho": 1}, lambda budgets: 1 / budgets["rho"]),
        ({"rho": 1, "neighbours": "add-remove", "records_per_person": 3}, lambda b: 9 / 2 / b["rho"]),
        ({"epsilon": 1, "delta": "1e-10"}, lambda budgets: 1 / budgets["rho"]),
        ({"epsilon": 1}, lambda budgets: 1 / (2 * math.sinh(budgets["epsilon"] / 4) ** 2)),
    ],
)
def test_the_smallest_budget_for_one_query_is_the_known_one(privacy, variance):
    queries = {"cells": ["kind"]}
    optimum = tuned(
        ("block", "cells", 40), smallest=True, privacy=privacy, geography=ONE_LEVEL, queries=queries
    )
    assert 39.9 < 8 * NORMAL * math.sqrt(variance(optimum.budgets.loc["after"])) <= 40
    assert optimum.pipeline["privacy"].keys() == {*privacy, "split"}


def test_medians_keep_their_share_and_the_tables_still_meet_their_targets():
    medians = {"attribute": "kind", "levels": ["tract"], "share": "1/4"}
    plain, both = (tuned(("block", "cells", 40), smallest=True, medians=each) for each in (None, medians))
    assert both.met
    assert both.pipeline["medians"] == medians
    assert both.budgets.loc["after", "rho"] == pytest.approx(
        plain.budgets.loc["after", "rho"] / 0.75, rel=2e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("budget", [{"rho": "1/2"}, {"epsilon": 2}])
@pytest.mark.parametrize("seed", range(2))
def test_no_random_or_nearby_split_is_better_on_an_uneven_tree(seed, budget):
    rng = np.random.default_rng(seed)
    world = make_world(rng, shape=(3, 2))
    world.bound({"b": [0]}, rng)
    pairs = [("level1", "total"), ("level1", "band"), ("level2", "a"), ("level2", "ab")]
    world.settings |= {
        "privacy": dict(budget),
        "invariants": {"level0": ["total"]},
        "targets": [{"geography": g, "query": q, "error": int(rng.integers(3, 20))} for g, q in pairs],
    }
    optimum = optimize(world.settings, geography=world.areas)
    pipeline = load_pipeline(optimum.pipeline, geography=world.areas)
    goals = Goals(Design.of(pipeline), read_geography(pipeline), pipeline.targets, None)

    def worst(split):
        design = Design.of(load_pipeline(world.settings, {"privacy.split": split}, geography=world.areas))
        return (goals.trial(design).errors / optimum.errors["target"]).max()

    def nearby(level):
        if level == "0":
            return level
        queries = {name: float(weight) * rng.lognormal(0, 0.2) for name, weight in level["queries"].items()}
        return {"weight": sum(queries.values()), "queries": queries}

    best = optimum.pipeline["privacy"]["split"]
    assert worst(best) == pytest.approx(optimum.worst_ratio)
    for _ in range(8):
        random_split(world, rng, unmeasured=0.4)
        assert worst(world.settings["privacy"]["split"]) > optimum.worst_ratio
        assert worst({name: nearby(level) for name, level in best.items()}) > 0.99 * optimum.worst_ratio


def test_nothing_is_spent_on_an_invariant_and_no_cell_is_left_unmeasured():
    optimum = tuned(("tract", "total", 1), ("block", "total", 1), invariants={"tract": ["total"]})
    expected = {("block", "total"): 1 - RESERVE, ("block", "cells"): RESERVE}
    assert shares(optimum) == pytest.approx(expected, rel=1e-2)
    assert optimum.errors["after"][0] == 0


def test_aligning_moves_an_overlays_budget_to_the_pieces_and_saves_most_of_it():
    geography = settings()["geography"]
    plain, aligned = (
        tuned(("place", "total", 9), smallest=True, geography=geography | {"align": align})
        for align in ([], ["place"])
    )
    assert plain.met
    assert aligned.met
    assert shares(plain)["block", "total"] > 0.5
    assert shares(aligned)["tract", "total"] > 0.9
    assert aligned.budgets.loc["after", "rho"] < plain.budgets.loc["after", "rho"] / 2


def test_missed_targets_are_reported_with_the_nearest_that_can_be_met(caplog):
    optimum = tuned(("block", "cells", 2), ("tract", "total", 1))
    assert not optimum.met
    assert "The nearest that can" in str(optimum)
    assert "--smallest-budget" in caplog.text
    nearest = [(row.geography, row.query, row.after * 1.005) for row in optimum.errors.itertuples()]
    assert tuned(*nearest).met


def test_a_split_that_cannot_be_bettered_is_kept():
    privacy = {"rho": 1, "split": {"tract": 0, "block": {"weight": 7, "queries": {"total": 1}}}}
    optimum = tuned(
        ("block", "total", 2),
        privacy=privacy,
        geography=ONE_LEVEL | {"levels": {"tract": {"prefix": 3}, "block": {"prefix": 3}}},
    )
    assert optimum.pipeline["privacy"]["split"]["block"] == {"weight": "7", "queries": {"total": "1"}}


def test_weights_are_short_and_a_levels_is_the_exact_sum_of_its_queries():
    split = tuned(("block", "cells", 20), ("tract", "total", 3), ("tract", "cells", 30)).pipeline["privacy"][
        "split"
    ]
    for level in split.values():
        assert Fraction(level["weight"]) == sum(map(Fraction, level["queries"].values()))
        assert all(len(weight.replace(".", "").strip("0")) <= 3 for weight in level["queries"].values())


@pytest.mark.parametrize(("public", "trials"), [(None, 20), (False, 20), (True, 0)])
def test_input_is_read_only_if_it_is_public(tmp_path, public, trials):
    changes = {"input.path": tmp_path / "absent.csv", "input.public": public}
    given = settings(("block", "cells", 20))
    optimum = optimize(given, overrides=changes, geography=AREAS, trials=trials)
    assert optimum.seeds == ()
    assert "No input was read" in str(optimum)
    with pytest.raises(UserError, match=r"absent\.csv"):
        optimize(given, overrides=changes | {"input.public": True}, geography=AREAS)


@pytest.mark.slow
def test_simulation_finds_a_far_smaller_budget_for_sparse_tables_which_holds_on_other_seeds():
    given, frames = (
        settings(("block", "cells", 2.5), ("block", "total", 1.5)),
        {"input": SPARSE, "geography": AREAS},
    )
    closed = optimize(given, smallest_budget=True, **frames)
    optimum = optimize(given, smallest_budget=True, trials=12, overrides={"input.public": True}, **frames)
    assert optimum.met
    assert optimum.budgets.loc["after", "rho"] < closed.budgets.loc["after", "rho"] / 4
    assert min(optimum.seeds) > FIRST_SEED + 12
    pipeline = load_pipeline(optimum.pipeline, **frames)
    geography = read_geography(pipeline)
    truth = read_truth(pipeline, geography)
    simulator = Simulator.of(Design.of(pipeline), geography, truth)
    runs = [simulator.run(seed) for seed in range(60)]
    ratios = []
    for row in optimum.errors.itertuples():
        margin = pipeline.cells.margin(pipeline.queries[row.query])
        error = np.mean([mean_error(geography, row.geography, margin, truth, run) for run in runs])
        assert error == pytest.approx(row.after, abs=5 * row.std_error)
        ratios.append(error / row.target)
    assert 0.9 < max(ratios) < 1.02


@pytest.mark.parametrize(
    ("privacy", "error"),
    [({"rho": "1e-9"}, 1e-3), ({"epsilon": 10**7}, 1e12), ({"epsilon": 1, "delta": "1/2"}, 1e12)],
)
def test_extreme_targets_and_budgets_get_an_answer(privacy, error):
    optimum = tuned(("block", "cells", error), ("tract", "total", error), smallest=True, privacy=privacy)
    assert optimum.met == (error > 1)  # The estimator takes no variance to be below 1e-4.
    assert (optimum.budgets.loc["after", "rho"] < optimum.budgets.loc["before", "rho"]) == optimum.met


@pytest.mark.parametrize("public", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_starts_from_a_split_that_does_not_measure_a_target(public):
    split = {"tract": 0, "block": {"weight": 1, "queries": {"total": 1}}}
    changes = {"privacy.split": split, "input.public": public}
    given, frames = settings(("block", "cells", 2.5)), {"input": SPARSE, "geography": AREAS}
    optimum = optimize(given, smallest_budget=True, trials=5, overrides=changes, **frames)
    assert np.isfinite(optimum.errors["before"][0]) == public
    assert 0.8 < optimum.worst_ratio <= 1
    assert "Every target is met" in str(optimum)


def test_a_tiny_amount_is_dropped_unless_a_target_depends_on_it():
    pipeline = load_pipeline(settings(("tract", "total", 9)), geography=AREAS)
    form = ClosedForm(Goals(Design.of(pipeline), read_geography(pipeline), pipeline.targets, None))
    problem = Problem(form, form.corrected([]), np.zeros((2, 2)), Aim.BUDGET, 1)
    kept = problem.without_negligible(np.array([[1e-3, 1e-6], [1e-7, 1]]))
    assert kept.tolist() == [[1e-3, 0], [0, 1]]


def test_a_budget_over_the_ledgers_limit_is_warned_of_and_the_ledger_is_left_alone(tmp_path, caplog):
    privacy = {"rho": "1/10", "ledger": {"path": tmp_path / "ledger.db", "limit": {"rho": "1/2"}}}
    assert tuned(("block", "cells", 5), smallest=True, privacy=privacy).met
    assert "over the ledger's limit of rho 0.5" in caplog.text
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"targets": None}, r"targets: optimize needs at least one, such as\n.*\n.*geography: block"),
        ({"privacy": {"epsilon": 2, "neighbours": "local"}}, "neighbours: local .* no split to optimize"),
        ({"invariants.block": ["total"]}, "the invariants make every one exact"),
        ({"targets.0.geography": "blok"}, "did you mean 'block'"),
    ],
)
def test_refuses_what_has_no_answer(changes, message):
    with pytest.raises(UserError, match=message):
        optimize(settings(("block", "total", 2)), overrides=changes, geography=AREAS)


def test_refuses_an_overlay_without_areas():
    with pytest.raises(UserError, match="place"):
        optimize(settings(("place", "total", 2)), geography=AREAS.assign(place=""))


def test_tuning_starts_from_the_layout_and_the_queries_that_a_run_would_choose_and_writes_them():
    attributes = {name: [0, 1] for name in "abc"}
    tables = {by: {"by": list(by)} for by in ("ab", "bc", "ac")}
    given = settings(attributes=attributes, queries={}, tables=tables, privacy={"epsilon": 2})
    chosen = read_and_choose(load_pipeline(given, geography=AREAS))[0]
    written = load_pipeline(optimize(given, geography=AREAS, trials=2).pipeline, geography=AREAS)
    assert written.geography.cuts == chosen.geography.cuts != ()
    assert "by_a_b_c" in written.queries and not is_open(written)
