"""`topdown run` and `topdown check`. A run has two halves, and `check` is the first alone.

`Attempt.prepare`   reads the input and refuses all that can be refused. It spends nothing and leaves nothing
`PreparedRun`       charges, draws, makes the tables, verifies them and writes the manifest

A resumed run takes both halves again, and each stage passes over what it finds done.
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
from topdown.engine.history import History
from topdown.engine.origins import FromInput, FromRelease, Origin
from topdown.engine.stages import Stages, stage_geography
from topdown.engine.storage import Job
from topdown.engine.workspace import Journal, Workspace, open_workspace, refuse_open
from topdown.geography.batches import BatchedGeography
from topdown.pipeline.design import Design
from topdown.pipeline.model import PathName, Pipeline, PipelineSource, load_pipeline
from topdown.postprocess import downward
from topdown.privacy.store import Run
from topdown.release import manifest
from topdown.release.ancestry import run_of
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
    with open_attempt(loaded, folder, seed, measurements, draw_again) as attempt:
        if attempt.workspace.finished:
            release = attempt.confirm(threads)
        else:
            with attempt.prepare(workers, scheduler) as prepared:
                made = prepared.make_tables(prepared.measure())
            release = prepared.finish(made, threads)  # The workers have gone, and freed their memory.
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
        open_attempt(loaded, Path(temporary).resolve() / "release", seed, None, draw_again) as attempt,
        attempt.prepare(workers, None) as prepared,
    ):
        return prepared.counter.counted()


@contextmanager
def open_attempt(
    pipeline: Pipeline, out: Path, seed: int | None, measurements: PathName | None, draw_again: bool
) -> Iterator["Attempt"]:
    """Lock the folder `out`, and settle where the measurements will come from."""
    design = Design.of(resuming.as_measured_before(pipeline, out, measurements))
    if measurements is not None and seed is not None:
        raise UserError("a seed cannot go with another release's measurements, which are drawn already")
    resuming.refuse_nested(out, design.pipeline)
    history = History.find(out, _REMEDY)
    with open_workspace(out) as workspace:
        origin: Origin
        if measurements is None:
            origin = resuming.FromUnfinished.find(design, workspace) or FromInput.of(design, seed)
        else:
            origin = FromRelease.of(design, resuming.finished_release(measurements))
            resuming.refuse_other_input(origin.measurements, design.pipeline, history, workspace)
        yield Attempt(workspace, origin, history, draw_again)


@dataclass(frozen=True)
class Attempt:
    """One command's work on a locked folder, up to the charge."""

    workspace: Workspace
    origin: Origin
    history: History
    draw_again: bool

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
    def prepare(self, workers: int | None, address: str | None) -> Iterator["PreparedRun"]:
        """Refuse all that can be refused, the cheapest first. The scheduler stays open in the block."""
        workspace, origin, design = self.workspace, self.origin, self.origin.design
        earlier = resuming.resumed(workspace, design)
        if not (earlier or origin.reads_public):
            refuse_open(workspace.folder, "Choose an --out on another one")
        run = run_of(
            design, earlier.run_id if earlier else workspace.new_run(), workspace.out, origin.private
        )
        origin.check_ledger(run)
        with progress("Reading the geography"):
            batched = origin.batched()
        costs = estimate_costs(design, batched)
        if not earlier:
            check_disk(workspace.folder, costs.disk_bytes)
        public = json.dumps(manifest.public_pipeline(design.pipeline))
        job = Job(run.out, run.folder, public, (earlier or origin).format_version)
        processes = processes_for(costs, workers)
        with open_scheduler(processes, address, job.workspace, public=origin.reads_public) as scheduler:
            scheduler.warm_up(Job.load, job)
            counter = InputCounter(design.pipeline, batched.geography)
            journal = self._read(job, batched, earlier, counter)
            claim = origin.claim(run, counter.fingerprint)
            if claim and not self.may_repeat(journal):
                self.history.refuse_repeat(claim)
            if journal.batches != list(map(list, batched.starts)):
                batched = BatchedGeography(batched.geography, journal.batches, design.columns)
            batched = origin.populated(job, batched)
            stages = Stages(job, batched, scheduler)
            with progress("Preparing the batches"):
                stage_geography(job, batched)
                stages.prepare()
            origin.stage_facts(stages)
            with progress("Reviewing the tables"):
                reviewed = origin.review(batched.geography, resumed=bool(earlier))
            stages.bound()
            head = {
                "format_version": journal.format_version,
                "private": origin.private,
                "privacy": origin.statement,
                **declare(design.pipeline, design.budget),
                **reviewed,
                **origin.provenance,
                "batches": journal.batches,
            }
            yield PreparedRun(self, run, journal, stages, counter, head, resumed=bool(earlier))

    def may_repeat(self, journal: Journal) -> bool:
        """Whether the run may draw although the history holds a draw like it."""
        design = self.origin.design
        if self.draw_again or design.pipeline.privacy.ledger:
            return True
        return resuming.goes_on(self.workspace, journal, design)

    def _read(
        self, job: Job, batched: BatchedGeography, earlier: Journal | None, counter: InputCounter
    ) -> Journal:
        """Read the input, which a resumed run must find unchanged. A new journal is not written yet."""
        pipeline, versions = json.loads(job.pipeline), manifest.versions()
        fingerprints = self.origin.read(job, batched, counter)
        starts = list(map(list, batched.starts))
        journal = earlier or Journal(
            job.format_version, job.workspace.name, str(job.out), pipeline, starts, fingerprints, versions
        )
        resuming.refuse_other_sources(self.workspace, journal, fingerprints)
        # The manifest names one pipeline and one set of versions for all tables.
        self.workspace.keep_work_of(journal, [pipeline, versions])
        return journal


