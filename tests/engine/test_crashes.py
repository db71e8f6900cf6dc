"""A real process is killed, interrupted or runs out of disk, and the same command finishes its job."""

import itertools
import json
import os
import re
import signal
from functools import partial

import pytest
from faults import break_solvers, fill_disk_at, signal_at
from processes import Study, contents, kill_unfinished

import topdown

pytestmark = pytest.mark.slow

STAGES = {
    "reading": "mkdir .*/confidential-[^/]*/counts ",
    "adding up": "rename .*/counts-0-0/0-0",
    "journal": "link .*/journal.json",
    "measuring": "link .*/out/measurements/",
    "estimating": "rename .*/estimates-0-0",
    "rounding": "rename .*/tables-0-0",
    "publishing": "copyfile .*/out/counts",
}


@pytest.fixture
def study(tmp_path):
    yield Study.write(tmp_path)
    kill_unfinished()


def finish(study):
    """Resume, and check that every draw that was ever visible is the release's one draw."""
    seen = study.draws()
    study.run()
    assert seen.items() <= study.draws().items()
    assert study.charges() == 1
    assert not study.workspace.exists()


def test_kill_9_before_any_change_to_a_file_costs_no_second_draw_or_charge(tmp_path):
    measured = set()
    for nth in itertools.count(1):
        study = Study.write(tmp_path / str(nth))
        changes = f"^(?!os.mkdir|os.remove .*/(work|confidential)).*{re.escape(str(tmp_path))}"
        status = study.start(fault=partial(signal_at, changes, signal.SIGKILL, nth)).wait()
        if status == 0:
            break
        assert status == -signal.SIGKILL
        if not (study.out / "manifest.json").exists():
            with pytest.raises((topdown.CheckError, topdown.UserError)):
                topdown.verify(study.out)
        if study.draws() or list(study.workspace.glob("*/receipts/*")):
            assert study.charges() == 1
        measured.add(len(study.draws()))
        finish(study)
    assert measured == {0, 1, 2}


def test_a_crash_changes_no_seeded_table_and_repeats_no_finished_batch(study):
    study.run("straight", seed=1)
    study.start("--seed", 1, fault=partial(signal_at, "rename .*/tables-1-0", signal.SIGKILL)).wait()
    done = "rename .*/(estimates-|tables-0)|link .*/receipts/[^/]*$"
    assert study.start("--seed", 1, fault=partial(signal_at, done, signal.SIGKILL)).wait() == 0
    assert contents(study.out) == contents(study.folder / "straight")


@pytest.mark.parametrize(
    ("stage", "number"),
    [
        *((stage, signal.SIGINT) for stage in STAGES),
        ("measuring", signal.SIGTERM),
        ("journal", signal.SIGHUP),
    ],
)
def test_an_interrupted_run_removes_the_true_counts_and_says_how_to_go_on(study, stage, number):
    command = study.start(fault=partial(signal_at, STAGES[stage], number))
    assert command.wait() == 130
    assert "run the same command again" in command.text
    assert "Traceback" not in command.text
    assert not list(study.workspace.glob("*/confidential*"))
    finish(study)


@pytest.mark.parametrize("stage", [stage for stage in STAGES if stage != "journal"])
def test_a_full_disk_is_named_and_loses_nothing(study, stage):
    command = study.start(fault=partial(fill_disk_at, STAGES[stage]))
    assert command.wait() == 1
    assert "the disk is full" in command.text
    assert "Traceback" not in command.text
    assert not list(study.workspace.glob("*/confidential*"))
    finish(study)


def test_true_counts_are_for_their_owner_alone_and_go_once_measured(study):
    study.start(fault=partial(signal_at, STAGES["measuring"], signal.SIGKILL)).wait()
    [truth] = study.workspace.glob("*/confidential*")
    private = [study.workspace, study.workspace / "journal.json", truth, *truth.glob("counts*/**/*")]
    assert len(private) > 4
    assert not [path for path in private if path.stat().st_mode & 0o077]
    study.start(fault=partial(signal_at, STAGES["estimating"], signal.SIGKILL)).wait()
    assert not list(study.workspace.glob("*/confidential*"))


def test_a_second_run_on_the_folder_is_refused_and_disturbs_nothing(study):
    first = study.start(fault=partial(signal_at, STAGES["measuring"], signal.SIGSTOP))
    first.wait_until_stopped()
    before, second = contents(study.folder), study.start()
    assert second.wait() == 2
    assert "another run is working on" in second.text
    assert contents(study.folder) == before
    os.kill(first.pid, signal.SIGCONT)
    assert first.wait() == 0
    assert study.charges() == 1


def test_runs_that_race_for_one_folder_draw_once(study):
    commands = [study.start() for _ in range(4)]
    statuses = {command.wait() for command in commands}
    assert 0 in statuses
    assert statuses <= {0, 2}
    finish(study)


def test_runs_that_race_for_the_last_budget_cannot_all_have_it(study):
    """Each has seen that there is room, and is held just before its charge."""
    names = ["a", "b", "c", "d"]
    hold = partial(signal_at, STAGES["journal"], signal.SIGSTOP)
    commands = [study.start(out=name, fault=hold) for name in names]
    for command in commands:
        command.wait_until_stopped()
    for command in commands:
        os.kill(command.pid, signal.SIGCONT)
    assert sorted(command.wait() for command in commands) == [0, 0, 2, 2]
    assert study.charges() == 2
    for name, command in zip(names, commands, strict=True):
        if command.wait():
            assert "asks for rho 0.125, but only 0 is left" in command.text
            assert not [*study.folder.glob(name), *study.folder.glob(f".{name}.*")]


@pytest.mark.parametrize("broken", [("native",), ("native", "reference")])
def test_a_failed_solver_falls_back_on_the_same_measurements_and_is_recorded(study, broken):
    study.run("sound", seed=1)
    command = study.start("--seed", 1, fault=partial(break_solvers, *broken))
    assert command.wait() == 0
    assert "Fallback native_failed" in command.text
    fallbacks = json.loads((study.out / "manifest.json").read_text())["fallbacks"]
    assert fallbacks["native_failed"] > 0
    assert ("cvxpy_failed" in fallbacks) == ("reference" in broken)
    assert study.draws() == contents(study.folder / "sound" / "measurements")
    topdown.verify(study.out)
