"""`topdown experiment`, on a village."""

import logging
import os
from pathlib import Path
from types import SimpleNamespace

import dask
import numpy as np
import pandas as pd
import pytest
from reports import HOSTILE, Report, save, village

from topdown.cli.entry import main
from topdown.common.errors import UserError
from topdown.common.scratch import lock
from topdown.engine.run import run
from topdown.lab.evaluation.evaluate import evaluate
from topdown.lab.experiments import arms, trials
from topdown.lab.experiments import experiment as running
from topdown.lab.experiments.experiment import experiment
from topdown.lab.experiments.file import ExperimentFile, expand
from topdown.lab.experiments.results import KEYS, dominates
from topdown.lab.reports import plots
from topdown.pipeline.document import Document

SETTINGS, FRAMES = village()
VARIANTS = {"plain": {}, "aligned": {"geography.align": ["town"], "invariants": None}}
DRAW = plots.draw


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr(plots, "draw", lambda *_: "<svg/>")


def conduct(out, options=None, **keys):
    file = {"pipeline": SETTINGS, "replicates": 2, **keys}
    return experiment(file, out, **FRAMES | {"workers": 1} | (options or {}))


def watch(monkeypatch, module, name, before=lambda calls: None):
    calls, original = [], getattr(module, name)

    def watched(*arguments):
        before(calls)
        calls.append(arguments)
        return original(*arguments)

    monkeypatch.setattr(module, name, watched)
    return calls


def test_results_are_those_of_seeded_releases_and_the_input_is_read_once(tmp_path, monkeypatch):
    reads = watch(monkeypatch, arms, "read_truth")
    results = conduct(tmp_path / "out", variants=VARIANTS, seed=7).results.set_index(["variant", *KEYS])
    assert len(reads) == 1
    errors = {}
    for name, changes in VARIANTS.items():
        for seed in 7, 8:
            folder = run(SETTINGS, tmp_path / f"{name}{seed}", overrides=changes, seed=seed, **FRAMES).folder
            metrics = evaluate(SETTINGS, folder, **FRAMES).metrics.set_index(KEYS)["value"]
            errors.setdefault(name, {})[seed] = metrics
    found = results.loc["aligned"].query("metric.str.startswith('mean_')")
    plain, aligned = (pd.DataFrame(errors[name]).loc[found.index] for name in VARIANTS)
    assert found["std_error"].max() > 0
    np.testing.assert_allclose(found["mean"], aligned.mean(axis=1))
    np.testing.assert_allclose(found["std_error"], aligned.sem(axis=1), atol=1e-9)
    np.testing.assert_allclose(found["difference"], (aligned - plain).mean(axis=1), atol=1e-9)
    np.testing.assert_allclose(found["difference_std_error"], (aligned - plain).sem(axis=1), atol=1e-9)


