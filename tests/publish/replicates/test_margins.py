"""Margins of error: that they cover the truth, and are the same wherever they are shown."""

import numpy as np
import openpyxl
import pandas as pd
import pytest
from exported import read_csv
from scipy.stats import t

from topdown import UserError, export, replicate, run, tabulate
from topdown.publish import figures
from topdown.publish.replicates.margins import Replicated

RUNS = 6


def country(blocks):
    """Blocks in twelves. Those of the town Thin are nearly empty, so clipping biases it upward."""
    rng, ids = np.random.default_rng(0), [f"{k // 12:03}{k % 12:02}" for k in range(blocks)]
    thin = np.arange(blocks) % 12 < 5
    areas = pd.DataFrame(
        {"id": ids, "town": [f"{'Thin' if a else 'Dense'} {b[:2]}" for a, b in zip(thin, ids, strict=True)]}
    )
    people = pd.MultiIndex.from_product([ids, ["f", "m"], range(3)], names=["id", "sex", "age"]).to_frame(
        index=False
    )
    people["n"] = rng.poisson(np.repeat(np.where(thin, 0.3, 15), 6)) * (
        (people.sex == "f") | (people.age < 2)
    )
    settings = {
        "input": {"area": "id", "count": "n"},
        "geography": {
            "area": "id",
            "levels": {"nation": {}, "tract": {"prefix": 3}, "block": {"prefix": 5}},
            "overlays": ["town"],
        },
        "attributes": {"sex": ["f", "m"], "age": [0, 1, 2]},
        "queries": {"total": [], "detailed": ["sex", "age"]},
        "privacy": {"rho": "1/2"},
        "invariants": {"nation": ["total"]},
        "constraints": [{"where": {"sex": ["m"], "age": [2]}, "max": 0}],
    }
    return settings, {"input": people, "geography": areas}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder, (settings, frames) = tmp_path_factory.mktemp("margins"), country(360)
    run(settings, folder / "release", **frames, workers=1, seed=1)
    return folder / "release", replicate(folder / "release", folder / "replicates", runs=RUNS, workers=1)


def table(made, *arguments, **options):
    return tabulate(made[0], *arguments, replicates=made[1], **options).drop(columns="NOT_PRIVATE")


@pytest.mark.parametrize(("bias", "most_widening"), [(0, 1.02), (20, 2)])
def test_a_part_is_covered_where_its_replicates_show_half_of_its_bias(bias, most_widening):
    rng = np.random.default_rng(0)
    errors = rng.normal(bias, 5, (1, 1000, 1))
    values = np.concatenate([errors, errors + rng.normal(bias / 2, 5, (20, 1000, 1))])
    part, total = (Replicated(values, np.True_, 1.25, is_part=each).margins(0.9) for each in (True, False))
    assert np.mean(abs(errors[0]) <= part) > 0.9
    assert part.mean() < most_widening * total.mean()


def test_a_margin_is_students_t_times_the_root_mean_square_rounded_up():
    values = np.array([10, 13, 6, 10, 15])[:, None, None]
    margin = Replicated(values, np.ones((1, 1), bool), np.ones(1), step=1).margins(0.8)
    assert margin == np.ceil(t.ppf(0.9, 4) * np.sqrt((9 + 16 + 0 + 25) / 4))


def test_margins_cover_counts_and_shares_without_being_much_too_wide(made):
    truth = country(360)[1]["input"].groupby(["id", "sex"])["n"].sum().unstack()
    found = table(made, "block", "sex", share=True)
    errors = abs(found["count"] - truth.to_numpy().ravel())
    assert (errors <= found["margin"]).mean() > 0.88 and found["margin"].mean() < 4 * errors.mean()
    errors = abs(found["share"] - truth.div(truth.sum(axis=1), axis=0).to_numpy().ravel())
    assert (errors <= found["share_margin"])[errors.notna()].mean() > 0.88


def test_the_interval_is_around_the_count_and_what_is_exact_has_no_margin(made):
    found = table(made, "block", ["sex", "age"], interval=0.9)
    assert list(found) == ["area", "sex", "age", "count", "margin", "lower", "upper"]
    assert (found["upper"] == found["count"] + found["margin"]).all()
    assert (found["lower"] == (found["count"] - found["margin"]).clip(lower=0)).all()
    impossible = (found.sex == "m") & (found.age == 2)
    assert (
        not found["margin"][impossible].any() and found["margin"][~impossible & (found["count"] == 0)].all()
    )
    assert table(made, "nation")["margin"].tolist() == [0]
    assert table(made, "tract", interval=0.99)["margin"].sum() > table(made, "tract")["margin"].sum()


def test_an_empty_area_has_no_margin_only_where_its_total_is_exact(tmp_path):
    settings, frames = country(24)
    frames["input"] = frames["input"][frames["input"]["id"] != "00000"]
    run(settings | {"invariants": {"block": ["total"]}}, tmp_path / "release", **frames, workers=1, seed=1)
    replicates = replicate(tmp_path / "release", tmp_path / "replicates", runs=2, workers=1)
    margins = table((tmp_path / "release", replicates), "block", "sex").groupby("area")["margin"].max()
    assert margins["00000"] == 0 and margins["00011"] > 0


