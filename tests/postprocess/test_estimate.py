"""The upward pass, and the whole of `full`, against dense generalised least squares."""

import numpy as np
import pytest
from scipy.linalg import null_space
from worlds import make_world, random_split

from topdown.engine import steps
from topdown.pipeline.moments import variance_of


def dense_solution(world, simulator, measured):
    """The smallest areas' estimates, as one problem: their mean, covariance and unmeasured directions."""
    design, geography, cells = simulator.design, simulator.batched.geography, world.truth[0].size
    weighted, targets, exact = [], [], [np.zeros((0, world.truth.size))]

    def matrix(depth, area, margin):
        return np.kron(geography.ancestors(depth) == area, np.eye(margin.size)[margin.index].T)

    for batch in simulator.batched.all:
        for area, answers in enumerate(measured.answers(batch), batch.start):
            for query in design.budget.levels[batch.depth]:
                own, answers = np.split(answers, [query.margin.size])
                weighted.append(matrix(batch.depth, area, query.margin) / variance_of(query.noise) ** 0.5)
                targets.append(own / variance_of(query.noise) ** 0.5)
            exact += [
                matrix(batch.depth, area, margin) for margin in design.rules.invariants[batch.depth].values()
            ]
    for rule in world.settings["constraints"]:
        empty = world.areas[rule["max"]["column"]] == 0 if "min" in rule else np.ones(len(world.truth), bool)
        exact.append(
            np.eye(world.truth.size)[np.outer(empty, design.pipeline.cells.select(rule["where"])).ravel()]
        )
    exact, weighted = np.vstack(exact), np.vstack(weighted)
    start = np.linalg.pinv(exact) @ (exact @ world.truth.ravel())
    free = null_space(exact) if len(exact) else np.eye(world.truth.size)
    solver = free @ np.linalg.pinv(weighted @ free, rtol=1e-9)
    mean = start + solver @ (np.concatenate(targets) - weighted @ start)
    return mean.reshape(-1, cells), solver @ solver.T, free @ null_space(weighted @ free, 1e-9)


def top_estimate(simulator, measured):
    design, batched = simulator.design, simulator.batched

    def visit(batch):
        children = [visit(batched.batches[batch.depth + 1][k]) for k in batch.children]
        return steps.estimate(
            design, measured.facts(batched.areas(batch)), measured.answers(batch), children
        )[0]

    return visit(batched.batches[0][0]).core


@pytest.mark.parametrize("seed", range(24))
def test_the_top_estimate_and_its_covariance_are_those_of_dense_least_squares(seed):
    rng = np.random.default_rng(seed)
    world = make_world(rng, 3, (4, 2, 2), fan_out=3)
    random_split(world, rng, unmeasured=0.6 * (seed % 2))
    if seed % 3:
        world.forbid({"a": [3], "b": [0]})
        world.bound({"a": [0]}, rng)
    if seed % 4:
        world.settings["invariants"] = {rng.choice(world.levels): [rng.choice(["total", "a"])]}
    simulator = world.simulator()
    measured, symmetry = simulator.measured(seed), simulator.design.symmetry
    mean, covariance, unknown = dense_solution(world, simulator, measured)
    top, identity = top_estimate(simulator, measured), np.eye(mean.shape[1])
    for root in range(len(top.mean)):
        total = np.kron(simulator.batched.geography.ancestors(0) == root, identity)
        known = identity - symmetry.apply(top.unknown[root], identity)
        assert np.allclose(known @ total @ unknown, 0, atol=1e-7)
        assert round(np.trace(identity - known)) == np.linalg.matrix_rank(
            np.c_[total @ unknown, 0 * identity], 1e-7
        )
        assert np.allclose(known @ top.mean[root], known @ total @ mean.ravel(), atol=1e-6)
        expected = known @ total @ covariance @ total.T @ known
        assert np.allclose(symmetry.apply(top.covariance[root], identity), expected, atol=1e-6)


@pytest.mark.parametrize("seed", range(6))
def test_full_is_dense_least_squares_up_to_rounding_where_no_count_is_near_zero(seed):
    rng = np.random.default_rng(seed)
    world = make_world(rng, 3, (3, 2), rho="0.002")
    world.truth += 10_000
    random_split(world, rng)
    world.settings["invariants"] = {world.levels[seed % 3]: ["total"]}
    simulator = world.simulator()
    mean = dense_solution(world, simulator, simulator.measured(seed))[0].reshape(world.truth.shape)
    assert np.abs(mean - world.truth).mean() > 10
    assert np.abs(world.dense(simulator.run(seed)) - mean).max() < 3
