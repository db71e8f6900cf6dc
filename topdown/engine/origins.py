"""Where a run's measurements come from: the confidential input, or another release."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv

from topdown.common.arrays import Counts
from topdown.common.errors import UserError
from topdown.common.schedule import progress
from topdown.engine.charging import charge
from topdown.engine.job import Job
from topdown.engine.measuring import add_up, draw_all, truth_of
from topdown.engine.stages import Stages
from topdown.geography.batches import BatchedGeography
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_records
from topdown.inputs.reports import read_reports
from topdown.pipeline.design import Design
from topdown.privacy.truth import Reports
from topdown.release.manifest import differences, public_pipeline
from topdown.release.reader import Release


@dataclass(frozen=True, eq=False)
class FromInput:
    """Noise is drawn on the input, and the budget is spent."""

    design: Design
    seed: int | None
    earlier: list[Release]
    """The release behind each of the design's borrowed counts."""

    @staticmethod
    def of(design: Design, seed: int | None) -> "FromInput":
        if design.pipeline.input is None or design.pipeline.input.path is None:
            raise UserError(
                "input.path: this key is required, unless another release's measurements are used"
            )
        if design.pipeline.input.reports and seed is not None:
            raise UserError("a seed cannot go with input.reports, which are randomised already")
        return FromInput(design, seed, [Release.open(each.release) for each in design.rules.borrowed])

    @property
    def private(self) -> bool:
        return self.seed is None and all(release.private for release in self.earlier)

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
            ]
        }

    def batched(self) -> BatchedGeography:
        return self.design.batched(read_geography(self.design.pipeline))

    def read(self, job: Job, batched: BatchedGeography, run_id: str) -> dict[str, str]:
        """Sort the input into scratch files, and return the fingerprints of all that a resume must keep."""
        truth, pipeline = truth_of(job), self.design.pipeline
        truth.scratch.folder.mkdir(mode=0o700)
        if pipeline.input and pipeline.input.reports:
            truth, records = Reports(truth.scratch), read_reports(pipeline, pipeline.input, batched.geography)
        else:
            records = read_records(pipeline, batched.geography)
        with progress("Reading the input") as advance:
            fingerprint = truth.store(_counted(records, advance), run_id)
        ledger = pipeline.privacy.ledger
        return {
            "geography": _hash_table(batched.geography.table),
            "input": fingerprint,
            "seed": hashlib.sha256(f"{run_id} {self.seed}".encode()).hexdigest(),
            "earlier release": " ".join(release.identity for release in self.earlier),
            "ledger": str(ledger.path.resolve()) if ledger else "",
        }

    def stage_facts(self, stages: Stages) -> None:
        source = self.design.pipeline.input and self.design.pipeline.input.path
        add_up(stages, str(source) if isinstance(source, Path) else "input")
        stages.borrow(self.earlier)

    def charge(self, run_id: str, out: Path, dry: bool = False) -> None:
        charge(self.design, run_id, out.name, self.private, dry)

    def measure(self, stages: Stages) -> dict[Path, str]:
        return draw_all(stages)


@dataclass(frozen=True, eq=False)
class FromRelease:
    """Another release's measurements are post-processed again. No input is read, and nothing is spent."""

    design: Design
    measurements: Release
    seed = None

    @staticmethod
    def of(design: Design, other: Release) -> "FromRelease":
        changed = differences(*(_measured_part(each) for each in (design.pipeline, other.pipeline)))
        if changed:
            raise UserError(
                f"{other.folder} was measured with other {', '.join(changed)}; to use its measurements, only "
                "postprocess, if_any rules, tables and targets may differ"
            )
        return FromRelease(design, other)

    @property
    def private(self) -> bool:
        return self.measurements.private

    @property
    def provenance(self) -> dict[str, Any]:
        return {"ties": self.measurements.manifest["ties"], "measurements_from": self.measurements.identity}

    def batched(self) -> BatchedGeography:
        return self.measurements.batched

    def read(self, job: Job, batched: BatchedGeography, run_id: str) -> dict[str, str]:
        return {"source of measurements": self.measurements.identity}

    def stage_facts(self, stages: Stages) -> None:
        stages.adopt_facts(self.measurements)

    def charge(self, run_id: str, out: Path, dry: bool = False) -> None:
        """Post-processing is free."""

    def measure(self, stages: Stages) -> dict[Path, str]:
        return stages.adopt_draws(self.measurements)


Origin = FromInput | FromRelease


def _measured_part(pipeline: Any) -> dict[str, Any]:
    public = public_pipeline(pipeline)
    return {
        **{key: value for key, value in public.items() if key not in ("postprocess", "tables", "targets")},
        "constraints": [each for each in public["constraints"] if "if_any" not in each],
        "privacy": {key: value for key, value in public["privacy"].items() if key != "ledger"},
    }


def _hash_table(table: pa.Table) -> str:
    """A hash of the values, which does not depend on how a library lays them out."""
    digest = hashlib.sha256()
    for batch in table.to_batches(max_chunksize=100_000):
        sink = pa.BufferOutputStream()
        pyarrow.csv.write_csv(batch, sink, pyarrow.csv.WriteOptions(include_header=False))
        digest.update(sink.getvalue())
    return digest.hexdigest()


def _counted(chunks: Iterable[Counts], advance: Any) -> Iterator[Counts]:
    for chunk in chunks:
        yield chunk
        advance()
