"""What a run refuses to resume or to overwrite, and what it charges."""

import json
import shutil
import signal
from functools import partial

import pandas as pd
import pytest
from faults import signal_at
from processes import Study, contents

import topdown
from topdown import CheckError, UserError
from topdown.release import manifest


@pytest.fixture
def study(tmp_path):
    return Study.write(tmp_path / "study")


def crash(study, *options, at="rename .*/tables-1-0", nth=1):
    status = study.start(*options, fault=partial(signal_at, at, signal.SIGKILL, nth)).wait()
    assert status == -signal.SIGKILL


def refused(study, error, message, **options):
    """The run is refused, and no file changes."""
    before = contents(study.folder)
    with pytest.raises(error, match=message):
        study.run(**options)
    assert contents(study.folder) == before


def test_a_changed_pipeline_input_geography_seed_or_ledger_is_refused_until_restored(study):
    crash(study)
    people = pd.read_csv(study.folder / "secret-people.csv", dtype={"id": str})
    moved = people.assign(n=people["n"] + ([1, -1] + [0] * (len(people) - 2)))
    areas = pd.DataFrame({"id": [*people["id"].unique(), "299990"]})
    changes = {
        r"pipeline has changed \(in privacy\)": {"overrides": {"privacy.rho": "1/9"}},
        "input has changed": {"input": moved},
        "geography has changed": {"geography": areas},
        "seed has changed|other seeding": {"seed": 1},
        "ledger has changed": {"overrides": {"privacy.ledger.path": "other.db"}},
    }
    for message, options in changes.items():
        refused(study, UserError, message, **options)
    study.run(input=people[::-1])
    assert study.charges() == 1


def test_a_seeded_run_cannot_be_finished_as_a_private_one(study):
    crash(study, "--seed", 1, "--set", "privacy.ledger=null")
    for seed in (None, 2):
        refused(study, UserError, "seed has changed", seed=seed, overrides={"privacy.ledger": None})
    assert not study.out.stat().st_mode & 0o077


def test_a_damaged_or_deleted_measurement_is_reported_until_restored(study):
    crash(study)
    part = study.out / "measurements/block.parquet/part-000000.parquet"
    drawn = part.read_bytes()
    part.write_bytes(drawn[:50] + bytes([drawn[50] ^ 1]) + drawn[51:])
    refused(study, CheckError, "block.parquet/part-000000.parquet was committed, but is now damaged")
    part.unlink()
    refused(study, CheckError, "block.parquet/part-000000.parquet was committed, but is now missing")
    part.write_bytes(drawn)
    study.run()
    assert part.read_bytes() == drawn


def test_a_deleted_release_folder_is_not_drawn_again(study):
    crash(study)
    shutil.rmtree(study.out)
    refused(study, CheckError, "now missing")


@pytest.mark.parametrize(
    ("lost", "error", "message"),
    [
        (".out.topdown", UserError, "journal in .* is missing"),
        (".out.topdown/journal.json", UserError, "journal in .* is missing"),
        (".out.topdown/*/receipts", CheckError, "receipts is missing"),
        (".out.topdown/*/receipts/*-1-0", CheckError, "is not in this run's journal"),
    ],
)
def test_without_the_journal_nothing_is_resumed_and_with_it_back_all_is(study, lost, error, message):
    crash(study)
    [path] = study.folder.glob(lost)
    backup = path.rename(study.folder.parent / "backup")
    refused(study, error, message)
    backup.rename(path)
    study.run()


@pytest.mark.parametrize("name", ["journal.json", "*/receipts/*-1-0"])
def test_a_damaged_journal_is_named(study, name):
    crash(study)
    [path] = study.workspace.glob(name)
    path.write_bytes(path.read_bytes()[:20])
    refused(study, CheckError, f"{path.name} is damaged")


def test_scratch_tables_emptied_by_a_power_cut_are_made_again(study):
    crash(study)
    [path] = study.workspace.glob("*/work/tables-0-0")
    path.write_bytes(b"")
    drawn = study.draws()
    with pytest.raises(CheckError, match="run the same command again"):
        study.run()
    study.run()
    assert study.draws() == drawn


def test_tables_of_other_versions_are_made_again(study, monkeypatch):
    crash(study)
    [path] = study.workspace.glob("*/work/tables-0-0")
    path.write_bytes(b"")
    newer = manifest.versions() | {"highspy": "99"}
    monkeypatch.setattr(manifest, "versions", lambda: newer)
    study.run()
    assert json.loads((study.out / "manifest.json").read_text())["versions"] == newer


