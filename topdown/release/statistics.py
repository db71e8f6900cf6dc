"""How a release holds each thing that was drawn: counts, member counts and each kind of statistic."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from topdown.common.arrays import Counts, Ints
from topdown.geography.batches import Areas
from topdown.pipeline.design import Design
from topdown.pipeline.model import Pipeline
from topdown.pipeline.moments import variance_of
from topdown.pipeline.rules import split_columns
from topdown.privacy.proposal import Budget, Draw, Query
from topdown.release.count_parts import COUNTS, check_counts
from topdown.release.manifest import Manifest, public_pipeline
from topdown.release.measurements import MeasurementLayout, read_measurements
from topdown.release.parts import Encoding, Kind, Tables, folder_name, read_counts, write_counts
from topdown.release.reader import Release

if TYPE_CHECKING:
    from topdown.engine.storage import BatchStore


@dataclass(frozen=True)
class Stored:
    """A draw, and the tables that are published of it. By default, noise is added to each entry."""

    draw: Draw
    subject: ClassVar[str]
    """What the manifest calls one of its queries."""

    @property
    def fitted(self) -> Kind:
        """The kind of the parts that hold its tables."""
        return f"fitted_{self.draw}"

    def queries(self, design: Design, areas: Areas) -> tuple[Query, ...]:
        return design.budget.queries(self.draw, areas.batch.depth)

    def width(self, query: Query) -> int:
        """How many answers a query has in one area."""
        return query.margin.size

    def by_query(self, queries: Sequence[Query], answers: Ints) -> list[Ints]:
        return split_columns(answers, [self.width(query) for query in queries])

    def encoding(self, design: Design, areas: Areas, version: int) -> Encoding:
        """Of a batch's draw, in a format version."""
        layout = MeasurementLayout(design, areas, version, self.draw)
        return Encoding(layout.encode, layout.masks)

    def read_draw(self, path: Path, design: Design, areas: Areas) -> Ints:
        """A drawn part's answers, `(areas, entries)`, query after query."""
        return read_measurements(path, len(areas), narrow=True)

    def drawn(self, release: Release, areas: Areas) -> list[Ints]:
        """Each query's answers in a batch of a release."""
        if not (queries := self.queries(release.design, areas)):
            return []
        path = release.part(self.draw, areas.batch)
        return self.by_query(queries, self.read_draw(path, release.design, areas))

    def has_tables(self, design: Design, depth: int, version: int) -> bool:
        return bool(design.budget.queries(self.draw, depth))

    def write(self, path: Path, store: "BatchStore", areas: Areas, counts: Counts) -> None:
        """Its tables of a batch's official areas, whose published `counts` these are."""
        raise NotImplementedError

    def read(self, path: Path, design: Design, areas: Areas) -> Tables:
        raise NotImplementedError

    def published(self, release: Release, areas: Areas) -> Tables:
        return self.read(release.part(self.fitted, areas.batch), release.design, areas)

    def check(self, release: Release, areas: Areas, children: Sequence[Tables]) -> Tables:
        """Raise a `CheckError` at a batch's first fault. `children` is what it returned for those below."""
        self.check_draw(release, areas)
        return {}

    def check_draw(self, release: Release, areas: Areas) -> None:
        layout = MeasurementLayout(release.design, areas, release.format_version, self.draw)
        if layout.queries:
            variances = [variance_of(query.noise) for query in layout.queries]
            layout.check(release.part(self.draw, areas.batch), np.tile(variances, (len(areas), 1)))


class _Counts(Stored):
    subject = "query"
    fitted = COUNTS

    def has_tables(self, design: Design, depth: int, version: int) -> bool:
        return True

    def write(self, path: Path, store: "BatchStore", areas: Areas, counts: Counts) -> None:
        write_counts(path, areas.official[0], store.design.pipeline.cells, counts)

    def read(self, path: Path, design: Design, areas: Areas) -> Tables:
        return {COUNTS: read_counts(path, areas.official[0], design.pipeline.cells)}

    def check(self, release: Release, areas: Areas, children: Sequence[Tables]) -> Tables:
        return check_counts(release, areas, children)


class _Members(Stored):
    """The counts are fitted to these, and checked against them. They have no tables of their own."""

    subject = "count"

    def has_tables(self, design: Design, depth: int, version: int) -> bool:
        return False


def stored(pipeline: Pipeline) -> dict[Draw, Stored]:
    return {each.draw: each for each in (_Members("members"), _Counts("measurements"), *pipeline.kinds)}


def fitted_at(design: Design, depth: int, version: int) -> list[Stored]:
    return [each for each in stored(design.pipeline).values() if each.has_tables(design, depth, version)]


def declare(pipeline: Pipeline, budget: Budget) -> Manifest:
    """The manifest's entries that follow from the pipeline alone."""
    declared: Manifest = {"queries": []}
    for draw, each in stored(pipeline).items():
        for depth, level in enumerate(pipeline.levels):
            for query in budget.queries(draw, depth):
                entry = {"level": level, each.subject: query.name, **_noise(query, draw)}
                declared.setdefault("queries" if draw == "measurements" else draw, []).append(entry)
    return declared | {"pipeline": public_pipeline(pipeline)}


def figures_of(manifest: Manifest) -> str:
    """A hash of all that a release took from its input, which re-processing leaves as it is."""
    endings = ("invariants", "measurements", folder_name("medians", manifest["format_version"]))
    files = sorted(manifest["files"].items())
    hashes = [digest for name, digest in files if name.partition("/")[0].endswith(endings)]
    return hashlib.sha256("".join(hashes).encode()).hexdigest()


def _noise(query: Query, draw: Draw) -> dict[str, Any]:
    entry: dict[str, Any] = {"mechanism": query.noise.name, "parameter": str(query.noise.parameter)}
    if draw == "measurements":
        entry["variance"] = variance_of(query.noise)
    if query.amount:
        entry["centre"] = query.amount.centre
    return entry
