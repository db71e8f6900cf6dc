"""A release states every loss and every exact disclosure that it rests on, or is refused."""

import json
from fractions import Fraction

import pandas as pd
import pytest

import topdown
from topdown.privacy.accounting import epsilon_for, figure

AREAS = pd.DataFrame({"id": ["a1", "a2", "b1"]})
PEOPLE = pd.DataFrame({"id": ["a1", "a1", "a2", "b1"], "sex": ["f", "m", "f", "f"]})
EXACT_BLOCKS = {"invariants": {"block": ["total"]}}


@pytest.fixture
def release(tmp_path):
    def release(name, privacy, *sources, measurements=None, **sections):
        pipeline = {
            "input": {"area": "id"},
            "geography": {"area": "id", "levels": {"town": {"prefix": 1}, "block": {"prefix": 2}}},
            "attributes": {"sex": ["f", "m"]},
            "queries": {"total": [], "sex": ["sex"]},
            "privacy": privacy,
            "ties": [{"release": tmp_path / source, "by": []} for source in sources],
        }
        frames = {"input": PEOPLE, "geography": AREAS}
        return topdown.run(pipeline | sections, tmp_path / name, measurements=measurements, **frames)

    return release


def combined(summary, unit="rho"):
    return Fraction(summary.statement["combined"]["exact"][unit])


def rewrite(summary, change):
    path = summary.folder / "manifest.json"
    manifest = json.loads(path.read_text())
    change(manifest["privacy"])
    path.write_text(json.dumps(manifest))


def forget_ancestry(privacy):
    """As format 1 stored it."""
    for key in "ancestors", "combined", "costs", "protect", "ledger_charged":
        privacy.pop(key, None)


def test_a_chain_of_ties_states_every_budget_and_their_sum(release, tmp_path):
    release("first", {"rho": 100})
    release("second", {"rho": "0.001"}, "first")
    third = release("third", {"rho": "0.001"}, "second")
    assert combined(third) == Fraction("100.002")
    topdown.export(third.folder, tmp_path / "people.csv", format="microdata")
    epsilon = figure(epsilon_for(Fraction("100.002"), Fraction(1, 10**10)))
    for text in str(third), third.statement["guarantee"], (tmp_path / "people.csv.methods.txt").read_text():
        assert all(word in text for word in ("first", "second", "100.002", epsilon))


def test_a_sources_invariants_are_the_releases_own_disclosures(release, tmp_path):
    release("first", {"rho": 1}, **EXACT_BLOCKS)
    release("second", {"rho": 1}, "first")
    third = release("third", {"rho": 1}, "second")
    topdown.export(third.folder, tmp_path / "people.csv", format="microdata")
    note = " ".join((tmp_path / "people.csv.methods.txt").read_text().split())
    assert third.invariants == ("block total in first",)
    for text in str(third), third.statement["exact_disclosures"], note:
        assert "block total in first" in text and "Invariants: none" not in text


@pytest.mark.parametrize(
    ("privacy", "sections"), [({"rho": 1}, EXACT_BLOCKS), ({"epsilon": 1, "neighbours": "local"}, {})]
)
def test_add_remove_cannot_rest_on_exact_counts_however_far_back(release, tmp_path, privacy, sections):
    release("first", privacy, **sections)
    release("second", {"rho": 1}, "first")
    with pytest.raises(topdown.UserError, match="first has exact counts"):
        release("third", {"rho": 1, "neighbours": "add-remove"}, "second")
    assert not (tmp_path / "third").exists()


@pytest.mark.parametrize(
    ("first", "second", "unit", "total"),
    [
        ({"rho": 1, "neighbours": "add-remove"}, {"rho": 1}, "rho", 3),
        ({"rho": 1}, {"rho": 1, "neighbours": "add-remove"}, "rho", Fraction(3, 2)),
        ({"epsilon": 2}, {"epsilon": 1}, "epsilon", 3),
        ({"epsilon": 2}, {"rho": 1}, "rho", 3),
    ],
)
def test_a_source_is_counted_at_its_cost_for_this_releases_neighbours(release, first, second, unit, total):
    release("first", first)
    assert combined(release("second", second, "first"), unit) == total


def test_an_ancestor_that_is_reached_by_two_routes_counts_once(release):
    release("first", {"rho": 4})
    release("second", {"rho": 2}, "first")
    assert combined(release("third", {"rho": 1}, "first", "second")) == 7


def test_two_releases_that_happen_to_hold_the_same_noise_count_twice(release):
    release("first", {"rho": 10**6})
    release("second", {"rho": 10**6})
    assert combined(release("third", {"rho": 1}, "first", "second")) == 2 * 10**6 + 1


def test_processing_again_keeps_the_ancestry(release):
    release("first", {"rho": 4}, **EXACT_BLOCKS)
    second = release("second", {"rho": 2}, "first")
    again = release("again", {"rho": 2}, "first", measurements=second.folder)
    assert again.statement == second.statement


def test_a_format_1_source_is_traced_through_the_folders_beside_it_or_said_to_be_incomplete(
    release, tmp_path
):
    release("first", {"rho": 4}, **EXACT_BLOCKS)
    rewrite(release("second", {"rho": 2}, "first"), forget_ancestry)
    traced = release("third", {"rho": 1}, "second")
    assert combined(traced) == 7 and traced.invariants == ("block total in first",)

    (tmp_path / "first").rename(tmp_path / "moved")
    untraced = release("fourth", {"rho": 1}, "second")
    assert "at least rho 7" in str(untraced) and "not recorded" in untraced.statement["exact_disclosures"]
    with pytest.raises(topdown.UserError, match="first may have exact counts"):
        release("fifth", {"rho": 1, "neighbours": "add-remove"}, "second")


@pytest.mark.parametrize(
    "lie",
    [
        lambda privacy: privacy["combined"].update(rho=1.0),
        lambda privacy: privacy.update(ancestors=[]),
        lambda privacy: privacy.update(records_per_person=5),
    ],
)
def test_verify_rejects_a_statement_that_is_not_the_kernels(release, lie):
    release("first", {"rho": 4})
    second = release("second", {"rho": 1}, "first")
    rewrite(second, lie)
    with pytest.raises(topdown.CheckError, match="privacy"):
        topdown.verify(second.folder)


def test_the_summary_says_whether_a_ledger_was_charged_and_rounds_no_budget_down(release, tmp_path):
    ledger = {"path": tmp_path / "ledger.db", "limit": {"rho": 9}}
    assert "Ledger      charged" in str(release("with", {"epsilon": "1/3", "ledger": ledger}))
    without = str(release("without", {"epsilon": "1.0000000000000000001"}))
    assert "Ledger      none" in without and "epsilon 1.00001" in without
