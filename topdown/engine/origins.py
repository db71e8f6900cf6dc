"""Where a run's measurements come from: the confidential input, or another release."""

import hashlib
import logging
import secrets
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv

from topdown.common.arrays import Counts
from topdown.common.errors import UserError
from topdown.common.schedule import progress
from topdown.common.terminal import printable
from topdown.engine.counting import InputCounter
from topdown.engine.measuring import add_up, draw_all, partitions, store_with_fingerprint
from topdown.engine.stages import Stages
from topdown.engine.storage import Job
from topdown.engine.sum_fitting import refuse_unfit_sums
from topdown.geography.batches import BatchedGeography
from topdown.geography.tree import Geography
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_input
from topdown.inputs.reports import read_reports
from topdown.pipeline.design import Design
from topdown.pipeline.model import Pipeline
from topdown.pipeline.table_warnings import table_warnings
from topdown.privacy import ledger
from topdown.privacy.curator import Curator
from topdown.privacy.measure import InputRows
from topdown.privacy.statement import Statement
from topdown.release.ancestry import arrears, check_ledger, run_of, statement_for, statement_of
from topdown.release.determination import (
    manifest_entries,
    refuse_wrong_figures,
    stored_parts,
    tied_parts,
    with_ties,
)
from topdown.release.manifest import differences, public_pipeline
from topdown.release.reader import Release
from topdown.release.wording import worded

RECORDED = "input_recorded"
"""The manifest's key that says that its maker's history knows the input. Early releases lack it."""


@dataclass(frozen=True, eq=False)
class FromInput:
    """Noise is drawn on the input, and the budget is spent."""

    design: Design
    seed: int | None
    earlier: list[Release]
    """The release behind each of the design's borrowed counts."""
    statement: Statement
    attempt: str = field(default_factory=lambda: secrets.token_hex(4))

    @staticmethod
    def of(design: Design, seed: int | None) -> "FromInput":
        if design.pipeline.input is None or design.pipeline.input.path is None:
            raise UserError(
                "input.path: this key is required, unless another release's measurements are used"
            )
        if design.pipeline.input.reports and seed is not None:
            raise UserError("a seed cannot go with input.reports, which are randomised already")
        earlier = [Release.open(each.release) for each in design.rules.borrowed]
        return FromInput(design, seed, earlier, statement_for(design, earlier))

    @property
    def private(self) -> bool:
        return self.seed is None and all(release.private for release in self.earlier)

    @property
    def reads_public(self) -> bool:
        """Whether all that the run's tasks read is public."""
        return bool(self.design.pipeline.input and self.design.pipeline.input.public)

    @property
    def reports(self) -> bool:
        """Whether the respondents drew the noise themselves."""
        return bool(self.design.pipeline.input and self.design.pipeline.input.reports)

    @property
    def provenance(self) -> dict[str, Any]:
        ties = zip(self.design.rules.borrowed, self.earlier, strict=True)
        return {
            "ties": [
                {
                    "name": each.name,
                    "manifest_sha256": release.identity,
                    "privacy": release.manifest["privacy"]["exact"],
                }
                for each, release in ties
            ],
            RECORDED: True,
        }

    def batched(self) -> BatchedGeography:
        geography = read_geography(self.design.pipeline)
        refuse_unfit_sums(self.design, geography)
        return self.design.batched(geography)

    def read(self, job: Job, batched: BatchedGeography, run_id: str, counter: InputCounter) -> dict[str, str]:
        """Sort the input into scratch files, and return the fingerprints of all that a resume must keep."""
        pipeline, folder = self.design.pipeline, self._confidential(job)
        with closing(read_counting(pipeline, batched.geography, folder, counter)) as chunks:
            fingerprint = store_with_fingerprint(folder, self.design.budget, chunks, run_id, self.reports)
        terms = pipeline.privacy.ledger_terms
        return {
            "geography": hash_table(batched.geography.table),
            "input": fingerprint,
            "seed": hashlib.sha256(f"{run_id} {self.seed}".encode()).hexdigest(),
            "earlier release": " ".join(release.identity for release in self.earlier),
            "ledger": str(terms.path.resolve()) if terms else "",
        }

    def stage_facts(self, stages: Stages) -> None:
        source = self.design.pipeline.input and self.design.pipeline.input.path
        add_up(stages, self._curator(stages), str(source) if isinstance(source, Path) else "input")
        stages.borrow(self.earlier)

    def check_ledger(self, run_id: str, out: Path) -> None:
        check_ledger(self.design, run_id, out, self.private)

    def charge(self, stages: Stages, run_id: str) -> Callable[[], dict[Path, str]]:
        """Returns the stage that commits the draws, and gives their hashes."""
        run = run_of(self.design, run_id, stages.job.out, self.private)
        terms = self.design.pipeline.privacy.ledger_terms
        if terms:
            for owed in arrears(self.design, run.id):
                ledger.charge(terms, owed)
        measurer = self._curator(stages).charge(terms, run, self.seed)
        return partial(draw_all, stages, measurer)

    def _curator(self, stages: Stages) -> Curator:
        return Curator.open(self._confidential(stages.job), self.design.budget, partitions(stages.batched))

    def _confidential(self, job: Job) -> Path:
        """Each attempt has a folder of its own, as a task of a killed one may still be running."""
        return job.workspace / f"confidential-{self.attempt}"


