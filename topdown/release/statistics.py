"""The statistics that a release can hold. The engine and the checks know them through this list alone."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from topdown.geography.batches import Areas, Batch
from topdown.pipeline.design import Design
from topdown.pipeline.model import Pipeline
from topdown.pipeline.moments import variance_of
from topdown.pipeline.statistics import sums_at
from topdown.privacy.proposal import Budget, Draw, Query
from topdown.release.count_parts import check_counts, count_encoding, read_count_tables, write_count_tables
from topdown.release.manifest import Manifest, public_pipeline
from topdown.release.median_parts import median_encoding
from topdown.release.parts import Encoding, Kind, Tables, folder_name
from topdown.release.reader import Release, drawn_kinds
from topdown.release.sum_parts import check_sums, read_sums, sum_encoding, write_sums


@dataclass(frozen=True)
class FittedParts:
    """The files of a statistic that is post-processed. Their areas are a batch's official ones."""

    kind: Kind
    is_at: Callable[[Pipeline, int], bool]
    """Whether the level at a depth has them."""
    write: Callable[[Path, pa.Array, Pipeline, Tables], None]
    read: Callable[[Path, pa.Array, Pipeline, int], Tables]


@dataclass(frozen=True)
class Statistic:
    draw: Draw
    """The kernel's name for it, and the kind of its noisy parts."""
    key: str
    """The manifest's list of its noise."""
    subject: str
    """What an entry of that list calls its query."""
    encoding: Callable[[Design, Areas, int], Encoding]
    """Of a batch's draw, in a format version."""
    check: Callable[[Release, Areas, Sequence[Tables]], Tables]
    """Raises a `CheckError` at a batch's first fault. It is given what it returned for the child batches."""
    fitted: FittedParts | None = None


def _check_medians(release: Release, areas: Areas, children: Sequence[Tables]) -> Tables:
    """Reading them checks their file. Medians do not add up, so there is no more to check."""
    release.medians(areas)
    return {}


_COUNTS = FittedParts("counts", lambda pipeline, depth: True, write_count_tables, read_count_tables)
_SUMS = FittedParts(
    "fitted_sums", lambda pipeline, depth: bool(sums_at(pipeline, depth)), write_sums, read_sums
)
STATISTICS = (
    Statistic("measurements", "queries", "query", count_encoding, check_counts, _COUNTS),
    Statistic("medians", "medians", "attribute", median_encoding, _check_medians),
    Statistic("sums", "sums", "sum", sum_encoding, check_sums, _SUMS),
)


def drawn_statistics(budget: Budget, batch: Batch) -> list[Statistic]:
    kinds = drawn_kinds(budget, batch)
    return [statistic for statistic in STATISTICS if statistic.draw in kinds]


def fitted_at(pipeline: Pipeline, depth: int) -> dict[Draw, FittedParts]:
    return {
        each.draw: each.fitted for each in STATISTICS if each.fitted and each.fitted.is_at(pipeline, depth)
    }


def declare(pipeline: Pipeline, budget: Budget) -> Manifest:
    """The manifest's entries that follow from the pipeline alone."""
    declared: Manifest = {"queries": []}
    for statistic in STATISTICS:
        for depth, level in enumerate(pipeline.levels):
            for query in budget.queries(statistic.draw, depth):
                entry = {"level": level, statistic.subject: query.name, **_noise(query, statistic.draw)}
                declared.setdefault(statistic.key, []).append(entry)
    return declared | {"pipeline": public_pipeline(pipeline)}


def figures_of(manifest: Manifest) -> str:
    """A hash of all that a release took from its input, which re-processing leaves as it is."""
    folders = ("invariants/", *(f"{folder_name(statistic.draw)}/" for statistic in STATISTICS))
    hashes = [digest for name, digest in sorted(manifest["files"].items()) if name.startswith(folders)]
    return hashlib.sha256("".join(hashes).encode()).hexdigest()


def _noise(query: Query, draw: Draw) -> dict[str, Any]:
    entry: dict[str, Any] = {"mechanism": query.noise.name, "parameter": str(query.noise.parameter)}
    if draw == "measurements":
        entry["variance"] = variance_of(query.noise)
    if query.amount:
        entry["centre"] = query.amount.centre
    return entry
