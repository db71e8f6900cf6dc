"""The statistics that a release can hold. The engine and the checks know them through this list alone."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from topdown.common.arrays import Ints
from topdown.common.errors import CheckError
from topdown.geography.batches import Areas, Batch
from topdown.pipeline.design import Design
from topdown.pipeline.model import Pipeline
from topdown.pipeline.moments import variance_of
from topdown.privacy.proposal import Budget, Draw, Query
from topdown.release.count_parts import check_counts, read_count_tables, write_count_tables
from topdown.release.manifest import Manifest, public_pipeline
from topdown.release.measurements import MeasurementLayout, read_measurements
from topdown.release.median_parts import (
    UNDETERMINED,
    median_encoding,
    read_drawn_medians,
    read_median_tables,
    to_publish,
    write_median_tables,
)
from topdown.release.parts import FITTED_MEDIANS_SINCE, Encoding, Kind, Tables, folder_name
from topdown.release.reader import Release, drawn_kinds
from topdown.release.sum_parts import (
    check_sums,
    read_sum_tables,
    write_sum_tables,
)


@dataclass(frozen=True)
class FittedParts:
    """The files that are published of a statistic. Their areas are a batch's official ones."""

    kind: Kind
    is_at: Callable[[Design, int], bool]
    """Whether the level at a depth has them."""
    write: Callable[[Path, Design, Areas, Tables], None]
    read: Callable[[Path, Design, Areas], Tables]
    since: int = 1
    """The first format version that has them."""


@dataclass(frozen=True)
class StoredStatistic:
    draw: Draw
    """The kernel's name for it, and the kind of its noisy parts."""
    key: str
    """The manifest's list of its noise."""
    subject: str
    """What an entry of that list calls its query."""
    encoding: Callable[[Design, Areas, int], Encoding]
    """Of a batch's draw, in a format version."""
    read: Callable[[Path, Design, Areas], Ints]
    """A drawn part's answers, `(areas, entries)`, query after query."""
    check: Callable[[Release, Areas, Sequence[Tables]], Tables]
    """Raises a `CheckError` at a batch's first fault. It is given what it returned for the child batches."""
    fitted: FittedParts


def _answer_encoding(design: Design, areas: Areas, version: int, draw: Draw = "measurements") -> Encoding:
    layout = MeasurementLayout(design, areas, version, draw)
    return Encoding(layout.encode, layout.masks)


def _read_answers(path: Path, design: Design, areas: Areas) -> Ints:
    return read_measurements(path, len(areas), narrow=True)


def _check_medians(release: Release, areas: Areas, children: Sequence[Tables]) -> Tables:
    """Each published median is the drawn one, unless it is of too few. Medians do not add up.

    A later version may find more or less to be determined, so that reason is taken on trust.
    """
    drawn, design = release.medians(areas), release.design
    if drawn and release.format_version >= FITTED_MEDIANS_SINCE:
        path = release.part("fitted_medians", areas.batch)
        tables, counts = read_median_tables(path, design, areas), release.counts(areas)
        for query, own in zip(design.budget.queries("medians", areas.batch.depth), drawn, strict=True):
            published = tables[query.name].counts.reshape(own.shape)
            if (published != to_publish(query, own, counts, published != UNDETERMINED)).any():
                raise CheckError(f"{path}: a median of {query.name} does not follow from its draw and count")
    return {}


_COUNTS = FittedParts("counts", lambda design, depth: True, write_count_tables, read_count_tables)
_MEDIANS = FittedParts(
    "fitted_medians",
    lambda design, depth: bool(design.budget.queries("medians", depth)),
    write_median_tables,
    read_median_tables,
    FITTED_MEDIANS_SINCE,
)
_SUMS = FittedParts(
    "fitted_sums",
    lambda design, depth: bool(design.pipeline.sums_at(depth)),
    write_sum_tables,
    read_sum_tables,
)
STATISTICS = {
    each.draw: each
    for each in (
        StoredStatistic(
            "measurements", "queries", "query", _answer_encoding, _read_answers, check_counts, _COUNTS
        ),
        StoredStatistic(
            "medians", "medians", "attribute", median_encoding, read_drawn_medians, _check_medians, _MEDIANS
        ),
        StoredStatistic(
            "sums", "sums", "sum", partial(_answer_encoding, draw="sums"), _read_answers, check_sums, _SUMS
        ),
        # The counts are fitted to these, and checked against them. They have no tables of their own.
        StoredStatistic(
            "members",
            "members",
            "count",
            partial(_answer_encoding, draw="members"),
            _read_answers,
            lambda release, areas, children: {},
            replace(_SUMS, is_at=lambda design, depth: False),
        ),
    )
}


def drawn_statistics(budget: Budget, batch: Batch) -> list[StoredStatistic]:
    return [STATISTICS[draw] for draw in drawn_kinds(budget, batch)]


def fitted_at(design: Design, depth: int, version: int) -> dict[Draw, FittedParts]:
    return {
        draw: each.fitted
        for draw, each in STATISTICS.items()
        if version >= each.fitted.since and each.fitted.is_at(design, depth)
    }


def declare(pipeline: Pipeline, budget: Budget) -> Manifest:
    """The manifest's entries that follow from the pipeline alone."""
    declared: Manifest = {"queries": []}
    for statistic in STATISTICS.values():
        for depth, level in enumerate(pipeline.levels):
            for query in budget.queries(statistic.draw, depth):
                entry = {"level": level, statistic.subject: query.name, **_noise(query, statistic.draw)}
                declared.setdefault(statistic.key, []).append(entry)
    return declared | {"pipeline": public_pipeline(pipeline)}


def figures_of(manifest: Manifest) -> str:
    """A hash of all that a release took from its input, which re-processing leaves as it is."""
    folders = tuple(
        f"{folder_name(kind, manifest['format_version'])}/" for kind in ("invariants", *STATISTICS)
    )
    hashes = [digest for name, digest in sorted(manifest["files"].items()) if name.startswith(folders)]
    return hashlib.sha256("".join(hashes).encode()).hexdigest()


def _noise(query: Query, draw: Draw) -> dict[str, Any]:
    entry: dict[str, Any] = {"mechanism": query.noise.name, "parameter": str(query.noise.parameter)}
    if draw == "measurements":
        entry["variance"] = variance_of(query.noise)
    if query.amount:
        entry["centre"] = query.amount.centre
    return entry