@dataclass(frozen=True, eq=False)
class FromRelease:
    """Another release's measurements are post-processed again. Nothing is drawn, and nothing is spent."""

    design: Design
    measurements: Release
    statement: Statement

    @staticmethod
    def of(design: Design, other: Release) -> "FromRelease":
        changed = differences(*(_measured_part(each) for each in (design.pipeline, other.pipeline)))
        if changed:
            raise UserError(
                f"{other.folder} was measured with other {', '.join(changed)}; to use its measurements, only "
                "postprocess, if_any rules, labels, tables and targets may differ. In a pipeline with no "
                "queries, the tables decide what is measured, so give new ones to export --tables instead"
            )
        before = statement_of(other)
        return FromRelease(
            design, other, worded(other.design.budget, before["ancestors"], before["ledger_charged"])
        )

    @property
    def private(self) -> bool:
        return self.measurements.private

    @property
    def reads_public(self) -> bool:
        return self.private

    @property
    def provenance(self) -> dict[str, Any]:
        kept = {key: value for key, value in self.measurements.manifest.items() if key in ("ties", RECORDED)}
        return kept | {"measurements_from": self.measurements.identity}

    def batched(self) -> BatchedGeography:
        return self.measurements.batched

    def read(self, job: Job, batched: BatchedGeography, run_id: str, counter: InputCounter) -> dict[str, str]:
        return {"source of measurements": self.measurements.identity}

    def stage_facts(self, stages: Stages) -> None:
        stages.adopt_facts(self.measurements)

    def check_ledger(self, run_id: str, out: Path) -> None:
        """Post-processing is free."""

    def charge(self, stages: Stages, run_id: str) -> Callable[[], dict[Path, str]]:
        return partial(stages.adopt_draws, self.measurements)


Origin = FromInput | FromRelease


def _measured_part(pipeline: Any) -> dict[str, Any]:
    public = public_pipeline(pipeline)
    return {
        **{
            key: value
            for key, value in public.items()
            if key not in ("postprocess", "labels", "tables", "targets")
        },
        "constraints": [each for each in public["constraints"] if "if_any" not in each],
        "privacy": {key: value for key, value in public["privacy"].items() if key != "ledger"},
    }


def hash_table(table: pa.Table) -> str:
    """A hash of the values, which does not depend on how a library lays them out."""
    digest = hashlib.sha256()
    for batch in table.to_batches(max_chunksize=100_000):
        sink = pa.BufferOutputStream()
        pyarrow.csv.write_csv(batch, sink, pyarrow.csv.WriteOptions(include_header=False))
        digest.update(sink.getvalue())
    return digest.hexdigest()


def read_counting(
    pipeline: Pipeline, geography: Geography, scratch: Path, counter: InputCounter
) -> Generator[Counts | InputRows, None, None]:
    """The input's chunks, each counted on its way. `scratch` is a confidential folder."""
    source = pipeline.input
    chunks: Iterable[Counts | InputRows] = (
        read_reports(pipeline, source, geography)
        if source and source.reports
        else read_input(pipeline, geography, scratch)
    )
    with progress("Reading the input") as advance:
        for chunk in chunks:
            counter.add(chunk)
            yield chunk
            advance()


_log = logging.getLogger("topdown")


def review_tables(origin: Origin, geography: Geography, new: bool = True) -> dict[str, Any]:
    """Refuse or warn, and return what the manifest must keep. The ties must fit their sources.

    Only a `new` draw is refused. Budget that is spent already must still give its release.
    """
    design = origin.design
    if isinstance(origin, FromRelease):
        parts = stored_parts(origin.measurements)
    else:
        parts = tied_parts(design, geography, origin.earlier)
    determined = with_ties(design, geography, parts)
    if new and not isinstance(origin, FromRelease):
        refuse_unfit_sums(design, geography, determined)
        refuse_wrong_figures(determined, origin.earlier)
    for warning in table_warnings(determined):
        _log.warning("%s.", printable(warning))
    return manifest_entries(parts)
