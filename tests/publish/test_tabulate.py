import shutil

import numpy as np
import pandas as pd
import pytest
from least_squares import add_places
from worlds import make_world

from topdown import CheckError, run
from topdown.cli.entry import main
from topdown.publish import figures
from topdown.publish.inference import variances
from topdown.publish.tabulate import tabulate

INTERVALS = ["count", "estimate", "std_error", "lower", "upper"]


def country():
    rng = np.random.default_rng(4)
    world = make_world(rng, shape=(3, 2))
    add_places(world, rng, align=True)
    world.areas["place"] = world.areas["place"].replace("p1", "=1+1")
    world.settings["invariants"] = {"level0": ["total"]}
    world.forbid({"a": [2], "b": [1]})
    return world


def released(world, folder, **options):
    run(world.settings, folder, **world.frames, workers=1, **options)
    return folder


@pytest.fixture(scope="module")
def world():
    return country()


@pytest.fixture(scope="module")
def release(world, tmp_path_factory):
    return released(world, tmp_path_factory.mktemp("tabulate") / "release")


@pytest.mark.parametrize("name", ["level0", "level1", "level2", "place"])
def test_counts_are_sums_of_the_published_smallest_areas(world, release, name):
    rows = pd.read_parquet(release / "counts" / "level2.parquet")
    rows["area"] = rows["area"].map(world.areas.set_index("id")[name])
    rows["band"] = np.where(rows["a"] < 2, "low", "high")
    expected = rows.groupby(["area", "b", "band"])["count"].sum().to_dict()
    table = tabulate(release, name, ["b", "band"])
    assert list(table) == ["area", "b", "band", "count"]
    assert table.set_index(["area", "b", "band"])["count"].to_dict() == expected
    assert len(tabulate(release, name, ["b", "band"], zeros=True)) == 4 * world.areas[name].nunique()


def test_an_area_in_no_place_is_left_out_of_place_tables_only(world, release):
    assert tabulate(release, "place")["count"].sum() < world.truth.sum()
    assert tabulate(release, "level1")["count"].sum() == world.truth.sum()


def test_intervals_are_about_the_estimate_and_exact_counts_have_none(world, release):
    table = tabulate(release, "place", ["a", "b"], interval=0.95)
    assert list(table) == ["area", "a", "b", *INTERVALS] and len(table) == 3 * 6
    np.testing.assert_allclose(table["upper"] - table["estimate"], 1.959964 * table["std_error"], rtol=1e-6)
    np.testing.assert_allclose(table["upper"] + table["lower"], 2 * table["estimate"], atol=1e-9)
    assert (table.query("a == 2 and b == 1")[INTERVALS] == 0).all(axis=None)
    top = tabulate(release, "level0", interval=0.9)
    assert (
        top["lower"].tolist()
        == top["upper"].tolist()
        == world.sums(world.truth, "level0").sum((1, 2)).tolist()
    )


def test_the_estimate_does_not_depend_on_the_releases_estimator(world, release, tmp_path):
    overrides = {"postprocess.estimator": "classic"}
    classic = released(world, tmp_path / "classic", measurements=release, overrides=overrides)
    one, other = (
        tabulate(each, "place", "a", interval=0.9).drop(columns="count") for each in (release, classic)
    )
    pd.testing.assert_frame_equal(one, other)


@pytest.mark.parametrize("ending", ["csv", "parquet"])
def test_a_file_written_in_runs_holds_the_same_table(release, ending, tmp_path, monkeypatch):
    expected, out = tabulate(release, "level2", "b", interval=0.9), tmp_path / "new" / f"table.{ending}"
    monkeypatch.setattr(figures, "_NUMBERS_AT_ONCE", 6)
    monkeypatch.setattr(variances, "_GROUPS", 4)
    options = ["--geography", "level2", "--by", "b", "--interval", "0.9", "--out", str(out)]
    assert main(["tabulate", str(release), *options]) == 0
    pd.testing.assert_frame_equal(getattr(pd, f"read_{ending}")(out), expected)
    assert list(out.parent.iterdir()) == [out]


def test_a_name_is_never_a_formula(release, tmp_path):
    tabulate(release, "place", zeros=True, out=tmp_path / "places.csv")
    assert "'=1+1" in pd.read_csv(tmp_path / "places.csv")["area"].tolist()