def test_a_difference_is_taken_within_each_replicate(made):
    tracts = table(made, "tract", "sex", share=True).set_index(["area", "sex"])
    found = table(made, "tract", "sex", share=True, difference=["001", "000"]).set_index("sex")
    assert (
        set(found["area"]) == {"001 minus 000"} and (found["lower"] == found["count"] - found["margin"]).all()
    )
    pd.testing.assert_frame_equal(
        found[["count", "share"]], (tracts.loc["001"] - tracts.loc["000"])[["count", "share"]]
    )
    assert found["margin"].all() and not table(made, "tract", difference=["001", "001"])["margin"].any()
    with pytest.raises(UserError, match="unknown area '1'"):
        table(made, "tract", difference=["1", "000"])


def test_a_list_and_a_table_read_in_parts_give_the_overlays_margins(made, monkeypatch):
    expected = table(made, "town", "age", share=True)
    monkeypatch.setattr(figures, "_NUMBERS_AT_ONCE", 50)
    listed = country(360)[1]["geography"].rename(columns={"town": "mine"})
    pd.testing.assert_frame_equal(table(made, "mine", "age", share=True, areas=listed), expected)


def test_exports_put_tabulates_margin_and_a_flag_beside_each_figure_and_explain_both(made, tmp_path):
    options = {"tables": {"tables": {"t": {"by": ["sex"], "geographies": ["block"]}}}, "replicates": made[1]}
    found = read_csv(export(made[0], tmp_path / "csv", format="csv", interval=0.9, **options) / "t.csv")
    assert list(found)[2:8] == ["Total", "Total / margin", "Total / flag", "f", "f / margin", "f / flag"]
    assert found["Total / margin"].tolist() == table(made, "block")["margin"].tolist()
    assert found["m / margin"].tolist() == table(made, "block", "sex").query("sex == 'm'")["margin"].tolist()
    flagged = found["f / flag"] == "unreliable"
    assert flagged.equals(found["f / margin"] > found["f"] / 2) and 0 < flagged.mean() < 1
    methods = " ".join((tmp_path / "csv" / "methods.txt").read_text("utf-8").split())
    assert all(words in methods for words in ("About 90% of the figures", "fall short", "marked unreliable"))
    sheet = openpyxl.load_workbook(export(made[0], tmp_path / "t.xlsx", format="xlsx", **options))["t"]
    rows = list(sheet.iter_rows(min_row=int(sheet.freeze_panes[1:]) - 1, values_only=True))
    assert rows[0][2:6] == ("Total", "margin", "flag", "f") and "90% margin of error" in sheet["A3"].value
    assert [row[3] for row in rows[1:]] == found["Total / margin"].tolist()


def test_tabulate_says_where_margins_fall_short_and_that_the_older_interval_is_not_the_counts(made, caplog):
    table(made, "town")
    assert "fall short" in caplog.text and f"With only {RUNS} repeats" in caplog.text
    tabulate(made[0], "town", interval=0.9)
    assert "The interval is around the unbiased estimate, and" in caplog.text


def test_tied_counts_have_the_margins_of_the_release_that_they_came_from(tmp_path):
    settings, frames = country(48)
    run(settings, tmp_path / "first" / "source", **frames, workers=1, seed=1)
    tied = {"ties": [{"release": tmp_path / "first" / "source", "by": ["sex"]}], "privacy.rho": 50}
    run(settings, tmp_path / "tied", overrides=tied, **frames, workers=1, seed=2)
    with pytest.raises(UserError, match=r"takes counts from the release source.*--tied-to"):
        replicate(tmp_path / "tied", tmp_path / "ours", runs=3)
    ours = replicate(tmp_path / "tied", tmp_path / "ours", runs=3, tied_to=[tmp_path / "first" / "source"])
    source = (tmp_path / "first" / "source").rename(tmp_path / "renamed")
    theirs = replicate(source, tmp_path / "theirs", runs=3)
    found = table((tmp_path / "tied", replicate(tmp_path / "tied", ours, runs=3)), "block", "sex")
    pd.testing.assert_frame_equal(found, table((source, theirs), "block", "sex"))
    assert found["margin"].mean() > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        {"geography.align": ["town"], "postprocess.estimator": "bayes"},
        {"privacy": {"epsilon": 2, "neighbours": "local"}},
        {"privacy": {"epsilon": 1, "neighbours": "add-remove"}, "invariants": None},
        {"attributes": None, "constraints": None, "queries": {"total": []}, "input.ignore": "*"},
        {
            "medians": {"attribute": "age", "levels": ["tract"], "share": "1/4"},
            "geography.overlays": ["none"],
        },
    ],
)
def test_every_kind_of_release_gets_margins_for_all_its_figures(overrides, tmp_path):
    settings, frames = country(24)
    frames["geography"]["none"] = ""
    run(settings, tmp_path / "release", overrides=overrides, **frames, workers=1, seed=1)
    made = tmp_path / "release", replicate(tmp_path / "release", tmp_path / "replicates", runs=2)
    export(made[0], tmp_path / "out", format="csv", replicates=made[1])
    found = read_csv(tmp_path / "out" / ("total.csv" if "attributes" in overrides else "sex.csv"))
    assert (found.filter(like="margin") >= 0).all(axis=None) and found.filter(like="margin").any(axis=None)
    overlay = overrides.get("geography.overlays", ["town"])[0]
    assert table(made, overlay, share=True)["margin"].notna().all()
