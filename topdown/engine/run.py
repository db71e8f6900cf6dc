"""`topdown run`: read, check, measure | estimate upward, fit and round downward, verify, publish.

`topdown check` is its first part.
"""

import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from topdown.common.errors import CheckError, UserError
from topdown.common.schedule import progress, worker_count
from topdown.engine import resuming
from topdown.engine.cluster import open_scheduler, processes_for
from topdown.engine.costs import check_disk, estimate_costs
from topdown.engine.counting import Counted, InputCounter
from topdown.engine.history import Claim, History
from topdown.engine.origins import FromInput, FromRelease, Origin, review_tables
from topdown.engine.resuming import FromUnfinished, goes_on, resumed, with_known_join, with_known_queries
from topdown.engine.stages import Stages, stage_geography
from topdown.engine.storage import Job
from topdown.engine.workspace import Journal, Workspace, open_workspace, refuse_open
from topdown.geography.batches import BatchedGeography
from topdown.pipeline.design import Design
from topdown.pipeline.model import PathName, Pipeline, PipelineSource, load_pipeline
from topdown.postprocess import downward
from topdown.privacy.store import Run
from topdown.release import manifest
from topdown.release.checks import CHECKS, check_release
from topdown.release.reader import Release
from topdown.release.statistics import declare, figures_of
from topdown.release.summary import SEEDED, Summary, summarise

_REMEDY = (
    "To make other tables from that draw, at no cost, give --measurements {out}, or finish that run if it "
    "was interrupted. "
)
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
    draw_again: bool = False,
) -> Summary:
    """Make a verified release in the folder `out`, or finish an interrupted one.

    `pipeline` is a file or its content, and `overrides` sets dotted keys of it. `input` and `geography`
    take the place of those sections' files. `scheduler` is the address of a Dask cluster; otherwise
    `workers` local processes do the work. A `seed` makes the release repeatable and **not private**.
    `measurements` names a release whose measurements are post-processed again, at no cost in budget.
    A second draw by a pipeline on the same confidential input needs a ledger, or `draw_again`.
    An interrupted run that has measured everything may be finished with other `postprocess` settings and
    `if_any` rules, and without its input.
    """
    loaded, folder = load_pipeline(pipeline, overrides, input, geography), Path(out).resolve()
    threads = worker_count(workers)
    with _open_run(loaded, folder, seed, measurements, draw_again) as attempt:
        release = attempt.confirm(threads) if attempt.workspace.finished else attempt.make(workers, scheduler)
    if not release.private:
        _log.warning(SEEDED)
    release.folder = Path(out)
    return summarise(release, CHECKS)


def check(
    pipeline: PipelineSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    input: pd.DataFrame | None = None,
    geography: pd.DataFrame | None = None,
    workers: int | None = None,
    seed: int | None = None,
    draw_again: bool = False,
) -> Counted:
    """Make every refusal that `run` would make with these arguments, and return what the input counts.

    It is a run in a temporary folder, which stops before the charge. So it draws, charges and leaves nothing.
    """
    loaded = load_pipeline(pipeline, overrides, input, geography)
    with (
        TemporaryDirectory(prefix="topdown-check-") as temporary,
        _open_run(loaded, Path(temporary).resolve() / "release", seed, None, draw_again) as attempt,
        attempt.prepare(workers, None) as ready,
    ):
        return ready.counter.counted()


@dataclass(frozen=True)
class _Ready:
    """A run that nothing has refused, and that has yet to be charged."""

    stages: Stages
    journal: Journal
    resumed: bool
    counter: InputCounter
    reviewed: dict[str, Any]
    """What the review of the tables adds to the manifest."""


