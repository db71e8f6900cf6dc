"""What a task knows of its run: where the files are, and the public pipeline."""

import json
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import pyarrow as pa

from topdown.common.arrays import Ints
from topdown.common.files import replacing
from topdown.common.scratch import READING, WRITING, Scratch
from topdown.geography.batches import Areas, Batch, BatchedGeography
from topdown.pipeline.design import Design
from topdown.pipeline.rules import Facts
from topdown.release.manifest import FORMAT_VERSION, restore_pipeline
from topdown.release.measurements import Layout, read_measurements
from topdown.release.parts import Parts
from topdown.release.reader import load_facts


@dataclass(frozen=True)
class Job:
    """It is sent to the workers, whose logs show its `repr`. Nothing in it can open true counts."""

    out: Path
    workspace: Path
    pipeline: str = field(repr=False)
    """The public pipeline, as JSON."""
    format_version: int = FORMAT_VERSION
    """Of the release. A run ends in the version in which it began, or that of the measurements it uses."""

    @property
    def design(self) -> Design:
        return _design(self.pipeline)

    def load(self) -> None:
        """Work out the design now, ahead of the first task."""
        _design(self.pipeline)

    @property
    def work(self) -> Scratch:
        """Results of post-processing, which a resumed run keeps."""
        return Scratch(self.workspace / "work")

    @property
    def staged(self) -> Parts:
        """The release's files other than its measurements, until all are ready."""
        return Parts(self.workspace / "work" / "release", self.design.pipeline.levels)

    @property
    def published(self) -> Parts:
        return Parts(self.out, self.design.pipeline.levels)

    @property
    def receipts(self) -> Path:
        return self.workspace / "receipts"

    def share_areas(self, batched: BatchedGeography) -> None:
        """Store the geography so that a task can read its own batch and no more."""
        for depth, batches in enumerate(batched.batches):
            schema = batched.areas(batches[0]).table.schema
            with (
                replacing(self.work.folder / f"areas-{depth}") as path,
                pa.OSFile(str(path), "wb") as file,
                pa.ipc.new_file(file, schema, options=WRITING) as writer,
            ):
                for batch in batches:
                    writer.write(batched.areas(batch).table)

    def areas(self, batch: Batch) -> Areas:
        with pa.OSFile(str(self.work.folder / f"areas-{batch.depth}")) as file:
            return Areas(batch, pa.ipc.open_file(file, options=READING).get_batch(batch.number))

    def layout(self, areas: Areas) -> Layout:
        return Layout(self.design, areas, self.format_version)

    def measurements(self, batch: Batch) -> Ints:
        """As `Release.measurements`, but in 32 bits where that is enough."""
        return read_measurements(self.published.path("measurements", batch), len(batch), narrow=True)

    def facts(self, batch: Batch) -> Facts:
        return load_facts(self.areas(batch), self.design.rules, lambda kind: self.staged.path(kind, batch))


@lru_cache(maxsize=2)
def _design(pipeline: str) -> Design:
    return Design.of(restore_pipeline(json.loads(pipeline)))
