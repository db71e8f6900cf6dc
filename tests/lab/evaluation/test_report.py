"""What reports say and draw."""

from reports import HOSTILE, Report, village

from topdown.lab.evaluation.evaluate import evaluate
from topdown.lab.experiments.experiment import experiment
from topdown.lab.reports import plots


def test_the_map_and_the_worst_areas_show_names_as_text(tmp_path):
    settings, frames = village()
    town = HOSTILE[0]
    settings["geography"] |= {"overlays": [town], "coordinates": ["x", "y"], "names": {"block": "name"}}
    areas = frames["geography"].rename(columns={"town": town})
    areas = areas.assign(x=[-87.1, -87.2, -87.3, -87.4, -87.5, None], y=41.0, name=[*HOSTILE[:5], "last"])
    theirs = frames["input"].assign(n=[2, 9, 21, 217, 590, 1])
    result = evaluate(settings, out=tmp_path, protected=theirs, input=frames["input"], geography=areas)
    report = Report(tmp_path / "report.html")
    maps = [plot for plot in report.plots if any("too few" in text for text in plot)]
    assert len(maps) == 3 and town in maps[2] and "block (1 without coordinates are left off)" in maps[1]
    assert report.self_contained and f"{HOSTILE[0]} (a1)" in report.text
    assert result.areas.set_index("area").loc["b1", "name"] == HOSTILE[3]


def test_a_report_shows_titles_and_labels_and_its_files_keep_the_names(tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "draw", lambda *_: "<svg/>")
    target = {"geography": "city_block", "table": "T1", "where": {"age_band": ["child"]}, "within": 0}
    settings, frames = village(
        attributes={"age_band": ["child", "adult"]},
        labels={"age_band": {"child": "Under 18"}},
        tables={"T1": {"title": "People by age", "by": ["age_band"]}},
        targets=[target],
    )
    del settings["queries"]
    settings["geography"]["levels"] = {"ward": {"prefix": 1}, "city_block": {"prefix": 2}}
    frames["input"] = frames["input"].rename(columns={"age": "age_band"})
    theirs = frames["input"].assign(n=[2, 0, 21, 217, 590, 1])
    result = evaluate(settings, out=tmp_path / "one", protected=theirs, **frames)
    experiment({"pipeline": settings, "replicates": 1}, tmp_path / "tried", workers=1, **frames)
    texts = [Report(tmp_path / name / "report.html").text for name in ("one", "tried")]
    for text in texts:
        assert "People by age where age band is Under 18 within 0 in all city block areas" in text
        assert not any(name in text for name in ("T1", "age_band", "city_block"))
    assert "everyone's age band is Under 18" in texts[0]
    assert {"T1", "city_block", "everyone has age_band child"} <= set(result.metrics.to_numpy().ravel())
