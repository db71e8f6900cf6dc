"""The native solver against cvxpy, on the families that real runs make."""

import numpy as np
import pytest
from scipy.optimize import minimize
from worlds import make_world, random_split

from topdown.pipeline.moments import variance_of
from topdown.postprocess.fit import native, reference


def families(world, monkeypatch, **overrides):
    seen, solve = [], native.solve
    with monkeypatch.context() as patch:
        patch.setattr(native, "solve", lambda *problem: seen.append(problem) or solve(*problem))
        world.simulator(**overrides).run(1)
    return seen


@pytest.mark.parametrize("seed", range(12))
def test_native_and_cvxpy_find_the_same_table(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    world = make_world(rng, mean=[1, 30, 3e6][seed % 3])
    random_split(world, rng)
    if seed % 2:
        world.forbid({"a": [3], "b": [0]})
        for kind in range(3):
            world.bound({"a": [kind]}, rng)
    if seed % 4 > 1:
        world.settings["invariants"] = {rng.choice(world.levels): ["total"]}
    problems = families(world, monkeypatch)
    assert problems
    for problem in problems:
        (ours, converged), (theirs, solved) = native.solve(*problem), reference.solve(*problem)
        assert converged and solved
        assert np.abs(ours - theirs).max() < 0.1


def test_cvxpy_minimises_the_weighted_error_of_the_measurements(monkeypatch):
    """An oracle for the oracle, written from the measurements and with none of our algebra."""
    world = make_world(np.random.default_rng(5), 2, (3, 2), mean=8)
    world.settings["geography"]["levels"]["level0"] = {}
    simulator = world.simulator()
    objective, region = families(world, monkeypatch)[-1]
    cells, children = objective.linear.shape
    assert children > 1
    answers = simulator.measured(1).answers(simulator.batched.batches[-1][0])[-children:]
    present = np.flatnonzero(world.dense(simulator.run(1))[-children:].sum(axis=0))
    queries = simulator.design.budget.levels[-1]
    matrix = np.vstack([np.eye(query.margin.size)[query.margin.index[present]].T for query in queries])
    weights = np.concatenate([np.full(query.margin.size, 1 / variance_of(query.noise)) for query in queries])
    best = minimize(
        lambda x: weights @ ((matrix @ x.reshape(cells, children) - answers.T) ** 2).sum(axis=1),
        np.repeat(region.parent / children, children),
        bounds=[(0, None)] * (cells * children),
        constraints={"type": "eq", "fun": lambda x: x.reshape(cells, children).sum(axis=1) - region.parent},
        tol=1e-12,
    )
    assert np.allclose(reference.solve(objective, region)[0].ravel(), best.x, atol=0.01)


@pytest.mark.parametrize("estimator", ["full", "classic"])
def test_whole_runs_with_either_solver_differ_only_by_rounding(estimator):
    world = make_world(np.random.default_rng(1), mean=20)
    runs = [
        world.dense(world.simulator(postprocess={"estimator": estimator, "solver": solver}).run(1))
        for solver in ("native", "cvxpy")
    ]
    assert np.abs(runs[0] - runs[1]).mean() < 0.05 * np.abs(runs[0] - world.truth).mean()


def objective_value(objective, table):
    sums = np.kron(reference._sums(objective).toarray(), np.eye(table.shape[1])) @ table.ravel()
    return sums @ reference._mixing(objective) @ sums / 2 - (objective.linear * table).sum()


@pytest.mark.parametrize(
    "weights",
    [
        {"total": 10_000, "abc": 1},
        {"total": 3000, "ab": 3000, "c": 10, "abc": 1},
        {"ab": 100, "bc": 1, "ac": 30},
    ],
    ids=["precise total", "precise margin", "overlapping margins alone"],
)
def test_the_native_solver_converges_on_lopsided_splits(weights, monkeypatch):
    world = make_world(np.random.default_rng(3), shape=(6, 4, 5), fan_out=6, mean=5)
    queries = dict.fromkeys(world.settings["queries"], 0) | weights
    world.settings["privacy"]["split"] = {level: {"weight": 1, "queries": queries} for level in world.levels}
    world.settings["invariants"] = {"level0": ["total"]}
    for problem in families(world, monkeypatch):
        (ours, converged), (theirs, _) = native.solve(*problem), reference.solve(*problem)
        assert converged
        # In units of χ² for each count, where the noise itself is worth 1.
        excess = objective_value(problem[0], ours) - objective_value(problem[0], theirs)
        assert 2 * excess / ours.size < 0.05


def test_the_native_solver_gives_the_same_table_however_often_it_pauses(monkeypatch):
    problem = families(make_world(np.random.default_rng(4)), monkeypatch)[-1]
    whole = native.solve(*problem)[0]
    monkeypatch.setattr(native, "_WORK_AT_ONCE", 1)
    assert np.array_equal(native.solve(*problem)[0], whole)
