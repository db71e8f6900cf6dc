"""`topdown run`: read, check, measure | estimate upward, fit and round downward, verify, publish."""

import hashlib
import json
import logging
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
from topdown.engine.joins import with_known_join
from topdown.engine.origins import FromInput, FromRelease, Origin
from topdown.engine.resuming import FromUnfinished, resumed
from topdown.engine.reviewing import review_tables
from topdown.engine.stages import Stages, stage_geography
from topdown.engine.workspace import Journal, Workspace, open_workspace
from topdown.geography.batches import BatchedGeography
from topdown.pipeline.design import Design
from topdown.pipeline.load import PathName, PipelineSource, load_pipeline
from topdown.postprocess import fallbacks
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
    An interrupted run that has measured everything may be finished with other `postprocess` settings and
    `if_any` rules, and without its input.
    """
    loaded, folder = load_pipeline(pipeline, overrides, input, geography), Path(out).resolve()
    design = Design.of(with_known_join(loaded, folder, measurements))
    if measurements is not None and seed is not None:
        raise UserError("a seed cannot go with another release's measurements, which are drawn already")
    threads = worker_count(workers)
    refusals.refuse_nested(folder, design.pipeline)
    with open_workspace(folder) as workspace:
        origin = _origin(design, workspace, seed, measurements)
        if workspace.finished:
            release = _already_made(workspace, origin, threads)
        else:
            release = _make(workspace, origin, workers, scheduler)
        workspace.close()
    if not release.private:
        _log.warning(SEEDED)
    release.folder = Path(out)
    return summarise(release, CHECKS)


def _origin(design: Design, workspace: Workspace, seed: int | None, other: PathName | None) -> Origin:
    if other is None:
        return FromUnfinished.find(design, workspace) or FromInput.of(design, seed)
    source = Workspace(Path(other).resolve())
    if source.begun and not source.finished:
        raise UserError(
            f"{other} is not a finished release. If all is measured, finish it with the settings that you "
            f"want, at no cost in budget: give --out {other}, and no --measurements"
        )
    return FromRelease.of(design, Release.open(other))


def _make(workspace: Workspace, origin: Origin, workers: int | None, address: str | None) -> Release:
    design, out = origin.design, workspace.out
    earlier = resumed(workspace, design)
    run_id = earlier.run_id if earlier else workspace.new_run()
    origin.check_ledger(_charge_id(run_id, out), out)
    with progress("Reading the geography"):
        batched = origin.batched()
    costs = estimate_costs(design, batched)
    if not earlier:
        check_disk(workspace.folder, costs.disk_bytes)
    version = earlier.format_version if earlier else _format_version(origin)
    job = Job(out, workspace.folder / run_id, json.dumps(manifest.public_pipeline(design.pipeline)), version)
    with open_scheduler(processes_for(costs, workers), address, job.workspace) as scheduler:
        scheduler.warm_up(Job.load, job)
        journal = _read(workspace, origin, job, batched, earlier)
        if journal.batches != list(map(list, batched.starts)):
            batched = BatchedGeography(batched.geography, journal.batches, design.columns)
        stages = Stages(job, batched, scheduler)
        measured = _measure(workspace, origin, stages, journal, new=not earlier)
        with _doubting_work(workspace, bool(earlier)):
            events = stages.postprocess()
    for line in fallbacks.explain(events):
        _log.warning("%s", line)
    made = {"fallbacks": dict(sorted(events.items())), "versions": manifest.versions()}
    with _doubting_work(workspace, bool(earlier)):
        return stages.finish(measured | made, worker_count(workers))


def _format_version(origin: Origin) -> int:
    return origin.measurements.format_version if isinstance(origin, FromRelease) else manifest.FORMAT_VERSION


def _read(
    workspace: Workspace, origin: Origin, job: Job, batched: BatchedGeography, earlier: Journal | None
) -> Journal:
    """Read the input, which a resumed run must find unchanged. A new journal is not written yet."""
    run_id, pipeline, versions = job.workspace.name, json.loads(job.pipeline), manifest.versions()
    fingerprints, starts = origin.read(job, batched, run_id), list(map(list, batched.starts))
    journal = earlier or Journal(
        job.format_version, run_id, str(job.out), pipeline, starts, fingerprints, versions
    )
    refusals.refuse_other_sources(workspace, journal, fingerprints)
    workspace.keep_work_of(journal, [pipeline, versions])  # The manifest names one of each for all tables.
    return journal


def _measure(
    workspace: Workspace, origin: Origin, stages: Stages, journal: Journal, new: bool
) -> manifest.Manifest:
    """Refuse what can be refused, charge and draw. Returns the manifest of all but the tables."""
    design, batched = origin.design, stages.batched
    with progress("Preparing the batches"):
        stage_geography(stages.job, batched)
        stages.prepare()
    origin.stage_facts(stages)
    stages.bound()
    with progress("Reviewing the tables"):
        reviewed = review_tables(origin, batched.geography)
    draw = _commit_to(workspace, origin, stages, journal, new)
    head = {
        "format_version": journal.format_version,
        "private": origin.private,
        "privacy": origin.statement,
        **manifest.declare(design.pipeline, design.budget),
        **reviewed,
        **origin.provenance,
        "batches": journal.batches,
    }
    facts = stages.commit_facts()
    workspace.record_head(journal, head | {"files": facts})  # So the last draw leaves no need of the input.
    drawn = {part.relative_to(workspace.out).as_posix(): digest for part, digest in draw().items()}
    workspace.remove_truth()
    return head | {"files": facts | drawn}


@contextmanager
def _doubting_work(workspace: Workspace, kept: bool) -> Iterator[None]:
    """Results of post-processing are not flushed to disk, so a power cut may have damaged those kept."""
    try:
        yield
    except (CheckError, ValueError) as error:
        if not kept:
            raise
        workspace.forget_work()
        raise CheckError(
            f"{error}\nThe tables kept from before may be damaged, and are now discarded. The measurements "
            "are kept: run the same command again"
        ) from error


def _commit_to(
    workspace: Workspace, origin: Origin, stages: Stages, journal: Journal, new: bool
) -> Callable[[], dict[Path, str]]:
    """Begin the journal and charge the ledger. Returns the stage that draws.

    The journal comes before the charge, so that a crash between them cannot be charged twice.
    """
    out = workspace.out
    if out.exists() and not origin.private:
        out.chmod(0o700)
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
