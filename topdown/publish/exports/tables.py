"""The published tables as CSV files."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from topdown.publish.exports.files import DICTIONARY, Destination, distinct, plain_name, write_rows
from topdown.publish.exports.grids import Grid
from topdown.publish.exports.notes import DictionaryEntry, write_notes
from topdown.release.reader import Release


def export_csv(release: Release, grids: Sequence[Grid], about: list[str], destination: Destination) -> None:
    entries = []
    names = distinct([plain_name(grid.name) for grid in grids], [Path(DICTIONARY).stem], most=60)
    for name, grid in zip(names, grids, strict=True):
        path, headings = destination.folder / f"{name}.csv", grid.headings
        write_rows(path, (pa.table(block, headings) for block in grid.blocks()), release.private)
        entries += [DictionaryEntry(path.name, "", text) for text in (grid.title, *grid.notes)]
        entries += grid.entries(path.name)
    write_notes(destination, [release], about, entries)
