import pandas as pd

from topdown import run
from topdown.release.determination import determined
from topdown.release.reader import Release

FRAMES = {
    "input": pd.DataFrame({"id": ["1", "2"] * 20, "age": ["child", "adult"] * 20, "job": ["no", "yes"] * 20}),
    "geography": pd.DataFrame({"id": ["1", "2"]}),
}
SETTINGS = {
    "input": {"area": "id"},
    "geography": {"area": "id", "levels": {"country": {}, "ward": {"prefix": 1}}},
    "attributes": {"age": ["child", "adult"], "job": ["no", "yes"]},
    "queries": {"age": ["age"], "job": ["job"]},
    "privacy": {"rho": 10},
    "tables": {"T": {"by": ["age", "job"], "geographies": ["country"]}},
}


def test_an_unmeasured_table_is_named_and_stays_undetermined_through_a_tie_and_reprocessing(tmp_path, caplog):
    run(SETTINGS, tmp_path / "first", **FRAMES, workers=1)
    assert "The table T is not determined for country" in caplog.text
    assert "Add a query by [age, job]." in caplog.text
    tied = SETTINGS | {"ties": [{"release": tmp_path / "first", "by": ["age", "job"]}]}
    run(tied, tmp_path / "second", **FRAMES, workers=1)
    assert "Tie 1 takes age by job from a release that did not measure it at any level" in caplog.text
    (tmp_path / "first").rename(tmp_path / "moved")
    run(tied, tmp_path / "third", measurements=tmp_path / "second", workers=1)
    assert not determined(Release.open(tmp_path / "third")).support(["age", "job"], {}, "country").complete