def test_a_copy_of_an_unfinished_run_is_charged_as_another(study, caplog):
    crash(study, at="link .*/out/measurements/")
    shutil.copytree(study.out, study.folder / "copy")
    shutil.copytree(study.workspace, study.folder / ".copy.topdown")
    study.run()
    study.run("copy")
    assert study.charges() == 2
    assert "spend the budget twice" in caplog.text


def test_a_finished_release_is_only_verified_again(study, caplog):
    study.run()
    before = contents(study.folder)
    study.run()
    assert contents(study.folder) == before
    assert "nothing was drawn" in caplog.text
    refused(study, UserError, "another pipeline, which differs in privacy", overrides={"privacy.rho": "1/9"})
    refused(study, UserError, "made without a seed", seed=1)
    refused(study, UserError, "made from other measurements", measurements=study.out)
    refused(study, UserError, "lies inside the release", out="out/counts/more")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("out/notes.txt", "mine", "is not empty"),
        ("out/.hidden", "mine", "is not empty"),
        ("out/manifest.json", '{"name": "an app"}', "manifest.json is damaged"),
        ("out/manifest.json", '{"format_version": 1}', "is not a release's"),
        ("out", "mine", "is a file"),
    ],
)
def test_other_files_are_never_overwritten(study, name, text, message):
    (study.folder / name).parent.mkdir(exist_ok=True)
    (study.folder / name).write_text(text)
    refused(study, UserError, message)


def test_a_ledger_inside_the_release_is_refused(study):
    study.out.mkdir()
    refused(study, UserError, "lies inside the release", overrides={"privacy.ledger.path": "out/ledger.db"})


def test_a_link_in_the_place_of_the_private_folder_is_refused(study):
    study.workspace.symlink_to(study.folder)
    with pytest.raises(UserError, match="is a link or belongs to another user"):
        study.run()


def test_a_run_past_the_limit_is_refused_before_the_input_is_read(study):
    study.run("first")
    (study.folder / "secret-people.csv").unlink()
    before, command = contents(study.folder), study.start("--set", "privacy.rho=1/5")
    assert command.wait() == 2
    assert "asks for rho 0.2, but only 0.125 is left" in command.text
    assert contents(study.folder) == before


def test_bad_input_costs_nothing(study):
    people = pd.DataFrame({"id": ["000000"], "sex": ["x"], "age": [0], "n": [1]})
    refused(study, UserError, "'x'", input=people)
    refused(study, UserError, "breaks", overrides={"constraints": [{"where": {"sex": ["f"]}, "max": 0}]})


def test_the_ledger_lists_seeded_runs_and_invariants(study):
    study.run("trial", seed=1)
    study.run("real")
    trial, real = (entry.charge for entry in topdown.ledger(study.folder / "ledger.db").entries)
    assert (trial.release, trial.unprotected, real.unprotected) == ("trial", True, False)
    assert real.invariants == ("state: total",)


def test_a_release_holds_no_name_or_fingerprint_of_the_input(study):
    crash(study)
    journal = json.loads((study.workspace / "journal.json").read_text())
    study.run()
    published = b"".join(contents(study.out).values())
    for secret in ("secret-people", str(study.folder), journal["run_id"], journal["fingerprints"]["input"]):
        assert secret.encode() not in published


def test_the_manifest_depends_on_the_input_only_through_the_hashes_of_published_files(study):
    people = pd.read_csv(study.folder / "secret-people.csv", dtype={"id": str})
    study.run("all")
    study.run("few", input=people[:5])
    first, second = (
        json.loads((study.folder / name / "manifest.json").read_text()) for name in ("all", "few")
    )
    assert first.pop("files").keys() == second.pop("files").keys()
    assert first == second


def test_a_seeded_release_is_for_its_owner_alone_in_a_folder_that_was_there(study):
    study.out.mkdir(mode=0o755)
    study.run(seed=1)
    assert not [path for path in [study.out, *study.out.glob("*.json")] if path.stat().st_mode & 0o077]


def test_what_a_desktop_leaves_is_passed_over_with_a_note(study, caplog):
    study.out.mkdir()
    (study.out / ".DS_Store").write_text("icons")
    study.run()
    for name in "counts/Thumbs.db", "counts/block.parquet/._part-000000.parquet":
        (study.out / name).write_text("icons")
    topdown.verify(study.out)
    assert "Passed over .DS_Store and 2 more" in caplog.text
    (study.out / ".notes").write_text("mine")
    with pytest.raises(CheckError, match="is not listed"):
        topdown.verify(study.out)