def test_a_users_list_gives_what_the_same_overlay_does(world, release, tmp_path):
    listed = world.areas[["id", "place"]].rename(columns={"id": "Block", "place": "rünk"})
    pd.concat([listed[::-1], listed[:3]]).to_csv(
        tmp_path / "wards.csv", index=False, sep=";", encoding="cp1252"
    )
    options = {"areas": tmp_path / "wards.csv", "area_column": "block", "encoding": "cp1252"}
    own = tabulate(release, "rünk", "a", interval=0.9, **options)
    pd.testing.assert_frame_equal(own, tabulate(release, "place", "a", interval=0.9))


def test_groups_may_overlap_and_a_plain_list_is_one_group(world, release):
    everything = world.areas[["id"]]
    both = pd.concat([everything.assign(zone="all"), world.areas[["id"]].assign(zone=world.areas["level1"])])
    table = tabulate(release, "zone", interval=0.9, areas=both)
    pd.testing.assert_frame_equal(table[:1], tabulate(release, interval=0.9, areas=everything))
    pd.testing.assert_frame_equal(table[1:].reset_index(drop=True), tabulate(release, "level1", interval=0.9))
    assert table["estimate"][0] == world.truth.sum()


def test_a_seeded_release_is_marked_and_what_is_not_determined_has_no_interval(tmp_path, capsys):
    world, out = country(), tmp_path / "table.csv"
    world.settings["privacy"]["split"] = {
        "level0": 1,
        "level1": 1,
        "level2": {"weight": 1, "queries": {"a": 1}},
    }
    release = released(world, tmp_path / "release", seed=1)
    options = ["--geography", "level2", "--by", "b", "--interval", "0.9", "--out", str(out)]
    assert main(["tabulate", str(release), *options]) == 0
    table, message = pd.read_csv(out), capsys.readouterr().err
    lost = table["estimate"].isna()
    assert lost.any() and table[lost][INTERVALS].isna().all(axis=None)
    assert f"figures in {lost.sum()} of the rows are not determined" in message and "NOT PRIVATE" in message
    whole = tabulate(release, "place", "b", interval=0.9)
    assert whole.notna().all(axis=None) and list(whole)[-1] == list(table)[-1] == "NOT_PRIVATE"


def test_a_local_release_has_exact_totals_and_intervals_for_the_rest(tmp_path):
    world = country()
    world.settings["privacy"] = {"epsilon": 3, "neighbours": "local"}
    release = released(world, tmp_path / "release", seed=2)
    totals, table = (tabulate(release, "level1", by, interval=0.9) for by in ([], ["a"]))
    assert totals["upper"].tolist() == world.sums(world.truth, "level1").sum(axis=(1, 2)).tolist()
    errors = table["estimate"] - world.sums(world.truth, "level1").sum(axis=2).ravel()
    assert (abs(errors) <= 4 * table["std_error"]).all() and table["std_error"].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--geography plaec", "did you mean 'place'? Valid: level0, level1, level2, place"),
        ("--geography place --by sex", "unknown attribute or recode 'sex'. Valid: a, b, band"),
        ("--geography place --by a band", "uses one attribute twice"),
        ("--geography place --interval 90", "between 0 and 1, such as 0.9, not 90"),
        ("--geography place --interval nan", "between 0 and 1"),
        ("", "give --geography, which is one of level0"),
        ("--areas list.csv", "line 3: id 'x99' is not a level2 of this release. Valid: the column level2 of"),
        ("--areas list.csv --geography ward", "unknown column 'ward'. Valid: id"),
        ("--areas list.csv --areas.encoding klingon", "areas.encoding: 'klingon' is not an encoding"),
        ("--geography place --areas.column id", "need a list"),
        ("--geography place --out list.csv", "never overwritten"),
        ("--geography place --out table.ods", "ends in .csv"),
        ("--geography place --out RELEASE/table.csv", "inside the release"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(release, options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "list.csv").write_text("id\nx000\nx99\n")
    options = options.replace("RELEASE", str(release)).split()
    assert main(["tabulate", str(release), "--out", "table.csv", *options]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["list.csv"]


def test_a_damaged_measurement_stops_the_table(release, tmp_path):
    copy = shutil.copytree(release, tmp_path / "copy")
    part = next((copy / "measurements" / "level2.parquet").iterdir())
    part.chmod(0o600)
    part.write_bytes(part.read_bytes() + b" ")
    with pytest.raises(CheckError, match="hash"):
        tabulate(copy, "place", interval=0.9, out=tmp_path / "table.csv")
    assert list(tmp_path.iterdir()) == [copy]


def test_an_overlay_with_no_areas_gives_an_empty_table(tmp_path):
    world = country()
    world.areas["place"] = ""
    table = tabulate(released(world, tmp_path / "release"), "place", "a", interval=0.9)
    assert list(table) == ["area", "a", *INTERVALS] and table.empty
