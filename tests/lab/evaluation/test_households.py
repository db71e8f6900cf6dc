"""The cap on persons per household, and sums and means, against plain pandas."""

import numpy as np
import pandas as pd
import pytest
from reports import Report

from topdown.common.errors import UserError
from topdown.engine.run import run
from topdown.lab.evaluation.evaluate import evaluate
from topdown.lab.experiments.experiment import experiment
from topdown.lab.reports import plots

AREAS = pd.DataFrame({"id": ["a1", "a2", "b1", "b2"], "town": ["x", "y", "x", ""]})
SETTINGS = {
    "geography": {
        "area": "id",
        "levels": {"ward": {"prefix": 1}, "block": {"prefix": 2}},
        "overlays": ["town"],
    },
    "attributes": {"age": ["child", "adult"]},
    "queries": {"age": ["age"]},
    "privacy": {"rho": 1},
}


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr(plots, "draw", lambda *_: "<svg/>")


@pytest.mark.parametrize(("level", "geographies"), [("ward", {"ward"}), ("block", {"ward", "block", "town"})])
def test_errors_of_sums_and_means_and_the_bias_from_clipping(tmp_path, level, geographies):
    rng = np.random.default_rng(0)
    people = pd.DataFrame({"id": rng.choice(AREAS["id"], 400), "age": rng.choice(["child", "adult"], 400)})
    people["pay"] = 10 * rng.integers(0, 30, 400)
    pay = {"from": 0, "to": 200, "unit": 10, "by": ["age"], "levels": [level], "share": "1/2"}
    settings, frames = (
        SETTINGS | {"input": {"area": "id"}, "sums": {"pay": pay}},
        {"input": people, "geography": AREAS},
    )
    release = run(settings, tmp_path / "release", seed=1, workers=1, **frames).folder
    metrics = evaluate(settings, release, tmp_path / "report", **frames).metrics.query("breakdown == 'sum'")
    keys = [people["id"].str[0].rename("area"), "age"]
    true = people.assign(clipped=people["pay"].clip(upper=200)).groupby(keys)[["pay", "clipped"]]
    sums, counts = (
        pd.read_parquet(release / kind / "ward.parquet")
        .astype({"area": str, "age": str})
        .set_index(["area", "age"])
        for kind in ("sums", "counts")
    )
    found = metrics.query("geography == 'ward'").set_index("metric")["value"]
    assert set(metrics["geography"]) == geographies and found["sum_error"] > 0
    assert found["sum_error"] == pytest.approx((sums["value"] - true.sum()["clipped"]).abs().mean())
    means = sums["value"] / counts["count"]
    assert found["max_mean_error"] == pytest.approx((means - true.mean()["clipped"]).abs().max())
    assert found["clipping_bias"] == pytest.approx((true.mean()["clipped"] - true.mean()["pay"]).mean())
    assert "Sums and means" in Report(tmp_path / "report" / "report.html").text
    with pytest.raises(UserError, match="has no sum with"):
        evaluate(settings, release, overrides={"sums.pay.to": 100}, **frames)


def test_whom_the_cap_leaves_out_is_reported_and_experiments_have_the_runs_noise(tmp_path):
    pd.DataFrame({"home": [1, 2], "id": ["a1", "b2"]}).to_csv(tmp_path / "homes.csv", index=False)
    people = pd.DataFrame({"home": [1, 1, 1, 1, 2], "age": ["child"] * 4 + ["adult"]})
    homes = {"path": str(tmp_path / "homes.csv"), "key": "home", "max_persons": 2}
    settings = SETTINGS | {"input": {"area": "id", "households": homes}}
    settings["privacy"] = settings["privacy"] | {"protect": "household"}
    frames = {"input": people, "geography": AREAS}
    release = run(settings, tmp_path / "release", seed=1, workers=1, **frames).folder
    result = evaluate(settings, release, **frames)
    left_out = result.metrics.query("breakdown == 'cap'").groupby("group")["value"].agg(list).to_dict()
    assert left_out == {"all": [2, 2 / 5], "age is child": [2, 2 / 4]}
    assert "leaves out 2 more persons (40.0%)" in " ".join(str(result).split())
    tried = experiment(
        {"pipeline": settings, "replicates": 1}, tmp_path / "tried", workers=1, **frames
    ).results
    errors = "breakdown == 'all' and metric == 'mean_absolute_error'"
    assert tried.query(errors)["mean"].tolist() == result.metrics.query(errors)["value"].tolist()
