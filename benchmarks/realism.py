"""Is the synthetic country as hard as real data? Compares non-zero cells per area, at equal population.

Usage: python benchmarks/realism.py [--blocks N] [--data FOLDER]
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pyarrow as pa
from tabulate import tabulate

from topdown.common.arrays import Counts, Floats, Ints
from topdown.us.census import ATTRIBUTES, PREFIXES
from topdown.us.pl94 import import_pl94
from topdown.us.ppmf import import_ppmf
from topdown.us.synth import batches

SMALL_AREAS = ("tract", "block_group", "block")


def real_data(folder: Path) -> Iterator[tuple[str, pd.DataFrame, int, tuple[str, ...]]]:
    """Each data set's name, counts, number of races and whole levels."""
    with TemporaryDirectory() as scratch:
        perry = import_ppmf(folder / "perry-ppmf" / "persons.csv", Path(scratch, "perry"), public=True).parent
        providence = import_pl94(folder / "providence-2018", Path(scratch, "providence")).parent
        for name, place, races, levels in (
            ("perry-ppmf", perry, 63, ("county", *SMALL_AREAS)),
            ("providence-2018", providence, 63, SMALL_AREAS),
            ("illinois-2020", folder / "illinois-2020", 63, ("state", "county", "tract")),
            ("cook-2010", folder / "cook-2010", 7, ("county", *SMALL_AREAS)),
            ("cook-pl94", folder / "cook-pl94", 63, ("county", *SMALL_AREAS)),
        ):
            yield name, pd.read_parquet(place / "counts.parquet"), races, levels


def density(counts: pd.DataFrame, sizes: dict[str, int], level: str) -> tuple[Ints, Ints]:
    """The population and the non-zero cells of each inhabited area. Races past the last kept one join it."""
    positions = [counts[name].to_numpy() - ATTRIBUTES[name].start for name in sizes]
    cells = np.ravel_multi_index(positions, tuple(sizes.values()), mode="clip")
    areas, _ = pd.factorize(counts.geoid.str[: PREFIXES[level]])
    table = Counts(areas, cells, counts["count"].to_numpy()).summed()
    return np.bincount(table.areas, table.counts).astype(np.int64), np.bincount(table.areas)


def at_equal_population(people: Ints, cells: Ints, wanted: Ints) -> Floats:
    """Mean cells at each wanted population, interpolated between bins of areas of like size."""
    bins = np.floor(4 * np.log2(people)).astype(np.int64)
    means = pd.DataFrame({"size": np.log(people), "cells": cells}).groupby(bins).mean()
    return np.asarray(np.interp(np.log(wanted), means["size"], means["cells"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=600_000)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared" / "data")
    args = parser.parse_args()
    synthetic = pa.concat_tables(counts for _, counts in batches(args.blocks)).to_pandas()
    rows = []
    for name, real, races, levels in real_data(args.data):
        sizes = {key: len(values) for key, values in ATTRIBUTES.items() if key in real} | {"race": races}
        for level in levels:
            people, cells = density(real, sizes, level)
            made_up = at_equal_population(*density(synthetic, sizes, level), people).mean()
            counted = [name, np.prod(list(sizes.values())), level, len(people), round(people.mean())]
            rows.append([*counted, cells.mean(), made_up, made_up / cells.mean()])
    headers = ["real data", "schema", "level", "areas", "mean people", "real", "synthetic", "ratio"]
    print(tabulate(rows, headers, "github", floatfmt=[""] * 5 + [".1f", ".1f", ".2f"], intfmt=","))


if __name__ == "__main__":
    main()
