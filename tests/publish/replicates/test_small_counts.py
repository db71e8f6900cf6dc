"""The error that a small count is taken to have, where its own replicates say too little."""

import numpy as np
import pytest

from topdown.publish.replicates.margins import column_errors, small_errors


@pytest.mark.parametrize(("areas", "squared_error"), [(1, 100), (2000, 1)])
def test_a_group_that_stays_zero_has_an_error_unless_a_rule_fixes_it(areas, squared_error):
    counts = np.repeat([[[500, 0, 0]], [[530, 0, 0]], [[470, 0, 0]]], areas, axis=1)
    errors = small_errors(column_errors(counts), fixed=np.array([False, False, True]))
    assert errors[1:] == pytest.approx([squared_error, 0])


def test_many_counts_near_zero_do_not_hide_the_noise_that_a_large_one_shows():
    counts = np.array([[[0, 500, *[1] * 50]], [[0, 530, *[0] * 50]], [[0, 470, *[2] * 50]]])
    assert small_errors(column_errors(counts), fixed=np.zeros(52, bool))[0] > 30**2 / 16
