"""One product's part in a run. It has two halves, and `check` is the first alone.

`Attempt.prepare`   reads the input and refuses all that can be refused. It spends nothing and leaves nothing
`PreparedRun`       charges, draws, makes the tables, verifies them and writes the manifest

A resumed run takes both halves again, and each stage passes over what it finds done.
"""

import json
import logging
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from pathlib import Path

from topdown.common.errors import CheckError, UserError
from topdown.common.schedule import Scheduler, progress
from topdown.engine import resuming
from topdown.engine.counting import InputCounter
from topdown.engine.history import History
from topdown.engine.origins import FromInput, Origin, tie_entries
from topdown.engine.stages import Stages, stage_geography
from topdown.engine.storage import Job
from topdown.engine.workspace import Journal, Workspace, refuse_open
from topdown.geography.batches import BatchedGeography
from topdown.pipeline.design import Design
from topdown.pipeline.products import PLAIN, giving_way
from topdown.postprocess import downward
from topdown.privacy.store import Run
from topdown.release import manifest
from topdown.release.checks import check_release
from topdown.release.determination import manifest_entries, tied_parts
from topdown.release.guarantee import sources_of, statement_for, worded
from topdown.release.manifest import Manifest
from topdown.release.products import Promised
from topdown.release.reader import Release
from topdown.release.spending import Bill, run_of
from topdown.release.statistics import declare, figures_of

Draws = Callable[[], dict[Path, str]]
"""The stage that commits a product's draws, and gives their hashes."""
_GAVE_WAY = (
    "Product %s: with the noisy counts that it borrows, %s. So it is made without a tie or a borrowed bound, "
    "and may disagree with the earlier products. Its methods note lists the rules that it obeys."
)
_log = logging.getLogger("topdown")


@dataclass(frozen=True, eq=False)
class Attempt:
    """One command's work on a product's locked folder, up to the charge."""

    workspace: Workspace
    origin: Origin
    history: History
    draw_again: bool
    whole_rho: Fraction
    """The budget of all the products."""
    waits: bool
    """Whether it borrows from an earlier product, and so can do that only after the draw."""

    @property
    def name(self) -> str:
        return self.workspace.out.name if self.workspace.product else PLAIN

    @cached_property
    def outcome(self) -> Release:
        """Its release, if that is finished, and otherwise what later products may know of it."""
        origin, out = self.origin, self.workspace.out
        if self.workspace.finished:
            return Release.open(out)
        return Promised.of(out, origin.design, origin.statement, origin.private)

    @cached_property
    def earlier(self) -> Journal | None:
        """The journal of the run that is resumed, if one is."""
        return resuming.resumed(self.workspace, self.origin.design)

    @cached_property
    def run(self) -> Run:
        workspace, origin = self.workspace, self.origin
        if not (self.earlier or origin.reads_public):
            refuse_open(workspace.folder, "Choose an --out on another one")
        run_id = self.earlier.run_id if self.earlier else workspace.new_run()
        return run_of(origin.design, run_id, workspace.out, origin.private, workspace.product)

    @cached_property
    def batched(self) -> BatchedGeography:
        with progress("Reading the geography"):
            return self.origin.batched()

    def confirm(self, workers: int, compare_input: bool) -> Release:
        """The release that the folder holds already, if this command would have made it."""
        workspace = self.workspace
        release = self.outcome
        resuming.refuse_other_release(release, self.origin, self.waits)
        if workspace.begun:  # The run was stopped in its last moments.
            for temporary in workspace.out.glob(f".{manifest.NAME}.*"):
                temporary.unlink()
        check_release(release, workers)
        workspace.close()
        if compare_input and isinstance(self.origin, FromInput):
            resuming.refuse_other_input(release, self.origin.design.pipeline, self.history, workspace)
        _log.warning("%s already holds this pipeline's release, so nothing was drawn.", workspace.out)
        return release

    def prepare(self, scheduler: Scheduler, whole: Run) -> "PreparedRun":
        """Refuse all that can be refused, the cheapest first. `whole` is the run of all the products."""
        origin, design, earlier, batched = self.origin, self.origin.design, self.earlier, self.batched
        public = json.dumps(manifest.public_pipeline(design.pipeline))
        job = Job(self.run.out, self.run.folder, public, (earlier or origin).format_version)
        scheduler.warm_up(Job.load, job)
        counter = InputCounter(design.pipeline, batched.geography)
        journal = self._read(job, batched, earlier, counter)
        claim = origin.claim(whole, counter.fingerprint, self.whole_rho)
        if claim and not self.may_repeat(journal):
            self.history.refuse_repeat(claim)
        if journal.batches != list(map(list, batched.starts)):
            batched = BatchedGeography(batched.geography, journal.batches, design.columns)
        batched = origin.populated(job, batched)
        stages = Stages(job, batched, scheduler, self.waits)
        with progress("Preparing the batches"):
            stage_geography(job, batched)
            stages.prepare()
        origin.stage_facts(stages)
        with progress("Reviewing the tables"):
            reviewed = origin.review(batched.geography, resumed=bool(earlier))
        if not self.waits:
            stages.bound()
        elif not earlier:
            self._bound_own_rules(stages)
        self.outcome.manifest |= reviewed
        self.outcome.geography = batched.geography
        head = {
            "format_version": journal.format_version,
            "private": origin.private,
            "privacy": origin.statement,
            **declare(design.pipeline, design.budget),
            **reviewed,
            **origin.provenance,
            "batches": journal.batches,
        }
        return PreparedRun(self, journal, stages, counter, head)

    def _bound_own_rules(self, stages: Stages) -> None:
        """Refuse rules that conflict whatever is borrowed. Those never give way after the draw."""
        *_, alone = giving_way(self.origin.design.pipeline)
        try:
            Design.of(alone)
        except UserError:  # It rests on what it borrows, and so cannot be tried alone.
            return
        job = replace(stages.job, pipeline=json.dumps(manifest.public_pipeline(alone)))
        replace(stages, job=job, waits=False).bound()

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


