"""Square grids: the cells that each area touches, by a public file, and the piece in which a record lies.

A *piece* is the part of an area that lies in one cell of the finest grid. A cell holds its western and
southern edges, and is known by its south-western corner.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common import limits
from topdown.common.arrays import Floats, Ints
from topdown.common.errors import UserError, unknown
from topdown.geography.tree import Geography, flat
from topdown.pipeline.model import Pipeline
from topdown.reading.chunks import Chunk, matching
from topdown.reading.columns import Column, coordinates
from topdown.reading.formats.tables import Request
from topdown.reading.ids import AreaIndex, area_column, read_whole
from topdown.reading.sources import GeographySource

_BOUNDARIES = (".gpkg", ".geojson", ".json", ".shp", ".zip", ".fgb")
_CELL_ID = r"^(?P<system>(?:[A-Z]{2}_)?CRS\d+)RES(?P<size>[1-9]\d{0,8})mN(?P<y>-?\d{1,9})E(?P<x>-?\d{1,9})$"
_HAIR = 1e-6
"""Metres by which a cell is shrunk, so that an area that only runs along its edge has no piece in it."""
_SET_SYSTEM = (
    "Set geography.crs to the system in metres that the records' coordinates are in, as in EPSG:3035"
)


class Cells(NamedTuple):
    """The corners of some cells, in metres. `system` begins their ids, as `CRS3035` does."""

    system: str
    x: Ints
    y: Ints

    @staticmethod
    def parse(column: Column, size: int) -> "Cells":
        """The cell of this size that holds each row's, from INSPIRE ids."""
        parts = pc.extract_regex(pc.replace_substring(pc.utf8_upper(column.values), "MN", "mN"), _CELL_ID)
        example = "CRS3035RES1000mN2684000E4334000"
        column.refuse(parts.is_null(), f"is not the INSPIRE id of a cell, such as {example}")
        own, x, y = (np.asarray(parts.field(name).cast(pa.int64())) for name in ("size", "x", "y"))
        column.refuse((size % own != 0) | (x % own != 0) | (y % own != 0), f"lies in no one cell of {size} m")
        systems = parts.field("system")
        system = systems[column.codes[0]].as_py()
        column.refuse(pc.not_equal(systems, system), f"does not begin with {system}, as others do")
        return Cells(system, (x // size * size)[column.codes], (y // size * size)[column.codes])

    @staticmethod
    def of(geography: Geography, grid: str, size: int) -> "Cells":
        """The cell of each smallest area."""
        return Cells.parse(Column.of(grid, flat(geography.table[grid]), str), size)

    def ids(self, size: int) -> pa.Array:
        """The INSPIRE id of the cell of this size that holds each."""
        x, y = (pa.array(each // size * size).cast(pa.string()) for each in (self.x, self.y))
        return pc.binary_join_element_wise(f"{self.system}RES{size}mN", y, "E", x, "")


def read_pieces(
    source: GeographySource, columns: Sequence[str], numbers: Sequence[str]
) -> tuple[Column, dict[str, Column], Cells]:
    """As `read_whole`, with a row for each cell that an area touches. An area's rows may repeat a cell."""
    size = source.grids[source.finest_grid]
    if source.cell:
        ids, read = read_whole(source, [*columns, source.cell], "geography", numbers)
        return ids, read, Cells.parse(read[source.cell], size)
    features, shapes, system = _read_boundaries(source, [*source.area_columns, *columns])
    ids = area_column(features, source.area)
    rows, x, y = _touched(shapes, size, source.buffer)
    if len(lacking := np.setdiff1d(ids.codes, ids.codes[rows])):
        raise ids.error(int(np.argmax(ids.codes == lacking[0])), "has no polygon for its boundary")
    return ids.take(rows), {name: features.column(name).take(rows) for name in columns}, Cells(system, x, y)


def _read_boundaries(source: GeographySource, columns: Sequence[str]) -> tuple[Chunk, Any, str]:
    """The features that `where` chooses, their shapes in metres, and the beginning of their cells' ids."""
    import pyogrio.raw  # Most runs never need these libraries.
    import shapely

    path = source.path
    if not (isinstance(path, Path) and path.suffix.lower() in _BOUNDARIES):
        raise UserError(
            f"geography.path: grids need a file of boundaries ({', '.join(_BOUNDARIES)}). If this is a list "
            "of the cells in each area, name their column in geography.cell"
        )
    if not path.is_file():
        raise UserError(f"{path}: no such file")
    try:
        layers = [name for name, kind in pyogrio.list_layers(path.resolve()) if kind]
        if source.layer not in layers and (source.layer or len(layers) != 1):
            problem = unknown("layer", source.layer, layers) if source.layer else f"choose one of {layers}"
            raise UserError(f"{path}: geography.layer: {problem}")
        # In GeoJSON, GDAL would take a code such as T0101 for a time of day.
        options = {"DATE_AS_STRING": "YES"} if path.suffix.lower().endswith("json") else {}
        about, _, outlines, fields = pyogrio.raw.read(
            path.resolve(), source.layer or layers[0], source.encoding, force_2d=True, **options
        )
        shapes = shapely.from_wkb(outlines)
    except (RuntimeError, UnicodeError, shapely.errors.ShapelyError) as error:
        raise UserError(f"{path}: cannot be read as boundaries: {error}") from None
    request = Request(source, columns, "geography")
    found = request.locate(list(about["fields"]), str(path))
    arrays = {name: pa.array(fields[at], from_pandas=True) for name, at in found.items()}
    features = Chunk(arrays, lambda row: f"{path}, feature {row + 1}", request)
    if not (len(features) and (chosen := matching(features, source.where)).any()):
        raise UserError(f"{path}: lists no areas{' that meet geography.where' if source.where else ''}")
    return features.only(chosen), *_in_metres(shapes[chosen], about["crs"], source)


def _in_metres(shapes: Any, own: str | None, source: GeographySource) -> tuple[Any, str]:
    """The shapes, which are in their file's `own` system, in that of the grids, and that system's name."""
    import pyproj
    import shapely

    if not (wanted := source.crs or own):
        raise UserError(f"{source.path}: the file names no reference system. {_SET_SYSTEM}")
    try:
        system = pyproj.CRS(wanted).to_2d()
        if source.crs and own:
            move = pyproj.Transformer.from_crs(own, system, always_xy=True).transform
            shapes = shapely.transform(shapes, lambda points: np.column_stack(move(*points.T)))
    except pyproj.exceptions.ProjError as error:
        raise UserError(f"geography.crs: {error}") from None
    named = f"{'geography.crs' if source.crs else source.path}: the reference system {system.name}"
    if (unit := system.axis_info[0].unit_name) != "metre" or not system.is_projected:
        raise UserError(
            f"{named} is in {'degrees' if system.is_geographic else unit}, and a grid needs a flat map in "
            f"metres. {_SET_SYSTEM}. The boundaries are then converted to it, but the coordinates are not"
        )
    if not (code := system.to_epsg()):
        raise UserError(f"{named} has no EPSG code, which the ids of cells need. {_SET_SYSTEM}")
    if not np.isfinite(shapely.get_coordinates(shapes)).all():
        raise UserError(f"{source.path}: the boundaries lie outside {system.name}, or are not in {own}")
    return shapes, f"CRS{code}"


def _touched(shapes: Any, size: int, buffer: int) -> Ints:
    """`(3, pieces)`: the position of a shape, and the x and y of a cell that it reaches into."""
    import shapely

    # Island by island, as there may be much sea between them.
    parts, owners = shapely.get_parts(shapes, return_index=True)
    solid = (shapely.get_dimensions(parts) == 2) & ~shapely.is_empty(parts)
    parts, owners = parts[solid], owners[solid]
    boxes = (shapely.bounds(parts) + np.array([-buffer, -buffer, buffer, buffer])) // size
    if np.prod(boxes[:, 2:] - boxes[:, :2] + 1, axis=1).sum() > limits.AREAS:
        raise UserError(f"geography.grids: cells of {size} m pass the limit of {limits.AREAS:,} areas")
    found = [np.zeros((3, 0), np.int64)]
    for part, owner, (west, south, east, north) in zip(parts, owners, boxes.astype(np.int64), strict=True):
        shapely.prepare(part)
        x, reach = np.arange(west, east + 1) * size, buffer - _HAIR
        for y in np.arange(south, north + 1) * size:
            squares = shapely.box(x - reach, y - reach, x + size + reach, y + size + reach)
            found.append(np.array(np.broadcast_arrays(owner, x[shapely.intersects(part, squares)], y)))
        shapely.destroy_prepared(part)
    return np.hstack(found)


class Locator:
    """Finds the smallest area of each row of the input: by its id or, in a grid, by its area and its cell."""

    def __init__(self, pipeline: Pipeline, geography: Geography) -> None:
        assert pipeline.input
        self._source, self.columns = pipeline.input, pipeline.input.area_columns
        self._settings = settings = pipeline.geography
        ids, areas = geography.areas_of(settings.area_level)
        self._areas = AreaIndex(ids)
        if settings.grids:
            self._size = settings.grids[settings.finest_grid]
            cells = Cells.of(geography, settings.finest_grid, self._size)
            self._system = cells.system
            self._pieces = pd.MultiIndex.from_arrays([areas, cells.x.astype(float), cells.y.astype(float)])

    def positions(self, chunk: Chunk) -> Ints:
        ids = area_column(chunk, self._source.area)
        areas = self._areas.positions(ids)
        if not self._settings.grids:
            return areas
        corners = [each // self._size * self._size for each in self._points(chunk)]
        pieces = self._pieces.get_indexer(pd.MultiIndex.from_arrays([areas, *corners]))
        if (pieces < 0).any():
            row = int(pieces.argmin())
            names = self._source.coordinates or [str(self._source.cell)]
            point = ", ".join(f"{name} {chunk.column(name).text(row)!r:.80}" for name in names)
            remedy = "widen every boundary by some metres with geography.buffer"
            if self._settings.cell:
                remedy = "get a full list of cells. One made from the records would show where people live"
            raise ids.error(
                row,
                f"has no cell at {point}. Coordinates are the easting and then the northing, in metres of "
                f"{self._system}. Correct the record's place or its area, or else {remedy}",
            )
        return np.asarray(pieces)

    def _points(self, chunk: Chunk) -> list[Floats]:
        if self._source.coordinates:
            return [_metres(chunk, name) for name in self._source.coordinates]
        column = chunk.column(str(self._source.cell))
        cells = Cells.parse(column, self._size)
        if cells.system.split("_")[-1] != self._system.split("_")[-1]:
            raise column.error(0, f"is in another reference system than the geography's {self._system}")
        return [cells.x.astype(float), cells.y.astype(float)]


def _metres(chunk: Chunk, name: str) -> Floats:
    """Stored numbers are not made into text, as nearly every record has its own."""
    array = chunk.arrays[name]
    stored = pa.types.is_floating(array.type) or pa.types.is_integer(array.type)
    values = array.to_numpy(zero_copy_only=False).astype(float) if stored else coordinates(chunk.column(name))
    if not (known := np.isfinite(values)).all():
        remedy = "Give a record with no address a fixed point in its area, such as the town hall"
        raise UserError(f"{chunk.place(int(known.argmin()))}: {name} is missing. {remedy}")
    return values
