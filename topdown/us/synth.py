"""A synthetic country of any size, in the 2020 schema."""

import logging
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from topdown.common import limits
from topdown.common.errors import UserError, unknown
from topdown.pipeline.load import PathName
from topdown.publish.exports.destination import new_folder
from topdown.us.census import counts_table
from topdown.us.country import draw_blocks, draw_country
from topdown.us.output import PIPELINE, table_writer
from topdown.us.people import draw_residents, draw_tilts
from topdown.us.pipelines import write_pipeline

FORMATS = ("parquet", "csv")
_BLOCK_GROUPS_PER_BATCH = 800


def synth(blocks: int, out: PathName, *, seed: int = 0, format: str = "parquet") -> Path:
    """Write a country of exactly `blocks` blocks into a new or empty folder. Returns its pipeline's path."""
    if not 1 <= blocks <= limits.AREAS:
        raise UserError(f"--blocks must be from 1 to {limits.AREAS:,}, not {blocks:,}")
    if seed < 0:
        raise UserError(f"--seed must not be negative, not {seed}")
    if format not in FORMATS:
        raise UserError(unknown("format", format, FORMATS))
    people = 0
    with (
        new_folder(Path(out)) as folder,
        table_writer(folder / f"areas.{format}") as append_areas,
        table_writer(folder / f"counts.{format}") as append_counts,
        tqdm(total=blocks, desc="synth", unit=" blocks", unit_scale=True, disable=None) as progress,
    ):
        for areas, counts in batches(blocks, seed):
            append_areas(areas)
            append_counts(counts)
            people += counts["count"].to_numpy().sum()
            progress.update(len(areas))
        write_pipeline(
            folder / PIPELINE,
            "synth",
            columns=areas.column_names,
            overlays=("place", "district"),
            suffix=format,
        )
    pipeline = Path(out) / PIPELINE
    logging.getLogger("topdown").info(f"Made up {people:,} people in {blocks:,} blocks: {pipeline}")
    return pipeline


def batches(blocks: int, seed: int = 0) -> Iterator[tuple[pa.Table, pa.Table]]:
    """The rows of the areas file and of the counts file, some 20,000 blocks at a time, in order of id."""
    rng = np.random.default_rng(seed)
    country = draw_country(blocks, rng)
    tilts, sizes = draw_tilts(country, rng), np.diff(country.starts)
    for start, stop in pairwise([*range(0, len(sizes), _BLOCK_GROUPS_PER_BATCH), len(sizes)]):
        ids = draw_blocks(country, slice(start, stop), rng)
        residents = draw_residents(sizes[start:stop], tilts[start:stop], rng)
        areas, cells, counts = residents.counts
        yield pa.table(ids | residents.columns), counts_table(ids["geoid"].take(areas), cells, counts)