@dataclass(frozen=True)
class _Attempt:
    """One command's work on a locked folder."""

    workspace: Workspace
    origin: Origin
    history: History
    draw_again: bool

    def make(self, workers: int | None, address: str | None) -> Release:
        with self.prepare(workers, address) as ready:
            measured = self._measure(ready)
            with _doubting_work(self.workspace, ready.resumed):
                events = ready.stages.postprocess(measured)
        for line in downward.explain(events):
            _log.warning("%s", line)
        made = {"fallbacks": dict(sorted(events.items())), "versions": manifest.versions()}
        with _doubting_work(self.workspace, ready.resumed):
            release = ready.stages.finish(measured | made, worker_count(workers))
        self.workspace.close()
        return release

    def confirm(self, workers: int) -> Release:
        """The release that the folder holds already, if this command would have made it."""
        workspace = self.workspace
        release = Release.open(workspace.out)
        resuming.refuse_other_release(release, self.origin)
        if workspace.begun:  # The run was stopped in its last moments.
            for temporary in workspace.out.glob(f".{manifest.NAME}.*"):
                temporary.unlink()
        check_release(release, workers)
        workspace.close()
        if isinstance(self.origin, FromInput):
            resuming.refuse_other_input(release, self.origin.design.pipeline, self.history, workspace)
        _log.warning("%s already holds this pipeline's release, so nothing was drawn.", workspace.out)
        return release

    @contextmanager
    def prepare(self, workers: int | None, address: str | None) -> Iterator[_Ready]:
        """Refuse all that can be refused. The scheduler stays open in the block."""
        workspace, origin, design = self.workspace, self.origin, self.origin.design
        earlier = resumed(workspace, design)
        if not (earlier or origin.reads_public):
            refuse_open(workspace.folder, "Choose an --out on another one")
        run_id = earlier.run_id if earlier else workspace.new_run()
        origin.check_ledger(run_id, workspace.out)
        with progress("Reading the geography"):
            batched = origin.batched()
        costs = estimate_costs(design, batched)
        if not earlier:
            check_disk(workspace.folder, costs.disk_bytes)
        version = earlier.format_version if earlier else _format_version(origin)
        public = json.dumps(manifest.public_pipeline(design.pipeline))
        job = Job(workspace.out, workspace.folder / run_id, public, version)
        processes = processes_for(costs, workers)
        with open_scheduler(processes, address, job.workspace, public=origin.reads_public) as scheduler:
            scheduler.warm_up(Job.load, job)
            counter = InputCounter(design.pipeline, batched.geography)
            journal = self._read(job, batched, earlier, counter)
            if (claim := self._claim(journal, counter)) and not self._may_repeat(journal):
                self.history.refuse_repeat(claim)
            if journal.batches != list(map(list, batched.starts)):
                batched = BatchedGeography(batched.geography, journal.batches, design.columns)
            stages = Stages(job, batched, scheduler)
            with progress("Preparing the batches"):
                stage_geography(job, batched)
                stages.prepare()
            origin.stage_facts(stages)
            with progress("Reviewing the tables"):
                reviewed = review_tables(origin, batched.geography, new=not earlier)
            stages.bound()
            yield _Ready(stages, journal, bool(earlier), counter, reviewed)

    def _read(
        self, job: Job, batched: BatchedGeography, earlier: Journal | None, counter: InputCounter
    ) -> Journal:
        """Read the input, which a resumed run must find unchanged. A new journal is not written yet."""
        run_id, pipeline, versions = job.workspace.name, json.loads(job.pipeline), manifest.versions()
        fingerprints = self.origin.read(job, batched, run_id, counter)
        starts = list(map(list, batched.starts))
        journal = earlier or Journal(
            job.format_version, run_id, str(job.out), pipeline, starts, fingerprints, versions
        )
        resuming.refuse_other_sources(self.workspace, journal, fingerprints)
        # The manifest names one pipeline and one set of versions for all tables.
        self.workspace.keep_work_of(journal, [pipeline, versions])
        return journal

    def _measure(self, ready: _Ready) -> manifest.Manifest:
        """Charge and draw. Returns the manifest of all but the tables."""
        workspace, origin, journal = self.workspace, self.origin, ready.journal
        draw = self._commit(ready)
        head = {
            "format_version": journal.format_version,
            "private": origin.private,
            "privacy": origin.statement,
            **declare(origin.design.pipeline, origin.design.budget),
            **ready.reviewed,
            **origin.provenance,
            "batches": journal.batches,
        }
        facts = ready.stages.commit_facts()
        workspace.record_head(journal, head | {"files": facts})  # So the last draw leaves no need of input.
        drawn = {part.relative_to(workspace.out).as_posix(): digest for part, digest in draw().items()}
        workspace.remove_truth()
        measured = head | {"files": facts | drawn}
        if isinstance(origin, FromInput):
            self.history.record_input(figures_of(measured), ready.counter.fingerprint)
        return measured

    def _commit(self, ready: _Ready) -> Callable[[], dict[Path, str]]:
        """Begin the journal, charge the ledger and record the draw. Returns the stage that draws.

        The journal comes first, so that a crash after it cannot be charged twice. The history comes last, so
        that it holds no run that the ledger refused; it refuses none that a ledger has charged.
        """
        workspace, origin, journal, out = self.workspace, self.origin, ready.journal, self.workspace.out
        if out.exists() and not origin.private:
            out.chmod(0o700)
        if not ready.resumed:
            workspace.begin(journal)
        try:
            measure = origin.charge(ready.stages, journal.run_id)
            if claim := self._claim(journal, ready.counter):
                self.history.record(claim, self._may_repeat(journal))
        except UserError:
            if not ready.resumed:
                workspace.abandon()
            raise
        out.mkdir(mode=0o777 if origin.private else 0o700, exist_ok=True)
        return measure

    def _claim(self, journal: Journal, counter: InputCounter) -> Claim | None:
        """None for a run that spends nothing: a trial, or one on public input, reports or measurements."""
        origin = self.origin
        if not isinstance(origin, FromInput) or not origin.private or origin.reads_public or origin.reports:
            return None
        run = Run(journal.run_id.encode(), self.workspace.out)
        return Claim(counter.fingerprint, _questions(origin), run.id, run.out)

    def _may_repeat(self, journal: Journal) -> bool:
        design = self.origin.design
        return bool(
            self.draw_again or design.pipeline.privacy.ledger or goes_on(self.workspace, journal, design)
        )


