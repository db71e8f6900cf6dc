"""One product's part in a run, whose measurements come from the input or from another release.

`prepare` refuses all that can be refused. It spends nothing and leaves nothing, and `check` stops there. Then
come `charge`, `measure`, `tie`, `make_tables` and `finish`. A resumed run takes every stage again, and each
passes over what it finds done.
"""

import hashlib
import json
import logging
import secrets
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq

from topdown.common.errors import CheckError, UserError
from topdown.common.schedule import Scheduler, progress
from topdown.common.terminal import printable
from topdown.engine import resuming
from topdown.engine.counting import InputCounter
from topdown.engine.history import Claim, History, questions_of
from topdown.engine.measuring import add_up, draw_all, partitions, store_with_fingerprint
from topdown.engine.populated import with_populated
from topdown.engine.stages import Stages, stage_geography
from topdown.engine.storage import Job
from topdown.engine.workspace import Journal, Workspace, refuse_open
from topdown.geography.batches import BatchedGeography
from topdown.geography.tree import Geography
from topdown.inputs.geography import read_geography
from topdown.pipeline.design import Design
from topdown.pipeline.determined import Determined, refuse_unfit_statistics, table_warnings
from topdown.pipeline.model import Pipeline
from topdown.pipeline.products import PLAIN, giving_way
from topdown.postprocess import downward
from topdown.privacy.curator import Curator
from topdown.privacy.statement import Statement
from topdown.privacy.store import Run
from topdown.release import determination, manifest
from topdown.release.checks import check_release
from topdown.release.guarantee import sources_of, statement_for, statement_of, worded
from topdown.release.products import Promised, check_fit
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


