"""Parsing a microdata file (PPMF), and the public list of blocks that may go with it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common import limits
from topdown.common.arrays import Ints
from topdown.common.errors import UserError
from topdown.common.margins import Axis
from topdown.inputs.columns import Column, Labels, fold, matches, whole_numbers
from topdown.inputs.header import Request
from topdown.inputs.ids import area_column
from topdown.inputs.tables import Chunk, read_chunks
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


@dataclass(frozen=True)
class _Request(Request):
    """Also finds columns under their older spellings, and reads the `optional` ones that are there."""

    optional: Sequence[str] = ()

    def locate(self, headings: Sequence[str], place: str) -> dict[str, int]:
        headings = _respelled(headings)
        present = [name for name in self.optional if name in fold(headings)]
        return Request.locate(replace(self, columns=[*self.columns, *present]), headings, place)

    def best_row(self, rows: Sequence[Sequence[str]]) -> tuple[int, int]:
        return super().best_row([_respelled(row) for row in rows])


def read_persons(path: Path, encoding: str | None, listed: Ints | None) -> Iterator[tuple[Ints, Ints]]:
    """Batches of people: each one's block id as a number, and their cell. `listed` blocks are sorted."""
    labels = {
        PPMF_ATTRIBUTES[name]: Labels(
            Axis(PPMF_ATTRIBUTES[name], tuple(values), k, tuple(range(len(values))))
        )
        for k, (name, values) in enumerate(ATTRIBUTES.items())
    }
    for chunk in _chunks(path, _Request([*PPMF_AREA, *labels], "ppmf", encoding)):
        ids = area_column(chunk, PPMF_AREA)
        blocks = _block_numbers(ids)
        if listed is not None:
            nearest = listed.take(np.searchsorted(listed, blocks), mode="clip")
            ids.refuse(nearest != blocks, "is not in the list of blocks")
        columns = {name: chunk.column(name) for name in labels}
        positions = [labels[name].positions(column)[column.codes] for name, column in columns.items()]
        for row in np.flatnonzero((positions[0] == _NURSING_FACILITY) & (positions[1] == 0)):
            raise UserError(f"{chunk.place(int(row))}: the 2020 rules allow nobody under 18 in GQTYPE_PL 3")
        yield blocks[ids.codes], np.ravel_multi_index(positions, SHAPE)


def read_blocks(path: Path, encoding: str | None) -> pa.Table:
    """The column `geoid`, and whichever overlays and counts of living quarters the file has, by id."""
    request = _Request(
        ["geoid"], "ppmf", encoding, most_rows=limits.AREAS, optional=(*OVERLAY_WIDTHS, *_AMOUNTS)
    )
    parts = [_block_rows(chunk) for chunk in _chunks(path, request)]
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


def _chunks(path: Path, request: Request) -> Iterator[Chunk]:
    try:
        yield from read_chunks(path, request)
    except UserError as error:  # The readers point to a pipeline's key, where an import has an option.
        raise UserError(str(error).replace(f"{request.key}.encoding", "--encoding")) from None


def _respelled(headings: Sequence[str]) -> list[str]:
    return [PPMF_OLD_SPELLINGS.get(heading.strip().upper(), heading) for heading in headings]
