"""A release states every loss and every exact disclosure that it rests on, or is refused."""

import itertools
import json
import re
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import topdown
from topdown.privacy.accounting import epsilon_for, figure
from topdown.privacy.statement import state
from topdown.release.reader import Release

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
        return topdown.run(
            pipeline | sections, tmp_path / name, measurements=measurements, draw_again=True, **frames
        )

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
    for key in "ancestors", "combined", "costs", "protect", "record", "ledger_charged":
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


@pytest.fixture
def census(tmp_path):
    """Households whose rows give their size, and persons who are joined to them and tied to their release."""
    homes = pd.DataFrame({"home": [1, 2, 3], "id": ["a1", "a1", "b1"], "size": [2, 2, 1]})
    persons = pd.DataFrame({"home": [1, 1, 2, 2, 3], "role": ["head", "other", "head", "other", "head"]})
    areas = {"path": AREAS, "area": "id", "levels": {"block": {"prefix": 2}}}
    sizes = {"size": {"from": 1, "to": 3}}

    def households(privacy, **source):
        pipeline = {
            "input": {"path": homes, "area": "id", "ignore": ["home"], **source},
            "geography": areas,
            "attributes": sizes,
            "queries": {"size": ["size"]},
            "privacy": privacy,
        }
        return topdown.run(pipeline, tmp_path / "homes")

    def members(name, privacy, **tie):
        pipeline = {
            "input": {
                "path": persons,
                "area": "id",
                "households": {"path": homes, "key": "home", "max_persons": 3},
            },
            "geography": areas,
            "attributes": sizes | {"role": ["head", "other"]},
            "queries": {"role": ["role"]},
            "ties": [{"release": tmp_path / "homes", "by": ["size"], **(tie or {"persons": "size"})}],
            "privacy": privacy,
        }
        return topdown.run(pipeline, tmp_path / name, draw_again=True)

    return SimpleNamespace(households=households, members=members, persons=persons)


@pytest.mark.parametrize("tie", [{"persons": "size"}, {"head": {"role": ["head"]}}])
@pytest.mark.parametrize(
    ("first", "second", "unit", "total"),
    [
        ({"rho": 1}, {"rho": "0.1"}, "rho", "4.1"),
        ({"rho": 1, "protect": "household"}, {"rho": "0.1"}, "rho", "4.1"),
        ({"rho": 1, "protect": "household"}, {"rho": "0.1", "protect": "household"}, "rho", "1.1"),
        ({"epsilon": 1}, {"epsilon": 1}, "epsilon", "3"),
        ({"rho": 1, "neighbours": "add-remove"}, {"rho": 1, "neighbours": "add-remove"}, "rho", "3"),
    ],
)
def test_a_source_whose_rows_are_households_counts_for_the_rows_that_a_person_changes(
    census, tie, first, second, unit, total
):
    census.households(first)
    assert combined(census.members("persons", second, **tie), unit) == Fraction(total)


def test_a_source_that_made_the_join_itself_counts_for_its_budget(census):
    census.households({"rho": 1}, members={"path": census.persons, "key": "home"})
    assert combined(census.members("persons", {"rho": 1})) == 2


def test_no_move_of_a_person_costs_a_release_of_household_rows_more_than_is_stated(census):
    """A household of size 0 has no row."""
    variance = Fraction(
        Release.open(census.households({"rho": 1}).folder).manifest["queries"][0]["parameter"]
    )
    worst = 0
    for left, joined, apart in itertools.product([1, 2, 3], [0, 1, 2], [False, True]):
        shift = np.zeros((2, 4), int)
        for area, size, step in (0, left, -1), (int(apart), joined, 1):
            shift[area, size] -= 1
            shift[area, size + step] += 1
        worst = max(worst, int((shift[:, 1:] ** 2).sum()) / (2 * variance))
    assert 3 <= worst <= combined(census.members("persons", {"rho": 1})) - 1


@pytest.mark.parametrize(("unit", "spent"), [("rho", 6), ("epsilon", 4)])
def test_the_ledger_is_charged_once_for_a_source_whose_rows_are_households(census, tmp_path, unit, spent):
    privacy = {unit: 1, "ledger": {"path": tmp_path / "ledger.db", "limit": {unit: spent}}}
    census.households(privacy)
    with pytest.raises(topdown.UserError, match="homes, whose rows are households"):
        census.members("too much", privacy | {unit: "2.5"})
    assert topdown.ledger(tmp_path / "ledger.db").spent == 1
    census.members("persons", privacy)
    census.members("more", privacy)
    assert topdown.ledger(tmp_path / "ledger.db").spent == spent


def test_the_statement_says_whether_it_covers_a_head_who_leaves(census):
    census.households({"rho": 1})
    with_head = census.members("with", {"rho": 1}, head={"role": ["head"]})
    without = census.members("without", {"rho": 1})
    for text in str(with_head), with_head.statement["guarantee"]:
        assert "and the promotion of one member when the head leaves" in text
    for text in str(without), without.statement["guarantee"]:
        assert re.search("does not cover .* a promotion when the head leaves", text)


@pytest.mark.parametrize("beside", [True, False])
def test_a_release_that_took_its_sources_rows_for_persons_verifies_with_the_true_loss(
    census, tmp_path, beside
):
    def understate(privacy):
        [source] = privacy["ancestors"]
        del privacy["record"], source["record"], source["household_rows"]
        privacy["combined"] = state(budget, [source], False)["combined"]
        assert privacy["combined"]["rho"] == 2

    census.households({"rho": 1})
    persons = census.members("persons", {"rho": 1})
    budget = Release.open(persons.folder).design.budget
    rewrite(persons, understate)
    if not beside:
        (tmp_path / "homes").rename(tmp_path / "moved")
    assert combined(topdown.verify(persons.folder)) == 5


def test_a_run_that_began_with_no_noise_for_a_promotion_is_finished_and_says_so(census, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    census.households({"rho": 1})
    with monkeypatch.context() as earlier, pytest.raises(KeyboardInterrupt):
        earlier.setattr("topdown.pipeline.households.promoted_columns", lambda *_: set())
        earlier.setattr("topdown.privacy.curator.Measurer._draw", interrupt)
        census.members("begun", {"rho": 1}, head={"role": ["head"]})
    begun, new = (census.members(name, {"rho": 1}, head={"role": ["head"]}) for name in ("begun", "new"))
    assert [Release.open(each.folder).manifest["queries"][0]["parameter"] for each in (begun, new)] == [
        "1",
        "9",
    ]
    assert "covers_promotion" not in begun.statement and new.statement["covers_promotion"]
