"""Parsing a microdata file (PPMF), and the public list of blocks that may go with it."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common import limits
from topdown.common.arrays import Ints
from topdown.common.errors import UserError
from topdown.inputs.cells import Decoder
from topdown.inputs.chunks import Chunk, read_table
from topdown.inputs.columns import Column, whole_numbers
from topdown.inputs.formats.text import matches
from topdown.inputs.ids import area_column
from topdown.pipeline.attributes import Attribute
from topdown.pipeline.reading import TableFile
from topdown.us.census import ATTRIBUTES, FACILITY_COLUMNS, PREFIXES, SHAPE, padded
from topdown.us.layouts import IN_NONE, PPMF_AREA, PPMF_ATTRIBUTES, PPMF_OLD_SPELLINGS

OVERLAY_WIDTHS = {
    "place": 5,
    "congressional_district": 2,
    "senate_district": 3,
    "house_district": 3,
    "district": 3,
}
"""The overlays that a list of blocks may have, and the length of each one's codes within a state."""
_AMOUNTS = ("housing_units", *FACILITY_COLUMNS)
_NURSING_FACILITY = 3


def read_persons(path: Path, encoding: str | None, listed: Ints | None) -> Iterator[tuple[Ints, Ints]]:
    """Batches of people: each one's block id as a number, and their cell. `listed` blocks are sorted."""
    decoders = {
        PPMF_ATTRIBUTES[name]: Decoder(PPMF_ATTRIBUTES[name], Attribute.model_validate(tuple(values)))
        for name, values in ATTRIBUTES.items()
    }
    for chunk in _chunks(path, encoding, [*PPMF_AREA, *decoders]):
        ids = area_column(chunk, PPMF_AREA)
        blocks = _block_numbers(ids)
        if listed is not None:
            nearest = listed.take(np.searchsorted(listed, blocks), mode="clip")
            ids.refuse(nearest != blocks, "is not in the list of blocks")
        columns = {name: chunk.column(name) for name in decoders}
        positions = [decoders[name].positions(column)[column.codes] for name, column in columns.items()]
        for row in np.flatnonzero((positions[0] == _NURSING_FACILITY) & (positions[1] == 0)):
            raise UserError(f"{chunk.place(int(row))}: the 2020 rules allow nobody under 18 in GQTYPE_PL 3")
        yield blocks[ids.codes], np.ravel_multi_index(positions, SHAPE)


def read_blocks(path: Path, encoding: str | None) -> pa.Table:
    """The column `geoid`, and whichever overlays and counts of living quarters the file has, by id."""
    parts, blocks = [], 0
    for chunk in _chunks(path, encoding, ["geoid"], [*OVERLAY_WIDTHS, *_AMOUNTS]):
        if (blocks := blocks + len(chunk)) > limits.AREAS:
            raise UserError(f"{path}: over the limit of {limits.AREAS:,} areas")
        parts.append(_block_rows(chunk))
    if not parts:
        raise UserError(f"{path}: lists no blocks")
    table = pa.concat_tables(parts, promote_options="default").sort_by("geoid")
    for row in np.flatnonzero(np.diff(table["geoid"].cast(pa.int64()).to_numpy()) == 0):
        raise UserError(f"{path}: block {table['geoid'][row]} is repeated")
    return table


def _block_rows(chunk: Chunk) -> pa.Table:
    ids = area_column(chunk, {"geoid": PREFIXES["block"]})
    rows = {"geoid": padded(_block_numbers(ids)[ids.codes])}
    for name in chunk.arrays:
        if name in _AMOUNTS:
            rows[name] = pa.array(whole_numbers(chunk.column(name)))
        elif name in OVERLAY_WIDTHS:
            rows[name] = _overlay_ids(chunk.column(name), rows["geoid"])
    return pa.table(rows)


def _overlay_ids(column: Column, geoids: pa.Array) -> pa.Array:
    """The Bureau's codes start again in each state, so an id is the state's two digits and then the code.

    A value that is longer than the Bureau's codes, or is no code at all, is an id already.
    """
    texts, width = column.texts(), OVERLAY_WIDTHS[column.name]
    is_code = matches(texts, f"^[0-9A-Z-]{{1,{width}}}$")
    codes = pc.if_else(pc.ascii_is_decimal(texts), pc.ascii_lpad(texts, width, "0"), texts)
    states = pc.utf8_slice_codeunits(geoids, 0, PREFIXES["state"])
    ids = pc.if_else(is_code, pc.binary_join_element_wise(states, codes, ""), texts)
    return pc.if_else(matches(texts, f"^({IN_NONE})$"), None, ids)


def _block_numbers(ids: Column) -> Ints:
    """Each of the column's `values` as a number. No state is 00, so that is a larger area's id, padded."""
    ids.refuse(~matches(ids.values, "^(0[1-9]|[1-9][0-9])[0-9]{13}$"), "is not the 15 digits of a block")
    return np.asarray(ids.values.cast(pa.int64()))


def _chunks(
    path: Path, encoding: str | None, columns: Sequence[str], optional: Sequence[str] = ()
) -> Iterator[Chunk]:
    file = TableFile(path=path, encoding=encoding)
    try:
        yield from read_table(file, columns, "ppmf", optional=optional, spellings=PPMF_OLD_SPELLINGS)
    except UserError as error:  # The readers point to a pipeline's keys, where an import has one option.
        message = str(error).replace("ppmf.encoding", "--encoding")
        raise UserError(re.split(r"\. To count such rows|\. If both are meant", message)[0]) from None
