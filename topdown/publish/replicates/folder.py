"""A folder of replicates.

replicates.json     the format version, the release's hash and, once all runs are made, every file's hash
totals.parquet      each smallest area's total in the release, and the unbiased estimate of it
run-001/
    counts.parquet/ the smallest areas' tables, laid out as the release's are
    totals.parquet
    ...             whatever the kinds of statistic add
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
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
from topdown.release.manifest import list_files, versioned
from topdown.release.parts import read_counts, write_counts
from topdown.release.reader import Release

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
            path = self.checked(_part(run_folder(self.folder, run), batch))
            counts = read_counts(path, batched.areas(batch).ids, self.release.pipeline.cells)
            yield counts._replace(areas=counts.areas + batch.start)

    def totals(self, run: int) -> tuple[Ints, Floats]:
        """Each smallest area's total and its unbiased estimate. Run 0 is the release."""
        path = self.checked((run_folder(self.folder, run) if run else self.folder) / TOTALS)
        table = pq.read_table(path, columns=["count", "estimate"], partitioning=None)
        return np.array(table["count"]), np.array(table["estimate"], np.float64)

    def checked(self, path: Path) -> Path:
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
    with versioned(folder / NAME, FORMAT_VERSION) as index:
        if index["release_sha256"] != release.identity:
            raise UserError(f"{folder} holds replicates of another release than {release.folder}")
        return {"runs": int(index["runs"]), "files": dict(index["files"])}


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


def write_totals(path: Path, release: Release, totals: Ints, estimates: Floats) -> None:
    ids = release.geography.levels[-1].ids.cast(pa.string())
    pq.write_table(pa.table({"area": ids, "count": totals, "estimate": estimates}), path, compression="zstd")


def _part(folder: Path, batch: Batch) -> Path:
    return folder / "counts.parquet" / f"part-{batch.number:06}.parquet"
