"""No wrong figure: whatever a release shows is true, or as near as its margin says.

`ORACLE_SEEDS=100-400 pytest tests/test_oracle.py -m slow` tries other scenarios.
"""

import os

import pytest
from oracle import find_faults
from scenarios import FORMS, OPTIONS, draw_scenario

HUGE = [{"rho": 10**8}, {"epsilon": 10**6}]
USUAL = [{"rho": 2}, {"epsilon": 4}, {"epsilon": 10, "delta": 1e-8}]
MORE_SEEDS = range(*map(int, os.environ.get("ORACLE_SEEDS", "0-0").split("-")))
FIRST_SEEDS = range(len(FORMS))


def seeds(quick):
    """The quick tests try each form once, at one of the two kinds of budget."""
    every = sorted({*FIRST_SEEDS, *MORE_SEEDS})
    return [pytest.param(seed, marks=[] if seed in quick else pytest.mark.slow) for seed in every]


def check(seed, budgets, folder, *, exact):
    # A form meets another budget on each of its turns.
    scenario, budget = draw_scenario(seed), budgets[sum(divmod(seed, len(FORMS))) % len(budgets)]
    faults = find_faults(scenario, budget, folder, seed, exact=exact)
    if faults:
        pytest.fail("\n".join([f"{scenario.features} at {budget}, in {folder}", *faults[:3]]), pytrace=False)


@pytest.mark.parametrize("seed", seeds(quick=FIRST_SEEDS[1::2]))
def test_at_a_huge_budget_every_figure_shown_is_the_truth(seed, tmp_path):
    check(seed, HUGE, tmp_path, exact=True)


@pytest.mark.parametrize("seed", seeds(quick=FIRST_SEEDS[::2]))
def test_at_a_usual_budget_no_figure_is_many_margins_away(seed, tmp_path):
    check(seed, USUAL, tmp_path, exact=False)


@pytest.mark.slow
@pytest.mark.parametrize("seed", FIRST_SEEDS, ids=[form.__name__ for form in FORMS])
def test_each_form_gives_the_truth_with_no_option_set(seed, tmp_path):
    scenario = draw_scenario(seed, without=[option.__name__ for option in OPTIONS])
    assert not find_faults(scenario, HUGE[0], tmp_path, seed, exact=True)


def test_the_quick_scenarios_use_every_feature_and_few_may_be_refused():
    scenarios = [draw_scenario(seed) for seed in FIRST_SEEDS]
    used = {feature for scenario in scenarios for feature in scenario.features}
    assert used == {feature.__name__ for feature in (*FORMS, *OPTIONS)}
    products = [product for scenario in scenarios for product in scenario.products]
    assert sum(product.refusable for product in products) <= len(products) / 10
