"""`topdown check` refuses what `run` would, says what it counted, and leaves no trace."""

import tempfile

import numpy as np
import pandas as pd
import pytest
from processes import Study, contents
from worlds import make_world

import topdown
from topdown import UserError
from topdown.cli.entry import main


@pytest.fixture
def study(tmp_path):
    return Study.write(tmp_path / "study")


@pytest.mark.parametrize("seed", range(3))
def test_it_counts_the_records_of_each_value_and_the_areas_that_have_any(seed):
    world = make_world(np.random.default_rng(seed), mean=0.5)
    counted = topdown.check(world.settings, **world.frames)
    assert (counted.records, counted.areas) == (world.truth.sum(), len(world.areas))
    assert counted.inhabited == world.records["id"].nunique()
    assert len(counted.values) == sum(world.truth.shape[1:])
    for name, value, records in counted.values.to_numpy():
        assert records == world.count(world.truth, {name: [int(value)]}).sum()


def test_it_draws_charges_and_leaves_nothing(study, history, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = sorted(tmp_path.rglob("*")), contents(tmp_path)
    assert main(["check", str(study.pipeline)]) == 0
    assert (sorted(tmp_path.rglob("*")), contents(tmp_path)) == before
    assert not history.exists()
    total, printed = pd.read_csv(study.folder / "secret-people.csv")["n"].sum(), capsys.readouterr().out
    assert f"Counted {total} records, in 12 of the 12 smallest areas" in printed
    assert "CONFIDENTIAL" in printed


@pytest.mark.parametrize(
    "overrides",
    [
        {"attributes.sex": ["f", "x"]},
        {"constraints": [{"where": {"sex": ["f"]}, "max": 0}]},
        {"privacy.rho": "1/5"},
        {"privacy.ledger": None},
    ],
    ids=["a bad value", "a broken rule", "past the ledger's limit", "a second draw"],
)
def test_it_refuses_in_the_words_of_run(study, overrides):
    study.run("first")
    with pytest.raises(UserError) as checked:
        topdown.check(study.pipeline, overrides=overrides)
    with pytest.raises(UserError) as ran:
        study.run(overrides=overrides)
    assert str(checked.value) == str(ran.value)
