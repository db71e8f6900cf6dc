"""A release of each format version opens whole. The fixtures are never made again."""

from pathlib import Path

import pandas as pd
import pytest

import topdown
from topdown.release.manifest import FORMAT_VERSION, read_manifest, restore_pipeline

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_release_verifies_tabulates_exports_and_is_processed_again(version, tmp_path):
    release = FIXTURES / f"release-{version}"
    assert topdown.verify(release).private

    towns = topdown.tabulate(release, "town", by=["sex"], interval=0.9)
    assert towns["count"].tolist() == [13, 14, 17, 34]
    assert towns["estimate"].tolist() == pytest.approx([13.603041, 12.728041, 18, 33])

    topdown.export(release, tmp_path / "people.csv", format="microdata")
    assert len(pd.read_csv(tmp_path / "people.csv")) == 86

    settings = restore_pipeline(read_manifest(release)["pipeline"]).model_dump(mode="json")
    topdown.run(settings, tmp_path / "again", measurements=release)
    assert topdown.tabulate(tmp_path / "again", "region")["count"].tolist() == [35, 51]
