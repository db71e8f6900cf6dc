"""The estimate for dealt releases, against least squares written out in full."""

import numpy as np
import pytest
from least_squares import add_places
from worlds import make_world

from topdown.engine.simulation import Simulator
from topdown.geography import batches
from topdown.pipeline.design import Design
from topdown.pipeline.moments import variance_of
from topdown.pipeline.rules import split_columns
from topdown.publish.groups import Groups
from topdown.publish.inference.unbiased import Unbiased
from topdown.publish.inference.variances import Variances


def dealt(seed, **settings):
    rng = np.random.default_rng(seed)
    world = make_world(rng, shape=(3, 2))
    add_places(world, rng)
    world.settings |= {"queries": {"total": [], "a": ["a"], "ab": ["a", "b"], "b": ["b"]}, **settings}
    dense = world.simulator()
    design = Design.of(dense.design.pipeline, dealt=True)
    return world, Simulator.of(design, dense.batched.geography, dense.levels[-1])


def least_squares(simulator, measured):
    """The estimates of `a` in the smallest areas, and their covariance, from the queries a and ab."""
    geography, rows, answers, weights = simulator.batched.geography, [], [], []
    for depth, queries in enumerate(simulator.design.budget.levels):
        stored = np.vstack([measured.answers(batch) for batch in simulator.batched.batches[depth]])
        for query, own in zip(queries, split_columns(stored, [q.margin.size for q in queries]), strict=True):
            if query.name in ("a", "ab"):
                rows.append(np.arange(len(own))[:, None] == geography.ancestors(depth))
                answers.append(own.reshape(len(own), 3, -1).sum(axis=2))
                weights.append(np.full(len(own), 3 / query.margin.size / variance_of(query.noise)))
    rows, answers, weights = np.vstack(rows), np.vstack(answers), np.concatenate(weights)
    covariance = np.linalg.inv(rows.T * weights @ rows)
    return covariance @ (rows.T * weights) @ answers, covariance


def read(simulator, measured, name, by, folder):
    groups = Groups.named(simulator.batched.geography, name)
    margin = simulator.design.pipeline.cells.margin(by)
    return Unbiased.of(simulator.design, simulator.batched, measured, groups, margin, folder).read(
        slice(None)
    )


@pytest.mark.parametrize("seed", range(3))
def test_estimates_and_errors_are_those_of_least_squares_on_the_containing_queries(
    seed, tmp_path, monkeypatch
):
    monkeypatch.setattr(batches, "_SMALLEST_AREAS", 5)
    world, simulator = dealt(seed)
    geography, measured = simulator.batched.geography, simulator.measured(seed)
    expected, covariance = least_squares(simulator, measured)
    for name in [*world.levels, "place"]:
        members = Groups.named(geography, name).members.toarray()
        estimates, errors = read(simulator, measured, name, ["a"], tmp_path)
        variances = np.diag(members @ covariance @ members.T)
        np.testing.assert_allclose(estimates, members @ expected, atol=1e-8)
        np.testing.assert_allclose(errors**2, np.outer(variances, np.ones(3)))
        mean = Variances(
            simulator.design, geography, [name], [simulator.design.pipeline.cells.margin("a")]
        ).mean()
        np.testing.assert_allclose(mean[name][0], variances.mean())


def test_invariants_and_structural_zeros_are_exact_and_what_is_not_measured_has_no_estimate(tmp_path):
    split = {"level0": 1, "level1": 1, "level2": {"weight": 1, "queries": {"a": 1}}}
    world, simulator = dealt(4, invariants={"level1": ["total"]}, privacy={"rho": 1, "split": split})
    measured = simulator.measured(0)
    estimates, errors = read(simulator, measured, "level0", [], tmp_path)
    assert estimates.ravel().tolist() == world.sums(world.truth, "level0").sum((1, 2)).tolist()
    assert not errors.any() and np.isfinite(read(simulator, measured, "level1", ["b"], tmp_path)).all()
    assert np.isnan(read(simulator, measured, "level2", ["b"], tmp_path)[0]).any()
