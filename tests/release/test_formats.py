"""A release of each format version opens whole. The fixtures are never made again."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from processes import contents

import topdown
from topdown.release.manifest import FORMAT_VERSION, read_manifest, restore_pipeline
from topdown.release.reader import Release
from topdown.statistics.medians import Medians

FIXTURES = Path(__file__).parents[1] / "fixtures"


def wards(release):
    table = pd.read_parquet(release / "counts/ward.parquet")
    return table.set_index(list(table.columns[:-1]))["count"]


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_release_verifies_replays_and_is_processed_again_in_its_own_version(
    version, tmp_path, monkeypatch
):
    monkeypatch.setattr("topdown.release.manifest.VERSION", "a later one, whose tables may differ")
    release, again = FIXTURES / f"release-{version}", tmp_path / "again"
    summary = topdown.verify(release, replay=True)
    assert summary.private

    settings = restore_pipeline(read_manifest(release)["pipeline"]).model_dump(mode="json")
    topdown.run(settings, again, measurements=release)
    assert read_manifest(again)["format_version"] == version
    assert contents(again / "measurements") == contents(release / "measurements")
    assert topdown.tabulate(again, "region").equals(topdown.tabulate(release, "region"))
    assert summary.distances["ward"] == wards(again).sub(wards(release), fill_value=0).abs().sum()


def test_version_1_tabulates_and_exports(tmp_path):
    release = FIXTURES / "release-1"
    towns = topdown.tabulate(release, "town", by=["sex"], interval=0.9)
    assert towns["count"].tolist() == [13, 14, 17, 34]
    assert towns["estimate"].tolist() == pytest.approx([13.603041, 12.728041, 18, 33])

    topdown.export(release, tmp_path / "people.csv", format="microdata")
    assert len(pd.read_csv(tmp_path / "people.csv")) == 86


def test_version_2_tabulates_from_measurements_with_entries_left_out():
    release = FIXTURES / "release-2"
    rows = pd.read_parquet(release / "measurements/ward.parquet").query("query == 'detailed'")
    assert rows["entries"].tolist()[:2] == ["0-5", "0-5,7-8,10-11"]

    districts = topdown.tabulate(release, "district", by=["home"], interval=0.9)
    assert districts["count"].tolist() == [90, 22, 99, 22, 95, 0, 78, 20]
    assert districts["estimate"].tolist() == pytest.approx(
        [89.959, 22.371, 99.203, 21.468, 94.636, 0.0, 78.047, 20.317], abs=1e-3
    )


def test_version_2_opens_with_its_lone_median_its_replicates_and_its_ledger(tmp_path):
    shutil.unpack_archive(FIXTURES / "replicated-2.zip", tmp_path)
    out, replicates = tmp_path / "out", tmp_path / "replicates"
    assert topdown.verify(out).medians == ("region", "ward")
    assert topdown.ledger(tmp_path / "ledger.db").spent == 4
    release = Release.open(out)
    (medians,) = Medians("medians").drawn(release, release.batched.areas(release.batched.batches[-1][0]))
    assert medians.ravel().tolist() == [2, 2, 1, 3, 1, 2, 2, 2]

    before = contents(replicates / "run-002")
    topdown.replicate(out, replicates, runs=3, workers=1)
    assert contents(replicates / "run-002") == before
    means = topdown.tabulate(out, "district", mean="pay", replicates=replicates)
    assert means["sum"].tolist() == [3103, 3595, 3403, 1403]
    assert (means["mean_margin"] > 0).all()


def test_version_3_leaves_the_median_of_nobody_null():
    medians = pd.read_parquet(FIXTURES / "release-3/medians/district.parquet").set_index("area")
    assert medians["median"].dropna().to_dict() == {"A1": "2", "A2": "2", "B1": "2"}
    assert "counts nobody" in medians.loc["B2", "note"]
