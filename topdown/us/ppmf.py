"""From a microdata file (PPMF) to input files and a pipeline."""

import logging
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from topdown.common.arrays import Ints, run_starts
from topdown.common.errors import UserError
from topdown.common.files import owner_only
from topdown.pipeline.load import PathName
from topdown.publish.exports.destination import METHODS
from topdown.publish.exports.files import row_writer
from topdown.release.outputs import new_folder
from topdown.us.census import PREFIXES, SHAPE, counts_table, padded
from topdown.us.layouts import PPMF_FILE
from topdown.us.pipelines import PIPELINE, write_pipeline
from topdown.us.ppmf_files import OVERLAY_WIDTHS, read_blocks, read_persons

_log = logging.getLogger("topdown")
_CELLS = math.prod(SHAPE)
_KEYS_PER_STATE = 10 ** (PREFIXES["block"] - PREFIXES["state"]) * _CELLS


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
        write_pipeline(
            folder / PIPELINE, "ppmf", columns=areas.column_names, overlays=overlays, public=public
        )
    if "housing_units" not in areas.column_names:
        _log.info("A PPMF gives no housing units, facilities, places or districts. --blocks can add them.")
    _log.info(f"Wrote {Path(out) / PIPELINE}, for {len(areas):,} blocks.")
    return Path(out) / PIPELINE


def _write_counts(persons: Iterable[tuple[Ints, Ints]], folder: Path) -> Ints:
    """Write one row for each block and cell with people. Returns those blocks' ids, in order."""
    empty = np.zeros(0, np.int64)
    inhabited = [empty]
    with row_writer(owner_only(folder / "counts.parquet")) as append:
        append(counts_table(padded(empty), empty, empty))
        for keys, counts in _counts_by_state(persons, folder):
            blocks, cells = np.divmod(keys, _CELLS)
            append(counts_table(padded(blocks), cells, counts))
            inhabited.append(blocks[run_starts(blocks)])
    return np.concatenate(inhabited)


def _counts_by_state(persons: Iterable[tuple[Ints, Ints]], folder: Path) -> Iterator[tuple[Ints, Ints]]:
    """Each state's distinct `block * cells + cell`, with their counts.

    Rows may come in any order, so they wait on disk by state, and memory holds one state at a time.
    """
    with (
        TemporaryDirectory(dir=folder) as scratch,
        tqdm(desc="import", unit=" people", unit_scale=True, disable=None) as progress,
    ):
        for blocks, cells in persons:
            keys, counts = np.unique(blocks * _CELLS + cells, return_counts=True)
            for rows in np.split(np.column_stack([keys, counts]), run_starts(keys // _KEYS_PER_STATE)[1:]):
                with Path(scratch, f"{rows[0, 0] // _KEYS_PER_STATE:02}").open("ab") as file:
                    file.write(rows.tobytes())
            progress.update(len(blocks))
        for state in sorted(Path(scratch).iterdir()):
            rows = np.fromfile(state, np.int64).reshape(-1, 2)
            rows = rows[np.argsort(rows[:, 0])]
            starts = run_starts(rows[:, 0])
            yield rows[starts, 0], np.add.reduceat(rows[:, 1], starts)