class Attempt(ABC):
    """One command's work on a product's locked folder. `products` are the earlier ones, by their folders."""

    # Each kind of attempt knows these from the start.
    private: bool
    reads_public: bool
    """Whether all that the run's tasks read is public."""
    statement: Statement
    provenance: manifest.Manifest
    format_version = manifest.FORMAT_VERSION
    # `prepare` makes these.
    journal: Journal
    stages: Stages
    head: manifest.Manifest
    """The manifest so far. Each later stage adds to it."""

    def __init__(self, workspace: Workspace, design: Design, products: Mapping[Path, Release]) -> None:
        self.workspace = workspace
        self.design = design
        self.name = workspace.out.name if workspace.product else PLAIN
        self.waits = any(each.release in products for each in design.rules.borrowed)
        """Whether it borrows from an earlier product, and so can do that only after the draw."""

    @cached_property
    def outcome(self) -> Release:
        """Its release, if that is finished, and otherwise what later products may know of it."""
        if self.workspace.finished:
            return Release.open(self.workspace.out)
        return Promised.of(self.workspace.out, self.design, self.statement, self.private)

    @cached_property
    def resumed(self) -> Journal | None:
        return resuming.resumed(self.workspace, self.design)

    @cached_property
    def run(self) -> Run:
        workspace = self.workspace
        if not (self.resumed or self.reads_public):
            refuse_open(workspace.folder, "Choose an --out on another one")
        run_id = self.resumed.run_id if self.resumed else workspace.new_run()
        return run_of(self.design, run_id, workspace.out, self.private, workspace.product)

    @cached_property
    def batched(self) -> BatchedGeography:
        with progress("Reading the geography"):
            return self._batched()

    @abstractmethod
    def _batched(self) -> BatchedGeography: ...

    @abstractmethod
    def _read(self) -> dict[str, str]:
        """Read the sources, and return the fingerprints of all that a resumed run must find unchanged."""

    @abstractmethod
    def _stage(self, job: Job, scheduler: Scheduler, whole: Run) -> determination.TiedParts:
        """Make the `stages` and stage the exact facts. Returns what the sources of ties determine."""

    @abstractmethod
    def records(self) -> Sequence[int] | None:
        """Those in each batch of smallest areas, if they are known."""

    @abstractmethod
    def charge(self, bill: Bill) -> Draws:
        """Pay for the draws."""

    def confirm(self, workers: int) -> Release:
        """The release that the folder holds already, if this command would have made it."""
        # Ties to other products are checked with them.
        sources = ["measurements_from"] if self.waits else ["measurements_from", "ties"]
        expected = {key: self.provenance.get(key) for key in sources}
        resuming.refuse_other_release(self.outcome, self.design.pipeline, self.private, expected)
        if self.workspace.begun:  # The run was stopped in its last moments.
            for temporary in self.workspace.out.glob(f".{manifest.NAME}.*"):
                temporary.unlink()
        check_release(self.outcome, workers)
        self.workspace.close()
        return self.outcome

    def prepare(self, scheduler: Scheduler, whole: Run) -> None:
        """Refuse all that can be refused, the cheapest first. `whole` is the run of all the products."""
        design, run, versions = self.design, self.run, manifest.versions()
        public = manifest.public_pipeline(design.pipeline)
        job = Job(run.out, run.folder, json.dumps(public), (self.resumed or self).format_version)
        scheduler.warm_up(Job.load, job)
        fingerprints, starts = self._read(), list(map(list, self.batched.starts))
        self.journal = self.resumed or Journal(
            job.format_version, run.folder.name, str(run.out), public, starts, fingerprints, versions
        )
        resuming.refuse_other_sources(self.workspace, self.journal, fingerprints)
        # The manifest names one pipeline and one set of versions for all tables.
        self.workspace.keep_work_of(self.journal, [public, versions])
        if self.journal.batches != starts:  # Another version laid them out.
            self.batched = BatchedGeography(self.batched.geography, self.journal.batches, design.columns)
        parts = self._stage(job, scheduler, whole)
        with progress("Reviewing the tables"):
            self._review(determination.with_ties(design, self.batched.geography, parts))
        if not self.waits:
            self.stages.bound()
        elif not self.resumed:
            self._bound_own_rules()
        self.outcome.manifest |= determination.manifest_entries(parts)
        self.outcome.geography = self.batched.geography
        self.head = {
            "format_version": job.format_version,
            "private": self.private,
            "privacy": self.statement,
            **declare(design.pipeline, design.budget),
            **determination.manifest_entries(parts),
            **self.provenance,
            "batches": self.journal.batches,
        }

    def _open_stages(self, job: Job, scheduler: Scheduler) -> None:
        self.stages = Stages(job, self.batched, scheduler, self.waits)
        with progress("Preparing the batches"):
            stage_geography(job, self.batched)
            self.stages.prepare()

    def _review(self, determined: Determined) -> None:
        for warning in table_warnings(determined):
            _log.warning("%s.", printable(warning))

    def _stages_for(self, pipeline: Pipeline) -> Stages:
        """With some of the rules that borrow left out, and nothing more to wait for."""
        job = replace(self.stages.job, pipeline=json.dumps(manifest.public_pipeline(pipeline)))
        return replace(self.stages, job=job, waits=False)

    def _bound_own_rules(self) -> None:
        """Refuse rules that conflict whatever is borrowed. Those never give way after the draw."""
        *_, alone = giving_way(self.design.pipeline)
        try:
            Design.of(alone)
        except UserError:  # It rests on what it borrows, and so cannot be tried alone.
            return
        self._stages_for(alone).bound()

    def measure(self, draws: Draws) -> None:
        """Draw, and delete the true counts."""
        out = self.workspace.out
        out.mkdir(mode=0o777 if self.private else 0o700, exist_ok=True)
        self.head["files"] = self.stages.commit_facts()
        self.workspace.record_head(self.journal, self.head)  # So the last draw leaves no need of the input.
        for part, digest in draws().items():
            self.head["files"][part.relative_to(out).as_posix()] = digest
        self.workspace.remove_truth()

    def tie(self, products: Mapping[Path, Release]) -> None:
        """Borrow from the earlier products, now that they are made.

        The noise is drawn, so nothing may refuse. A rule that their noisy counts leave no way to meet gives
        way. The input has shown that the others can be met.
        """
        faults: list[UserError] = []
        for pipeline in giving_way(self.design.pipeline):
            self.stages = self._stages_for(pipeline)
            try:
                design = Design.of(pipeline) if faults else self.design
                sources = sources_of(design, products)
                self.stages.borrow(sources)
                self.stages.bound()
                break
            except UserError as error:
                faults.append(error)
        else:
            raise faults[0]
        if faults:
            _log.warning(_GAVE_WAY, self.name, faults[0])
            self.head["declared_pipeline"] = self.head["pipeline"]
            self.head["pipeline"] = manifest.public_pipeline(pipeline)
            if not sources:
                shutil.rmtree(self.stages.job.staged.folder / "ties")
        ancestors = statement_for(self.design, sources_of(self.design, products))["ancestors"]
        parts = determination.tied_parts(design, self.batched.geography, sources)
        self.head.pop("tied_parts", None)
        self.head |= determination.manifest_entries(parts)
        self.head["ties"] = _tie_entries(design, sources, products)
        self.head["privacy"] = worded(design.budget, ancestors, self.statement["ledger_charged"])

    def make_tables(self) -> None:
        with self._doubting_work():
            events = self.stages.postprocess(self.head)
        for line in downward.explain(events):
            _log.warning("%s", line)
        self.head |= {"fallbacks": dict(sorted(events.items())), "versions": manifest.versions()}

    def finish(self, workers: int) -> Release:
        """Verify the release, write its manifest and forget the run. This needs no scheduler."""
        with self._doubting_work():
            release = self.stages.finish(self.head, workers)
        self.workspace.close()
        return release

    @contextmanager
    def _doubting_work(self) -> Iterator[None]:
        """Results of post-processing are not flushed to disk, so a power cut may have damaged those kept."""
        try:
            yield
        except (CheckError, ValueError) as error:
            if not self.resumed:
                raise
            self.workspace.forget_work()
            raise CheckError(
                f"{error}\nThe tables kept from before may be damaged, and are now discarded. The "
                "measurements are kept: run the same command again"
            ) from error


