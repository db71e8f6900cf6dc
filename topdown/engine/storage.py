"""Where the driver finds what is known of a batch, and leaves its results: in files, or in memory."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa
from numpy.typing import NDArray

from topdown.common.arrays import Ints
from topdown.common.files import replacing
from topdown.common.scratch import READING, WRITING, Scratch
from topdown.geography.batches import Areas, Batch, BatchedGeography
from topdown.pipeline.design import Design
from topdown.pipeline.rules import Facts
from topdown.privacy.proposal import Draw
from topdown.release.manifest import FORMAT_VERSION, restore_pipeline
from topdown.release.parts import Parts
from topdown.release.reader import load_facts
from topdown.release.statistics import stored

Arrays = Sequence[NDArray[Any]]


class MemoryScratch:
    """As `Scratch`, for one process."""

    def __init__(self) -> None:
        self._arrays: dict[str, Arrays] = {}

    def has(self, name: str) -> bool:
        return name in self._arrays

    def save(self, name: str, arrays: Arrays) -> None:
        self._arrays[name] = arrays

    def load(self, name: str) -> Arrays:
        return self._arrays[name]

    def remove(self, name: str) -> None:
        self._arrays.pop(name, None)


class BatchStore(Protocol):
    """All that post-processing may know. Workers can use any store whose `work` is in shared files."""

    @property
    def design(self) -> Design: ...

    @property
    def work(self) -> Scratch | MemoryScratch:
        """Where one step leaves arrays for another."""

    def areas(self, batch: Batch) -> Areas: ...

    def facts(self, batch: Batch) -> Facts: ...

    def answers(self, draw: Draw, batch: Batch) -> Ints:
        """The noisy answers `(areas, entries)`, query after query, with 0 where nothing was drawn."""


@dataclass(eq=False)
class MemoryStore:
    """The store of a trial, which writes no file."""

    design: Design
    batched: BatchedGeography
    draws: Mapping[Draw, Callable[[Batch], Ints]]
    facts_of: Callable[[Areas], Facts]
    work: MemoryScratch = field(default_factory=MemoryScratch)
    _facts: dict[Batch, Facts] = field(default_factory=dict)

    def areas(self, batch: Batch) -> Areas:
        return self.facts(batch).areas

    def facts(self, batch: Batch) -> Facts:
        if batch not in self._facts:
            self._facts[batch] = self.facts_of(self.batched.areas(batch))
        return self._facts[batch]

    def answers(self, draw: Draw, batch: Batch) -> Ints:
        return self.draws[draw](batch)


@dataclass(frozen=True)
class Job:
    """The store of a run or a replay, in files that every worker can reach.

    It is sent to the workers, whose logs show its `repr`. Nothing in it can open true counts.
    """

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
        return Parts(self.workspace / "work" / "release", self.design.pipeline.levels, self.format_version)

    @property
    def published(self) -> Parts:
        return Parts(self.out, self.design.pipeline.levels, self.format_version)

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

    def facts(self, batch: Batch) -> Facts:
        return load_facts(self.areas(batch), self.design.rules, lambda kind: self.staged.path(kind, batch))

    def answers(self, draw: Draw, batch: Batch) -> Ints:
        path = self.published.path(draw, batch)
        return stored(self.design.pipeline)[draw].read_draw(path, self.design, self.areas(batch))


@lru_cache(maxsize=2)
def _design(pipeline: str) -> Design:
    return Design.of(restore_pipeline(json.loads(pipeline)))
