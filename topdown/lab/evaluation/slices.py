"""True and published tables that need not fit in memory. They are compared a slice of areas at a time.

Only each area's figures are then held. What goes to disk is encrypted with a key that is never stored.
"""

import pickle
import weakref
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import numpy as np

from topdown.common.arrays import Counts, Ints, run_starts
from topdown.common.runs import Runs, RunWriter, own_key
from topdown.common.schema import Schema
from topdown.geography.tree import Geography
from topdown.lab.evaluation.comparison import Comparison
from topdown.reading.fields import Where

_ENTRIES = 250_000
"""Of both tables in a slice, unless one area has more."""
_FIGURES = "sizes", "published_sizes", "absolute", "worst", "squared", "occupied", "diversities", "reliable"


class _Slices:
    """The cells of some areas, in a file that has no name and goes when this does."""

    def __init__(self, areas: int, cells: int, sides: Sequence[Iterable[Counts]]) -> None:
        self._file = TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places: list[tuple[int, int, int]] = []
        with TemporaryDirectory(prefix="topdown-evaluate-") as folder:
            entries = np.ones(areas, np.int64)
            folders = Path(folder, "true"), Path(folder, "published")
            for own, chunks in zip(folders, sides, strict=True):
                _spill(own, chunks, entries)
            starts = run_starts(entries.cumsum() // _ENTRIES).tolist() or [0]
            for start, stop in pairwise([*starts, areas]):
                tables = (Counts.join(list(Runs(own, own_key(), range(start, stop)))) for own in folders)
                part = Comparison.of_areas(stop - start, cells, *tables)
                offset = self._file.tell()
                size = self._file.write(own_key().seal(pickle.dumps(part), str(start)))
                self._places.append((start, offset, size))

    def __iter__(self) -> Iterator[tuple[int, Comparison]]:
        """Each slice, with its first area. Only what this process sealed can open, so it is safe to load."""
        for start, offset, size in self._places:
            self._file.seek(offset)
            yield start, pickle.loads(own_key().open(self._file.read(size), str(start)))


def _spill(folder: Path, chunks: Iterable[Counts], entries: Ints) -> None:
    """Write a table in short runs, and add each area's rows to `entries`."""
    folder.mkdir()
    writer, held = RunWriter(folder, own_key()), 0
    for chunk in chunks:
        writer.add(chunk)
        np.add.at(entries, chunk.areas, 1)
        if (held := held + len(chunk.areas)) >= _ENTRIES:
            writer.flush()
            held = 0
    writer.flush()


class _StoredComparison(Comparison):
    """What a comparison says of each area, without its tables."""

    def __init__(self, areas: int, slices: Iterable[Comparison]) -> None:
        figures, start = vars(self), 0
        for part in slices:
            for name in _FIGURES:
                own = np.asarray(getattr(part, name))
                if name not in figures:
                    figures[name] = np.empty((*own.shape[:-1], areas), own.dtype)
                figures[name][..., start : start + own.shape[-1]] = own
            start += len(part.sizes)


class SlicedRecords:
    """As `Records`, from the smallest areas' tables in chunks of any order."""

    withheld: tuple[int, ...] = ()

    def __init__(
        self, schema: Schema, geography: Geography, truth: Iterable[Counts], published: Iterable[Counts]
    ) -> None:
        self.schema = schema
        self.geography = geography
        self._smallest = _Slices(len(geography.levels[-1]), schema.size, [truth, published])
        self._summed = {geography.levels[-1].name: self._smallest}

    def table(self, name: str, by: tuple[str, ...], where: Where | None = None) -> Comparison:
        return _StoredComparison(len(self.geography.areas_of(name)[0]), self.slices(name, by, where))

    def slices(self, name: str, by: tuple[str, ...], where: Where | None = None) -> Iterator[Comparison]:
        """The table, in the order of its areas."""
        if name not in self._summed:
            ids, positions = self.geography.areas_of(name)
            sides = [self._grouped(side, positions) for side in ("true", "published")]
            self._summed[name] = _Slices(len(ids), self.schema.size, sides)
        margin = self.schema.margin(by)
        for _, cells in self._summed[name]:
            yield cells.by(margin, self.schema.matches(where or {}, cells.entries))

    def into(self, side: str, groups: Ints) -> Counts:
        """The "true" or the "published" table in memory, summed into `groups`. An area in -1 is left out."""
        return Counts.join(list(self._grouped(side, groups))).summed()

    def bounds(self, figures: Ints) -> tuple[Ints, Ints]:
        return figures, figures

    def _grouped(self, side: str, groups: Ints) -> Iterator[Counts]:
        for start, part in self._smallest:
            table = getattr(part, side).tocoo()
            areas = groups[start + table.row]
            kept = areas >= 0
            yield Counts(areas[kept], part.entries[table.col[kept]], table.data[kept]).summed()
