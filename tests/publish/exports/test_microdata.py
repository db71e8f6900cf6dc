import pandas as pd
import pytest
from exported import counts, make_release, read_csv, tally

from topdown.common.errors import UserError
from topdown.publish.export import export
from topdown.publish.exports import microdata

COLUMNS = ["area", "sex", "age", "job"]


@pytest.mark.parametrize("name", ["people.csv", "people.csv.gz", "people.parquet"])
def test_counting_the_rows_gives_the_release(release, tmp_path, name, monkeypatch):
    monkeypatch.setattr(microdata, "_ROWS_AT_ONCE", 37)
    path = export(release, tmp_path / name, format="microdata")
    rows = pd.read_parquet(path) if name.endswith("parquet") else read_csv(path).replace("'=1+1", "=1+1")
    assert list(rows) == COLUMNS and tally(rows, COLUMNS) == tally(counts(release, "village"), COLUMNS)
    beside = {f"{name}.{each}" for each in ("areas.csv", "dictionary.csv", "methods.txt")}
    assert {each.name for each in tmp_path.iterdir()} == {name, *beside}


def test_the_list_of_areas_and_the_dictionary_explain_every_column(release, tmp_path):
    export(release, tmp_path, format="microdata")
    areas, dictionary = pd.read_csv(tmp_path / "areas.csv", dtype=str), read_csv(tmp_path / "dictionary.csv")
    assert areas.set_index("area").loc["003"].tolist() == ["nation", "Süd", "08"]
    assert set(areas.region) == {"Süd", "'=north"}
    for file, entries in dictionary.groupby("file"):
        assert list(entries.column.unique()) == list(pd.read_csv(tmp_path / file))
    assert dictionary.value[dictionary.column == "age"].tolist() == ["0", "1", "2", "3"]


def test_a_release_of_nobody_gives_only_headings(tmp_path):
    export(make_release(tmp_path / "release", mean=0), tmp_path / "out", format="microdata")
    rows = read_csv(tmp_path / "out" / "microdata.csv")
    assert list(rows) == COLUMNS and rows.empty


def test_more_records_than_the_limit_are_refused_at_once(tmp_path):
    with pytest.raises(UserError, match="records; the limit on rows is 5,000,000,000"):
        export(make_release(tmp_path / "release", 1, mean=10**8), tmp_path / "out", format="microdata")
    assert not (tmp_path / "out").exists()


def test_records_are_modelled_unless_their_crossing_is_measured_in_the_smallest_areas(release, tmp_path):
    assert list(read_csv(export(release, tmp_path / "all.csv", format="microdata", modelled=True))) == COLUMNS
    split = {"nation": 1, "region": 1, "village": {"weight": 1, "queries": {"total": 1}}}
    coarse = make_release(tmp_path / "release", privacy__split=split)
    with pytest.raises(UserError, match="below the level region"):
        export(coarse, tmp_path / "coarse.csv", format="microdata")
