"""The columns that the `geography` section names, gathered from its file and its lookups."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common.errors import UserError, unknown
from topdown.geography.ids import coded
from topdown.inputs.areas import read_whole
from topdown.inputs.columns import Column
from topdown.inputs.ids import AreaIndex, checked_ids, joined, without_marks
from topdown.inputs.smallest import first_conflict, smallest_areas
from topdown.inputs.tables import table_name
from topdown.pipeline.sources import GeographySource, Ids, Lookup, id_columns


class GeographyColumns:
    """`ids` are the smallest areas'. Every other column has the same rows."""

    def __init__(self, source: GeographySource, numeric: Sequence[str]) -> None:
        self._source = source
        *upper, lowest = source.levels.values()
        own = None if lowest.column == source.area else lowest.column
        areas = filter(None, [*(level.column for level in upper), own, *source.overlays])
        parts = [
            part for name in areas for part in id_columns(self._ids(name)) if not self._is_cut(part, name)
        ]
        wanted = list(
            dict.fromkeys([*parts, *(source.names or {}).values(), *numeric, *(source.coordinates or ())])
        )
        looked_up = [name for lookup in source.lookups for name in lookup.columns]
        for name in looked_up:
            if name not in wanted:
                raise UserError(f"geography.lookups: {unknown('column of the geography', name, wanted)}")
        listed = [name for name in wanted if name not in looked_up]
        ids, self.read = read_whole(source, listed, "geography", numeric)
        self.ids = smallest_areas(ids, source)
        for number, lookup in enumerate(source.lookups):
            self.read |= _look_up(lookup, f"geography.lookups.{number}", self.ids)
        if own:
            self._check_lowest(
                joined([self.read[part] for part in id_columns(self._ids(own))], self._ids(own))
            )

    def level(self, name: str) -> Column:
        """The ids of a level above the lowest, with distinct, sorted `values`."""
        level, ids = self._source.levels[name], self.ids
        if level.column:
            column = self._larger(level.column)
            column.require()
            return Column(name, column.values, column.codes, column.place)
        if level.prefix:
            values, codes = coded(pc.utf8_slice_codeunits(ids.values, 0, level.prefix))
            return Column(name, values, codes[ids.codes], ids.place)
        return Column(name, pa.array([name]), np.zeros(len(ids.codes), np.int32), ids.place)

    def overlay(self, name: str) -> Column:
        """An overlay's ids, with distinct, sorted `values`. The empty one stands for "in none"."""
        return self._larger(name)

    def _larger(self, name: str) -> Column:
        *outer, last = id_columns(self._ids(name))
        parts = [self.level(part) if self._is_cut(part, name) else self.read[part] for part in outer]
        return checked_ids(joined([*parts, without_marks(self.read[last])], self._ids(name)))

    def _ids(self, name: str) -> Ids:
        return (self._source.columns or {}).get(name, name)

    def _is_cut(self, part: str, name: str) -> bool:
        """Whether a leading part of `name` is no column, but a level that is cut from the areas' ids."""
        level = self._source.levels.get(part)
        return bool(level and level.prefix) and part in id_columns(self._ids(name))[:-1]

    def _check_lowest(self, column: Column) -> None:
        if (wrong := AreaIndex(self.ids.values).positions(column, wider=True) != self.ids.codes).any():
            row = int(wrong.argmax())
            cause = "the lowest level must be the areas themselves"
            raise column.error(row, f"is not the row's area, {self.ids.text(row)!r}: {cause}")


def _look_up(lookup: Lookup, key: str, ids: Column) -> dict[str, Column]:
    """A lookup's columns in the geography's rows. They are empty for an area that it does not list."""
    listed, columns = read_whole(lookup, list(lookup.columns.values()), key)
    file = table_name(lookup.path, key)
    areas = AreaIndex(ids.values).positions(listed, wider=True)
    if (areas < 0).all() or ((areas < 0).any() and not lookup.wider):
        hint = "nor is any other" if (areas < 0).all() else f"set {key}.wider to true to skip such rows"
        raise listed.error(int(areas.argmin()), f"is not one of the geography's smallest areas; {hint}")
    known = np.flatnonzero(areas >= 0)
    row_of_area = np.full(len(ids.values), -1, np.int32)
    row_of_area[areas[known]] = known
    rows = row_of_area[ids.codes]

    def place(row: int) -> str:
        return listed.place(int(rows[row])) if rows[row] >= 0 else f"{file}: no row for {ids.text(row)!r}"

    found = {}
    for name, heading in lookup.columns.items():
        column = columns[heading].distinct()
        if (column.codes[known] != column.codes[row_of_area[areas[known]]]).any():
            row, earlier = map(int, known[list(first_conflict(areas[known], column.codes[known]))])
            raise listed.error(row, f"is repeated from {listed.place(earlier)} with another {heading}")
        values = pa.concat_arrays([column.values, pa.array([""])])
        used, codes = np.unique(np.append(column.codes, len(column.values))[rows], return_inverse=True)
        found[name] = Column(heading, values.take(used), codes.astype(np.int32), place, column.request)
    return found