@dataclass(frozen=True)
class PreparedRun:
    """A run that nothing has refused. Its methods come in order, and each adds to the manifest."""

    attempt: Attempt
    run: Run
    journal: Journal
    stages: Stages
    counter: InputCounter
    head: manifest.Manifest
    """The manifest, but for its files and what post-processing adds."""
    resumed: bool

    def measure(self) -> manifest.Manifest:
        """Charge, draw, and delete the true counts."""
        workspace, origin = self.attempt.workspace, self.attempt.origin
        draw = self._charge()
        facts = self.stages.commit_facts()
        # So the last draw leaves no need of the input.
        workspace.record_head(self.journal, self.head | {"files": facts})
        drawn = {part.relative_to(workspace.out).as_posix(): digest for part, digest in draw().items()}
        workspace.remove_truth()
        measured = self.head | {"files": facts | drawn}
        if isinstance(origin, FromInput):
            self.attempt.history.record_input(figures_of(measured), self.counter.fingerprint)
        return measured

    def make_tables(self, measured: manifest.Manifest) -> manifest.Manifest:
        with self._doubting_work():
            events = self.stages.postprocess(measured)
        for line in downward.explain(events):
            _log.warning("%s", line)
        return measured | {"fallbacks": dict(sorted(events.items())), "versions": manifest.versions()}

    def finish(self, made: manifest.Manifest, workers: int) -> Release:
        """Verify the release, write its manifest and forget the run. This needs no scheduler."""
        with self._doubting_work():
            release = self.stages.finish(made, workers)
        self.attempt.workspace.close()
        return release

    def _charge(self) -> Callable[[], dict[Path, str]]:
        """Begin the journal, charge the ledger and record the draw. Returns the stage that draws.

        The journal comes first, so that a crash after it cannot be charged twice. The history comes last, so
        that it holds no run that the ledger refused; it refuses none that a ledger has charged.
        """
        attempt, out = self.attempt, self.run.out
        if out.exists() and not attempt.origin.private:
            out.chmod(0o700)
        if not self.resumed:
            attempt.workspace.begin(self.journal)
        try:
            draw = attempt.origin.charge(self.stages, self.run)
            if claim := attempt.origin.claim(self.run, self.counter.fingerprint):
                attempt.history.record(claim, attempt.may_repeat(self.journal))
        except UserError:
            if not self.resumed:
                attempt.workspace.abandon()
            raise
        out.mkdir(mode=0o777 if attempt.origin.private else 0o700, exist_ok=True)
        return draw

    @contextmanager
    def _doubting_work(self) -> Iterator[None]:
        """Results of post-processing are not flushed to disk, so a power cut may have damaged those kept."""
        try:
            yield
        except (CheckError, ValueError) as error:
            if not self.resumed:
                raise
            self.attempt.workspace.forget_work()
            raise CheckError(
                f"{error}\nThe tables kept from before may be damaged, and are now discarded. The "
                "measurements are kept: run the same command again"
            ) from error
