import numpy as np
import pytest

from topdown.common.margins import Axis, Margin
from topdown.postprocess.pooling import Pooled, pool


def one_area(means, variances):
    return Pooled(np.array([means], float), np.array([variances], float))


def test_a_parent_is_averaged_with_the_sum_of_its_children_by_precision():
    children = Pooled(np.array([[1.0, 0], [2, 0], [3, 4]]), np.ones((3, 1))).into(np.zeros(3, int), 1)
    pooled = pool([one_area([10, 8], [1]), children])
    np.testing.assert_allclose(pooled.means, [[9, 7]])
    np.testing.assert_allclose(pooled.variances, [[0.75]])


@pytest.mark.filterwarnings("error")
def test_what_is_exact_prevails_and_what_is_unknown_is_ignored():
    own = one_area([5, 99, 7, 99], [0, np.inf, 0, np.inf])
    pooled = pool([own, one_area([99, 6, 7, 99], [2, 2, 0, np.inf])])
    assert pooled.means.tolist() == [[5, 6, 7, 0]]
    assert pooled.variances.tolist() == [[0, 2, 0, np.inf]]


def test_queries_are_taken_apart_and_put_together_unchanged():
    queries = {"total": Margin((), (2,)), "a": Margin((Axis("a", (0, 1), 0, (0, 1)),), (2,))}
    parts = one_area([7, 14, 28], [5, 3]).by_query(queries)
    assert parts["a"].means.tolist() == [[14, 28]] and parts["a"].variances.tolist() == [[3]]
    whole = Pooled.side_by_side(list(parts.values()))
    assert whole.means.tolist() == [[7, 14, 28]] and whole.variances.tolist() == [[5, 3]]
