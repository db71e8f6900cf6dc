"""Bands, top codes and labels."""

import numpy as np
import pytest
from user_files import SETTINGS

from topdown import UserError
from topdown.pipeline.attributes import Attribute, Recode
from topdown.pipeline.model import load_pipeline
from topdown.release.manifest import public_pipeline, restore_pipeline

RAW = SETTINGS | {
    "attributes": {
        "sex": [1, 2, ""],
        "age": {"from": 0, "to": 5, "top_code": True},
        "pay": {"breaks": [-50, 0, 1, 1000], "not_stated": "N"},
    },
    "recodes": {
        "stage": {"of": "age", "breaks": [0, 2, 5]},
        "young": {"of": "age", "from": 0, "to": 1, "top_code": True},
        "paid": {"of": "pay", "breaks": [-50, 1]},
    },
    "labels": {"sex": {1: "Male", 2: "Female"}},
}


def test_bands_are_named_by_their_ends():
    pipeline = load_pipeline(RAW)
    assert pipeline.labels_of("pay") == ["-50 to -1", "0", "1-999", "1000+", "N"]
    assert pipeline.labels_of("sex") == ["Male", "Female", "not stated"]
    assert pipeline.labels_of("young") == ["0", "1+"]
    assert Attribute(breaks=[0, 0.5]).values == ("0 to under 0.5", "0.5+")


def test_a_recode_bands_numbers_and_keeps_other_values_apart():
    stage, _, paid = load_pipeline(RAW).cells.recodes
    assert (stage.values, stage.codes) == (("0-1", "2-4", "5+"), (0, 0, 1, 1, 1, 2))
    assert (paid.values, paid.codes) == (("-50 to 0", "1+", "N"), (0, 0, 1, 1, 2))


@pytest.mark.parametrize("seed", range(5))
def test_a_number_lies_in_the_last_band_that_begins_at_or_below_it(seed):
    rng = np.random.default_rng(seed)
    breaks, numbers = np.unique(rng.integers(-9, 9, 5)), rng.integers(-24, 24, 200) / 2
    expected = [sum(low <= number for low in breaks) - 1 for number in numbers]
    assert Attribute(breaks=breaks.tolist()).positions(numbers).tolist() == expected


def test_a_top_code_takes_only_what_is_above_it():
    ages = Attribute(values=[0, 1, 5], top_code=True)
    assert ages.positions(np.array([-1, 0, 0.5, 3, 5, 89])).tolist() == [-1, 0, -1, -1, 2, 2]


def test_a_release_restores_the_same_schema_and_labels():
    pipeline = load_pipeline(RAW)
    restored = restore_pipeline(public_pipeline(pipeline))
    assert restored.cells == pipeline.cells and restored.labels_of("age")[-1] == "5+"
    assert public_pipeline(restored) == public_pipeline(pipeline)


def test_reading_settings_stay_out_of_a_release():
    secret = {"where": {"ward": ["secret"]}, "none": ["secret"], "zero": ["secret"], "skip": {"below": 1}}
    lookup = {"path": "x", "area": "id", "columns": {"place": "p"}}
    plain = load_pipeline(SETTINGS, {"geography.lookups": [lookup]})
    overrides = {f"{section}.{key}": to for key, to in secret.items() for section in ("input", "geography")}
    pipeline = load_pipeline(SETTINGS, overrides | {"geography.lookups": [lookup | secret]})
    assert public_pipeline(pipeline) == public_pipeline(plain)


def test_a_recode_can_be_added_later():
    pipeline = load_pipeline(RAW)
    assert pipeline.with_recodes({"old": Recode(of="age", breaks=[0, 4])}).labels_of("old") == ["0-3", "4+"]
    assert len(pipeline.cells.recodes) == 3


@pytest.mark.parametrize(
    ("key", "value", "problem"),
    [
        ("attributes.pay.breaks", [0, 5, 5], "above the one before"),
        ("attributes.pay.top_code", True, "no upper end already"),
        ("attributes.sex", {"values": ["f", "m"], "top_code": True}, "numbers in rising order"),
        ("attributes.age", {"top_code": True}, "give a list of values"),
        ("recodes.stage.breaks", [1, 3], "the value 0 of age is in no group"),
        ("recodes.stage.breaks", [0, 6], r"no value of age falls in '6\+'"),
        ("recodes.paid.breaks", [-50, 500], "bands cannot be divided"),
        ("recodes.stage.groups", {"all": [0]}, "give groups, or breaks"),
        ("labels.sex", {3: "Other"}, "unknown value of sex '3'"),
        ("labels.sex", {1: "2"}, "two values of sex would be labelled '2'"),
        ("labels.sexx", {1: "Male"}, "did you mean 'sex'"),
    ],
)
def test_values_that_make_no_sense_are_refused(key, value, problem):
    with pytest.raises(UserError, match=problem):
        load_pipeline(RAW, {key: value})
