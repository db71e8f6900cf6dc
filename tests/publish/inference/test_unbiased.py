"""Estimates and variances against dense generalised least squares, and against simulation."""

import numpy as np
import pyarrow as pa
import pytest
from least_squares import Dense, add_places, varied_world
from scipy.sparse import csr_array
from worlds import make_world, random_split

from topdown.geography import batches
from topdown.pipeline.rules import split_columns
from topdown.publish.groups import Groups
from topdown.publish.inference.unbiased import Unbiased
from topdown.publish.inference.variances import Variances, noise_variances


def unbiased(simulator, measured, groups, margin, folder):
    return Unbiased.of(simulator.design, simulator.batched, measured, groups, margin, folder).read(
        slice(None)
    )


def all_answers(simulator, measured):
    """In the order of the oracle's rows."""
    parts = []
    for level, queries in zip(simulator.batched.batches, simulator.design.budget.levels, strict=True):
        answers = np.vstack([measured.answers(batch) for batch in level])
        parts += [each.ravel() for each in split_columns(answers, [query.margin.size for query in queries])]
    return np.concatenate(parts)


@pytest.mark.parametrize("seed", range(16))
def test_mean_variances_are_those_of_dense_least_squares(seed):
    world, simulator = varied_world(seed, (4, 3) if seed % 3 else (3, 2, 2))
    dense, geography, names = Dense(world, simulator), simulator.batched.geography, [*world.levels, "place"]
    margins = [dense.margin(query) for query in world.settings["queries"]]
    found = Variances(simulator.design, geography, names, margins).mean()
    for name in names:
        for margin, variances in zip(margins, found[name], strict=True):
            expected = dense.variances(geography.areas_of(name)[1], margin).mean(axis=0)
            np.testing.assert_allclose(variances, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("seed", range(100, 116))
def test_each_areas_estimate_and_error_are_those_of_dense_least_squares(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "_SMALLEST_AREAS", 5)
    monkeypatch.setattr(batches, "_UPPER_AREAS", 3)
    world, simulator = varied_world(seed)
    dense, geography, measured = (
        Dense(world, simulator),
        simulator.batched.geography,
        simulator.measured(seed),
    )
    answers, rng = all_answers(simulator, measured), np.random.default_rng(seed)
    for name in [*world.levels, "place"]:
        margin = dense.margin(rng.choice(list(world.settings["queries"])))
        estimates, errors = unbiased(simulator, measured, Groups.named(geography, name), margin, tmp_path)
        members = geography.areas_of(name)[1]
        variances = dense.variances(members, margin)
        lost = np.where(np.isinf(variances), np.nan, 1)
        np.testing.assert_allclose(errors**2, variances * lost, rtol=1e-6, atol=1e-7)
        np.testing.assert_allclose(estimates, dense.estimates(members, margin, answers) * lost, atol=1e-6)


def test_overlapping_groups_and_a_recode_that_no_query_uses(tmp_path):
    rng = np.random.default_rng(3)
    world = make_world(rng, shape=(6, 3))
    world.settings["recodes"]["odd"] = {"of": "a", "groups": {"x": [0, 2, 3], "y": [1, 4], "z": [5]}}
    world.settings["invariants"] = {"level1": ["total"]}
    simulator = world.simulator()
    dense, measured = Dense(world, simulator), simulator.measured(1)
    inside = rng.random((3, len(world.areas))) < 0.6
    groups = Groups(pa.array(list("pqr")), csr_array(inside * 1.0))
    margin = simulator.design.pipeline.cells.margin(["b", "odd"])
    estimates, errors = unbiased(simulator, measured, groups, margin, tmp_path)
    for k, members in enumerate(inside - 1):
        np.testing.assert_allclose(errors[k] ** 2, dense.variances(members, margin)[0])
        expected = dense.estimates(members, margin, all_answers(simulator, measured))
        np.testing.assert_allclose(estimates[k], expected[0], atol=1e-8)


def test_other_noise_gives_the_variances_of_a_design_with_that_noise():
    rng = np.random.default_rng(5)
    world = make_world(rng, shape=(3, 2))
    add_places(world, rng)
    first = world.simulator()
    random_split(world, rng, unmeasured=0.4)
    second, margins = world.simulator().design, [first.design.pipeline.cells.margin(["a"])]
    one, other = (Variances(d, first.batched.geography, ["place"], margins) for d in (first.design, second))
    assert not np.allclose(one.mean()["place"], other.mean()["place"])
    np.testing.assert_allclose(one.mean(noise_variances(second))["place"], other.mean()["place"])


@pytest.mark.parametrize("mechanism", ["randomised-response", "rappor"])
def test_local_estimates_are_unbiased_and_their_variances_are_as_stated(mechanism, tmp_path):
    rng = np.random.default_rng(2)
    world = make_world(rng, depth=2, shape=(4, 2), mean=60)
    world.truth[:, 0] *= 9  # Under randomised response, a crowded cell has the larger variance.
    world.truth[0] = 0
    world.forbid({"a": [3], "b": [1]})
    # Copies of one country are independent replicates.
    copies, size = 400, len(world.areas)
    world.areas = world.areas.loc[np.tile(np.arange(size), copies)].reset_index(drop=True)
    world.areas["id"] = [f"{row // size:03}{row % size:02}" for row in range(copies * size)]
    world.truth = np.tile(world.truth, (copies, 1, 1))
    world.settings["geography"]["levels"] = {"copy": {"prefix": 3}, "area": {"prefix": 5}}
    world.settings["privacy"] = {"epsilon": 3, "neighbours": "local", "mechanism": mechanism}
    simulator = world.simulator()
    groups, margin = (
        Groups.named(simulator.batched.geography, "copy"),
        simulator.design.pipeline.cells.margin("a"),
    )
    estimates, errors = unbiased(simulator, simulator.measured(0), groups, margin, tmp_path)
    scores = (estimates - world.truth[:size].sum(axis=(0, 2))) / errors
    assert abs(scores.mean(axis=0)).max() < 4 / copies**0.5
    assert abs(scores.std(axis=0) - 1).max() < 4 / (2 * copies) ** 0.5
