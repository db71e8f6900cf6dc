"""What reports say and draw."""

import math
from xml.etree import ElementTree

import numpy as np
import pytest
from reports import HOSTILE, Report, village
from scipy.sparse import csr_array

from topdown.lab.evaluation.evaluate import evaluate
from topdown.lab.evaluation.risk import Clues, certainty
from topdown.lab.experiments.experiment import experiment
from topdown.lab.reports import plots, words


def terms(epsilon, **others):
    own = {"epsilon": epsilon, "delta": 0, "protect": "person", "neighbours": "replace", "ancestors": []}
    return own | others


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        (terms(1), "at most 2.72: somebody who was 50% sure can become at most 73.2% sure."),
        (terms(8, delta=1e-10), "at most 2,990, with an allowance of δ = 1e-10"),
        (terms(10**5), "10 to the power of 43,430: so large a bound does not"),
        (terms(1, invariants={"state": ["total"]}), "outside that promise: state total"),
        (terms(1, combined=terms(3)), "ε = 3 with the releases that it rests on"),
        (terms(1, combined=terms(3, complete=False)), "ε is at least 3"),
    ],
)
def test_the_odds_are_rounded_up_and_leave_nothing_out(statement, expected):
    assert expected in words.odds(statement)


def test_only_all_is_a_hundred_percent():
    assert [words.percent(share) for share in (0.99999, 1, 0.004)] == ["99.9%", "100%", "0.40%"]


def test_certainty_is_not_won_by_guessing_one_everywhere():
    true = csr_array([[1, 1, 0, 0, 0, 0, 2, 5]])
    seen = [true, csr_array(np.ones((1, 8), int)), 0 * true, csr_array([[3, 0, 3, 0, 0, 0, 6, 6]])]
    found = [certainty([Clues(each, true, 8)]) for each in seen]
    assert found == pytest.approx([1, 1 / 4, 1 / 4, (1 / 2 + 1 / 4) / 2])
    assert math.isnan(certainty([Clues(true, 2 * true, 8)]))


def test_a_bar_carries_its_own_length():
    svg = ElementTree.fromstring(plots.draw(plots.Bars("title", {"small": 2.5, "large": -14}, "error")))
    assert {"+2.50", "−14"} <= {each.text for each in svg.findall(".//{*}text")}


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
