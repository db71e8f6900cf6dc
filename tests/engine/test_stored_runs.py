"""Runs that each format version left unfinished, at a `kill -9`. The fixtures are never made again.

In `measuring` of version 1, the regions are in the release, the districts are committed but not yet in it,
and the wards are not drawn. In `rounding`, all is measured, and the tables are made down to the districts.
"""

import hashlib
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
from processes import Study, contents

import topdown

FIXTURES = Path(__file__).parents[1] / "fixtures"


def unpack(name, folder):
    """The study as if it had begun in `folder`: its journal and its charge both name its place."""
    shutil.unpack_archive(FIXTURES / f"{name}.zip", folder)
    study = Study(folder.resolve())
    journal = study.workspace / "journal.json"
    journal.write_text(journal.read_text().replace("/study", str(study.folder)))
    place = json.loads(journal.read_text())["run_id"] + str(study.out)
    with closing(sqlite3.connect(folder / "ledger.db")) as ledger, ledger:
        ledger.execute("UPDATE charges SET run_id = ?", [hashlib.sha256(place.encode()).hexdigest()[:32]])
    return study


def test_a_measured_run_of_version_1_is_finished_with_other_settings(tmp_path):
    study = unpack("unfinished-1-rounding", tmp_path)
    drawn = study.draws()
    study.run(overrides={"postprocess.estimator": "classic"})
    assert (study.draws(), study.charges()) == (drawn, 1)
    assert "replay" in topdown.verify(study.out, replay=True).checks


def test_a_measured_run_of_version_2_is_finished_without_its_input(tmp_path):
    study = unpack("unfinished-2-rounding", tmp_path)
    drawn = study.draws()
    (tmp_path / "people.csv").unlink()
    assert study.run().private
    assert (study.draws(), study.charges()) == (drawn, 1)


@pytest.mark.parametrize(("stage", "committed"), [("measuring", 2), ("rounding", 3)])
def test_a_run_of_version_1_is_finished_on_its_own_draws_with_no_second_charge(tmp_path, stage, committed):
    study = unpack(f"unfinished-1-{stage}", tmp_path)
    receipts = {json.loads(path.read_text())["sha256"] for path in study.workspace.glob("*/receipts/[!.]*")}
    assert len(receipts) == committed

    study.run()

    assert receipts <= {hashlib.sha256(draw).hexdigest() for draw in study.draws().values()}
    assert study.charges() == 1
    assert not study.workspace.exists()
    assert topdown.verify(study.out, replay=True).private
    assert json.loads((study.out / "manifest.json").read_text())["format_version"] == 1
    wards = pd.read_parquet(study.out / "measurements/ward.parquet").query("query == 'detailed'")
    assert [len(values) for values in wards["values"]] == [12] * 12
    people = pd.read_csv(tmp_path / "people.csv")
    totals = people.groupby(people["id"].str[0])["n"].sum()
    assert topdown.tabulate(study.out, "region")["count"].tolist() == totals.tolist()


@pytest.mark.parametrize(
    ("version", "columns"), [(2, ["area", "median"]), (3, ["area", "of", "median", "note"])]
)
def test_a_run_with_sums_and_medians_half_drawn_ends_in_its_own_format(tmp_path, version, columns):
    """All is drawn for the wards and the districts, and nothing for the regions."""
    study = unpack(f"unfinished-{version}-measuring", tmp_path)
    before = contents(study.out)

    study.run()

    assert before.items() <= contents(study.out).items()
    assert study.charges() == 1
    assert "replay" in topdown.verify(study.out, replay=True).checks
    for level in "region", "ward":
        assert list(pd.read_parquet(study.out / f"medians/{level}.parquet")) == columns
