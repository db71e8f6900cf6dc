import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import topdown
from topdown.common.arrays import Counts
from topdown.common.errors import CheckError, UserError
from topdown.common.files import hash_file
from topdown.engine import stages
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_true_sums
from topdown.pipeline.model import load_pipeline
from topdown.publish.replicates.folder import Replicates
from topdown.release.parts import difference
from topdown.release.reader import Release
from topdown.statistics.sums import lowest_sums, replicated_sums, spread_sums

EXAMPLE = Path(__file__).parents[2] / "examples" / "households"
AREAS = pd.DataFrame(
    {"id": [f"{a}{b}{c}" for a in "xy" for b in "pq" for c in "123"], "town": list("stt") * 4}
)
LEVELS = {"top": {"prefix": 1}, "middle": {"prefix": 2}, "low": {"prefix": 3}}


def people(count=300):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"id": rng.choice(AREAS.id[:-1], count), "sex": rng.choice(["f", "m"], count)})
    rows = rows.assign(age=rng.integers(0, 4, count), pay=rng.integers(-300, 1500, count))
    return rows.assign(hours=np.where(rows.age > 0, rng.integers(0, 200, count) / 4, np.nan))


def settings(rho="1/2"):
    hours = {"from": 0, "to": 40, "unit": "0.25", "where": {"age": [1, 2, 3]}, "by": ["age"]}
    return {
        "input": {"path": people(), "area": "id"},
        "geography": {"path": AREAS, "area": "id", "levels": LEVELS, "overlays": ["town"]},
        "attributes": {"sex": ["f", "m"], "age": {"from": 0, "to": 3}},
        "queries": {"detailed": ["sex", "age"]},
        "sums": {
            "pay": {"from": -100, "to": 1000, "by": ["sex"], "levels": ["top", "low"], "share": "1/4"},
            "hours": hours | {"levels": ["middle"], "share": "1/4"},
        },
        "privacy": {"rho": rho},
    }


def run(content, out, overrides=None, seed=1, **options):
    topdown.run(content, out, overrides=overrides, workers=1, seed=seed, **options)
    return out


def sums(folder, level, name, by):
    rows = pd.read_parquet(folder / "sums" / f"{level}.parquet")
    return rows[rows["sum"] == name].set_index(["area", by]).value


@pytest.fixture(scope="module", params=[[], ["town"]], ids=["plain", "aligned"])
def noisy(request, tmp_path_factory):
    content = settings()
    content["geography"]["align"] = request.param
    return content, run(content, tmp_path_factory.mktemp("sums") / "release")


def test_at_a_huge_budget_sums_are_those_of_the_clipped_amounts(tmp_path):
    out, rows = run(settings("1e12"), tmp_path / "out"), people()
    for level, width in ("top", 1), ("middle", 2), ("low", 3):
        expected = rows.pay.clip(-100, 1000).groupby([rows.id.str[:width], rows.sex]).sum()
        assert sums(out, level, "pay", "sex").to_dict() == expected.to_dict()
    adults = rows[rows.age > 0]
    expected = adults.hours.clip(0, 40).groupby([adults.id.str[:2], adults.age]).sum()
    assert sums(out, "middle", "hours", "age").to_dict() == expected.to_dict()
    assert list(pd.read_parquet(out / "sums" / "top.parquet")) == ["area", "sum", "sex", "age", "value"]
    assert list(pd.read_parquet(out / "sums" / "low.parquet")) == ["area", "sum", "sex", "value"]


def test_noisy_sums_add_up_and_give_means_within_the_ends(noisy):
    low, counts = sums(noisy[1], "low", "pay", "sex"), pd.read_parquet(noisy[1] / "counts" / "low.parquet")
    means = low / counts.groupby(["area", "sex"])["count"].sum()
    assert means.between(-100, 1000).all() and means.nunique() > 10
    for level, width in ("top", 1), ("middle", 2):
        added = low.groupby(lambda key, width=width: (key[0][:width], key[1])).sum()
        assert sums(noisy[1], level, "pay", "sex").to_dict() == added.to_dict()
    assert "replay" in topdown.verify(noisy[1], replay=True, workers=1).checks


def sum_distance(first, second):
    return sum(np.abs(difference(own, second[name]).counts).sum() for name, own in first.items())


def test_published_sums_spread_over_their_pieces_add_up_again():
    records = Counts(np.array([0, 1, 1, 2]), np.array([0, 0, 1, 0]), np.array([1, 3, 2, 5]))
    sums = Counts(np.array([0, 0, 1]), np.array([0, 1, 0]), np.array([42, -7, 0]))
    assert spread_sums(sums, records, np.array([0, 0, 1]), 2).counts.tolist() == [12, 30, -7, 0]


def test_replicates_of_sums_lie_as_far_from_the_release_as_that_does_from_the_truth(noisy, tmp_path):
    pipeline, release = load_pipeline(noisy[0]), Release.open(noisy[1])
    replicates = Replicates.open(topdown.replicate(noisy[1], tmp_path / "out", runs=3), release)
    for name, truth in read_true_sums(pipeline, release.geography).items():
        depth = pipeline.sums[name].depth(pipeline.levels)
        stored = {name: lowest_sums(release, name)}
        rows = release.geography.areas_of(pipeline.levels[depth])[1]
        error = sum_distance(stored, {name: truth.into(rows)})
        theirs = np.mean(
            [sum_distance(stored, {name: replicated_sums(replicates, run, name)}) for run in (1, 2, 3)]
        )
        assert error / 2 < theirs < 2 * error


