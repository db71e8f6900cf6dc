"""Bad input ends with status 2 and its cause, and nothing is drawn or left behind."""

import json

import pandas as pd
import pytest
import yaml
from user_files import AREAS, COUNTS, SETTINGS

from topdown.cli.entry import main
from topdown.privacy.randomness import Stream


@pytest.fixture
def run(tmp_path, capsys):
    def run(*settings, areas=AREAS, counts=COUNTS):
        (tmp_path / "areas.csv").write_text(areas)
        (tmp_path / "counts.csv").write_text(counts)
        (tmp_path / "pipeline.yaml").write_text(yaml.safe_dump(SETTINGS, sort_keys=False))
        settings = ["input.path=counts.csv", "geography.path=areas.csv", "queries.total=[]", *settings]
        options = [f"--set={each}" for each in settings]
        status = main(["run", str(tmp_path / "pipeline.yaml"), "--out", str(tmp_path / "out"), *options])
        return status, capsys.readouterr().err

    return run


CROSSING = "constraints=[{where: {sex: [male]}, max: 9999}, {where: {age: [0, 7]}, max: 9999}]"
CASES = {
    "unknown area": ([], {"counts": COUNTS + "01009,male,1,1\n"}, ["counts.csv", "line 5", "01009"]),
    "missing area": ([], {"counts": COUNTS + ",male,1,1\n"}, ["counts.csv", "line 5"]),
    "unknown value": ([], {"counts": COUNTS + "01001,male,10,1\n"}, ["counts.csv", "line 5", "10", "age"]),
    "negative count": ([], {"counts": COUNTS + "01001,male,1,-1\n"}, ["counts.csv", "line 5", "-1"]),
    "fractional count": ([], {"counts": COUNTS + "01001,male,1,1.5\n"}, ["counts.csv", "line 5", "1.5"]),
    "two parents": ([], {"areas": AREAS + "01003,south,,1\n"}, ["areas.csv", "01", "north", "south"]),
    "repeated area": ([], {"areas": AREAS + "01001,north,,1\n"}, ["areas.csv", "line 6", "01001"]),
    "missing file": (["input.path=other.csv"], {}, ["other.csv"]),
    "mistyped key": (["privacy.neighbors=replace"], {}, ["neighbors", "neighbours"]),
    "no budget": (["privacy.rho=-1"], {}, ["privacy.rho", "positive"]),
    "undetermined": (["privacy.split={region: 1, county: 1, block: 0}"], {}, ["block", "determines"]),
    "broken max": (["constraints=[{where: {age: [0]}, max: {column: homes}}]"], {}, ["01002", "max of 5"]),
    "broken min": (["constraints=[{min: 1}]"], {}, ["02001", "min of 1"]),
    "add-remove": (["privacy.neighbours=add-remove", "invariants.region=[total]"], {}, ["invariants"]),
    "crossing rules": ([CROSSING], {}, ["cannot be guaranteed"]),
    "too many cells": (["attributes.age={from: 0, to: 600000}"], {}, ["limit"]),
}


@pytest.mark.parametrize("case", CASES)
def test_bad_input_is_refused_before_any_draw(case, run, tmp_path, monkeypatch):
    settings, files, words = CASES[case]
    monkeypatch.setattr(Stream, "open", None)
    status, message = run(*settings, **files)
    assert status == 2 and all(word in message for word in words), message
    assert {path.name for path in tmp_path.iterdir()} == {"areas.csv", "counts.csv", "pipeline.yaml"}


def test_repeated_rows_add_up(run, tmp_path):
    assert run("privacy.rho=1e9", counts=COUNTS + "01001,male,07,4\n")[0] == 0
    table = pd.read_parquet(tmp_path / "out" / "counts" / "block.parquet")
    assert table.values.tolist() == [
        ["01001", "male", 7, 7],
        ["01002", "female", 0, 1250],
        ["11001", "male", 9, 2],
    ]


def test_an_empty_input_is_a_census_whose_every_area_is_measured(run, tmp_path):
    assert run("invariants.region=[total]", counts="id,sex,age,n\n")[0] == 0
    assert pd.read_parquet(tmp_path / "out" / "counts" / "block.parquet").empty
    measured = pd.read_parquet(tmp_path / "out" / "measurements" / "block.parquet")
    assert len(measured) == 4 * 2 and any(values.any() for values in measured["values"])
    assert json.loads((tmp_path / "out" / "manifest.json").read_text())["private"] is True


def test_totals_alone_make_a_release_that_verifies(run, tmp_path):
    assert (
        run("attributes=null", "input.ignore=[sex, age]", "queries.detailed=null", "privacy.rho=1e9")[0] == 0
    )
    table = pd.read_parquet(tmp_path / "out" / "counts" / "block.parquet")
    assert table.values.tolist() == [["01001", 3], ["01002", 1250], ["11001", 2]]
