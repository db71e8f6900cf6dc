"""A new kind of statistic is one file, here `new_statistics.py`, and one line of `KINDS`."""

import json
import shutil
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest

import topdown
from topdown.common.errors import CheckError, UserError
from topdown.common.files import hash_file
from topdown.pipeline.statistics import KINDS

AREAS = pd.DataFrame({"id": [a + b for a in "xy" for b in "123"]})
_RANDOM = np.random.default_rng(0)
PEOPLE = pd.DataFrame(
    {
        "id": _RANDOM.choice(AREAS.id, 200),
        "age": _RANDOM.integers(0, 4, 200),
        "pay": _RANDOM.integers(-5, 15, 200),
    }
)


@pytest.fixture(scope="module", autouse=True)
def registered():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(KINDS, "squares", "new_statistics:Squares")
        patch.setitem(KINDS, "peaks", "new_statistics:Peaks")
        yield


def settings(rho="1e12"):
    measured = {"levels": ["low"], "share": "1/5"}
    return {
        "input": {"path": PEOPLE, "area": "id"},
        "geography": {"path": AREAS, "area": "id", "levels": {"top": {"prefix": 1}, "low": {"prefix": 2}}},
        "attributes": {"age": {"from": 0, "to": 3}},
        "tables": {"ages": {"by": ["age"]}},
        "sums": {"pay": {"from": -5, "to": 14, **measured}},
        "squares": {"spread": {"column": "pay", "from": 0, "to": 100, **measured}},
        "peaks": {"commonest": {"attribute": "age", **measured}},
        "privacy": {"rho": rho},
    }


@pytest.fixture(scope="module")
def release(registered, tmp_path_factory):
    return topdown.run(settings(), tmp_path_factory.mktemp("kinds") / "out", workers=1, seed=1).folder


def test_they_are_planned_and_share_the_budget():
    plan = topdown.plan(settings(rho=5))
    assert plan.peaks[0].noise == pytest.approx(1, abs=0.01) and plan.squares[0].share == 0.2
    assert "peak commonest" in str(plan) and plan.as_dict()["squares"][0]["sum"] == "spread"
    assert sum(level.share for level in plan.levels) == pytest.approx(0.4)


def test_they_are_verified_and_replayed(release):
    summary = topdown.verify(release, replay=True, workers=1)
    assert summary.statistics == {"sums": ("low",), "squares": ("low",), "peaks": ("low",)}
    (noise,) = json.loads((release / "manifest.json").read_text())["peaks"]
    assert Fraction(noise["parameter"]) == Fraction(5, 10**12)


def test_they_are_exported_as_the_records_give_them(release, tmp_path):
    replicates = topdown.replicate(release, tmp_path / "replicates", runs=2, workers=1)
    out = topdown.export(release, tmp_path / "csv", format="csv", replicates=replicates)
    squares, peaks = (pd.read_csv(out / f"{name}.csv", index_col="area") for name in ("spread", "commonest"))
    expected = (PEOPLE.pay**2).clip(0, 100).groupby(PEOPLE.id).sum()
    assert squares.loc[AREAS.id, "Total / sum"].to_dict() == expected.to_dict()
    assert (squares["Total / sum / margin"] == 0).all()
    assert peaks["peak"].to_dict() == pd.crosstab(PEOPLE.id, PEOPLE.age).max(axis=1).to_dict()
    assert any("A peak is the largest" in path.read_text() for path in out.glob("methods*"))
    for format in "xlsx", "sdmx":
        assert any(topdown.export(release, tmp_path / format, format=format).iterdir())


def test_a_changed_figure_fails_the_check_of_its_kind(release, tmp_path):
    copy = shutil.copytree(release, tmp_path / "copy")
    (part,) = (copy / "peaks" / "low.parquet").iterdir()
    pd.read_parquet(part).assign(commonest=1).to_parquet(part)
    manifest = json.loads((copy / "manifest.json").read_text())
    manifest["files"][part.relative_to(copy).as_posix()] = hash_file(part)
    (copy / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(CheckError, match="a peak of commonest does not follow"):
        topdown.verify(copy)


def test_two_sections_cannot_give_one_name_to_their_amounts():
    content = settings()
    content["squares"] = {"pay": content["squares"]["spread"]}
    with pytest.raises(UserError, match=r"sums\.pay: another section sums an amount of this name"):
        topdown.plan(content)
