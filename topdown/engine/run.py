"""`topdown run`: read, check, measure | estimate upward, fit and round downward, verify, publish."""

import json
import logging
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from topdown.batches import Atlas
from topdown.design import Design
from topdown.engine.cluster import open_scheduler
from topdown.engine.costs import check_disk, estimate_costs
from topdown.engine.job import Job
from topdown.engine.measuring import CONFIDENTIAL
from topdown.engine.origins import FromInput, FromRelease, Origin
from topdown.engine.stages import Stages, stage_geography
from topdown.engine.workspace import Journal, Workspace, open_workspace
from topdown.errors import UserError
from topdown.pipeline.load import PathName, PipelineSource, load_pipeline
from topdown.release import manifest
from topdown.release.checks import CHECKS, check_release
from topdown.release.hashes import list_files
from topdown.release.reader import Release
from topdown.release.summary import SEEDED, Summary, summarise
from topdown.schedule import progress, worker_count

_SMALL_JOB_SECONDS = 6
"""Below this much work, starting a cluster costs more than it saves."""
_log = logging.getLogger("topdown")


def run(
    pipeline: PipelineSource,
    out: PathName,
    *,
    overrides: Mapping[str, Any] | None = None,
    input: pd.DataFrame | None = None,
    geography: pd.DataFrame | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    seed: int | None = None,
    measurements: PathName | None = None,
) -> Summary:
    """Make a verified release in the folder `out`, or finish an interrupted one.

    `pipeline` is a file or its content, and `overrides` sets dotted keys of it. `input` and `geography`
    take the place of those sections' files. `scheduler` is the address of a Dask cluster; otherwise
    `workers` local processes do the work. A `seed` makes the release repeatable and **not private**.
    `measurements` names a release whose measurements are post-processed again, at no cost in budget.
    """
    design, folder = Design.of(load_pipeline(pipeline, overrides, input, geography)), Path(out).resolve()
    if measurements is not None and seed is not None:
        raise UserError("a seed cannot go with another release's measurements, which are drawn already")
    origin = (
        FromInput.of(design, seed)
        if measurements is None
        else FromRelease.of(design, Release.open(measurements))
    )
    threads = worker_count(workers)
    _refuse_nested(folder)
    with open_workspace(folder) as workspace:
        if workspace.finished:
            release = _already_made(folder, origin, threads)
        else:
            release = _make(workspace, origin, workers, scheduler)
    if not release.private:
        _log.warning(SEEDED)
    release.folder = Path(out)
    return summarise(release, CHECKS)


def _make(workspace: Workspace, origin: Origin, workers: int | None, address: str | None) -> Release:
    design, out = origin.design, workspace.out
    declared = manifest.declare(design.pipeline, design.budget)
    journal = _resumed(workspace, declared["pipeline"])
    run_id = journal.run_id if journal else secrets.token_hex(16)
    origin.charge(run_id, out, dry=True)
    with progress("Reading the geography"):
        atlas = origin.atlas()
    costs = estimate_costs(design, atlas)
    job = Job(out, workspace.folder, json.dumps(declared["pipeline"]), origin.seed)
    if not journal:
        check_disk(workspace.folder, costs.disk_bytes)
    fingerprints = origin.read(job, atlas, run_id)
    if journal:
        _refuse_changes(out, journal, fingerprints)
        atlas = Atlas(atlas.geography, journal.batches, design.columns)
    stage_geography(job, atlas)
    small = workers is None and costs.core_seconds < _SMALL_JOB_SECONDS
    with open_scheduler(1 if small else worker_count(workers), address) as scheduler:
        stages = Stages(job, atlas, scheduler)
        stages.prepare()
        origin.stage_facts(stages)
        stages.bound()
        if journal:
            origin.charge(run_id, out)
        else:
            _begin(
                workspace,
                origin,
                Journal(run_id, declared["pipeline"], list(map(list, atlas.starts)), fingerprints),
            )
        measured = stages.measure(origin.measurements)
        workspace.clear(CONFIDENTIAL)
        events = stages.postprocess()
    if events:
        _log.warning("Some parents needed a fallback, as the manifest records: %s", dict(events))
    head = {
        "format_version": manifest.FORMAT_VERSION,
        "private": origin.private,
        **declared,
        **origin.provenance,
    }
    head |= {"fallbacks": dict(sorted(events.items())), "versions": manifest.versions()}
    return stages.finish(head, measured, worker_count(workers))


def _resumed(workspace: Workspace, pipeline: dict[str, Any]) -> Journal | None:
    """The journal of this pipeline's unfinished run, if there is one. Any other work is left alone."""
    journal, out = workspace.journal(), workspace.out
    if journal:
        _refuse_other_pipeline(out, journal.pipeline, pipeline)
        _log.info("Resuming the run in %s", out)
    elif out.exists() and list_files(out):
        raise UserError(
            f"{out} is not empty, and there is no journal of a run in {workspace.folder}. Without one it "
            "cannot be known what was drawn, so nothing is resumed or overwritten; choose another folder"
        )
    else:
        workspace.clear("work")
        workspace.clear("receipts")
    return journal


def _begin(workspace: Workspace, origin: Origin, journal: Journal) -> None:
    """The journal comes before the charge, so that a crash between them cannot be charged twice."""
    workspace.out.mkdir(exist_ok=True)
    workspace.begin(journal)
    try:
        origin.charge(journal.run_id, workspace.out)
    except UserError:
        workspace.abandon()
        raise


def _already_made(out: Path, origin: Origin, workers: int) -> Release:
    release = Release.open(out)
    _refuse_other_pipeline(
        out, release.manifest["pipeline"], manifest.public_pipeline(origin.design.pipeline)
    )
    if release.private != origin.private:
        raise UserError(
            f"{out} holds a release made {'without' if release.private else 'with'} a seed; choose another folder"
        )
    if any(release.manifest.get(key) != value for key, value in origin.provenance.items()):
        raise UserError(f"{out} holds a release made from other earlier releases; choose another folder")
    check_release(release, workers)
    _log.warning(
        "%s already holds this pipeline's release, so the input was not read and nothing was drawn. "
        "For a new release, choose another folder.",
        out,
    )
    return release


def _refuse_other_pipeline(out: Path, stored: dict[str, Any], given: dict[str, Any]) -> None:
    changed = manifest.differences(stored, given)
    if changed:
        raise UserError(
            f"{out} holds the work of another pipeline, which differs in {', '.join(changed)}. "
            "It is never overwritten; choose another folder"
        )


def _refuse_changes(out: Path, journal: Journal, fingerprints: dict[str, str]) -> None:
    for name in {**fingerprints, **journal.fingerprints}:
        if fingerprints.get(name) != journal.fingerprints.get(name):
            raise UserError(
                f"the {name} has changed since the run in {out} began, so it cannot be resumed; "
                f"restore the {name}, or choose another folder"
            )


def _refuse_nested(out: Path) -> None:
    """The confidential scratch folder lies beside `out`, which must not put it inside another release."""
    for folder in out.parents:
        if (folder / manifest.NAME).exists() and (folder / "measurements").is_dir():
            raise UserError(f"{out} lies inside the release {folder}; choose another folder")
