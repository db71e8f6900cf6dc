import numpy as np
import pytest
from scipy.optimize import minimize

from topdown.postprocess.pooling import Pooled
from topdown.statistics.sums import _LEAST_VARIANCE, fit_sums


def family_problem(rng, scale):
    families = np.repeat(np.arange(5), rng.integers(1, 7, 5))
    counts = rng.poisson(2, (len(families), 3))
    low, high = counts * -scale // 4, counts * scale
    parents = np.add.reduceat(rng.integers(low, high + 1), np.flatnonzero(np.diff(families, prepend=-1)))
    estimate = Pooled(rng.normal(0, 2 * scale, counts.shape), rng.lognormal(0, 1, (len(families), 1)))
    return estimate, low, high, families, parents


@pytest.mark.parametrize("scale", [1, 7, 10**4, 10**16])
def test_children_add_up_to_their_parent_within_their_bounds(scale):
    rng = np.random.default_rng(scale)
    for _ in range(25):
        _, low, high, families, parents = problem = family_problem(rng, scale)
        sums = fit_sums(*problem)
        assert (low <= sums).all() and (sums <= high).all()
        assert np.array_equal([sums[families == k].sum(axis=0) for k in range(5)], parents)


def test_the_fit_is_within_one_unit_of_a_general_solvers():
    estimate, low, high, families, parents = problem = family_problem(np.random.default_rng(0), 100)
    sums = fit_sums(*problem)
    for family, parent in enumerate(parents[:, 0]):
        rows = families == family
        best = minimize(
            lambda x, rows=rows: (
                ((x - estimate.means[rows, 0]) ** 2 / estimate.variances[rows, 0]).sum() / 1e4
            ),
            low[rows, 0],
            bounds=list(zip(low[rows, 0], high[rows, 0], strict=True)),
            constraints={"type": "eq", "fun": lambda x, parent=parent: x.sum() - parent},
            tol=1e-12,
        )
        assert np.abs(best.x - sums[rows, 0]).max() < 1.01


def test_consistent_sums_come_back_unchanged():
    sums, families = np.array([[5, 0], [-2, 9], [40, 1]]), np.array([0, 0, 1])
    estimate = Pooled(sums.astype(float), np.full((len(sums), 1), _LEAST_VARIANCE))
    assert np.array_equal(
        fit_sums(estimate, sums - 50, sums + 7, families, np.array([[3, 9], [40, 1]])), sums
    )