class DrawOptions(NamedTuple):
    """What the command says of the draws of all its products."""

    seed: int | None
    draw_again: bool
    history: History
    whole_rho: Fraction


class FromInput(Attempt):
    """Noise is drawn on the input, and the budget is spent."""

    counter: InputCounter
    _claim: Claim | None = None
    """What the history must allow. None for a trial, public input or reports, which spend nothing."""

    def __init__(
        self,
        workspace: Workspace,
        design: Design,
        products: Mapping[Path, Release],
        options: DrawOptions,
        geography: Geography | None,
    ) -> None:
        """The `geography` is given if it has been read already."""
        super().__init__(workspace, design, products)
        source = design.pipeline.input
        self.options = options
        self._geography = geography
        self._reports = bool(source and source.reports)
        self._seed = _seed_of(self.name, options.seed)
        if self._reports and self._seed is not None:
            raise UserError("a seed cannot go with input.reports, which are randomised already")
        self._sources = sources_of(design, products)
        self._outside = [each for each in self._sources if each.folder not in products]
        self.private = self._seed is None and all(each.private for each in self._sources)
        self.reads_public = bool(source and source.public)
        self.statement = statement_for(design, self._sources)
        self.provenance = {"ties": _tie_entries(design, self._sources, {}), resuming.RECORDED: True}

    @cached_property
    def _confidential(self) -> Path:
        """Each attempt has a folder of its own, as a task of a killed one may still be running."""
        return self.run.folder / f"confidential-{secrets.token_hex(4)}"

    def _curator(self) -> Curator:
        return Curator.open(self._confidential, self.design.budget, partitions(self.batched))

    def _batched(self) -> BatchedGeography:
        geography = self._geography or read_geography(self.design.pipeline)
        refuse_unfit_statistics(self.design, geography)
        return self.design.batched(geography)

    def _read(self) -> dict[str, str]:
        pipeline, geography, salt = self.design.pipeline, self.batched.geography, self.run.folder.name
        folder, terms = self._confidential, pipeline.privacy.ledger_terms
        self.counter = InputCounter(pipeline, geography)
        with closing(resuming.read_counting(pipeline, geography, folder, self.counter)) as chunks:
            fingerprint = store_with_fingerprint(folder, self.design.budget, chunks, salt, self._reports)
        return {
            "geography": resuming.hash_table(geography.table),
            "input": fingerprint,
            "seed": hashlib.sha256(f"{salt} {self._seed}".encode()).hexdigest(),
            "earlier release": " ".join(release.identity for release in self._outside),
            "ledger": str(terms.path.resolve()) if terms else "",
        }

    def _stage(self, job: Job, scheduler: Scheduler, whole: Run) -> determination.TiedParts:
        design, pipeline, geography = self.design, self.design.pipeline, self.batched.geography
        if self.private and not (self.reads_public or self._reports):
            # A product is known by the whole's budget too, as its share moves when another product is edited.
            budgets = {design.budget.rho, self.options.whole_rho}
            asked = questions_of(pipeline, budgets, {figures_of(each.manifest) for each in self._outside})
            self._claim = Claim(self.counter.fingerprint, asked, whole)
            if not self._may_repeat():
                self.options.history.refuse_repeat(self._claim)
        for name in pipeline.populated[-1:]:
            answer = self._curator().populated(name, geography.areas_of(name)[1])
            geography = with_populated(pipeline, geography, answer)
            self.batched = BatchedGeography(geography, self.batched.starts, design.columns)
        self._open_stages(job, scheduler)
        source = pipeline.input and pipeline.input.path
        add_up(self.stages, self._curator(), str(source) if isinstance(source, Path) else "input")
        if self.waits:
            check_fit(design, geography, self._sources)
        else:
            self.stages.borrow(self._sources)
        return determination.tied_parts(design, geography, self._sources)

    def _review(self, determined: Determined) -> None:
        """Only a new draw is refused. Budget that is spent already must still give its release."""
        if not self.resumed:
            refuse_unfit_statistics(self.design, self.batched.geography, determined)
            determination.refuse_wrong_figures(determined, self._sources)
        super()._review(determined)

    def _may_repeat(self) -> bool:
        """Whether the run may draw although the history holds a draw like it."""
        if self.options.draw_again or self.design.pipeline.privacy.ledger:
            return True
        return resuming.goes_on(self.workspace, self.journal, self.design)

    def records(self) -> Sequence[int]:
        return list(np.add.reduceat(self.counter.by_area, self.batched.starts[-1]))

    def charge(self, bill: Bill) -> Draws:
        """The history comes last, so that it holds no run that the ledger refused."""
        bill.pay_arrears()
        measurer = self._curator().charge(bill.terms, self.run, self._seed, bill.parts)
        if self._claim:
            self.options.history.record(self._claim, self._may_repeat())
        return partial(draw_all, self.stages, measurer)

    def measure(self, draws: Draws) -> None:
        super().measure(draws)
        self.options.history.record_input(figures_of(self.head), self.counter.fingerprint)


