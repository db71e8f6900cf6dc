"""The allowance for bias that replicates do not show, on errors that are made to have some."""

from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from scipy.sparse import eye_array

from topdown.publish.groups import Groups
from topdown.publish.replicates.margins import Bias


def bias(areas, hidden, gap=10.0):
    """Errors have a variance of 100. The release's also have a bias of the variance `hidden`."""
    rng, totals = np.random.default_rng(0), np.full(areas, 3000.0)

    def run(number):
        if number == 0:
            return totals, totals + rng.normal(0, np.sqrt(gap**2 + hidden), areas)
        own = totals + rng.normal(0, 10, areas)
        return own, own + rng.normal(0, gap, areas)

    groups = Groups(pa.array(map(str, range(areas))), eye_array(areas, format="csr"))
    return Bias.of(SimpleNamespace(runs=60, totals=run), groups)


@pytest.mark.parametrize("hidden", [0, 50, 150])
def test_many_areas_show_how_much_is_hidden(hidden):
    found = bias(5000, hidden)
    assert np.median(found.inflation) == pytest.approx(1 + hidden / 100, abs=0.12) and not len(found.severe)


def test_one_area_gets_the_usual_allowance_unless_its_count_is_its_unbiased_estimate():
    assert 1.2 < bias(1, 0).inflation[0] < 1.8 and bias(1, 0, gap=0).inflation[0] == 1


def test_a_bias_past_what_is_allowed_for_is_reported():
    found = bias(1000, 900)
    assert len(found.severe) == 1000 and (found.inflation == 4).all()
