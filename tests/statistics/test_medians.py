"""Medians through a whole run: their table, their budget, and their single draw."""

import json
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from worlds import make_world

import topdown
from topdown import UserError
from topdown.common.files import hash_file
from topdown.engine.stages import Stages


@pytest.fixture
def world():
    world = make_world(np.random.default_rng(7), shape=(9, 2))
    world.truth[1] = 0
    world.settings["medians"] = {"attribute": "a", "levels": ["level1", "level2"], "share": "1/4"}
    return world


def release(world, out, **options):
    return topdown.run(world.settings, out, **world.frames, workers=1, **options)


def medians(out, level):
    return (
        pd.read_parquet(out / "median_measurements" / f"{level}.parquet")
        .set_index("area")["median"]
        .astype(int)
    )


def assert_true_medians(world, out, level):
    found, ages = medians(out, level), world.sums(world.truth, level).sum(axis=2)
    assert list(found.index) == sorted(set(world.areas[level]))
    for median, row in zip(found, ages, strict=True):
        assert 2 * max(row[:median].sum(), row[median + 1 :].sum()) <= row.sum()


@pytest.mark.parametrize("privacy", [{"rho": 10**6}, {"epsilon": 10**4}])
def test_a_huge_budget_gives_true_medians_and_empty_areas_get_one_too(world, tmp_path, privacy):
    world.settings["privacy"] = privacy
    summary = release(world, tmp_path / "out")
    assert "medians: level1.parquet, level2.parquet" in str(summary)
    for level in summary.medians:
        assert_true_medians(world, tmp_path / "out", level)


def test_a_median_of_nobody_is_published_as_null_with_its_reason(world, tmp_path):
    release(world, tmp_path / "out", overrides={"privacy.rho": 10**6})
    table = pd.read_parquet(tmp_path / "out/medians/level2.parquet")
    nobody = world.sums(world.truth, "level2").reshape(len(table), -1).sum(axis=1) == 0
    assert nobody.any() and not nobody.all()
    assert table["median"].isna().tolist() == nobody.tolist() == table["note"].notna().tolist()
    assert table["note"][nobody].str.contains("counts nobody").all()
    assert (
        table["median"][~nobody].astype(int).tolist() == medians(tmp_path / "out", "level2")[~nobody].tolist()
    )
    assert "replay" in topdown.verify(tmp_path / "out", replay=True, workers=1).checks


@pytest.mark.parametrize("align", [[], ["place"]])
def test_a_median_of_a_group_whose_count_nothing_measured_is_null(world, tmp_path, align):
    world.areas["place"] = np.arange(len(world.areas)) % 2
    world.settings["geography"] |= {"overlays": ["place"], "align": align}
    world.settings |= {"queries": {"by_a": ["a"]}, "privacy": {"rho": 10**6}}
    world.settings["medians"] = {"attribute": "a", "by": ["b"], "levels": ["level1"], "share": "1/4"}
    release(world, tmp_path / "out")
    table = pd.read_parquet(tmp_path / "out/medians/level1.parquet")
    assert table["median"].isna().all() and table["note"].str.contains("does not determine").all()


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda rows: rows.assign(median="0", note=rows.note.where(rows.of == "")), "does not follow"),
        (lambda rows: rows.assign(median=rows["median"].fillna("0")), "says that it is left empty"),
    ],
)
def test_verify_rejects_a_published_median_of_nobody(world, tmp_path, change, fault):
    out, name = tmp_path / "out", "medians/level2.parquet/part-000000.parquet"
    release(world, out, overrides={"privacy.rho": 10**6})
    change(pd.read_parquet(out / name)).to_parquet(out / name, index=False)
    manifest = json.loads((out / "manifest.json").read_text())
    manifest["files"][name] = hash_file(out / name)
    (out / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(topdown.CheckError, match=fault):
        topdown.verify(out, workers=1)


def test_an_aligned_level_has_medians_of_its_official_areas(world, tmp_path):
    world.areas["place"] = np.arange(len(world.areas)) % 2
    world.settings["geography"] |= {"overlays": ["place"], "align": ["place"]}
    release(world, tmp_path / "out", overrides={"privacy.rho": 10**6})
    assert_true_medians(world, tmp_path / "out", "level1")


def test_medians_take_their_share_of_the_budget_and_the_ledger_is_charged_the_whole(world, tmp_path):
    world.settings["privacy"] = {"rho": "1/3", "ledger": {"path": tmp_path / "l.db", "limit": {"rho": 1}}}
    release(world, tmp_path / "out")
    manifest = json.loads((tmp_path / "out" / "manifest.json").read_text())
    assert sum(1 / Fraction(each["parameter"]) for each in manifest["queries"]) == Fraction(1, 4)
    spent = sum((2 * Fraction(each["parameter"])) ** 2 / 8 for each in manifest["medians"])
    assert 0 <= Fraction(1, 12) - spent < 1e-12
    assert topdown.ledger(tmp_path / "l.db").spent == Fraction(1, 3)


def test_several_medians_and_those_within_groups_are_the_true_ones_at_a_huge_budget(world, tmp_path):
    world.truth += 1
    world.settings["privacy"]["rho"] = 10**6
    world.settings["medians"] = [
        {"attribute": "a", "by": ["b"], "levels": ["level0", "level1"], "share": "1/4"},
        {"attribute": "band", "levels": ["level1"], "share": "1/4"},
    ]
    assert release(world, tmp_path / "out").medians == ("level0", "level1")
    table = pd.read_parquet(tmp_path / "out" / "medians" / "level1.parquet")
    assert list(table.columns) == ["area", "of", "b", "median", "note"]
    assert set(table.query("of == 'band'")["median"]) <= {"low", "high"}
    counts = world.sums(world.truth, "level1")
    counts = counts.reshape(*counts.shape[:3], -1).sum(axis=3).transpose(0, 2, 1).reshape(-1, counts.shape[1])
    drawn = table.query("of == 'a'").sort_values(["area", "b"])["median"].astype(int)
    for row, median in zip(counts, drawn, strict=True):
        assert max(row[:median].sum(), row[median + 1 :].sum()) <= row.sum() / 2


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"attribute": "b", "share": "3/4"}, "shares sum to 1"),
        ({"attribute": "a"}, "asked for twice"),
        ({"attribute": "a", "by": ["band"]}, "medians.1.by: .*one attribute twice"),
    ],
)
def test_a_list_of_medians_that_cannot_be_drawn_is_refused(world, tmp_path, second, message):
    first = {"attribute": "a", "levels": ["level1"], "share": "1/4"}
    world.settings["medians"] = [first, first | second]
    with pytest.raises(UserError, match=message):
        release(world, tmp_path / "out")


