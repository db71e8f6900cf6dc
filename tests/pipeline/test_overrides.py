"""An override changes what it names, and no safeguard in passing."""

import pandas as pd
import pytest
from user_files import SETTINGS

from topdown import UserError
from topdown.pipeline.document import parse_overrides
from topdown.pipeline.model import Pipeline, load_pipeline, open_document

LEDGER = {"path": "ledger.db", "limit": {"rho": 5}}
PUBLIC = SETTINGS | {"input": {"path": "made-up.csv", "area": "id", "public": "true"}}


def guarded(**privacy):
    return SETTINGS | {"privacy": {"rho": 1, **privacy}}


@pytest.mark.parametrize(
    ("key", "value"),
    [("ledger", LEDGER), ("records_per_person", 3), ("neighbours", "add-remove"), ("protect", "household")],
)
@pytest.mark.parametrize("settings", [["privacy={epsilon: 4}"], ["privacy=null", "privacy.epsilon=4"]])
def test_a_safeguard_that_goes_unnamed_is_refused(key, value, settings):
    with pytest.raises(UserError, match=f"removes privacy.{key} without saying so"):
        load_pipeline(guarded(**{key: value}), parse_overrides(settings))


def test_removing_a_section_and_then_writing_it_anew_is_refused_too():
    document = open_document(guarded(ledger=LEDGER), {"privacy": None}).changed({"privacy.rho": 2})
    with pytest.raises(UserError, match=r"removes privacy\.ledger"):
        document.validate(Pipeline)


def test_the_cap_on_a_household_is_a_safeguard():
    joined = SETTINGS | {"input": {"area": "id", "households": {"key": "home", "max_persons": 7}}}
    with pytest.raises(UserError, match=r"removes input\.households\.max_persons"):
        load_pipeline(joined, {"input": {"area": "id"}})


@pytest.mark.parametrize(
    "settings",
    [
        ["privacy.ledger=null"],
        ["privacy={epsilon: 4, ledger: null}"],
        ["privacy={epsilon: 4}", "privacy.ledger=null"],
    ],
)
def test_a_safeguard_may_be_removed_by_name(settings):
    pipeline = guarded(ledger=LEDGER, neighbours="replace", records_per_person=1)
    assert load_pipeline(pipeline, parse_overrides(settings)).privacy.ledger is None


@pytest.mark.parametrize(
    "change",
    [
        {"overrides": {"input.path": "real.csv"}},
        {"overrides": {"input.sheet": "real"}},
        {"input": pd.DataFrame()},
    ],
)
def test_other_data_is_not_public(change, caplog):
    assert not load_pipeline(PUBLIC, **change).input.public
    assert "taken for confidential" in caplog.text


@pytest.mark.parametrize(
    "change",
    [
        {"overrides": {"input.path": "./made-up.csv", "input.count": "n"}},
        {"overrides": {"input.path": "other.csv", "input.public": True}},
        {"overrides": {"input.public": True}, "input": pd.DataFrame()},
        {"geography": pd.DataFrame()},
    ],
)
def test_the_same_data_stays_public_and_so_does_data_that_is_said_to_be(change):
    assert load_pipeline(PUBLIC, **change).input.public


def test_a_number_selects_an_item_of_a_list():
    rules = SETTINGS | {"constraints": [{"max": 1}, {"max": 2}, {"max": 3}]}
    changed = load_pipeline(rules, {"constraints.2.max": 9, "constraints.0": None})
    assert [rule.max.times for rule in changed.constraints] == [2, 9]
