"""The way out for a run that has measured everything: other settings, and no need of the input."""

import json
import signal
from contextlib import suppress
from functools import partial
from unittest.mock import patch

import pandas as pd
import pytest
from faults import signal_at
from processes import Study, contents

import topdown
from topdown import CheckError, UserError
from topdown.engine.stages import Stages

RULE = {"if_any": {"age": [0]}, "then_some": {"age": [1]}}
OTHER = {"postprocess.estimator": "classic", "constraints": [RULE]}


@pytest.fixture
def study(tmp_path):
    return Study.write(tmp_path)


def interrupt(study, stage="finish", **options):
    with patch.object(Stages, stage, side_effect=KeyboardInterrupt), suppress(KeyboardInterrupt):
        study.run(**options)
    assert not (study.out / "manifest.json").exists()


def remove_sources(study):
    for path in [*study.folder.glob("*.csv"), study.folder / "ledger.db"]:
        path.unlink()


@pytest.mark.parametrize("sources", ["kept", "removed"])
def test_it_ends_as_if_it_had_begun_with_the_other_settings(study, sources):
    study.run("straight", seed=1, overrides=OTHER)
    interrupt(study, seed=1)
    if sources == "removed":
        remove_sources(study)
    study.run(seed=1, overrides=OTHER)
    assert contents(study.out) == contents(study.folder / "straight")
    assert study.charges() == (2 if sources == "kept" else 0)
    assert not study.workspace.exists()


def test_the_input_may_be_left_out_and_the_settings_changed_again(study, caplog):
    interrupt(study)
    drawn = study.draws()
    interrupt(study, overrides={"input": None, **OTHER})
    assert study.run(overrides={"input": None, "postprocess.estimator": "bayes"}).private
    assert "none is needed" in caplog.text
    assert study.draws() == drawn
    assert study.charges() == 1
    assert "replay" in topdown.verify(study.out, replay=True).checks
    pipeline = json.loads((study.out / "manifest.json").read_text())["pipeline"]
    assert (pipeline["postprocess"]["estimator"], pipeline["constraints"]) == ("bayes", [])


def test_the_input_is_not_needed_from_the_moment_of_the_last_draw(study):
    study.start(fault=partial(signal_at, "link .*/out/measurements/", signal.SIGKILL, 2)).wait()
    remove_sources(study)
    assert len(study.draws()) == 1
    assert study.run().private


def test_without_its_input_a_seeded_run_is_still_not_private(study):
    interrupt(study, seed=1)
    remove_sources(study)
    assert not study.run().private


def test_a_tied_run_needs_the_earlier_release_no_more(study):
    study.run("first")
    tied = {"ties": [{"release": "first", "by": ["sex"]}], "invariants": {}}
    interrupt(study, overrides=tied)
    first = (study.folder / "first").rename(study.folder / "moved")
    remove_sources(study)
    study.run(overrides={**tied, "postprocess.estimator": "classic"})
    assert "ties to earlier releases" in topdown.verify(study.out, tied_to=[first]).checks


@pytest.mark.parametrize(
    ("overrides", "section"),
    [
        ({"privacy.rho": "1/9"}, "privacy"),
        ({"constraints": [{"where": {"age": [0]}, "max": 99}]}, "constraints"),
    ],
)
def test_nothing_that_was_measured_may_change(study, overrides, section):
    interrupt(study)
    remove_sources(study)
    with pytest.raises(UserError, match=rf"pipeline has changed \(in {section}\)"):
        study.run(overrides=overrides)


def test_a_run_that_has_not_measured_everything_keeps_its_settings_and_needs_its_input(study):
    interrupt(study, "drawn_parts")
    with pytest.raises(UserError, match="has not measured everything yet"):
        study.run(overrides=OTHER)
    with pytest.raises(UserError, match=r"input\.path"):
        study.run(overrides={"input": None})
    study.run()
    assert study.charges() == 1


@pytest.mark.parametrize("name", ["measurements/state.parquet", "invariants/state.parquet"])
def test_damage_is_found_without_the_input_too(study, name):
    interrupt(study)
    remove_sources(study)
    [part] = (study.out / name).iterdir()
    pd.read_parquet(part).iloc[::-1].to_parquet(part)
    with pytest.raises(CheckError, match=name):
        study.run()


def test_reprocessing_an_unfinished_run_points_to_the_way_out(study):
    interrupt(study)
    with pytest.raises(UserError, match=r"give --out .*out, and no --measurements"):
        study.run("other", measurements=study.out)
