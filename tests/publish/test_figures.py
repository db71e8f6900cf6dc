"""Sums of sparse tables on disk, against their sum in memory."""

import numpy as np
import pytest

from topdown.common.arrays import Counts
from topdown.publish import figures


@pytest.mark.parametrize("largest", [1, 127, 128, 2**15, 2**31, 2**55])
def test_any_run_of_areas_comes_back_from_many_files(largest, tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "_SORTED_AT_ONCE", 7)
    monkeypatch.setattr(figures, "_INDEXED", 3)
    rng = np.random.default_rng(largest)
    terms = [
        Counts(
            rng.integers(300, size=size), rng.choice([0, largest], size), rng.choice([-1, 1], size) * largest
        )
        for size in rng.integers(9, size=40)
    ]
    spilled, whole = figures.Spilled(terms, tmp_path), Counts.join(terms).summed()
    for start, stop in (0, 300), (0, 0), (127, 129), (299, 70_000), (300, 400):
        found = Counts.join(list(spilled.terms(slice(start, stop)))).summed()
        np.testing.assert_array_equal(found, whole.between(start, stop))


def test_a_table_of_nothing_has_no_terms(tmp_path):
    assert not list(figures.Spilled([], tmp_path).terms(slice(0, 5)))