def test_medians_are_not_drawn_again_by_a_resume_or_by_reprocessing(world, tmp_path, monkeypatch):
    world.settings["privacy"]["rho"] = "1/10000"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Stages, "postprocess", lambda *_: 1 / 0)
        release(world, tmp_path / "out")
    first = medians(tmp_path / "out", "level2")
    part = next((tmp_path / "out" / "median_measurements" / "level2.parquet").iterdir())
    part.rename(tmp_path / "backup")
    with pytest.raises(topdown.CheckError, match="spend the budget twice"):
        release(world, tmp_path / "out")
    (tmp_path / "backup").rename(part)
    release(world, tmp_path / "out")
    release(world, tmp_path / "again", measurements=tmp_path / "out")
    assert first.equals(medians(tmp_path / "out", "level2"))
    assert first.equals(medians(tmp_path / "again", "level2"))


def test_verify_rejects_medians_that_overspend_or_are_malformed(world, tmp_path):
    out = tmp_path / "out"
    release(world, out)
    text, part = (out / "manifest.json").read_text(), next(out.glob("median_measurements/level2.parquet/*"))
    table = pd.read_parquet(part)

    def rejected(match, frame=None, **changes):
        manifest = json.loads(text)
        manifest["medians"][0] |= changes
        if frame is not None:
            frame.to_parquet(part, index=False)
            manifest["files"][part.relative_to(out).as_posix()] = hash_file(part)
        (out / "manifest.json").write_text(json.dumps(manifest))
        with pytest.raises(topdown.CheckError, match=match):
            topdown.verify(out, workers=1)

    rejected("medians is not the pipeline's", parameter="5")
    rejected("medians is not the pipeline's", parameter="1/1000")
    rejected("one median", table[1:])
    rejected("not a value of a", table.assign(median=9))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("share", 1, "must be below 1"),
        ("attribute", "bend", "band"),
        ("levels", ["level9"], "level9"),
        ("levels", ["level1", "level1"], "repeated"),
    ],
)
def test_bad_medians_are_refused(world, key, value, message):
    with pytest.raises(topdown.UserError, match=f"(?s)medians.*{message}"):
        world.simulator(**{f"medians.{key}": value})


def test_an_attribute_may_be_called_note(tmp_path):
    people = pd.DataFrame({"id": "a", "note": ["x"] * 3, "age": [0, 1, 1]})
    settings = {
        "input": {"path": people, "area": "id"},
        "geography": {"path": people[["id"]][:1], "area": "id", "levels": {"town": {"prefix": 1}}},
        "attributes": {"note": ["x", "y"], "age": [0, 1]},
        "queries": {"detailed": ["note", "age"]},
        "medians": {"attribute": "age", "by": ["note"], "levels": ["town"], "share": "1/2"},
        "privacy": {"rho": 10**6},
    }
    topdown.run(settings, tmp_path / "out", workers=1)
    table = pd.read_parquet(tmp_path / "out/medians/town.parquet").set_index("note")
    assert table["median"].dropna().to_dict() == {"x": "1"} and "nobody" in table["note_"]["y"]
