"""No budget is spent twice by accident, and no changed input is answered with old figures."""

import json
import os
import shutil
import signal
import tempfile
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
from faults import signal_at
from processes import Study, contents

import topdown
from topdown import UserError
from topdown.engine.history import History

FIXTURES = Path(__file__).parents[1] / "fixtures"
AGAIN = "has drawn noise on this input already"
LEDGER = {"privacy.ledger": {"path": "ledger.db", "limit": {"rho": "1/8"}}}


@pytest.fixture
def study(tmp_path):
    """With no ledger."""
    study = Study.write(tmp_path / "study")
    settings = json.loads(study.pipeline.read_text())
    del settings["privacy"]["ledger"]
    study.pipeline.write_text(json.dumps(settings))
    return study


def people(study):
    return pd.read_csv(study.folder / "secret-people.csv", dtype={"id": str})


def corrected(study):
    """One person of the first block has another age, which no total shows."""
    frame = people(study)
    frame.loc[:1, "n"] += [-1, 1]
    return frame


def crash(study, at):
    assert study.start(fault=partial(signal_at, at, signal.SIGKILL)).wait() == -signal.SIGKILL


def test_a_second_draw_is_refused_whatever_its_folder_or_its_cosmetic_edits(study):
    study.run()
    frame = people(study)
    one_row_each = frame.loc[frame.index.repeat(frame["n"])].drop(columns="n")
    before = contents(study.folder)
    for options in [
        {},
        {"input": frame[::-1]},
        {"input": one_row_each, "overrides": {"input.count": None}},
        {"overrides": {"postprocess.solver": "cvxpy", "tables": {"T": {"by": ["sex"], "title": "Sex"}}}},
        {"overrides": {"queries": {"all": ["age", "sex"], "total": []}}},
        {"overrides": {"attributes": {"age": [1, 0], "sex": ["m", "f"]}}},
    ]:
        with pytest.raises(
            UserError, match=f"{AGAIN}, for {study.out}.*--measurements.*--draw-again.*ledger"
        ):
            study.run("second", **options)
    assert contents(study.folder) == before


def test_a_draw_is_remembered_when_its_release_is_deleted_and_its_files_have_moved(study):
    study.run()
    shutil.rmtree(study.out)
    with pytest.raises(UserError, match=AGAIN):
        Study(study.folder.rename(study.folder.with_name("elsewhere"))).run()


def test_declared_tables_are_the_same_pipeline_whatever_queries_they_get(study):
    declared = {"queries": None, "invariants": None, "tables": {"T": {"by": ["sex", "age"]}}}
    study.run(overrides=declared)
    with pytest.raises(UserError, match=AGAIN):
        study.run("second", overrides=declared | {"queries": {"sex": ["sex"], "both": ["sex", "age"]}})


def test_another_draw_is_allowed_on_purpose_and_trials_are_free(study):
    study.run("trial", seed=1)
    study.run("open", overrides={"input.public": True})
    study.run()
    study.run("trial-2", seed=1)
    study.run("open-2", overrides={"input.public": True})
    study.run("charged", overrides=LEDGER)
    assert study.start("--draw-again", out="meant").wait() == 0
    assert contents(study.folder / "meant" / "measurements") != study.draws()


def test_other_records_or_other_questions_are_no_second_draw(study):
    study.run()
    assert study.run("corrected", input=corrected(study)).private
    assert study.run("other", overrides={"queries.detailed": ["sex"]}).private


def test_a_draw_that_a_ledger_paid_for_is_remembered_and_a_refused_run_is_not(study, history):
    with pytest.raises(UserError, match="breaks"):
        study.run(overrides={"constraints": [{"where": {"sex": ["f"]}, "max": 0}]})
    with pytest.raises(UserError, match="is left"):
        study.run(overrides=LEDGER | {"privacy.ledger.limit.rho": "1/9"})
    assert not history.exists()
    study.run(overrides=LEDGER)
    with pytest.raises(UserError, match=AGAIN):
        study.run("second")


def test_an_unfinished_run_bars_another_and_its_own_copy_but_may_be_moved_and_finished(study):
    crash(study, "link .*/out/measurements/")
    with pytest.raises(UserError, match=AGAIN):
        study.run("second")
    shutil.copytree(study.out, study.folder / "copy")
    shutil.copytree(study.workspace, study.folder / ".copy.topdown")
    with pytest.raises(UserError, match=AGAIN):
        study.run("copy")
    shutil.rmtree(study.out)
    assert study.run("copy").private


