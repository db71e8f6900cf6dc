from pathlib import Path

import pytest

from topdown.cli import main

FIXTURE = Path(__file__).parents[1] / "fixtures" / "ledger-1.db"


def show(*options):
    return main(["ledger", str(FIXTURE), *options])


def test_it_shows_the_balance_rounded_safely_and_what_no_budget_covers(capsys):
    show("--delta", "1e-6")
    shown = capsys.readouterr().out
    assert "Spent: rho 3.30623\nLeft:  rho 1.69377\n" in shown
    assert "at delta 1e-06" in shown
    assert ["composition", "basic", "advanced", "Rényi"] in [line.split() for line in shown.splitlines()]
    assert "subtract the noise):\n  trial\n" in shown
    assert "(outside the guarantee):\n  census (state: total)\n" in shown


@pytest.mark.parametrize("delta", ["0", "1", "small", "1e-999999999"])
def test_a_wrong_delta_is_named(delta, capsys):
    assert show("--delta", delta) == 2
    assert f"between 0 and 1, such as 1e-10, not '{delta}'" in capsys.readouterr().err
