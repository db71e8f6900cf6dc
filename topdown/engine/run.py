"""`topdown run`: read, check, measure | estimate upward, fit and round downward, verify, publish."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from topdown.common.errors import CheckError, UserError
from topdown.common.schedule import progress, worker_count
from topdown.engine import refusals
from topdown.engine.cluster import open_scheduler, processes_for
from topdown.engine.costs import check_disk, estimate_costs
from topdown.engine.job import Job
from topdown.engine.origins import FromInput, FromRelease, Origin
from topdown.engine.stages import Stages, stage_geography
from topdown.engine.workspace import Journal, Workspace, open_workspace
from topdown.geography.batches import BatchedGeography
from topdown.pipeline.design import Design
from topdown.pipeline.load import PathName, PipelineSource, load_pipeline
from topdown.release import manifest
from topdown.release.checks import CHECKS, check_release
from topdown.release.reader import Release
from topdown.release.summary import SEEDED, Summary, summarise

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
    refusals.refuse_nested(folder, design.pipeline)
    with open_workspace(folder) as workspace:
        if workspace.finished:
            release = _already_made(workspace, origin, threads)
        else:
            release = _make(workspace, origin, workers, scheduler)
        workspace.close()
    if not release.private:
        _log.warning(SEEDED)
    release.folder = Path(out)
    return summarise(release, CHECKS)


def _make(workspace: Workspace, origin: Origin, workers: int | None, address: str | None) -> Release:
    design, out = origin.design, workspace.out
    declared = manifest.declare(design.pipeline, design.budget)
    earlier = _resumed(workspace, declared["pipeline"])
    run_id = earlier.run_id if earlier else workspace.new_run()
    origin.check_ledger(_charge_id(run_id, out), out)
    with progress("Reading the geography"):
        batched = origin.batched()
    costs = estimate_costs(design, batched)
    if not earlier:
        check_disk(workspace.folder, costs.disk_bytes)
    job = Job(out, workspace.folder / run_id, json.dumps(declared["pipeline"]))
    with open_scheduler(processes_for(costs, workers), address, job.workspace) as scheduler:
        fingerprints = origin.read(job, batched, run_id)
        starts = list(map(list, batched.starts))
        journal = earlier or Journal(
            run_id, str(out), declared["pipeline"], starts, fingerprints, manifest.versions()
        )
        refusals.refuse_other_sources(workspace, journal, fingerprints)
        if journal.batches != starts:
            batched = BatchedGeography(batched.geography, journal.batches, design.columns)
        stages = Stages(job, batched, scheduler)
        stage_geography(job, batched)
        stages.prepare()
        origin.stage_facts(stages)
        stages.bound()
        measure = _commit_to(workspace, origin, stages, journal, new=not earlier)
        measured = measure()
        workspace.remove_truth()
        with _doubting_work(workspace, bool(earlier)):
            events = stages.postprocess()
    with _doubting_work(workspace, bool(earlier)):
        return stages.finish(_manifest_head(origin, declared, events), measured, worker_count(workers))


def _manifest_head(origin: Origin, declared: manifest.Manifest, events: Counter[str]) -> manifest.Manifest:
    if events:
        _log.warning("Some parents needed a fallback, as the manifest records: %s", dict(events))
    return {
        "format_version": manifest.FORMAT_VERSION,
        "private": origin.private,
        "privacy": origin.statement,
        **declared,
        **origin.provenance,
        "fallbacks": dict(sorted(events.items())),
        "versions": manifest.versions(),
    }


@contextmanager
def _doubting_work(workspace: Workspace, resumed: bool) -> Iterator[None]:
    """Results of post-processing are not flushed to disk, so a power cut may have damaged those kept."""
    try:
        yield
    except (CheckError, ValueError) as error:
        if not resumed:
            raise
        workspace.forget_work()
        raise CheckError(
            f"{error}\nThe tables kept from before may be damaged, and are now discarded. The measurements "
            "are kept: run the same command again"
        ) from error


def _resumed(workspace: Workspace, pipeline: dict[str, Any]) -> Journal | None:
    """The journal of this pipeline's unfinished run, if there is one. Any other work is left alone."""
    journal = workspace.journal()
    if not journal:
        refusals.refuse_unjournalled(workspace)
        return None
    refusals.refuse_other_pipeline(workspace, journal, pipeline)
    _log.info("Resuming the run in %s", workspace.out)
    if journal.out != str(workspace.out):
        _log.warning(
            "This run began in %s. If it is also finished there, the two spend the budget twice, so a "
            "ledger charges each.",
            journal.out,
        )
    if journal.versions != manifest.versions():  # The manifest names one set of versions for all tables.
        workspace.forget_work()
    return journal


def _commit_to(
    workspace: Workspace, origin: Origin, stages: Stages, journal: Journal, new: bool
) -> Callable[[], dict[Path, str]]:
    """The last step before the first draw. Returns the stage that draws.

    The journal comes before the charge, so that a crash between them cannot be charged twice.
    """
    out = workspace.out
    if new:
        workspace.begin(journal)
    try:
        measure = origin.charge(stages, _charge_id(journal.run_id, out))
    except UserError:
        if new:
            workspace.abandon()
        raise
    out.mkdir(mode=0o777 if origin.private else 0o700, exist_ok=True)
    return measure


def _charge_id(run_id: str, out: Path) -> str:
    """A copy of an unfinished run would draw its missing parts again, so each place has its own charge."""
    return hashlib.sha256(run_id.encode() + bytes(out)).hexdigest()[:32]


def _already_made(workspace: Workspace, origin: Origin, workers: int) -> Release:
    release = Release.open(workspace.out)
    refusals.refuse_other_release(release, origin)
    if workspace.begun:  # The run was stopped in its last moments.
        for temporary in workspace.out.glob(f".{manifest.NAME}.*"):
            temporary.unlink()
    check_release(release, workers)
    _log.warning(
        "%s already holds this pipeline's release, so the input was not read and nothing was drawn. "
        "For other input, another seed or new noise, choose another folder.",
        workspace.out,
    )
    return release