@contextmanager
def _open_run(
    pipeline: Pipeline, out: Path, seed: int | None, measurements: PathName | None, draw_again: bool
) -> Iterator[_Attempt]:
    pipeline = with_known_queries(pipeline, out, measurements)
    design = Design.of(with_known_join(pipeline, out, measurements))
    if measurements is not None and seed is not None:
        raise UserError("a seed cannot go with another release's measurements, which are drawn already")
    resuming.refuse_nested(out, design.pipeline)
    history = History.find(out, _REMEDY)
    with open_workspace(out) as workspace:
        origin: Origin
        if measurements is None:
            origin = FromUnfinished.find(design, workspace) or FromInput.of(design, seed)
        else:
            origin = FromRelease.of(design, _finished_release(measurements))
            resuming.refuse_other_input(origin.measurements, design.pipeline, history, workspace)
        yield _Attempt(workspace, origin, history, draw_again)


def _finished_release(folder: PathName) -> Release:
    source = Workspace(Path(folder).resolve())
    if source.begun and not source.finished:
        raise UserError(
            f"{folder} is not a finished release. If all is measured, finish it with the settings that you "
            f"want, at no cost in budget: give --out {folder}, and no --measurements"
        )
    return Release.open(folder)


def _format_version(origin: Origin) -> int:
    return origin.measurements.format_version if isinstance(origin, FromRelease) else manifest.FORMAT_VERSION


def _questions(origin: FromInput) -> list[object]:
    """What makes two pipelines the same: their terms of privacy, and either their queries or their tables.

    Either will do, as default queries may follow a setting of `postprocess`, and tables may be edited freely
    beside declared queries. Titles, labels, the names of queries and the order of anything do not count.
    """
    pipeline = origin.design.pipeline
    terms = {
        "rho": str(origin.design.budget.rho),
        "neighbours": pipeline.privacy.neighbours,
        "levels with invariants": [bool(pipeline.invariants.get(level)) for level in pipeline.levels],
        "medians": sorted(each.name for each in pipeline.medians or ()),
        "sources": sorted({figures_of(release.manifest) for release in origin.earlier}),
    }
    queries = [json.dumps(sorted(axes)) for axes in pipeline.queries.values()]
    tables = [json.dumps([sorted(each.by), each.where], sort_keys=True) for each in pipeline.tables.values()]
    asked = {"queries": sorted(set(queries)), "tables": sorted(set(tables))}
    return [terms | {kind: each} for kind, each in asked.items() if each]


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
