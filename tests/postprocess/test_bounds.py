import numpy as np

from topdown.common.schema import Bounds, Rule
from topdown.postprocess.bounds import plan_rows

ALLOWED = np.array([True, False, True, True])


def only_tables(sets, low, high):
    """Of areas below the top level that have one rule."""
    rows = plan_rows(ALLOWED, [[], [Rule("rule", np.array(sets), max(sets) + 1, exact=low == high)]])[-1]
    nothing = np.zeros((len(low), 0))
    bounds, _ = rows.bound(Bounds(nothing, nothing), [Bounds(np.array(low, float), np.array(high, float))])
    return rows.only_tables(bounds)


def test_a_rule_that_fixes_every_cell_gives_the_tables():
    counts = [[1, 0, 0, 5], [0, 2, 0, 3]]
    assert only_tables([3, 2, 0, 1], counts, counts).dense(2, 4).tolist() == [[5, 0, 1, 0], [3, 0, 0, 2]]


def test_a_coarser_rule_or_a_range_leaves_a_choice():
    assert only_tables([0, 0, 1, 1], [[1, 2]], [[1, 2]]) is None
    assert only_tables([0, 1, 2, 3], [[1, 0, 2, 3]], [[1, 0, 2, 4]]) is None
