"""The microdata file (PPMF): from one to input files and a pipeline, and a release as one."""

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
from topdown.common.arrays import Counts, Ints
from topdown.common.errors import UserError
from topdown.common.files import owner_only
from topdown.common.scratch import Scratch
from topdown.inputs.cells import Decoder
from topdown.pipeline.attributes import Attribute
from topdown.pipeline.model import PathName
from topdown.publish.exports.files import METHODS, Destination, row_writer
from topdown.publish.exports.microdata import RecordFile, records, spelled, write_areas
from topdown.publish.exports.notes import DictionaryEntry, write_notes
from topdown.reading.chunks import Chunk, read_table
from topdown.reading.columns import Column, whole_numbers
from topdown.reading.formats.text import matches
from topdown.reading.ids import area_column
from topdown.reading.sources import TableFile
from topdown.release.outputs import new_folder
from topdown.release.reader import Release
from topdown.us import census
from topdown.us.census import ATTRIBUTES, ID_PARTS, OVERLAY_WIDTHS, PREFIXES, SHAPE, padded
from topdown.us.pipelines import PIPELINE, write_pipeline

_FILE = "ppmf.csv"
"""The records in a folder that `export` wrote."""
_AREA = dict(zip(["TABBLKST", "TABBLKCOU", "TABTRACTCE", "TABBLKGRPCE", "TABBLK"], ID_PARTS, strict=True))
"""The level whose code each column holds."""
_CELL = dict(zip(["GQTYPE_PL", "VOTING_AGE", "CENHISP", "CENRACE"], ATTRIBUTES, strict=True))
_OLD_SPELLINGS = {"TABTRACT": "TABTRACTCE", "TABBLKGRP": "TABBLKGRPCE"}
"""The headings of the 2010 demonstration files, and what they became in 2020."""
_RECORD_TYPES = {"3": "In a housing unit", "5": "In group quarters"}
_AMOUNTS = ("housing_units", *census.FACILITY_COLUMNS)
_NURSING_FACILITY = 3
_IDS_PER_STATE = 10 ** (PREFIXES["block"] - PREFIXES["state"])
_log = logging.getLogger("topdown")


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
    if Path(file, METHODS).is_file() and Path(file, _FILE).is_file():
        file = Path(file, _FILE)  # The rest of an exported folder describes it.
    with new_folder(Path(out)) as folder:
        areas = None if blocks is None else _read_blocks(Path(blocks), encoding)
        listed = None if areas is None else areas["geoid"].cast(pa.int64()).to_numpy()
        inhabited = _write_counts(_read_persons(Path(file), encoding, listed), folder)
        if areas is None:
            if not len(inhabited):
                raise UserError(f"{file}: holds nobody, so it names no blocks; list them with --blocks")
            areas = pa.table({"geoid": padded(inhabited)})
        with row_writer(folder / "areas.parquet") as append:
            append(areas)
        write_pipeline(folder / PIPELINE, "ppmf", areas.column_names, public=public)
    if "housing_units" not in areas.column_names:
        _log.info("A PPMF gives no housing units, facilities, places or districts. --blocks can add them.")
    _log.info(f"Wrote {Path(out) / PIPELINE}, for {len(areas):,} blocks.")
    return Path(out) / PIPELINE


def _write_counts(persons: Iterable[Counts], folder: Path) -> Ints:
    """Write one row for each block and cell with people. Returns those blocks' ids, in order.

    People may come in any order, so they are sorted on disk, and memory holds one state at a time.
    """
    inhabited = []
    with (
        TemporaryDirectory(dir=folder) as waiting,
        row_writer(owner_only(folder / "counts.parquet")) as append,
    ):
        scratch = Scratch(Path(waiting))
        scratch.spill("persons", persons)
        for first in range(0, 10 ** PREFIXES["block"], _IDS_PER_STATE):
            state = scratch.gather("persons", first, first + _IDS_PER_STATE)
            if len(state.areas) or not first:  # A file of nobody still has its columns.
                blocks, positions = np.unique(state.areas + first, return_inverse=True)
                append(census.counts_table(padded(blocks), state._replace(areas=positions)))
                inhabited.append(blocks)
    return np.concatenate(inhabited)