class FromRelease(Attempt):
    """Measurements are post-processed again. Nothing is drawn, and nothing is spent.

    They are another release's, or else this run's own, which then needs no input and copies nothing.
    """

    def __init__(
        self, workspace: Workspace, design: Design, products: Mapping[Path, Release], source: Release
    ) -> None:
        super().__init__(workspace, design, products)
        self._source = source
        self._is_own = source.folder == workspace.out and not workspace.finished
        self.private = self.reads_public = source.private
        self.format_version = source.format_version
        self.statement = statement_of(source)
        kept = "ties", resuming.RECORDED, "measurements_from"
        self.provenance = {key: value for key, value in source.manifest.items() if key in kept}
        if not self._is_own:
            before = self.statement
            self.statement = worded(source.design.budget, before["ancestors"], before["ledger_charged"])
            self.provenance["measurements_from"] = source.identity

    def _batched(self) -> BatchedGeography:
        return self._source.batched

    def _read(self) -> dict[str, str]:
        if self._is_own and self.resumed:
            _log.warning(
                "There is no input, and none is needed: the run is finished from its own measurements."
            )
            return self.resumed.fingerprints
        return {"source of measurements": self._source.identity}

    def _stage(self, job: Job, scheduler: Scheduler, whole: Run) -> determination.TiedParts:
        self._open_stages(job, scheduler)
        self.stages.adopt_facts(self._source)
        return determination.stored_parts(self._source)

    def records(self) -> Sequence[int] | None:
        with suppress(CheckError):  # The source's tables are not needed, and may not be there.
            parts = (self._source.part("counts", batch) for batch in self.batched.batches[-1])
            return [pq.ParquetFile(part).read(["count"])["count"].to_numpy().sum() for part in parts]
        return None

    def charge(self, bill: Bill) -> Draws:
        return partial(self.stages.adopt_draws, self._source, self.run)


def _seed_of(product: str, seed: int | None) -> int | None:
    """With one seed, queries of one name would get the same noise in two products."""
    if seed is None or product == PLAIN:
        return seed
    return int.from_bytes(hashlib.sha256(f"{seed} {product}".encode()).digest()[:7])


def _tie_entries(
    design: Design, sources: Sequence[Release], products: Mapping[Path, Release]
) -> list[manifest.Manifest]:
    """The manifest's `ties`."""
    return [
        {"name": tie.name, "manifest_sha256": source.identity, "privacy": source.manifest["privacy"]["exact"]}
        | ({"product": tie.release.name} if tie.release in products else {})
        for tie, source in zip(design.rules.borrowed, sources, strict=True)
    ]
