"""The local model through a whole run, from true records and from ready-made reports."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from worlds import make_world

import topdown
from topdown.common.files import hash_file
from topdown.engine.observing import observe
from topdown.inputs.reports import randomise
from topdown.pipeline.moments import variance_of

mechanisms = pytest.mark.parametrize("mechanism", ["randomised-response", "rappor"])


def local_world(mechanism="randomised-response", epsilon=2):
    world = make_world(np.random.default_rng(7), shape=(3, 3), mean=6)
    world.truth[1] = 0
    world.settings["privacy"] = {"epsilon": epsilon, "neighbours": "local", "mechanism": mechanism}
    return world


def collect(world):
    people = world.records.loc[lambda frame: frame.index.repeat(frame["n"])]
    return pd.DataFrame({"id": people["id"], "report": randomise(world.settings, people)})


def run_on(reports, world, out, **options):
    settings = {**world.settings, "input": {"area": "id", "reports": "report"}}
    return topdown.run(settings, out, input=reports, geography=world.areas, workers=1, **options)


@mechanisms
def test_a_run_stores_raw_counts_keeps_totals_and_says_what_is_disclosed(mechanism, tmp_path):
    world, out = local_world(mechanism), tmp_path / "out"
    world.forbid({"a": [0], "b": [0]})
    world.bound({"b": [2]}, np.random.default_rng(1))
    world.settings["privacy"]["ledger"] = {"path": tmp_path / "l.db", "limit": {"epsilon": 3}}
    summary = topdown.run(world.settings, out, **world.frames, workers=1, seed=1)
    totals, published = world.count(world.truth, {}), world.published(out, "level2")
    assert (world.count(published, {}) == totals).all()
    assert (published == world.dense(world.simulator().run(1))).all()
    rows = pd.read_parquet(out / "measurements" / "level2.parquet").groupby("query")
    assert (np.concatenate(rows.get_group("respondents")["values"].tolist()) == totals).all()
    reports = np.stack(rows.get_group("reports")["values"].tolist())
    assert (reports >= 0).all() and (reports <= totals[:, None]).all()
    privacy = json.loads((out / "manifest.json").read_text())["privacy"]
    assert (privacy["neighbours"], privacy["epsilon"], privacy["delta"]) == ("local", 2, 0)
    for text in privacy["exact_disclosures"], summary, topdown.ledger(tmp_path / "l.db"):
        assert "respondent's area" in str(text)
    topdown.run(world.settings, tmp_path / "again", workers=1, measurements=out)
    assert (world.published(tmp_path / "again", "level2") == published).all()
    assert topdown.ledger(tmp_path / "l.db").spent == 2


@mechanisms
def test_debiased_counts_are_unbiased_with_the_stated_variance(mechanism):
    world = local_world(mechanism, epsilon=1)
    simulator, errors, totals = world.simulator(), [], world.count(world.truth, {})
    [batch] = simulator.batched.batches[-1]
    for seed in range(400):
        answers = simulator.measured(seed).answers(batch)
        values = observe(simulator.design, simulator.batched.areas(batch), answers).values
        errors.append(values - world.truth.reshape(values.shape))
    variances = totals[totals > 0, None] * variance_of(simulator.design.budget.response)
    scores = np.array(errors)[:, totals > 0] / np.sqrt(variances)
    assert np.abs(scores.mean(axis=0)).max() < 5 / np.sqrt(400)
    assert (scores**2).mean() == pytest.approx(1, rel=0.04)


@mechanisms
def test_reports_made_with_a_huge_budget_give_the_truth_back(mechanism, tmp_path):
    world = local_world(mechanism, epsilon=200)
    assert run_on(collect(world), world, tmp_path / "out").private
    assert (world.published(tmp_path / "out", "level2") == world.truth).all()


@mechanisms
def test_ready_made_reports_are_counted_as_they_stand(mechanism, tmp_path):
    world = local_world(mechanism)
    reports = collect(world)
    reports[::-1].to_csv(tmp_path / "reports.csv", index=False)
    run_on(reports, world, tmp_path / "a")
    run_on(None, world, tmp_path / "b", overrides={"input.path": tmp_path / "reports.csv"})
    first, second = (next((tmp_path / name).glob("measurements/level2.parquet/*")) for name in "ab")
    assert hash_file(first) == hash_file(second)
    assert reports["report"].str.len().nunique() == 1


@mechanisms
def test_no_reports_make_an_empty_release(mechanism, tmp_path):
    world = local_world(mechanism)
    run_on(collect(world)[:0], world, tmp_path / "out")
    assert not world.published(tmp_path / "out", "level0").any()


@mechanisms
def test_bad_reports_are_refused_before_anything_is_written(mechanism, tmp_path):
    world = local_world(mechanism)
    good = randomise(world.settings, {"a": "01", "b": 2})
    other = randomise(world.settings, {"a": 1, "b": 2}, overrides={"privacy.epsilon": 8})
    faults = {
        "7": "is not a report",
        "": "is missing",
        other: "another mechanism, epsilon",
        good[:-1]: "cut short",
        good[:-2] + "ff": "beyond the schema's 9",
    }
    for report, message in faults.items():
        with pytest.raises(topdown.UserError, match=f"report .*{message}"):
            run_on(
                pd.DataFrame({"id": world.areas["id"][0], "report": [good, report]}), world, tmp_path / "o"
            )
    assert not list(tmp_path.iterdir())


def test_randomise_refuses_a_bad_record_and_a_central_pipeline():
    settings = local_world().settings
    for record, message in (
        ({"a": 3, "b": 0}, "value of a"),
        ({"a": 1}, "'b'"),
        ({"a": None, "b": 0}, "missing"),
    ):
        with pytest.raises(topdown.UserError, match=message):
            randomise(settings, record)
    with pytest.raises(topdown.UserError, match="reports need local, not replace"):
        randomise({**settings, "privacy": {"rho": 1}}, {"a": 1, "b": 0})


def test_verify_rejects_reports_that_the_respondents_cannot_have_made(tmp_path):
    world, out = local_world(), tmp_path / "out"
    topdown.run(world.settings, out, **world.frames, workers=1)
    part, manifest = (
        next(out.glob("measurements/level2.parquet/*")),
        json.loads((out / "manifest.json").read_text()),
    )
    table = pq.read_table(part)
    values = table["values"].to_pylist()
    values[-1][0] += 1
    pq.write_table(table.set_column(2, table.field("values"), pa.array(values, table["values"].type)), part)
    manifest["files"][part.relative_to(out).as_posix()] = hash_file(part)
    (out / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(topdown.CheckError, match="do not fit the numbers of respondents"):
        topdown.verify(out, workers=1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"privacy.delta": "1e-9"}, "cannot go with neighbours: local"),
        ({"privacy.neighbours": "replace"}, "needs neighbours: local"),
        ({"privacy.epsilon": "1e-12"}, "so small"),
        ({"invariants.level0": ["a"]}, "only totals are known exactly"),
        ({"medians": {"attribute": "a", "levels": ["level0"], "share": "1/2"}}, "medians need true records"),
        ({"input.reports": "r", "input.count": None}, "needs true records"),
    ],
)
def test_what_the_local_model_cannot_do_is_refused(changes, message):
    with pytest.raises(topdown.UserError, match=message):
        local_world().simulator(**changes)


@pytest.mark.parametrize("depth", [1, 3])
def test_a_constraint_that_the_respondents_cannot_meet_is_refused_up_front(depth, tmp_path):
    world = make_world(np.random.default_rng(7), depth=depth)
    world.settings["privacy"] = {"epsilon": 2, "neighbours": "local"}
    world.settings["constraints"] = [{"where": {"a": [0]}, "min": 10**4}]
    with pytest.raises(topdown.UserError, match="cannot be met"):
        run_on(collect(world), world, tmp_path / "out")
    assert not list(tmp_path.iterdir())
