import itertools

import pytest

from topdown.common.margins import Margin
from topdown.pipeline.budget import allocate
from topdown.pipeline.model import load_pipeline
from topdown.privacy.sensitivity import Amount, PersonInHousehold


def query(low, high, privacy):
    content = {
        "geography": {"area": "id", "levels": {"zone": {"column": "id"}}},
        "sums": {"pay": {"from": low, "to": high, "levels": ["zone"], "share": "1/2"}},
        "privacy": privacy,
    }
    return allocate(load_pipeline(content)).queries("sums", 0)[0]


@pytest.mark.parametrize(
    ("low", "high", "centre"), [(0, 1000, 293), (-1000, 0, -293), (-400, 600, 0), (7, 9, 8)]
)
def test_the_centre_moves_towards_zero_as_far_as_costs_nothing(low, high, centre):
    found = query(low, high, {"rho": 1})
    assert (found.amount.centre, found.noise.parameter) == (centre, (high - low) ** 2)


@pytest.mark.parametrize("privacy", [{"epsilon": 1}, {"rho": 1, "neighbours": "add-remove"}])
def test_other_noise_is_least_about_the_middle(privacy):
    assert query(0, 1000, privacy).amount.centre == 500


@pytest.mark.parametrize("offset", range(-7, 8))
@pytest.mark.parametrize(("neighbours", "come", "go"), [("add-remove", 1, 1), ("replace", 2, 2)])
def test_no_change_of_records_passes_the_sensitivity_at_any_centre(offset, neighbours, come, go):
    amount = Amount("pay", 1, 10, offset=offset)
    bound = PersonInHousehold(neighbours).sensitivity(Margin((), ()), amount)
    signs, ends = [1] * come + [-1] * go, [amount.low - amount.centre, amount.high - amount.centre]
    for records in itertools.product(itertools.product(range(3), ends), repeat=len(signs)):
        shifts = [0, 0, 0]
        for sign, (entry, value) in zip(signs, records, strict=True):
            shifts[entry] += sign * value
        assert sum(map(abs, shifts)) <= bound.l1 and sum(each**2 for each in shifts) <= bound.l2_squared
