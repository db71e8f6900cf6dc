"""Rebuilding records from margins, and how sure that makes an attacker."""

import math

import numpy as np
import pytest
from scipy.sparse import csr_array

from topdown.lab.evaluation import rebuilding
from topdown.lab.evaluation.rebuilding import rebuild
from topdown.lab.evaluation.risk import Clues, certainty


@pytest.mark.parametrize("per_record", [None, 10, 0.5, 0])
def test_rebuilt_records_have_exactly_the_given_margins(monkeypatch, per_record):
    if per_record is not None:  # Even a sample of the cells that is too small must lose no record.
        monkeypatch.setattr(rebuilding, "_MANY_CELLS", 0)
        monkeypatch.setattr(rebuilding, "_CELLS_PER_RECORD", per_record)
    rng, cell = np.random.default_rng(0), np.indices((3, 3, 3)).reshape(3, -1)
    entries = np.array([9 * k + 3 * cell[k] + cell[(k + 1) % 3] for k in range(3)])
    for _ in range(40):
        totals = np.bincount(
            entries.ravel(), np.tile(rng.poisson(rng.choice([0.05, 0.5, 30]), 27), 3)
        ).astype(int)
        counts = rebuild(entries, totals, rng)
        assert counts.min() >= 0
        assert (np.bincount(entries.ravel(), np.tile(counts, 3)) == totals).all()


def test_certainty_is_not_won_by_guessing_one_everywhere():
    true = csr_array([[1, 1, 0, 0, 0, 0, 2, 5]])
    seen = [true, csr_array(np.ones((1, 8), int)), 0 * true, csr_array([[3, 0, 3, 0, 0, 0, 6, 6]])]
    found = [certainty([Clues(each, true, 8)]) for each in seen]
    assert found == pytest.approx([1, 1 / 4, 1 / 4, (1 / 2 + 1 / 4) / 2])
    assert math.isnan(certainty([Clues(true, 2 * true, 8)]))
