"""A release's counts for the areas of any level or overlay, in bounded memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa

from topdown.common.arrays import Counts, Ints
from topdown.common.scratch import Scratch
from topdown.release.reader import Release

IN_NONE = "(none)"
"""The row for the smallest areas that lie in none of an overlay's areas."""
_NUMBERS_AT_ONCE = 2_000_000


@dataclass(frozen=True, eq=False)
class Rows:
    """The areas of one level or overlay, in the order in which they are published."""

    name: str
    ids: pa.Array
    parents: pa.Array
    """Each area's parent's id. It is null at the top and in an overlay."""
    of_smallest: Ints
    """The row of each smallest area."""

    @staticmethod
    def of(release: Release, name: str) -> "Rows":
        geography, levels = release.geography, release.pipeline.levels
        ids, rows = geography.areas_of(name)
        ids = ids.cast(pa.string())
        if (rows < 0).any():
            ids, rows = pa.concat_arrays([ids, pa.array([IN_NONE])]), np.where(rows < 0, len(ids), rows)
        parents = pa.nulls(len(ids), pa.string())
        if name in levels[1:]:
            above, positions = geography.areas_of(levels[levels.index(name) - 1])
            parents = above.cast(pa.string()).take(positions[np.searchsorted(rows, np.arange(len(ids)))])
        return Rows(name, ids, parents, rows)

    def stubs(self, part: slice) -> list[pa.Array]:
        """The geography's name, the id and the parent's id, for a run of rows."""
        return [pa.repeat(self.name, part.stop - part.start), self.ids[part], self.parents[part]]


@dataclass(frozen=True, eq=False)
class AreaTables:
    """Sums of the smallest areas' tables, sorted on disk so that any run of rows can be read."""

    release: Release
    scratch: Scratch

    def add_up(self, key: str, rows: Ints) -> None:
        """Store as `key` the table in which smallest area `i` counts towards row `rows[i]`."""
        parts = (counts._replace(areas=rows[counts.areas]) for counts in self.release.smallest_counts())
        self.scratch.spill(key, parts)

    def read(self, key: str, rows: range, width: int) -> Iterator[tuple[slice, Counts]]:
        """Runs of these rows, short enough to be held densely with `width` columns."""
        step = max(1, _NUMBERS_AT_ONCE // width)
        for start in rows[::step]:
            stop = min(start + step, rows.stop)
            yield slice(start, stop), self.scratch.gather(key, start, stop)


def population(release: Release) -> int:
    """The number of records that the release counts."""
    return sum(
        int(release.counts(release.batched.areas(top)).counts.sum()) for top in release.batched.batches[0]
    )


@contextmanager
def open_tables(release: Release, within: Path) -> Iterator[AreaTables]:
    with TemporaryDirectory(dir=within) as folder:
        yield AreaTables(release, Scratch(Path(folder)))