@dataclass(eq=False)
class PreparedRun:
    """A run that nothing has refused. Its methods come in order, and each adds to the `manifest`."""

    attempt: Attempt
    journal: Journal
    stages: Stages
    counter: InputCounter
    manifest: Manifest

    def begin(self) -> None:
        """Write the journal. It comes before the charge, so that a crash cannot be charged twice."""
        attempt = self.attempt
        if attempt.workspace.out.exists() and not attempt.origin.private:
            attempt.workspace.out.chmod(0o700)
        if not attempt.earlier:
            attempt.workspace.begin(self.journal)

    def charge(self, bill: Bill, whole: Run) -> Draws:
        """Charge the ledger and record the draw.

        The history comes last, so that it holds no run that the ledger refused; it refuses none that a ledger
        has charged.
        """
        attempt = self.attempt
        draws = attempt.origin.charge(self.stages, attempt.run, bill)
        if claim := attempt.origin.claim(whole, self.counter.fingerprint, attempt.whole_rho):
            attempt.history.record(claim, attempt.may_repeat(self.journal))
        return draws

    def measure(self, draws: Draws) -> None:
        """Draw, and delete the true counts."""
        workspace, origin = self.attempt.workspace, self.attempt.origin
        workspace.out.mkdir(mode=0o777 if origin.private else 0o700, exist_ok=True)
        self.manifest["files"] = self.stages.commit_facts()
        # So the last draw leaves no need of the input.
        workspace.record_head(self.journal, self.manifest)
        for part, digest in draws().items():
            self.manifest["files"][part.relative_to(workspace.out).as_posix()] = digest
        workspace.remove_truth()
        if isinstance(origin, FromInput):
            self.attempt.history.record_input(figures_of(self.manifest), self.counter.fingerprint)

    def tie(self, products: Mapping[Path, Release]) -> None:
        """Borrow from the earlier products, now that they are made.

        The noise is drawn, so nothing may refuse. A rule that their noisy counts leave no way to meet gives
        way. The input has shown that the others can be met.
        """
        declared, job = self.attempt.origin.design, self.stages.job
        faults: list[UserError] = []
        for pipeline in giving_way(declared.pipeline):
            public = manifest.public_pipeline(pipeline)
            self.stages = replace(self.stages, job=replace(job, pipeline=json.dumps(public)), waits=False)
            try:
                design = Design.of(pipeline) if faults else declared
                sources = sources_of(design, products)
                self.stages.borrow(sources)
                self.stages.bound()
                break
            except UserError as error:
                faults.append(error)
        else:
            raise faults[0]
        if faults:
            _log.warning(_GAVE_WAY, self.attempt.name, faults[0])
            self.manifest |= {"declared_pipeline": self.manifest["pipeline"], "pipeline": public}
            if not sources:
                shutil.rmtree(self.stages.job.staged.folder / "ties")
        ancestors = statement_for(declared, sources_of(declared, products))["ancestors"]
        self.manifest.pop("tied_parts", None)
        self.manifest |= manifest_entries(tied_parts(design, self.stages.batched.geography, sources))
        self.manifest["ties"] = tie_entries(design, sources, products)
        self.manifest["privacy"] = worded(
            design.budget, ancestors, self.manifest["privacy"]["ledger_charged"]
        )

    def make_tables(self) -> None:
        with self._doubting_work():
            events = self.stages.postprocess(self.manifest)
        for line in downward.explain(events):
            _log.warning("%s", line)
        self.manifest |= {"fallbacks": dict(sorted(events.items())), "versions": manifest.versions()}

    def finish(self, workers: int) -> Release:
        """Verify the release, write its manifest and forget the run. This needs no scheduler."""
        with self._doubting_work():
            release = self.stages.finish(self.manifest, workers)
        self.attempt.workspace.close()
        return release

    @contextmanager
    def _doubting_work(self) -> Iterator[None]:
        """Results of post-processing are not flushed to disk, so a power cut may have damaged those kept."""
        try:
            yield
        except (CheckError, ValueError) as error:
            if not self.attempt.earlier:
                raise
            self.attempt.workspace.forget_work()
            raise CheckError(
                f"{error}\nThe tables kept from before may be damaged, and are now discarded. The "
                "measurements are kept: run the same command again"
            ) from error