@pytest.mark.slow
def test_an_interrupted_experiment_resumes_and_a_changed_one_reuses_only_what_still_holds(
    tmp_path, monkeypatch
):
    def interrupt_once(calls):
        if len(calls) == 3 and not (tmp_path / "interrupted").exists():
            (tmp_path / "interrupted").touch()
            raise KeyboardInterrupt

    whole, out = conduct(tmp_path / "whole", variants=VARIANTS), tmp_path / "out"
    calls = watch(monkeypatch, running, "attempt", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        conduct(out, variants=VARIANTS)
    pd.testing.assert_frame_equal(conduct(out, variants=VARIANTS).results, whole.results)
    assert len(calls) == 4
    next((out / ".runs").glob("*.json")).write_text("")
    conduct(out, variants=VARIANTS | {"plain again": None}, replicates=3)
    assert len(calls) == 4 + 1 + 2
    conduct(out, {"input": FRAMES["input"].assign(n=5)})
    conduct(out, {"geography": FRAMES["geography"].assign(town="z")})
    conduct(out, {"overrides": {"privacy.rho": 2}})
    assert len(calls) == 7 + 3 * 2


def test_a_failing_variant_loses_nothing_else_and_is_tried_again(tmp_path, monkeypatch, capsys):
    def fail(calls):
        if len(calls) == 1:
            raise ZeroDivisionError("planted")

    calls = watch(monkeypatch, trials.Simulator, "run", fail)
    save(tmp_path, SETTINGS, FRAMES)
    (tmp_path / "e.yaml").write_text("pipeline: pipeline.yaml\ngrid: {privacy.rho: [1, 2]}\n")
    command = ["experiment", str(tmp_path / "e.yaml"), "--out", str(tmp_path / "out"), "--replicates", "1"]
    assert main(command) == 1
    assert "'rho=2' failed: seed 1: ZeroDivisionError" in capsys.readouterr().err
    assert set(pd.read_csv(tmp_path / "out" / "results.csv").variant) == {"rho=1"}
    assert "planted" in Report(tmp_path / "out" / "report.html").text
    calls.append(None)
    assert main(command) == 0
    assert len(calls) == 3
    assert set(pd.read_csv(tmp_path / "out" / "results.csv").variant) == {"rho=1", "rho=2"}


def test_there_is_a_report_even_if_everything_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(trials.Simulator, "run", None)
    result = conduct(tmp_path, variants=VARIANTS)
    assert result.results.empty and list(result.failures) == list(VARIANTS)
    assert "(failed)" in Report(tmp_path / "report.html").text


@pytest.mark.slow
def test_workers_agree_with_one_process_log_nothing_and_outlive_a_fatal_variant(tmp_path, monkeypatch, capfd):
    def attempt(data, recipe, seed):
        logging.disable(logging.NOTSET)
        logging.getLogger("distributed.worker").addHandler(logging.StreamHandler())
        logging.getLogger("distributed.worker").setLevel(logging.WARNING)
        if recipe.pipeline.privacy.rho == 3:
            os._exit(1)
        if recipe.pipeline.privacy.rho == 4:  # An IndexError or a ValueError then quotes this number.
            data = trials.Data(data.geography, data.truth._replace(cells=data.truth.cells + 604604))
        return trials.attempt(data, recipe, seed)

    alone = conduct(tmp_path / "alone", grid={"privacy.rho": [1, 2]}, replicates=1)
    monkeypatch.setattr(running, "attempt", attempt)
    with dask.config.set({"distributed.scheduler.allowed-failures": 0}):
        result = conduct(tmp_path / "dask", {"workers": 2}, grid={"privacy.rho": [1, 4, 2, 3]}, replicates=1)
    pd.testing.assert_frame_equal(result.results, alone.results)
    assert "ended every worker" in result.failures["rho=3"] and "60460" in result.failures["rho=4"]
    logged = [line for line in capfd.readouterr().err.splitlines() if not line.startswith("The variant")]
    assert "60460" not in "".join(logged)


def test_only_input_that_is_not_public_is_marked_and_no_ledger_is_charged(tmp_path, caplog):
    ledger = {"privacy.ledger": {"path": str(tmp_path / "ledger.db"), "limit": {"rho": "1/100"}}}
    public = conduct(tmp_path / "public", {"overrides": {"input.public": True}}, set=ledger)
    texts = [path.read_text() for path in public.folder.glob("[a-z]*")]
    assert "confidential" not in "".join([*texts, str(public), caplog.text]).lower()
    secret = conduct(tmp_path / "secret", set=ledger)
    assert "is itself a disclosure" in caplog.text and str(secret).startswith("CONFIDENTIAL")
    files = sorted(secret.folder.glob("[a-z]*"))
    assert [path.name for path in files] == ["report.html", "results.csv", "variants.csv"]
    assert all("CONFIDENTIAL" in path.read_text() and not path.stat().st_mode & 0o077 for path in files)
    assert not (tmp_path / "ledger.db").exists()


@pytest.mark.slow
def test_the_report_draws_every_kind_of_variant_and_labels_stay_text(tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "draw", DRAW)
    changes = [
        {},
        {"privacy.delta": "1e-6"},
        {"privacy.neighbours": "local"},
        {"queries.total": None, "invariants": None, "geography.overlays": None},
        {"privacy.split": {"ward": 0, "block": 1}},
        {"postprocess.estimator": "classic"},
    ]
    variants, grid = dict(zip(HOSTILE, changes, strict=True)), {"privacy.epsilon": [1, 4]}
    result = conduct(tmp_path, variants=variants, grid=grid, replicates=1, reconstruction=True)
    report = Report(tmp_path / "report.html")
    assert not result.failures and report.self_contained and all(label in report.text for label in HOSTILE)
    assert any({*HOSTILE[:5], "CONFIDENTIAL"} <= plot for plot in report.plots)
    assert "'=1+1" in set(pd.read_csv(tmp_path / "results.csv").series)
    rates = result.results.query("metric == 'match_rate'")["mean"]
    assert len(rates) == 12 and rates.between(0.5, 1).all() and result.results.std_error.isna().all()


def test_targets_and_dominance_are_judged(tmp_path):
    targets = {"targets": [{"geography": "block", "query": "detailed", "error": 0.5}]}
    splits = {"good": None, "bad": {"ward": 10**5, "block": 1}}
    grid = {"privacy.split": splits, "privacy.rho": [100]}
    variants = conduct(tmp_path, set=targets, grid=grid, replicates=4).variants
    assert variants["meets_targets"].tolist() == [True, False]
    assert variants["dominated_by"].tolist() == ["", "split=good, rho=100"]


@pytest.mark.parametrize(
    ("arm", "errors", "expected"),
    [
        ({}, [[4, 5, 6], [1, 1, 1]], True),  # Wide apart from seed to seed, but always better by one.
        ({}, [[9, 1, 7], [1, 1, 1]], False),  # Better only within Monte Carlo error.
        ({}, [[5, 6, 7], [1, 1, 1]], False),
        ({}, [[1, 1, 1], [2, 1, 1]], False),
        ({}, [[1, 1, 1], [np.nan] * 3], False),
        ({"epsilon": 1}, [[5, 6, 7], [1, 1, 1]], True),
        ({"epsilon": 3}, [[0, 0, 0], [0, 0, 0]], False),
        ({"delta": 1e-6}, [[0, 0, 0], [0, 0, 0]], False),
        ({"kind": "other neighbours"}, [[0, 0, 0], [0, 0, 0]], False),
    ],
)
def test_dominance_needs_a_comparable_guarantee_and_a_real_gain(arm, errors, expected):
    usual = {"epsilon": 2, "delta": 0, "kind": ""}
    first, second = SimpleNamespace(**usual | arm), SimpleNamespace(**usual)
    assert dominates(first, np.array(errors, float), second, np.array([[5.0, 6, 7], [1, 1, 1]])) is expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("replicate: 3", "line 2.*did you mean 'replicates'"),
        ("replicates: 0", "line 2: replicates"),
        ("replicates: 10001", "past the limit"),
        ("grid: {privacy.rho: 1}", "line 2: grid.privacy.rho: expected a list"),
        ("grid: {privacy.rho: [1, 1]}", "the value 1 is repeated"),
        ("grid:\n  privacy.rho: [1, 2, -1]", "line 3: variant 'rho=-1'.*must be positive"),
        ("grid: {privacy.rho: [1], privacy.epsilon: [1]}", "has no effect"),
        ("variants:\n  a: {privacy.rho: 1}\ngrid: {privacy.epsilon: [1]}", "line 3.*has no effect"),
        ("variants:\n  a: {}\n  b: {privacy.epsilom: 1}", "line 4: variant 'b'.*did you mean 'epsilon'"),
        ("variants:\n  a: {}\n  a: {}", "repeated from line 3"),
        ("variants:\n  a: {}\n  b: {geography.align: [town]}", "variant 'b'.*cannot be guaranteed"),
        ("variants:\n  a: {}\n  b: {input.path: nowhere.csv}", "variant 'b'.*nowhere.csv"),
        ("variants:\n  a: {}\n  b: {constraints: [{where: {age: [child]}, max: 0}]}", "variant 'b'.*breaks"),
        ("set: {input: null}", "input: this section is required"),
        ("criteria:\n  - {geography: twon, query: total}", "line 3.*did you mean 'town'"),
        ("methods:\n  m: {method: blur}", "line 3.*cell-key"),
        ("methods:\n  m: {method: rounding, bse: 3}", "line 3.*did you mean 'base'"),
        ("methods:\n  m: {method: swapping, within: block}", "line 3: method 'm'.*Valid: ward"),
        ("methods:\n  m: {method: swapping, rate: 5}", "not a share"),
        ("methods:\n  m: {method: cell-key, ptable: p.csv, variance: 1}", "has no effect"),
        ("methods:\n  m: {method: cell-key, ptable: input.csv}", "method 'm'.*pcv"),
        ("methods:\n  base: {method: rounding}", "has that name too"),
        ("set: {targets: [{geography: town, within: 1, areas: [z]}]}", "unknown town 'z'"),
        ("reconstruction: {margins: [[sex]]}", "unknown attribute or recode 'sex'"),
    ],
)
def test_a_bad_file_is_refused_whole(tmp_path, text, message):
    save(tmp_path, SETTINGS, FRAMES)
    (tmp_path / "e.yaml").write_text(f"pipeline: pipeline.yaml\n{text}\n")
    with pytest.raises(UserError, match=message):
        experiment(tmp_path / "e.yaml", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_setting_that_the_grid_would_replace_is_refused(tmp_path):
    with pytest.raises(UserError, match="has no effect"):
        conduct(tmp_path, {"overrides": {"privacy.rho": 3}}, grid={"privacy.rho": [1, 2]})


def test_a_folder_that_is_busy_or_holds_another_report_is_refused(tmp_path):
    (tmp_path / ".runs").mkdir()
    with lock(tmp_path / ".runs" / "lock", "busy"), pytest.raises(UserError, match="another experiment"):
        conduct(tmp_path)
    release = run(SETTINGS, tmp_path / "release", **FRAMES).folder
    evaluate(SETTINGS, release, tmp_path, **FRAMES)
    for out, message in (tmp_path, "report.html exists"), (release / "out", "inside the release"):
        with pytest.raises(UserError, match=message):
            conduct(out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count"),
    [("budget/experiment.yaml", 6), ("budget/local.yaml", 12), ("comparison/experiment.yaml", 8)],
)
def test_the_examples_are_ready_to_run(name, count):
    document = Document.read(Path(__file__).parents[3] / "examples" / name)
    variants = expand(document.validate(ExperimentFile), document, {})
    assert len({arm.digest for arm in arms.prepare(variants, None)}) == count
