"""A pipeline is the same in whichever form a version stored it."""

from pathlib import Path

import pytest

from topdown.release.manifest import differences, public_pipeline, read_manifest, restore_pipeline

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("name", ["release-1", "release-2-sums"])
def test_a_stored_pipeline_equals_the_same_one_as_it_is_stored_today(name):
    stored = read_manifest(FIXTURES / name)["pipeline"]
    today = public_pipeline(restore_pipeline(stored))
    assert differences(stored, today) == []
    assert differences(stored, today | {"invariants": {"ward": [next(iter(stored["queries"]))]}}) == [
        "invariants"
    ]


def test_an_empty_key_is_the_same_as_none():
    stored = read_manifest(FIXTURES / "release-1")["pipeline"]
    first, second = stored["constraints"]
    with_empty_keys = stored | {
        "constraints": [first | {"where": {}}, second],
        "geography": stored["geography"] | {"names": {}},
        "medians": [stored["medians"] | {"by": []}],
    }
    assert differences(stored, with_empty_keys) == []


def test_another_limit_of_the_ledger_is_a_difference():
    stored = read_manifest(FIXTURES / "release-2")["pipeline"]
    raised = stored | {"privacy": stored["privacy"] | {"ledger": {"limit": {"rho": "3"}}}}
    assert differences(stored, raised) == ["privacy"]


def test_what_is_no_pipeline_differs_from_one():
    stored = read_manifest(FIXTURES / "release-2")["pipeline"]
    assert "geography" in differences(stored, {"geography": 3})