def test_of_two_runs_that_both_found_no_earlier_draw_only_one_draws(study, monkeypatch):
    record = History.record

    def overtaken(*arguments):
        monkeypatch.setattr(History, "record", record)
        study.run("quicker")
        record(*arguments)

    monkeypatch.setattr(History, "record", overtaken)
    with pytest.raises(UserError, match=f"{AGAIN}, for .*quicker"):
        study.run()
    assert not study.out.exists() and not study.workspace.exists()


def test_the_history_is_for_its_owner_alone_and_no_part_of_it_is_published(study, history):
    study.run()
    files = list(history.iterdir())
    assert files and not [path for path in [history, *files] if path.stat().st_mode & 0o077]
    published = b"".join(contents(study.out).values())
    assert not [path for path in files if path.stem.split("-")[1].encode() in published]


def test_a_file_system_that_ignores_permissions_takes_public_input_alone(study, history, monkeypatch):
    monkeypatch.setattr(Path, "chmod", lambda path, mode: os.chmod(path, 0o777))  # noqa: PTH101
    with pytest.raises(UserError, match="ignores permissions"):
        study.run()
    assert not study.out.exists()
    assert study.run(overrides={"input.public": True}).private
    assert not any(history.iterdir())


def test_with_no_state_folder_a_draw_is_remembered_in_the_temporary_one_and_beside_the_release(
    study, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_STATE_HOME", str(study.pipeline))  # Nothing can be made under a file.
    for name in "tmp", "new-tmp":
        (tmp_path / name).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    study.run()
    with pytest.raises(UserError, match=AGAIN):
        study.run("../far/away")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "new-tmp"))
    with pytest.raises(UserError, match=AGAIN):
        study.run("second")


@pytest.mark.parametrize("made", [{}, {"seed": 1}, {"overrides": {"input.public": True}}])
def test_a_changed_input_gets_no_old_figures_but_the_same_records_do(study, made):
    study.run(**made)
    study.run(**made, input=people(study)[::-1])
    with pytest.raises(UserError, match="input has changed"):
        study.run(**made, input=corrected(study))
    study.run("again", measurements=study.out.rename(study.folder / "moved"), input=people(study)[::-1])
    for source in "moved", "again":
        with pytest.raises(UserError, match="input has changed"):
            study.run("third", measurements=study.folder / source, input=corrected(study))
    assert not list(study.folder.glob("*third*"))


def test_changed_amounts_are_a_changed_input(study):
    frame = people(study).drop(columns="n").assign(pay=5)
    sums = {"input.count": None, "sums": {"pay": {"from": 0, "to": 9, "share": "1/2", "levels": ["state"]}}}
    study.run(input=frame, overrides=sums)
    frame.loc[0, "pay"] = 6
    with pytest.raises(UserError, match="input has changed"):
        study.run(input=frame, overrides=sums)


def test_a_changed_geography_gets_no_old_figures(study):
    study.run()
    with pytest.raises(UserError, match="geography has changed"):
        study.run(geography=pd.DataFrame({"id": [*people(study)["id"].unique(), "299990"]}))


def test_where_the_history_is_lost_an_input_is_not_taken_on_trust(study, history):
    study.run()
    shutil.rmtree(history)
    with pytest.raises(UserError, match=r"no telling.*topdown verify"):
        study.run()
    with pytest.raises(UserError, match=r"no telling.*input=null"):
        study.run("again", measurements=study.out)
    study.run("again", measurements=study.out, overrides={"input": None})
    assert contents(study.folder / "again" / "measurements") == study.draws()


def test_a_history_of_version_1_still_knows_its_draw_and_its_input(tmp_path, history):
    shutil.unpack_archive(FIXTURES / "history-1.zip", tmp_path)
    shutil.copytree(tmp_path / "history", history)
    study = Study(tmp_path)
    with pytest.raises(UserError, match=f"{AGAIN}, for /study/out"):
        study.run("second")
    with pytest.raises(UserError, match="input has changed"):
        study.run("again", measurements=study.out, input=corrected(study))
    study.run("again", measurements=study.out)
    assert topdown.verify(tmp_path / "again").private
