"""A folder of replicates.

replicates.json     the format version, the release's hash and, once all runs are made, every file's hash
totals.parquet      each smallest area's total in the release, and the unbiased estimate of it
run-001/
    counts.parquet/ the smallest areas' tables, laid out as the release's are
    totals.parquet
    sum-1.parquet   the first declared sum, if any, at its lowest level
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from topdown.common.arrays import Counts, Floats, Ints
from topdown.common.errors import CheckError, UserError
from topdown.common.files import flush, hash_file, replacing
from topdown.geography.batches import Areas, Batch
from topdown.pipeline.design import Design
from topdown.pipeline.model import PathName
from topdown.release.manifest import list_files
from topdown.release.parts import Tables, read_counts, write_counts
from topdown.release.reader import Release
from topdown.release.sum_parts import read_sums, sum_rows

FORMAT_VERSION = 1
NAME = "replicates.json"
TOTALS = "totals.parquet"


@dataclass(frozen=True, eq=False)
class Replicates:
    """Finished replicates of `release`. Each file is checked against its hash as it is read."""

    folder: Path
    release: Release
    runs: int
    files: dict[str, str]

    @staticmethod
    def open(folder: PathName, release: Release) -> "Replicates":
        index = read_index(Path(folder), release)
        if not index["runs"]:
            raise UserError(f"{folder} is unfinished; run the same `topdown replicate` again")
        return Replicates(Path(folder), release, index["runs"], index["files"])

    def smallest_counts(self, run: int) -> Iterator[Counts]:
        """As `Release.smallest_counts`, for one of the runs, which are numbered from 1."""
        batched = self.release.batched
        for batch in batched.batches[-1]:
            path = self._checked(_part(run_folder(self.folder, run), batch))
            counts = read_counts(path, batched.areas(batch).ids, self.release.pipeline.cells)
            yield counts._replace(areas=counts.areas + batch.start)

    def sums(self, run: int, name: str) -> Counts:
        """As `level_sums`, at the sum's lowest level."""
        path = self._checked(_sum_path(run_folder(self.folder, run), self.release, name))
        pipeline = self.release.pipeline
        depth = pipeline.sums[name].depth(pipeline.levels)
        alone = pipeline.model_copy(update={"sums": {name: pipeline.sums[name]}})
        return read_sums(path, self.release.geography.official(depth)[0], alone, depth)[name]

    def totals(self, run: int) -> tuple[Ints, Floats]:
        """Each smallest area's total and its unbiased estimate. Run 0 is the release."""
        path = self._checked((run_folder(self.folder, run) if run else self.folder) / TOTALS)
        table = pq.read_table(path, columns=["count", "estimate"], partitioning=None)
        return np.array(table["count"]), np.array(table["estimate"], np.float64)

    def _checked(self, path: Path) -> Path:
        if not path.is_file():
            raise CheckError(f"{path} is missing")
        if hash_file(path) != self.files.get(path.relative_to(self.folder).as_posix()):
            raise CheckError(f"{path} does not match its hash in {NAME}")
        return path


def read_index(folder: Path, release: Release) -> dict[str, Any]:
    """The content of `NAME`, if these are replicates of this release."""
    if not (folder / NAME).is_file():
        raise UserError(
            f"{folder} holds no replicates. Make them with: topdown replicate {release.folder} --out FOLDER"
        )
    try:
        index = json.loads((folder / NAME).read_text(encoding="utf-8"))
        if (found := int(index["format_version"])) > FORMAT_VERSION:
            raise UserError(
                f"{folder} has format version {found}; this topdown reads up to {FORMAT_VERSION}. Upgrade it"
            )
        if index["release_sha256"] != release.identity:
            raise UserError(f"{folder} holds replicates of another release than {release.folder}")
        return {"runs": int(index["runs"]), "files": dict(index["files"])}
    except UserError:
        raise
    except (ValueError, KeyError, TypeError):
        raise CheckError(f"{folder / NAME} is damaged") from None


def write_index(folder: Path, release: Release, runs: int, known: dict[str, str]) -> None:
    """With no runs, the folder is begun but not finished. Hashes that are `known` are not taken again."""
    names = [TOTALS] if runs else []
    for run in range(1, runs + 1):
        own = run_folder(folder, run)
        names += [f"{own.name}/{name}" for name in list_files(own)]
    index = {
        "format_version": FORMAT_VERSION,
        "private": release.private,
        "release_sha256": release.identity,
        "runs": runs,
        "files": {name: known.get(name) or hash_file(folder / name) for name in names},
    }
    with replacing(folder / NAME) as path:
        path.write_text(json.dumps(index, indent=1) + "\n", encoding="utf-8")
        flush(path)


def run_folder(folder: Path, run: int) -> Path:
    return folder / f"run-{run:03}"


def write_table(folder: Path, design: Design, areas: Areas, counts: Counts) -> None:
    """A batch of smallest areas in the folder of a run."""
    with replacing(_part(folder, areas.batch)) as path:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_counts(path, areas.ids, design.pipeline.cells, counts)


def write_sum(folder: Path, release: Release, name: str, tables: Callable[[Areas], Tables]) -> None:
    """One sum at its lowest level, from each batch's `tables`."""
    batched, pipeline = release.batched, release.pipeline
    batches = map(batched.areas, batched.batches[pipeline.sums[name].depth(pipeline.levels)])
    parts = (sum_rows(areas.official[0], pipeline, {name: tables(areas)[name]}) for areas in batches)
    first = next(parts)
    with pq.ParquetWriter(_sum_path(folder, release, name), first.schema, compression="zstd") as writer:
        for part in chain([first], parts):
            writer.write_table(part)


def write_totals(path: Path, release: Release, totals: Ints, estimates: Floats) -> None:
    ids = release.geography.levels[-1].ids.cast(pa.string())
    pq.write_table(pa.table({"area": ids, "count": totals, "estimate": estimates}), path, compression="zstd")


def _part(folder: Path, batch: Batch) -> Path:
    return folder / "counts.parquet" / f"part-{batch.number:06}.parquet"


def _sum_path(folder: Path, release: Release, name: str) -> Path:
    return folder / f"sum-{list(release.pipeline.sums).index(name) + 1}.parquet"
