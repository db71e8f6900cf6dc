"""Where a run's measurements come from: the confidential input, or another release.

Both origins answer the same questions, in the order in which `run` asks them.
"""

import hashlib
import json
import logging
import secrets
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from fractions import Fraction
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
from topdown.engine.history import Claim
from topdown.engine.measuring import add_up, draw_all, partitions, store_with_fingerprint
from topdown.engine.populated import with_populated
from topdown.engine.stages import Stages
from topdown.engine.storage import Job
from topdown.geography.batches import BatchedGeography
from topdown.geography.tree import Geography
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_input
from topdown.inputs.reports import read_reports
from topdown.pipeline.design import Design
from topdown.pipeline.determined import Determined, refuse_unfit_statistics, table_warnings
from topdown.pipeline.model import Pipeline
from topdown.privacy.curator import Curator
from topdown.privacy.measure import InputRows
from topdown.privacy.statement import Statement
from topdown.privacy.store import Run
from topdown.release.determination import (
    manifest_entries,
    refuse_wrong_figures,
    stored_parts,
    tied_parts,
    with_ties,
)
from topdown.release.guarantee import sources_of, statement_for, statement_of, worded
from topdown.release.manifest import (
    FORMAT_VERSION,
    Manifest,
    declared_pipeline,
    differences,
    public_pipeline,
    restore_pipeline,
)
from topdown.release.products import check_fit
from topdown.release.reader import Release
from topdown.release.spending import Bill
from topdown.release.statistics import figures_of

RECORDED = "input_recorded"
"""The manifest's key that says that its maker's history knows the input. Early releases lack it."""
_log = logging.getLogger("topdown")


@dataclass(frozen=True, eq=False)
class FromInput:
    """Noise is drawn on the input, and the budget is spent."""

    design: Design
    seed: int | None
    earlier: list[Release]
    """The release behind each of the design's borrowed counts."""
    outside: list[Release]
    """Those of them that are no products of the same file."""
    statement: Statement
    geography: Geography | None
    """If it has been read already."""
    attempt: str = field(default_factory=lambda: secrets.token_hex(4))
    format_version: int = FORMAT_VERSION

    @staticmethod
    def of(
        design: Design, seed: int | None, products: Mapping[Path, Release], geography: Geography | None = None
    ) -> "FromInput":
        if design.pipeline.input and design.pipeline.input.reports and seed is not None:
            raise UserError("a seed cannot go with input.reports, which are randomised already")
        earlier = sources_of(design, products)
        outside = [each for each in earlier if each.folder not in products]
        return FromInput(design, seed, earlier, outside, statement_for(design, earlier), geography)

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
        return {"ties": tie_entries(self.design, self.earlier, {}), RECORDED: True}

    def batched(self) -> BatchedGeography:
        geography = self.geography or read_geography(self.design.pipeline)
        refuse_unfit_statistics(self.design, geography)
        return self.design.batched(geography)

    def read(self, job: Job, batched: BatchedGeography, counter: InputCounter) -> dict[str, str]:
        """Sort the input into scratch files, and return the fingerprints of all that a resume must keep."""
        pipeline, folder, run_id = self.design.pipeline, self._confidential(job), job.workspace.name
        with closing(read_counting(pipeline, batched.geography, folder, counter)) as chunks:
            fingerprint = store_with_fingerprint(folder, self.design.budget, chunks, run_id, self.reports)
        terms = pipeline.privacy.ledger_terms
        return {
            "geography": hash_table(batched.geography.table),
            "input": fingerprint,
            "seed": hashlib.sha256(f"{run_id} {self.seed}".encode()).hexdigest(),
            "earlier release": " ".join(release.identity for release in self.outside),
            "ledger": str(terms.path.resolve()) if terms else "",
        }

    def claim(self, run: Run, fingerprint: str, whole_rho: Fraction) -> Claim | None:
        """What the history must allow. None for a trial, public input or reports, which spend nothing.

        A product is known by the whole's budget too, as its share moves when another product is edited.
        """
        if not self.private or self.reads_public or self.reports:
            return None
        budgets = {self.design.budget.rho, whole_rho}
        return Claim(fingerprint, [each for rho in budgets for each in _questions(self, rho)], run)

    def populated(self, job: Job, batched: BatchedGeography) -> BatchedGeography:
        """The geography with the invariant `populated`, if that is declared."""
        pipeline, geography = self.design.pipeline, batched.geography
        if not pipeline.populated:
            return batched
        name = pipeline.populated[-1]
        answer = self._curator(job, batched).populated(name, geography.areas_of(name)[1])
        return BatchedGeography(
            with_populated(pipeline, geography, answer), batched.starts, self.design.columns
        )

    def stage_facts(self, stages: Stages) -> None:
        source = self.design.pipeline.input and self.design.pipeline.input.path
        curator = self._curator(stages.job, stages.batched)
        add_up(stages, curator, str(source) if isinstance(source, Path) else "input")
        if stages.waits:
            check_fit(self.design, stages.batched.geography, self.earlier)
        else:
            stages.borrow(self.earlier)

    def review(self, geography: Geography, resumed: bool) -> Manifest:
        """Refuse or warn of figures that could not come out right, and return what the manifest must keep.

        Only a new draw is refused. Budget that is spent already must still give its release.
        """
        parts = tied_parts(self.design, geography, self.earlier)
        determined = with_ties(self.design, geography, parts)
        if not resumed:
            refuse_unfit_statistics(self.design, geography, determined)
            refuse_wrong_figures(determined, self.earlier)
        _warn_of_tables(determined)
        return manifest_entries(parts)

    def charge(self, stages: Stages, run: Run, bill: Bill) -> Callable[[], dict[Path, str]]:
        """Returns the stage that commits the draws, and gives their hashes."""
        bill.pay_arrears()
        measurer = self._curator(stages.job, stages.batched).charge(bill.terms, run, self.seed, bill.parts)
        return partial(draw_all, stages, measurer)

    def _curator(self, job: Job, batched: BatchedGeography) -> Curator:
        return Curator.open(self._confidential(job), self.design.budget, partitions(batched))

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
        declared = restore_pipeline(declared_pipeline(other.manifest))
        changed = differences(_measured_part(design.pipeline), _measured_part(declared))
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

    @property
    def format_version(self) -> int:
        return self.measurements.format_version

    def batched(self) -> BatchedGeography:
        return self.measurements.batched

    def read(self, job: Job, batched: BatchedGeography, counter: InputCounter) -> dict[str, str]:
        return {"source of measurements": self.measurements.identity}

    def claim(self, run: Run, fingerprint: str, whole_rho: Fraction) -> Claim | None:
        return None

    def populated(self, job: Job, batched: BatchedGeography) -> BatchedGeography:
        return batched

    def stage_facts(self, stages: Stages) -> None:
        stages.adopt_facts(self.measurements)

    def review(self, geography: Geography, resumed: bool) -> Manifest:
        parts = stored_parts(self.measurements)
        _warn_of_tables(with_ties(self.design, geography, parts))
        return manifest_entries(parts)

    def charge(self, stages: Stages, run: Run, bill: Bill) -> Callable[[], dict[Path, str]]:
        return partial(stages.adopt_draws, self.measurements, run)


