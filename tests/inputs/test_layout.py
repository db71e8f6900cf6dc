"""With no `align`, the cuts are chosen, stored and kept, and never get a pipeline refused."""

import numpy as np
import pandas as pd
import pytest

import topdown
from topdown.common import limits
from topdown.geography.overlays import Cut
from topdown.inputs import layout
from topdown.pipeline.design import Design
from topdown.pipeline.model import load_pipeline

LEVELS = ["county", "tract", "block"]
_NUMBERS = np.arange(240)
AREAS = pd.DataFrame(
    {
        "tract": [f"T{number // 40}" for number in _NUMBERS],
        "block": [f"B{number:03}" for number in _NUMBERS],
        "town": np.where(_NUMBERS % 2, "east", "west"),
        "seat": [f"S{number % 3}" for number in _NUMBERS],
    }
)
PEOPLE = pd.DataFrame({"block": AREAS.block.repeat(_NUMBERS % 7).to_numpy()}).assign(
    age=lambda rows: rows.index % 4, pay=lambda rows: rows.index % 10
)
PIPELINE = {
    "input": {"area": "block", "public": True},
    "geography": {
        "area": "block",
        "levels": {"county": {}, "tract": {"column": "tract"}, "block": {"column": "block"}},
        "overlays": ["town", "seat"],
    },
    "attributes": {"age": [0, 1, 2, 3]},
    "tables": {"T": {"by": ["age"], "geographies": [*LEVELS, "town"]}},
    "privacy": {"rho": 1},
}
FRAMES = {"input": PEOPLE, "geography": AREAS}
SCATTERED = [{"level": "county", "along": ["town"], "further": True}, {"level": "tract", "along": ["town"]}]


def chosen(overrides=None):
    pipeline, geography = layout.read_and_choose(load_pipeline(PIPELINE, overrides, **FRAMES))
    Design.of(pipeline).batched(geography)
    assert not layout.is_open(pipeline)
    return pipeline


def run(out, overrides=None, **options):
    topdown.run(PIPELINE, out, overrides=overrides, **FRAMES, workers=1, **options)
    return out


def test_only_the_overlays_of_declared_tables_are_cut_in_and_their_errors_fall():
    cut, whole = (
        topdown.plan(PIPELINE, overrides=each, geography=AREAS) for each in ({}, {"geography.align": []})
    )
    assert {each.along for each in cut.cuts} == {("town",)} and not whole.cuts
    ratios = cut.frames["tables"].loc["T"] / whole.frames["tables"].loc["T"]
    assert ratios["town"] < 0.4 and ratios[LEVELS].max() < 1.5
    assert not chosen({"tables.T.geographies": LEVELS}).geography.layout
    assert chosen({"geography.align": ["seat"]}).geography.layout == (Cut("tract", ("seat",)),)


@pytest.mark.parametrize(
    "overrides",
    [
        {"invariants": {"tract": ["total"]}},
        {"sums": {"pay": {"from": 0, "to": 9, "levels": ["tract"], "share": "1/4"}}},
        {"medians": {"attribute": "age", "levels": ["tract"], "share": "1/4"}},
        {"ties": [{"release": "earlier", "by": []}]},
    ],
    ids=lambda overrides: next(iter(overrides)),
)
def test_a_level_that_must_be_measured_whole_gets_a_further_level(overrides):
    assert chosen(overrides).geography.cuts == (Cut("tract", ("town",), further=True),)


def test_a_split_by_level_is_kept():
    weights = {"county": 1, "tract": 4, "block": 1}
    pipeline = chosen({"privacy.split": weights})
    assert pipeline.geography.cuts
    assert {level: own.weight for level, own in pipeline.privacy.split.items()} == weights


def test_no_cut_is_chosen_that_passes_a_limit(monkeypatch):
    """Some limit lets the declared tree through, and not the pieces that would be chosen without it."""
    many = AREAS.assign(tract=[f"T{number // 12:02}" for number in _NUMBERS])
    pipeline = load_pipeline(PIPELINE, {"privacy.split": dict.fromkeys(LEVELS, 1)}, PEOPLE, many)
    best, pieces = layout.read_and_choose(pipeline)
    while layout._can_run(best, pieces):
        monkeypatch.setattr(limits, "FAMILY", limits.FAMILY * 2 // 3)
    modest, areas = layout.read_and_choose(pipeline)
    assert modest.geography.cuts != best.geography.cuts
    Design.of(modest).batched(areas)


def test_a_release_shows_only_declared_areas_in_their_order_and_keeps_its_cuts(tmp_path):
    huge = {"privacy.rho": 10**8}
    first = run(tmp_path / "first", huge | {"geography.cuts": SCATTERED}, seed=1)
    assert sorted(path.stem for path in (first / "counts").iterdir()) == sorted(LEVELS)
    truth = PEOPLE.merge(AREAS).groupby(["tract", "age"]).size()
    counts = pd.read_parquet(first / "counts" / "tract.parquet").astype({"area": str, "age": int})
    assert counts.set_index(["area", "age"])["count"].sort_index().tolist() == truth.tolist()
    blocks = topdown.tabulate(first, "block", [], zeros=True)
    assert blocks["area"].tolist() == AREAS.block.tolist()
    assert blocks["count"].tolist() == (_NUMBERS % 7).tolist()

    # These tables would get no cuts today.
    settings = huge | {"queries": {"T": ["age"]}, "tables": None}
    second = run(tmp_path / "second", settings | {"geography.cuts": SCATTERED}, seed=1)
    again = run(tmp_path / "again", settings, measurements=second)
    assert (again / "measurements" / "county+town.parquet").is_dir()
    topdown.verify(again, replay=True, workers=1)


def test_medians_follow_their_areas_when_cuts_reorder_them(tmp_path):
    medians = {"attribute": "age", "levels": ["block"], "share": "1/2"}
    people = pd.DataFrame({"block": AREAS.block.repeat(20), "age": np.repeat(_NUMBERS % 4, 20)})
    overrides = {"privacy.rho": 10**6, "medians": medians}
    topdown.run(
        PIPELINE, tmp_path / "out", overrides=overrides, input=people, geography=AREAS, workers=1, seed=1
    )
    topdown.export(tmp_path / "out", tmp_path / "tables", format="csv")
    shown = pd.read_csv(tmp_path / "tables" / "medians.csv")
    assert shown["area"].tolist() == AREAS.block.tolist()
    assert shown["Median age"].tolist() == (_NUMBERS % 4).tolist()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"geography.cuts": SCATTERED[:1]}, "Cut each level that a cut above it divides"),
        ({"geography.cuts": SCATTERED, "geography.align": ["town"]}, "not both"),
        ({"geography.cuts": [{"level": "block", "along": ["town"]}]}, "level above the lowest"),
        ({"geography.cuts": SCATTERED, "invariants": {"tract": ["total"]}}, "invariants.tract cannot"),
    ],
)
def test_cuts_that_are_given_and_cannot_be_made_are_refused(overrides, message):
    with pytest.raises(topdown.UserError, match=message):
        topdown.plan(PIPELINE, overrides=overrides, geography=AREAS)
