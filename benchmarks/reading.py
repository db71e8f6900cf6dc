"""Time and memory to read a nation's geography and counts.

    python benchmarks/reading.py FOLDER [--blocks 5900000] [--format csv] [--shuffled]

The files are written to FOLDER once, by another process, so that they do not count towards memory.
"""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from topdown.geography.overlays import off_spine_distances
from topdown.geography.tree import from_table
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_records
from topdown.pipeline.model import load_pipeline

ATTRIBUTES = {"gq_type": 8, "voting_age": 2, "hispanic": 2, "race": 63}
PREFIXES = {"state": 2, "county": 5, "tract": 11, "block_group": 12, "block": 15}
ROWS_PER_BLOCK = 10


def write(path: Path, tables: Iterable[pa.Table]) -> None:
    writer = None
    for table in tables:
        kind = pq.ParquetWriter if path.suffix == ".parquet" else pyarrow.csv.CSVWriter
        writer = writer or kind(path, table.schema)
        writer.write_table(table)
    if writer:
        writer.close()


def make_files(areas: Path, counts: Path, blocks: int, shuffled: bool) -> None:
    rng = np.random.default_rng(0)
    numbers = rng.permutation(blocks) if shuffled else np.arange(blocks)
    ids = (
        (numbers // 121_500 + 1) * 10**13
        + numbers // 2025 % 60 * 10**10
        + numbers // 75 % 27 * 10**4
        + numbers // 25 % 3 * 10**3
        + numbers % 25
    )
    geoid = pc.ascii_lpad(pa.array(ids).cast(pa.string()), 15, "0")
    place = pa.array(numbers // 190, mask=numbers // 190 % 3 == 0).cast(pa.string())
    amounts = {f"gq_{kind}": rng.binomial(1, 0.01, blocks) for kind in range(1, 8)}
    write(areas, [pa.table({"geoid": geoid, "place": place, "homes": rng.poisson(24, blocks), **amounts})])

    def rows(start: int) -> pa.Table:
        at = np.arange(start, min(start + 10**6, blocks * ROWS_PER_BLOCK)) // ROWS_PER_BLOCK
        columns = {name: rng.integers(size, size=len(at)) for name, size in ATTRIBUTES.items()}
        area = geoid.take(rng.integers(blocks, size=len(at)) if shuffled else at)
        return pa.table({"geoid": area, **columns, "count": rng.geometric(0.2, len(at))})

    write(counts, map(rows, range(0, blocks * ROWS_PER_BLOCK, 10**6)))


def measure(areas: Path, counts: Path) -> None:
    levels = {"nation": {}} | {name: {"prefix": prefix} for name, prefix in PREFIXES.items()}
    cut = {"overlays": ["place"], "align": ["place"], "size": "homes"}
    pipeline = load_pipeline(
        {
            "input": {"path": counts, "area": "geoid", "count": "count"},
            "geography": {"path": areas, "area": "geoid", "levels": levels, **cut},
            "attributes": {name: list(range(size)) for name, size in ATTRIBUTES.items()},
            "queries": {"detailed": list(ATTRIBUTES)},
            "constraints": [{"where": {"gq_type": k}, "min": {"column": f"gq_{k}"}} for k in range(1, 8)],
            "privacy": {"rho": 1},
        }
    )
    with stage("read_geography"):
        geography = read_geography(pipeline)
    print(f"the geography's table: {geography.table.nbytes / 2**30:.2f} GiB")
    with stage("read_records"):
        print(f"{sum(len(chunk.counts) for chunk in read_records(pipeline, geography)):,} rows")
    with stage("from_table"):
        from_table(geography.table, pipeline.levels)
    with stage("off_spine_distances"):
        off_spine_distances(geography, "place")


@contextmanager
def stage(name: str) -> Iterator[None]:
    start = time.process_time()
    yield
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    now = psutil.Process().memory_info().rss / 2**30
    print(f"{name}: {time.process_time() - start:.1f} s of CPU; {now:.2f} GiB after; peak so far {peak:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--blocks", type=int, default=5_900_000)
    parser.add_argument("--format", choices=["parquet", "csv"], default="parquet")
    parser.add_argument("--shuffled", action="store_true")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    ending = f"{options.blocks}{'-shuffled' * options.shuffled}.{options.format}"
    areas, counts = options.folder / f"areas-{ending}", options.folder / f"counts-{ending}"
    if not counts.exists():
        arguments = areas, counts, options.blocks, options.shuffled
        maker = multiprocessing.get_context("spawn").Process(target=make_files, args=arguments)
        maker.start()
        maker.join()
    measure(areas, counts)


if __name__ == "__main__":
    main()