@pytest.mark.parametrize(
    ("level", "change", "fault"),
    [
        ("low", lambda rows: rows.assign(value=rows.value + 10**6), "not within its count times its ends"),
        ("top", lambda rows: rows.assign(value=rows.value - 1), "not the sum of its children"),
        ("top", lambda rows: rows.assign(value=rows.value + 0.1), "not a whole number of its sum's units"),
        ("low", lambda rows: rows[1:], "a row for each entry with records"),
    ],
)
def test_verify_finds_a_wrong_sum_whose_hash_is_right(noisy, tmp_path, level, change, fault):
    folder, name = shutil.copytree(noisy[1], tmp_path / "copy"), f"sums/{level}.parquet/part-000000.parquet"
    change(pd.read_parquet(folder / name)).to_parquet(folder / name, index=False)
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["files"][name] = hash_file(folder / name)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(CheckError, match=fault):
        topdown.verify(folder, workers=1)


def test_a_stored_release_with_a_join_and_a_sum_still_opens():
    folder = Path(__file__).parents[1] / "fixtures" / "release-2-sums"
    assert topdown.verify(folder, workers=1).private
    means = topdown.tabulate(folder, "region", by=["tenure"], mean="rent")
    assert means["sum"].tolist() == [1, 3090, 71.5, 1679.5] and means["count"].tolist() == [8, 11, 4, 5]


def fail(*_):
    raise KeyboardInterrupt


def test_a_resumed_run_keeps_its_noise_and_notices_a_changed_amount(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(stages, "_publish", fail)
        run(settings(), tmp_path / "out", seed=None)
    drawn = {path: path.read_bytes() for path in tmp_path.glob("out/sum_measurements/*/*")}
    with pytest.raises(UserError, match="input has changed"):
        run(settings(), tmp_path / "out", seed=None, input=people().assign(pay=0))
    run(settings(), tmp_path / "out", seed=None)
    assert len(drawn) == 3 and all(path.read_bytes() == content for path, content in drawn.items())


@pytest.mark.parametrize(
    ("cell", "changes", "total"),
    [
        ("", {"sums.pay.missing": 5}, 12),
        ("N", {"sums.pay.missing": {"N": 5}}, 12),
        ("9999", {"sums.pay.missing": {"9999": 0}}, 7),
        ("9999", {"sums.pay.missing": 5, "input.not_stated": {"pay": [9999]}}, 12),
        ("N", {"sums.pay.where": {"sex": ["f"]}}, 7),
        ('"1,250.4"', {"sums.pay.to": 2000, "sums.pay.unit": 10, "sums.pay.from": 0}, 126),
        ("", {}, None),
        ("N", {"sums.pay.missing": 5}, None),
        ("9999", {"input.not_stated": {"pay": [9999]}}, None),
    ],
)
def test_a_missing_amount_is_declared_or_refused(tmp_path, cell, changes, total):
    (tmp_path / "in.csv").write_text(f"id,sex,age,pay\nxp1,f,1,7\nxp1,m,1,{cell}\n")
    pipeline = load_pipeline(settings(), {"input.path": tmp_path / "in.csv", "sums.hours": None, **changes})
    geography = read_geography(pipeline)
    if total is None:
        with pytest.raises(UserError, match=r"line 3: pay .* is not an amount.*sums.pay.missing"):
            read_true_sums(pipeline, geography)
    else:
        assert read_true_sums(pipeline, geography)["pay"].counts.sum() == total


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sums.pay.to": -100}, "sums.pay.to: must be above from"),
        ({"sums.pay.unit": 3}, "sums.pay.from: must be a multiple of the unit"),
        ({"sums.pay.missing": 2000}, "must lie between"),
        ({"sums.pay.share": "3/4"}, "leaves the tables no budget"),
        ({"sums.pay.levels": ["town"]}, "unknown level 'town'"),
        ({"input.count": "age"}, "a row for each record"),
        ({"queries": {"age": ["age"]}}, "sums.pay: .* Nothing measures sex at any level"),
        ({"sums.pay.to": "1e11"}, "a larger unit"),
    ],
)
def test_a_sum_that_cannot_be_made_is_refused_before_any_noise(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        run(settings(), tmp_path / "out", changes)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_example_agrees_and_can_be_fitted_again_without_its_files(tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "examples" / "households")
    homes = run(folder / "households.yaml", tmp_path / "out" / "households")
    members = run(folder / "persons.yaml", tmp_path / "out" / "members")
    households, persons = (pd.read_parquet(each / "counts" / "ward.parquet") for each in (homes, members))
    heads, by = persons[persons.relationship == "head"], ["area", "tenure", "size"]
    assert heads.groupby(by)["count"].sum().equals(households.groupby(by)["count"].sum())
    assert persons["count"] @ (1 - persons["past_cap"]) == households["count"] @ households["size"]
    for name in "households.csv", "persons.csv":
        (folder / name).unlink()
    again = run(folder / "persons.yaml", tmp_path / "again", seed=None, measurements=members)
    assert sums(again, "district", "hours", "sex").equals(sums(members, "district", "hours", "sex"))