Origin = FromInput | FromRelease


def tie_entries(
    design: Design, sources: Sequence[Release], products: Mapping[Path, Release]
) -> list[Manifest]:
    """The manifest's `ties`."""
    return [
        {
            "name": each.name,
            "manifest_sha256": source.identity,
            "privacy": source.manifest["privacy"]["exact"],
        }
        | ({"product": each.release.name} if each.release in products else {})
        for each, source in zip(design.rules.borrowed, sources, strict=True)
    ]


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


def _warn_of_tables(determined: Determined) -> None:
    for warning in table_warnings(determined):
        _log.warning("%s.", printable(warning))


def _measured_part(pipeline: Pipeline) -> dict[str, Any]:
    """The public pipeline less what may differ when its measurements are used again."""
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


def _questions(origin: FromInput, rho: Fraction) -> list[object]:
    """What makes two pipelines the same: their terms of privacy, and either their queries or their tables.

    Either will do, as default queries may follow a setting of `postprocess`, and tables may be edited freely
    beside declared queries. Titles, labels, the names of queries and the order of anything do not count.
    """
    pipeline = origin.design.pipeline
    terms = {
        "rho": str(rho),
        "neighbours": pipeline.privacy.neighbours,
        "levels with invariants": [bool(pipeline.invariants.get(name)) for name in pipeline.geography.levels],
        "medians": sorted(each.name for each in pipeline.section("medians")),
        "sources": sorted({figures_of(release.manifest) for release in origin.outside}),
    }
    queries = [json.dumps(sorted(axes)) for axes in pipeline.queries.values()]
    tables = [json.dumps([sorted(each.by), each.where], sort_keys=True) for each in pipeline.tables.values()]
    asked = {"queries": sorted(set(queries)), "tables": sorted(set(tables))}
    return [terms | {kind: each} for kind, each in asked.items() if each]
