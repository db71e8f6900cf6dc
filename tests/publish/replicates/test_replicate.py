"""The folder of replicates: what is in it, and that it can be finished, extended and read again."""

import json
import shutil
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest
from exported import counts, make_release, tally

from topdown import CheckError, UserError, replicate, tabulate
from topdown.cli.entry import main
from topdown.common.scratch import lock
from topdown.publish.replicates import steps

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return make_release(tmp_path_factory.mktemp("replicate") / "release", privacy={"rho": 1})


@pytest.fixture(scope="module")
def replicates(release):
    return replicate(release, release.parent / "replicates", runs=3)


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_runs_differ_from_the_release_and_each_other_but_keep_its_invariants(release, replicates):
    tables = [pd.read_parquet(path / "counts.parquet") for path in sorted(replicates.glob("run-*"))]
    tables.append(counts(release, "village"))
    assert len({str(tally(each, ["area", "sex", "age", "job"])) for each in tables}) == 4
    assert len({each["count"].sum() for each in tables}) == 1
    assert json.loads((replicates / "replicates.json").read_text())["private"] is True


def test_an_interrupted_folder_is_refused_and_then_finished_without_repeating_work(
    release, replicates, tmp_path, monkeypatch
):
    draw, tops, smallest = steps.seeded_answers, [], []

    def interrupted(design, areas, kind, seed, *truth):
        if not areas.batch.depth:
            tops.append(seed)
            if len(tops) == 2:
                raise KeyboardInterrupt
        elif not areas.batch.children:
            smallest.append(seed)
        return draw(design, areas, kind, seed, *truth)

    monkeypatch.setattr(steps, "seeded_answers", interrupted)
    command = ["replicate", str(release), "--out", str(tmp_path / "out"), "--runs", "3"]
    assert main(command) == 130
    with pytest.raises(UserError, match="is unfinished"):
        tabulate(release, "region", replicates=tmp_path / "out")
    assert main(command) == 0 and len(tops) == 4
    assert len(smallest) == 6  # For each run, once on the way up and once on the way down.
    assert files(tmp_path / "out") == files(replicates)


def test_more_runs_can_be_added_and_none_are_taken_away(release, replicates, tmp_path):
    copy = shutil.copytree(replicates, tmp_path / "copy")
    for runs in 4, 2:
        replicate(release, copy, runs=runs)
        assert json.loads((copy / "replicates.json").read_text())["runs"] == 4


@pytest.mark.slow
@pytest.mark.parametrize("few", [0, 99], ids=["batch by batch", "whole"])
def test_a_cluster_makes_the_same_replicates(release, replicates, tmp_path, monkeypatch, few):
    monkeypatch.setattr(import_module("topdown.publish.replicate"), "_FEW_BATCHES", few)
    assert files(replicate(release, tmp_path / "out", runs=3, workers=2)) == files(replicates)


def test_replicates_of_another_release_or_with_a_damaged_file_are_refused(release, replicates, tmp_path):
    other = make_release(tmp_path / "other", 1)
    for use in lambda: tabulate(other, "region", replicates=replicates), lambda: replicate(other, replicates):
        with pytest.raises(UserError, match="replicates of another release"):
            use()
    copy = shutil.copytree(replicates, tmp_path / "copy")
    next((copy / "run-002" / "counts.parquet").iterdir()).write_bytes(b"damaged")
    replicate(release, copy, runs=3)
    with pytest.raises(CheckError, match="does not match its hash"):
        tabulate(release, "region", replicates=copy)
    assert not replicate(other, tmp_path / "seeded", runs=2).stat().st_mode & 0o077


def test_a_wrong_place_or_number_is_refused_and_nothing_is_written(release, replicates, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    for out, runs, problem in [
        (tmp_path, 2, "not an empty folder"),
        (release / "replicates", 2, "inside the release"),
        (tmp_path / "out", 1, "must be from 2 to 999"),
    ]:
        with pytest.raises(UserError, match=problem):
            replicate(release, out, runs=runs)
    assert list(files(tmp_path)) == [Path("mine.txt")] and not (release / "replicates").exists()
    with pytest.raises(UserError, match="holds no replicates"):
        tabulate(release, "region", replicates=tmp_path)
    copy = shutil.copytree(replicates, tmp_path / "copy")
    with lock(copy / ".lock", ""), pytest.raises(UserError, match="another command is working"):
        replicate(release, copy)


def test_format_version_1_gives_margins_and_a_later_one_is_refused(tmp_path):
    table = tabulate(FIXTURES / "release", "region", replicates=FIXTURES / "replicates-1")
    assert table["margin"].gt(0).all()
    index = shutil.copytree(FIXTURES / "replicates-1", tmp_path / "copy") / "replicates.json"
    index.write_text(index.read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(UserError, match="has format version 2; this topdown reads up to 1"):
        tabulate(FIXTURES / "release", "region", replicates=index.parent)
