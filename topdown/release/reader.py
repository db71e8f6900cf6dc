"""A release, opened for reading. It needs nothing outside its folder."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from topdown.common.arrays import Counts, Ints
from topdown.common.errors import CheckError, UserError
from topdown.common.files import hash_file
from topdown.geography.batches import Areas, Batch, BatchedGeography
from topdown.geography.tree import Geography, from_table
from topdown.pipeline.design import Design
from topdown.pipeline.model import PathName, Pipeline
from topdown.pipeline.rules import Facts, Rules
from topdown.release.manifest import NAME, Manifest, read_manifest, restore_pipeline
from topdown.release.measurements import read_measurements
from topdown.release.parts import Kind, Parts, read_answers, read_counts

GEOGRAPHY = "geography.parquet"


@dataclass(eq=False)
class Release:
    """Each file is checked against the manifest's hash as it is read."""

    folder: Path
    manifest: Manifest

    @staticmethod
    def open(folder: PathName) -> "Release":
        """For commands that use a release, to which a folder that is not one is the user's mistake."""
        try:
            return Release(Path(folder), read_manifest(Path(folder)))
        except CheckError as error:
            raise UserError(str(error)) from None

    @property
    def private(self) -> bool:
        return self.manifest["private"] is True

    @property
    def format_version(self) -> int:
        return int(self.manifest["format_version"])

    @property
    def identity(self) -> str:
        """The hash of the manifest, and so of everything."""
        return hash_file(self.folder / NAME)

    @cached_property
    def pipeline(self) -> Pipeline:
        return restore_pipeline(self.manifest["pipeline"])

    @cached_property
    def design(self) -> Design:
        return Design.of(self.pipeline)

    @cached_property
    def geography(self) -> Geography:
        path, levels = self.checked(self.folder / GEOGRAPHY), self.pipeline.levels
        return from_table(pq.read_table(path, read_dictionary=levels[:-1], partitioning=None), levels)

    @cached_property
    def batched(self) -> BatchedGeography:
        return BatchedGeography(self.geography, self.manifest["batches"], self.design.columns)

    def source(self, number: int, among: Iterable[Path] = ()) -> "Release | None":
        """The release behind a tie or a borrowed bound. It is sought by its hash, `among` and beside this."""
        beside, name = self.folder.resolve().parent, self.design.rules.borrowed[number].release.name
        for folder in *among, beside / name, *sorted(path.parent for path in beside.glob(f"*/{NAME}")):
            with suppress(OSError):
                if hash_file(folder / NAME) == self.manifest["ties"][number]["manifest_sha256"]:
                    return Release.open(folder)
        return None

    def part(self, kind: Kind, batch: Batch) -> Path:
        return self.checked(Parts(self.folder, self.pipeline.levels, self.format_version).path(kind, batch))

    def checked(self, path: Path) -> Path:
        if not path.is_file():
            raise CheckError(f"{path} is missing")
        if hash_file(path) != self.manifest["files"].get(path.relative_to(self.folder).as_posix()):
            raise CheckError(f"{path} does not match its hash in the manifest")
        return path

    def counts(self, areas: Areas) -> Counts:
        """A batch's published table, with areas as positions in `areas.official`."""
        return read_counts(self.part("counts", areas.batch), areas.official[0], self.pipeline.cells)

    def smallest_counts(self) -> Iterator[Counts]:
        """The tables of the smallest areas, batch by batch, with areas as rows of the geography."""
        for batch in self.batched.batches[-1]:
            counts = self.counts(self.batched.areas(batch))
            yield counts._replace(areas=counts.areas + batch.start)

    def measurements(self, batch: Batch) -> Ints:
        """The noisy answers `(areas, entries)`, query after query, with 0 where nothing was drawn."""
        return read_measurements(self.part("measurements", batch), len(batch))

    def facts(self, areas: Areas) -> Facts:
        return load_facts(areas, self.design.rules, lambda kind: self.part(kind, areas.batch))


def exact_kinds(rules: Rules, batch: Batch) -> list[Kind]:
    """The kinds of part that hold a batch's exact answers."""
    kinds = []
    if rules.invariants[batch.depth]:
        kinds.append("invariants")
    if rules.borrowed and not batch.children:
        kinds.append("ties")
    return kinds


def load_facts(areas: Areas, rules: Rules, locate: Callable[[Kind], Path]) -> Facts:
    answers = {kind: read_answers(locate(kind), len(areas)) for kind in exact_kinds(rules, areas.batch)}
    nothing = np.zeros((len(areas), 0), np.int64)
    return Facts(areas, answers.get("invariants", nothing), answers.get("ties", nothing))
