"""Figures and budgets in words."""

import pytest

from topdown.lab.reports import words


def terms(epsilon, **others):
    own = {"epsilon": epsilon, "delta": 0, "protect": "person", "neighbours": "replace", "ancestors": []}
    return own | others


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        (terms(1), "at most 2.72: somebody who was 50% sure can become at most 73.2% sure."),
        (terms(8, delta=1e-10), "at most 2,990, with an allowance of δ = 1e-10"),
        (terms(10**5), "10 to the power of 43,430: so large a bound does not"),
        (terms(1, invariants={"state": ["total"]}), "outside that promise: state total"),
        (terms(1, combined=terms(3)), "ε = 3 with the releases that it rests on"),
        (terms(1, combined=terms(3, complete=False)), "ε is at least 3"),
    ],
)
def test_the_odds_are_rounded_up_and_leave_nothing_out(statement, expected):
    assert expected in words.odds(statement)


def test_only_all_is_a_hundred_percent():
    assert [words.percent(share) for share in (0.99999, 1, 0.004)] == ["99.9%", "100%", "0.40%"]