def _read_persons(path: Path, encoding: str | None, listed: Ints | None) -> Iterator[Counts]:
    """Batches of people, whose areas are their blocks' ids as numbers. `listed` blocks are sorted."""
    decoders = {
        heading: Decoder(heading, Attribute.model_validate(tuple(ATTRIBUTES[name])))
        for heading, name in _CELL.items()
    }
    widths = {heading: len(range(*ID_PARTS[level])) for heading, level in _AREA.items()}
    del widths["TABBLKGRPCE"]  # It repeats the first digit of TABBLK.
    with tqdm(desc="import", unit=" people", unit_scale=True, disable=None) as progress:
        for chunk in _chunks(path, encoding, [*widths, *decoders]):
            ids = area_column(chunk, widths)
            blocks = _block_numbers(ids)
            if listed is not None:
                nearest = listed.take(np.searchsorted(listed, blocks), mode="clip")
                ids.refuse(nearest != blocks, "is not in the list of blocks")
            columns = {name: chunk.column(name) for name in decoders}
            cell = [decoders[name].positions(column)[column.codes] for name, column in columns.items()]
            for row in np.flatnonzero((cell[0] == _NURSING_FACILITY) & (cell[1] == 0)).tolist():
                raise UserError(f"{chunk.place(row)}: the 2020 rules allow nobody under 18 in GQTYPE_PL 3")
            yield Counts(blocks[ids.codes], np.ravel_multi_index(cell, SHAPE), np.ones(len(chunk), np.int64))
            progress.update(len(chunk))


def _read_blocks(path: Path, encoding: str | None) -> pa.Table:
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
    return pc.if_else(matches(codes, f"^({census.IN_NONE})$"), None, ids)


def _block_numbers(ids: Column) -> Ints:
    """Each of the column's `values` as a number. No state is 00, so that is a larger area's id, padded."""
    ids.refuse(~matches(ids.values, "^(0[1-9]|[1-9][0-9])[0-9]{13}$"), "is not the 15 digits of a block")
    return np.asarray(ids.values.cast(pa.int64()))


def _chunks(
    path: Path, encoding: str | None, columns: Sequence[str], optional: Sequence[str] = ()
) -> Iterator[Chunk]:
    file = TableFile(path=path, encoding=encoding)
    try:
        yield from read_table(file, columns, "ppmf", optional=optional, spellings=_OLD_SPELLINGS)
    except UserError as error:  # The readers point to a pipeline's keys, where an import has one option.
        message = str(error).replace("ppmf.encoding", "--encoding")
        raise UserError(re.split(r"\. To count such rows|\. If both are meant", message)[0]) from None


def export_ppmf(release: Release, destination: Destination, modelled: bool) -> None:
    """In the 2020 layout."""
    margin = census.bureau_margin(release.pipeline.cells, list(ATTRIBUTES))
    if margin is None:
        raise UserError(
            f"{release.folder}: a PPMF needs {census.needed(list(ATTRIBUTES))}, as attributes or recodes. "
            "Use --format microdata for any other schema"
        )
    census.geoids(release, [PREFIXES["block"]])
    positions = np.unravel_index(np.arange(margin.size), SHAPE)
    # For each column, the position of each entry's code, and the codes with their labels.
    columns = {"RTYPE": (np.sign(positions[0]), _RECORD_TYPES)}
    for (heading, name), own in zip(_CELL.items(), positions, strict=True):
        codes = [str(value).zfill(len(str(ATTRIBUTES[name][-1]))) for value in ATTRIBUTES[name]]
        columns[heading] = own, dict(zip(codes, census.LABELS[name], strict=True))

    def rows(ids: pa.Array, areas: Ints, cells: Ints) -> pa.Table:
        table, entries = {}, margin.entries(cells)
        for heading, level in _AREA.items():
            table[heading] = spelled(pc.utf8_slice_codeunits(ids, *ID_PARTS[level]), areas)
        for heading, (own, labels) in columns.items():
            table[heading] = spelled(pa.array(list(labels)), own[entries])
        return pa.table(table)

    path = destination.main(_FILE)
    file = RecordFile(release, path, list(ATTRIBUTES), modelled)
    file.write((rows(*run) for run in records(release)), quoted=False)
    dictionary = [
        DictionaryEntry(path.name, heading, f"{level.replace('_', ' ').capitalize()} code, as text")
        for heading, level in _AREA.items()
    ]
    for heading, (_, labels) in columns.items():
        dictionary += [DictionaryEntry(path.name, heading, label, code) for code, label in labels.items()]
    dictionary += file.entries + write_areas(release, destination, "geoid")
    write_notes(destination, [release], file.about, dictionary)
