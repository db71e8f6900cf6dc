import logging
import multiprocessing
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from topdown.common.errors import UserError
from topdown.pipeline.draft import LedgerSettings, Privacy
from topdown.privacy.ledger import Charge, charge, check
from topdown.release.spending import ledger

FIXTURE = Path(__file__).parents[1] / "fixtures" / "ledger-1.db"


def terms(path, **limit):
    return Privacy(rho=1, ledger=LedgerSettings(path=path, limit=limit or {"rho": 5})).ledger_terms


def gaussian(run_id, rho, **changes):
    return replace(Charge(run_id, f"release-{run_id}", Fraction(rho), None, "replace"), **changes)


def pure(run_id, epsilon):
    return gaussian(run_id, Fraction(epsilon) ** 2 / 2, epsilon=Fraction(epsilon))


def edit(path, command):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(command)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "our ledger?#%41.db"


def test_the_pipeline_key_takes_a_relative_path_and_one_limit(tmp_path):
    given = {"rho": "1", "ledger": {"path": "ledger.db", "limit": {"rho": "1/3"}}}
    section = Privacy.model_validate(given, context={"folder": tmp_path}).ledger
    assert (section.path, section.limit.rho) == (tmp_path / "ledger.db", Fraction(1, 3))
    with pytest.raises(ValidationError, match="exactly one of rho and epsilon"):
        terms("ledger.db", rho=1, epsilon=1)


def test_creation_is_announced_once(path, caplog):
    with caplog.at_level(logging.INFO, "topdown"):
        charge(terms(path), gaussian("a", 1))
        charge(terms(path), gaussian("b", 1))
    [message] = caplog.messages
    assert f"Created the ledger {path}, with a limit of rho 5 and replace neighbours" in message
    assert list(path.parent.iterdir()) == [path]


