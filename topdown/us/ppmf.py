"""From a microdata file (PPMF) to input files and a pipeline."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tqdm import tqdm

from topdown.common import limits
from topdown.common.arrays import Counts, Ints, run_starts
from topdown.common.errors import UserError
from topdown.common.files import owner_only
from topdown.common.scratch import Scratch
from topdown.inputs.cells import Decoder
from topdown.pipeline.attributes import Attribute
from topdown.pipeline.model import PathName
from topdown.publish.exports.files import METHODS, row_writer
from topdown.reading.chunks import Chunk, read_table
from topdown.reading.columns import Column, whole_numbers
from topdown.reading.formats.text import matches
from topdown.reading.ids import area_column
from topdown.reading.sources import TableFile
from topdown.release.outputs import new_folder
from topdown.us.census import (
    ATTRIBUTES,
    FACILITY_COLUMNS,
    IN_NONE,
    PPMF_AREA,
    PPMF_ATTRIBUTES,
    PPMF_FILE,
    PPMF_OLD_SPELLINGS,
    PREFIXES,
    SHAPE,
    counts_table,
    padded,
)
from topdown.us.pipelines import PIPELINE, InputFiles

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


def read_persons(path: Path, encoding: str | None, listed: Ints | None) -> Iterator[Counts]:
    """Batches of people, whose areas are their blocks' ids as numbers. `listed` blocks are sorted."""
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
        yield Counts(blocks[ids.codes], np.ravel_multi_index(positions, SHAPE), np.ones(len(chunk), np.int64))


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
    return pc.if_else(matches(codes, f"^({IN_NONE})$"), None, ids)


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


_log = logging.getLogger("topdown")
_IDS_PER_STATE = 10 ** (PREFIXES["block"] - PREFIXES["state"])


def import_ppmf(
    file: PathName,
    out: PathName,
    *,
    blocks: PathName | None = None,
    encoding: str | None = None,
    public: bool = False,
) -> Path:
    """Count the people of a PPMF by block and cell. Returns the path of a pipeline for them.

    `blocks` is a public table of every block, with a column `geoid`. Only a PPMF that is `public` can do
    without: its geography is then the blocks where somebody lives, which a release discloses.
    """
    if blocks is None and not public:
        raise UserError(
            "A PPMF does not list empty blocks, and a release would disclose exactly which are inhabited. "
            "Give a public list of every block with --blocks or, if the PPMF is itself public, say --public"
        )
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        raise UserError(f"--encoding: {encoding!r} is not an encoding such as utf-8 or cp1252") from None
    if Path(file, METHODS).is_file() and Path(file, PPMF_FILE).is_file():
        file = Path(file, PPMF_FILE)  # The rest of an exported folder describes it.
    with new_folder(Path(out)) as folder:
        areas = None if blocks is None else read_blocks(Path(blocks), encoding)
        listed = None if areas is None else areas["geoid"].cast(pa.int64()).to_numpy()
        inhabited = _write_counts(read_persons(Path(file), encoding, listed), folder)
        if areas is None:
            if not len(inhabited):
                raise UserError(f"{file}: holds nobody, so it names no blocks; list them with --blocks")
            areas = pa.table({"geoid": padded(inhabited)})
        with row_writer(folder / "areas.parquet") as append:
            append(areas)
        overlays = tuple(name for name in OVERLAY_WIDTHS if name in areas.column_names)
        InputFiles(areas.column_names, overlays, public=public).write_pipeline(folder / PIPELINE, "ppmf")
    if "housing_units" not in areas.column_names:
        _log.info("A PPMF gives no housing units, facilities, places or districts. --blocks can add them.")
    _log.info(f"Wrote {Path(out) / PIPELINE}, for {len(areas):,} blocks.")
    return Path(out) / PIPELINE


def _write_counts(persons: Iterable[Counts], folder: Path) -> Ints:
    """Write one row for each block and cell with people. Returns those blocks' ids, in order.

    People may come in any order, so they are sorted on disk, and memory holds one state at a time.
    """
    inhabited = [np.zeros(0, np.int64)]
    with (
        TemporaryDirectory(dir=folder) as waiting,
        row_writer(owner_only(folder / "counts.parquet")) as append,
    ):
        scratch = Scratch(Path(waiting))
        scratch.spill("persons", _with_progress(persons))
        for first in range(0, 10 ** PREFIXES["block"], _IDS_PER_STATE):
            state = scratch.gather("persons", first, first + _IDS_PER_STATE)
            if len(state.areas) or not first:  # A file of nobody still has its columns.
                blocks = state.areas + first
                append(counts_table(padded(blocks), state.cells, state.counts))
                inhabited.append(blocks[run_starts(blocks)])
    return np.concatenate(inhabited)


def _with_progress(persons: Iterable[Counts]) -> Iterator[Counts]:
    with tqdm(desc="import", unit=" people", unit_scale=True, disable=None) as bar:
        for batch in persons:
            yield batch
            bar.update(len(batch.areas))
