"""A release's counts added up into rows of any kind, in bounded memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from topdown.common.arrays import Counts, Ints
from topdown.common.scratch import Scratch
from topdown.release.reader import Release

_NUMBERS_AT_ONCE = 2_000_000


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


@contextmanager
def open_tables(release: Release, within: Path) -> Iterator[AreaTables]:
    with TemporaryDirectory(dir=within) as folder:
        yield AreaTables(release, Scratch(Path(folder)))
