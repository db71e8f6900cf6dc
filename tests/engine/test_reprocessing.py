"""`run --measurements`, and `verify --replay`, which both start from a release alone."""

import hashlib
import json
import signal
from functools import partial

import numpy as np
import pandas as pd
import pytest
from faults import signal_at
from processes import Study, contents
from worlds import make_world, random_where

import topdown
from topdown import CheckError, UserError
from topdown.cli.entry import main

BLOCKS = "counts/block.parquet/part-000000.parquet"
MEASURED = "measurements/block.parquet/part-000000.parquet"


@pytest.fixture
def study(tmp_path):
    """A finished release that spent the whole ledger. Its input and geography are gone."""
    study = Study.write(tmp_path)
    study.pipeline.write_text(study.pipeline.read_text().replace("1/8", "1/4"))
    study.run()
    for path in tmp_path.glob("*.csv"):
        path.unlink()
    return study


def edit_manifest(out, edit):
    manifest = json.loads((out / "manifest.json").read_text())
    edit(manifest)
    (out / "manifest.json").write_text(json.dumps(manifest))


def forge(out):
    """Swap the tables of two blocks of one state. Returns how far the forgery is from the release."""
    table = pd.read_parquet(out / BLOCKS)
    forged = table.replace({"area": {"000000": "000001", "000001": "000000"}})
    forged.astype({"area": object, "sex": object}).to_parquet(out / BLOCKS, index=False)
    digest = hashlib.sha256((out / BLOCKS).read_bytes()).hexdigest()
    edit_manifest(out, lambda manifest: manifest["files"].update({BLOCKS: digest}))
    before, after = (each.set_index(["area", "sex", "age"])["count"] for each in (table, forged))
    return int(before.sub(after, fill_value=0).abs().sum())


def test_reprocessing_needs_no_input_and_is_free(study):
    study.run("same", measurements=study.out)
    other = study.run("other", measurements=study.out, overrides={"postprocess.estimator": "classic"})
    assert other.private
    assert study.charges() == 1
    assert contents(study.folder / "same" / "counts") == contents(study.out / "counts")
    assert contents(other.folder / "measurements") == study.draws()
    source = hashlib.sha256((study.out / "manifest.json").read_bytes()).hexdigest()
    assert json.loads((other.folder / "manifest.json").read_text())["measurements_from"] == source
    with pytest.raises(UserError, match="made from other measurements"):
        study.run("same")


def test_reprocessing_may_add_an_if_any_rule(study):
    rule = {"if_any": {"age": [0]}, "then_some": {"age": [1]}}
    summary = study.run("ruled", measurements=study.out, overrides={"constraints": [rule]})
    table = pd.read_parquet(summary.folder / "counts/block.parquet")
    assert (table.groupby("area")["age"].max() == 1).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"overrides": {"privacy.rho": "1/100"}}, "measured with other privacy"),
        ({"overrides": {"invariants": {"block": ["total"]}}}, "measured with other invariants"),
        ({"overrides": {"constraints": [{"where": {"age": [0]}, "max": 3}]}}, "with other constraints"),
        ({"seed": 1}, "a seed cannot go with"),
    ],
)
def test_reprocessing_may_change_nothing_that_was_measured(study, options, message):
    with pytest.raises(UserError, match=message):
        study.run("other", measurements=study.out, **options)
    assert not list(study.folder.glob("*other*"))


def test_reprocessing_resumes_and_refuses_a_damaged_or_unfinished_source(study):
    fault = partial(signal_at, "link .*/other/measurements/", signal.SIGKILL)
    assert study.start("--measurements", study.out, out="other", fault=fault).wait() == -signal.SIGKILL
    with pytest.raises(UserError, match="not a finished release"):
        study.run("third", measurements=study.folder / "other")
    study.run("other", measurements=study.out)
    (study.out / MEASURED).write_bytes(b"")
    with pytest.raises(CheckError, match="does not match its hash"):
        study.run("third", measurements=study.out)


def test_reprocessing_a_seeded_release_is_not_private(tmp_path):
    study = Study.write(tmp_path)
    study.run(seed=1)
    assert not study.run("other", measurements=study.out).private


def test_a_replay_gives_the_same_tables_and_changes_nothing(study, capsys):
    before = contents(study.folder)
    assert main(["verify", str(study.out), "--replay"]) == 0
    assert "constraints, replay\nReplay      identical tables" in capsys.readouterr().out
    assert contents(study.folder) == before


@pytest.mark.parametrize("seed", range(6))
def test_a_replay_is_exact_under_rules_and_with_each_estimator(tmp_path, seed):
    rng = np.random.default_rng(seed)
    world = make_world(rng)
    world.bound(random_where(world, rng), rng)
    world.settings["invariants"] = {world.levels[0]: ["total"]}
    world.settings["postprocess"] = {"estimator": ["full", "classic", "bayes"][seed % 3]}
    topdown.run(world.settings, tmp_path / "out", **world.frames, seed=seed, workers=1)
    assert topdown.verify(tmp_path / "out", replay=True).distances == dict.fromkeys(world.levels, 0)


def test_only_a_replay_catches_consistent_tables_that_the_measurements_do_not_give(study):
    distance = forge(study.out)
    topdown.verify(study.out)
    with pytest.raises(CheckError, match=f"L1 distance is 0 at state, {distance} at block"):
        topdown.verify(study.out, replay=True)


def test_on_other_versions_a_replay_reports_the_distance_and_does_not_pass(study, caplog):
    distance = forge(study.out)
    edit_manifest(study.out, lambda manifest: manifest["versions"].update(highspy="0.1"))
    summary = topdown.verify(study.out, replay=True)
    assert summary.distances == {"state": 0, "block": distance}
    assert "replay" not in summary.checks
    assert "confirms nothing" in caplog.text
    assert "highspy '0.1'" in caplog.text


def test_a_replay_recomputes_the_budget_from_the_noise(study):
    edit_manifest(study.out, lambda manifest: manifest["queries"][0].update(parameter="1"))
    with pytest.raises(CheckError, match="the noise of state total is not the pipeline's"):
        topdown.verify(study.out, replay=True)
