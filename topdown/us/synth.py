"""A synthetic country of any size, in the schemas of the 2020 US census."""

import logging
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from topdown.common import limits
from topdown.common.errors import UserError, unknown
from topdown.pipeline.model import PathName
from topdown.publish.exports.files import row_writer
from topdown.release.outputs import new_folder
from topdown.us.census import counts_table
from topdown.us.country import draw_blocks, draw_country, draw_effects, draw_residents
from topdown.us.dhc import detailed_counts
from topdown.us.pipelines import PIPELINE, InputFiles, write_census

FORMATS = ("parquet", "csv")
SCHEMAS = ("pl94", "dhc")
_OVERLAYS = ("place", "district")
_BLOCK_GROUPS_PER_BATCH = 800


def synth(
    blocks: int, out: PathName, *, seed: int = 0, format: str = "parquet", schema: str = "pl94"
) -> Path:
    """Write a country of exactly `blocks` blocks into a new or empty folder. Returns its pipeline's path.

    That pipeline is the redistricting release. With the `schema` "dhc" there is a second beside it,
    `detailed.yaml`, for detailed tables of the same people that are tied to that release, and
    `census.yaml` has both as products.
    """
    if not 1 <= blocks <= limits.AREAS:
        raise UserError(f"--blocks must be from 1 to {limits.AREAS:,}, not {blocks:,}")
    if seed < 0:
        raise UserError(f"--seed must not be negative, not {seed}")
    if format not in FORMATS:
        raise UserError(unknown("format", format, FORMATS))
    if schema not in SCHEMAS:
        raise UserError(unknown("schema", schema, SCHEMAS))
    detailed = schema == "dhc"
    templates = {PIPELINE: "synth"} | ({"detailed.yaml": "dhc"} if detailed else {})
    with new_folder(Path(out)) as folder:
        people, columns = _write_country(folder, blocks, seed, format, detailed)
        files = InputFiles(columns, _OVERLAYS, suffix=format, detailed=detailed)
        for name, template in templates.items():
            files.write_pipeline(folder / name, template)
        if detailed:
            write_census(folder, {"redistricting": PIPELINE, "detailed": "detailed.yaml"})
    written = ", then ".join(str(Path(out) / name) for name in templates)
    logging.getLogger("topdown").info(f"Made up {people:,} people in {blocks:,} blocks: {written}")
    return Path(out) / PIPELINE


def _write_country(
    folder: Path, blocks: int, seed: int, suffix: str, detailed: bool
) -> tuple[int, list[str]]:
    """Returns the number of people, and the columns of the areas file."""
    people = 0
    rng = np.random.default_rng([seed, 1])  # The details' own, so a seed gives one country in both schemas.
    with (
        row_writer(folder / f"areas.{suffix}") as append_areas,
        row_writer(folder / f"counts.{suffix}") as append_counts,
        row_writer(folder / f"detailed.{suffix}") as append_detailed,
        tqdm(total=blocks, desc="synth", unit=" blocks", unit_scale=True, disable=None) as progress,
    ):
        for areas, counts in batches(blocks, seed):
            append_areas(areas)
            append_counts(counts)
            if detailed:
                append_detailed(detailed_counts(counts, rng))
            people += int(counts["count"].to_numpy().sum())
            progress.update(len(areas))
    return people, areas.column_names


def batches(blocks: int, seed: int = 0) -> Iterator[tuple[pa.Table, pa.Table]]:
    """The rows of the areas file and of the counts file, some 20,000 blocks at a time, in order of id."""
    rng = np.random.default_rng(seed)
    country = draw_country(blocks, rng)
    effects, sizes = draw_effects(country, rng), np.diff(country.starts)
    for start, stop in pairwise([*range(0, len(sizes), _BLOCK_GROUPS_PER_BATCH), len(sizes)]):
        ids = draw_blocks(country, slice(start, stop), rng)
        residents = draw_residents(sizes[start:stop], effects[start:stop], rng)
        areas, cells, counts = residents.counts
        yield pa.table(ids | residents.columns), counts_table(ids["geoid"].take(areas), cells, counts)