def test_neither_a_check_nor_a_refused_first_run_creates_a_file(path):
    check(terms(path), gaussian("a", 5))
    with pytest.raises(UserError, match="asks for rho 6, but only 5 is left"):
        charge(terms(path), gaussian("a", 6))
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("act", [check, charge])
@pytest.mark.parametrize(
    ("limit", "asked", "message"),
    [
        ({"rho": 5}, gaussian("b", 2), r"asks for rho 2, but only 1.66666 \(exactly 5/3\) is left"),
        ({"rho": 5}, pure("b", 2), "asks for rho 2, but only"),
        ({"rho": 6}, gaussian("b", 1), "limit: is rho 6, but .* created with rho 5"),
        ({"epsilon": 5}, pure("b", 1), "limit: is epsilon 5, but .* created with rho 5"),
        ({"rho": 5}, gaussian("b", 1, neighbours="local"), "is local, but .* created with replace"),
        ({"rho": 5}, gaussian("a", 1), "was charged as 'release-a' with another budget"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(path, act, limit, asked, message):
    charge(terms(path), gaussian("a", "10/3"))
    before = path.read_bytes()
    with pytest.raises(UserError, match=message):
        act(terms(path, **limit), asked)
    assert path.read_bytes() == before


def test_a_resumed_run_is_charged_once_even_when_nothing_is_left(path):
    run = gaussian("a", 5, invariants=["state: total"])
    for attempt in (run, run, replace(run, release="renamed")):
        check(terms(path), attempt)
        charge(terms(path), attempt)
    assert [entry.charge for entry in ledger(path).entries] == [run]


def test_a_limit_in_epsilon_adds_epsilons_and_refuses_gaussian_noise(path):
    charge(terms(path, epsilon=4), pure("a", 3))
    with pytest.raises(UserError, match="limits pure epsilon"):
        charge(terms(path, epsilon=4), gaussian("b", "1/1000"))
    assert ledger(path).left == 1


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.lists(st.fractions(Fraction(1, 30), 3, max_denominator=30), min_size=1, max_size=6))
def test_a_run_is_accepted_exactly_when_it_fits(tmp_path_factory, budgets):
    path, spent = tmp_path_factory.mktemp("ledger") / "ledger.db", 0
    for number, rho in enumerate(budgets):
        if spent + rho <= 5:
            charge(terms(path), gaussian(str(number), rho))
            spent += rho
        else:
            with pytest.raises(UserError, match="is left"):
                charge(terms(path), gaussian(str(number), rho))
        assert ledger(path).spent == spent


def test_racing_processes_never_pass_the_limit(tmp_path):
    """In each round, six runs start together on a ledger that does not exist and has room for two."""
    paths = [tmp_path / f"{number}.db" for number in range(5)]
    context = multiprocessing.get_context("fork")  # A spawned process could not import this test.
    barrier, outcomes = context.Barrier(6), context.Queue()

    def race(run_id):
        for path in paths:
            barrier.wait(60)
            try:
                charge(terms(path), gaussian(run_id, 2))
                outcomes.put((path, run_id, "charged"))
            except UserError as error:
                outcomes.put((path, run_id, str(error)))

    racers = [context.Process(target=race, args=(run_id,), daemon=True) for run_id in "aabcde"]
    for racer in racers:
        racer.start()
    results = [outcomes.get(timeout=60) for _ in range(len(racers) * len(paths))]
    for racer in racers:
        racer.join()
    assert all(outcome == "charged" or "only 1 is left" in outcome for *_, outcome in results)
    for path in paths:
        charged = {run_id for where, run_id, outcome in results if (where, outcome) == (path, "charged")}
        assert sorted(entry.charge.run_id for entry in ledger(path).entries) == sorted(charged)
        assert len(charged) == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.write_text("area,count\n" * 100), "file is not a database"),
        (lambda path: path.write_text("x"), "is not a topdown ledger"),
        (lambda path: edit(path, "CREATE TABLE people (name)"), "is not a topdown ledger"),
        (lambda path: edit(shutil.copy(FIXTURE, path), "PRAGMA user_version = 2"), "has ledger format 2"),
        (lambda path: edit(shutil.copy(FIXTURE, path), "UPDATE charges SET rho = '-1'"), "is damaged"),
        (lambda path: edit(shutil.copy(FIXTURE, path), "DELETE FROM terms"), "is damaged"),
    ],
)
def test_any_other_file_is_refused_and_left_alone(path, make, message):
    make(path)
    before = path.read_bytes()
    with pytest.raises(UserError, match=message):
        charge(terms(path), gaussian("a", 1))
    assert path.read_bytes() == before


def test_a_wrong_path_is_named(tmp_path):
    with pytest.raises(UserError, match=r"folder of .*ledger\.db does not exist"):
        check(terms(tmp_path / "mistyped" / "ledger.db"), gaussian("a", 1))
    with pytest.raises(UserError, match="cannot be used as a ledger"):
        check(terms(tmp_path), gaussian("a", 1))
    with pytest.raises(UserError, match="there is no ledger here"):
        ledger(tmp_path / "ledger.db")


def test_format_1_can_be_read_and_added_to(path):
    shutil.copy(FIXTURE, path)
    charge(terms(path), gaussian("new", "1/4"))
    census, ages, trial, _ = (entry.charge for entry in ledger(path).entries)
    assert (census.rho, census.invariants) == (Fraction(293764, 114921), ("state: total",))
    assert (ages.epsilon, ages.records_per_person, trial.unprotected) == (1, 2, True)
    assert ledger(path).left == 4 - census.rho


def test_names_stay_text_and_the_local_model_discloses_areas(path):
    names = ["1e3", "'); DROP TABLE charges; --", "\x1b[2J"]
    for name in names:
        charge(terms(path), gaussian(name, 1, release=name, neighbours="local"))
    shown = str(ledger(path))
    assert all(text in shown for text in [" 1e3 ", names[1], r"'\x1b[2J'", "each respondent's area"])
    assert "\x1b" not in shown
