"""The parts of a release. A part is one batch's Parquet file, in the folder of its kind and level."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from topdown.common.arrays import Counts, Ints
from topdown.common.errors import CheckError
from topdown.common.margins import Axis
from topdown.common.schema import Schema
from topdown.geography.batches import Batch
from topdown.geography.tree import FURTHER
from topdown.privacy.measure import Mask

Kind = str
"""What a part holds: a statistic's draw or its fitted tables, or the exact "invariants" or "ties"."""
Tables = Mapping[str, Counts]
"""A statistic's tables `(areas, entries)`, by name."""
FITTED_MEDIANS_SINCE = 3
"""The format version. Before it, `medians/` held the draw itself."""
_ROWS = 2**18
"""Of counts, written or read at once. A column for each attribute takes far more room than `Counts`."""
_VALUES = pa.list_(pa.field("element", pa.int64(), nullable=False))


@dataclass(frozen=True)
class Parts:
    """Where the parts under `folder` are."""

    folder: Path
    levels: Sequence[str]
    format_version: int

    def path(self, kind: Kind, batch: Batch) -> Path:
        """A further level's fitted tables lie apart, as they are not of areas that anybody declared."""
        level = self.levels[batch.depth]
        apart = FURTHER in level and (kind in ("counts", "ties") or kind.startswith("fitted_"))
        folder = (self.folder / "pieces" if apart else self.folder) / folder_name(kind, self.format_version)
        return folder / f"{level}.parquet" / f"part-{batch.number:06}.parquet"


@dataclass(frozen=True)
class Encoding:
    """How a batch's draw is made and stored. The fields are arguments of the kernel's `commit`."""

    encode: Callable[[Sequence[Ints]], bytes]
    masks: Sequence[Mask | None] | None = None
    groups: Ints | None = None


def folder_name(kind: Kind, format_version: int) -> str:
    """Users look for the published figures under the plain name, so the draw "sums" is `sum_measurements`."""
    if kind in ("measurements", "counts", "invariants", "ties") or kind.startswith("fitted_"):
        return kind.removeprefix("fitted_")
    if kind == "medians" and format_version < FITTED_MEDIANS_SINCE:
        return kind
    return f"{kind.removesuffix('s')}_measurements"


def encode_answers(
    ids: pa.Array, sizes: Mapping[str, int], answers: Ints, variances: NDArray[Any] | None = None
) -> bytes:
    """A file with a row per area and query, from `answers`, `(areas, entries)`.

    `variances` is `(queries,)` or `(areas, queries)`, and is left out for exact answers.
    """
    area, query = np.indices((len(ids), len(sizes)), np.int32).reshape(2, -1)
    lengths = np.array(list(sizes.values()), np.int32)[query]
    columns = {
        "area": ids.cast(pa.string()).take(area),
        "query": pa.array(list(sizes), pa.string()).take(query),
        "values": lists_of(answers.ravel(), lengths),
    }
    if variances is not None:
        columns["variance"] = np.broadcast_to(variances, (len(ids), len(sizes))).astype(np.float64).ravel()
    return encode_rows(columns, noisy=variances is not None)


def lists_of(values: Ints, lengths: Ints) -> pa.ListArray:
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, values.astype(np.int64, copy=False), _VALUES)


def encode_rows(columns: Mapping[str, Any], noisy: bool) -> bytes:
    """A file whose column `values` has lists of integers. If they are `noisy`, they do not compress."""
    labels, sink = [name for name in columns if name != "values"], pa.BufferOutputStream()
    pq.write_table(
        pa.table(columns),
        sink,
        # Bit-packed differences hold noise in about 5 bits a value, and are the quickest to write.
        use_dictionary=labels,
        column_encoding={"values.list.element": "DELTA_BINARY_PACKED"},
        compression=dict.fromkeys(labels, "zstd") if noisy else "zstd",
        write_statistics=["area"],
        write_batch_size=65536,
        store_schema=False,
    )
    return bytes(sink.getvalue().to_pybytes())


def read_answers(path: Path, areas: int) -> Ints:
    """The answers `(areas, entries)` of a file made by `encode_answers`."""
    values = pc.list_flatten(read_part(path, ["values"])["values"])
    return np.asarray(values.to_numpy().reshape(areas, -1))


def write_counts(path: Path, ids: pa.Array, schema: Schema, counts: Counts) -> None:
    def rows(start: int, stop: int) -> pa.Table:
        own = Counts(*(field[start:stop] for field in counts))
        return pa.table(key_columns(ids, schema.attributes, own) | {"count": own.counts.astype(np.int64)})

    with pq.ParquetWriter(path, rows(0, 0).schema, compression="zstd") as writer:
        for start in range(0, len(counts.counts), _ROWS):
            writer.write(rows(start, start + _ROWS))


def read_counts(path: Path, ids: pa.Array, schema: Schema) -> Counts:
    """The rows of a part as they stand, with areas as positions in `ids`."""
    names, parts = ["area", *(axis.name for axis in schema.attributes)], []
    with pq.ParquetFile(path) as file:
        columns = file.schema_arrow
        if columns.names != [*names, "count"] or not pa.types.is_integer(columns.field("count").type):
            raise CheckError(f"{path}: the columns should be {', '.join(names)} and an integer count")
        for rows in file.iter_batches(_ROWS, use_threads=False):
            if rows["count"].null_count:
                raise CheckError(f"{path}: the column count holds a missing or unknown value")
            parts.append(
                Counts(*read_keys(path, rows, ids, schema.attributes), np.array(rows["count"], np.int64))
            )
    return Counts.join(parts)


def read_part(path: Path, columns: list[str] | None = None) -> pa.Table:
    with pq.ParquetFile(path) as file:
        return file.read(columns, use_threads=False)


def key_columns(ids: pa.Array, axes: Sequence[Axis], table: Counts) -> dict[str, pa.Array]:
    """Each row's area, and its entry's value on each axis."""
    columns = {"area": ids.cast(pa.string()).take(table.areas)}
    positions = np.unravel_index(table.cells, [len(axis.values) for axis in axes]) if axes else ()
    for axis, position in zip(axes, positions, strict=True):
        columns[axis.name] = pa.array(axis.values).take(position)
    return columns


def read_keys(path: Path, rows: pa.Table, ids: pa.Array, axes: Sequence[Axis]) -> tuple[Ints, Ints]:
    """The areas and entries that `key_columns` wrote."""
    areas, entries = positions_in(path, rows, "area", ids.cast(pa.string())), np.zeros(len(rows), np.int64)
    for axis in axes:
        entries *= len(axis.values)
        entries += positions_in(path, rows, axis.name, pa.array(axis.values))
    return areas, entries


def positions_in(path: Path, table: pa.Table, column: str, values: pa.Array) -> Ints:
    """Each row's position among `values`. `table` was read from `path`."""
    positions = pc.index_in(table[column], values)
    if positions.null_count:
        raise CheckError(f"{path}: the column {column} holds a missing or unknown value")
    return np.array(positions, np.int64)


def difference(first: Counts, second: Counts) -> Counts:
    """`first` less `second`, with no row where they agree."""
    return Counts.join([first, second._replace(counts=-second.counts)]).summed()
