"""The least that a run must do: draw each noisy value, write it to Parquet durably, and read it once.

    python benchmarks/floor.py PIPELINE --scratch DIR [--workers N] [--every K]

It uses the run's own batches, noise and file format, with no input and no post-processing. With
`--every K`, only every Kth batch is timed, and the time is scaled by the number of values.
"""

import argparse
import multiprocessing
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

from topdown.common.files import create_exclusively
from topdown.inputs.geography import read_geography
from topdown.pipeline.design import Design
from topdown.pipeline.load import load_pipeline
from topdown.privacy.proposal import Query
from topdown.privacy.randomness import Stream
from topdown.release.parts import encode_answers, read_answers


def one_batch(path: Path, ids: pa.Array, queries: tuple[Query, ...]) -> tuple[int, float, float, float]:
    """The number of values, and the seconds to draw, write and read them."""
    sizes, stream = {query.name: query.margin.size for query in queries}, Stream.open(None)
    start = time.perf_counter()
    noise = [query.noise.draw(np.zeros(len(ids) * query.margin.size, np.int64), stream) for query in queries]
    drawn = time.perf_counter()
    answers = np.hstack([each.reshape(len(ids), -1) for each in noise], dtype=np.int64)
    create_exclusively(path, encode_answers(ids, sizes, answers, np.ones(len(sizes))))
    written = time.perf_counter()
    values = read_answers(path, len(ids)).size
    read = time.perf_counter()
    path.unlink()
    return values, drawn - start, written - drawn, read - written


def main(pipeline: Path, scratch: Path, workers: int, every: int) -> None:
    design = Design.of(load_pipeline(pipeline))
    batched, levels = design.batched(read_geography(design.pipeline)), design.budget.levels
    batches = [batch for batch in batched.all if levels[batch.depth]]
    whole = sum(len(batch) * query.margin.size for batch in batches for query in levels[batch.depth])
    jobs = [
        (scratch / f"floor-{batch.key}", pa.array(batched.areas(batch).ids.to_pylist()), levels[batch.depth])
        for batch in batches[::every]
    ]
    with multiprocessing.get_context("spawn").Pool(workers) as pool:
        values, *seconds = np.sum(pool.starmap(one_batch, jobs), axis=0)
    draw, write, read = np.array(seconds) * whole / values / workers
    print(f"{whole:,} values ({values / whole:.0%} timed) on {workers} workers: {draw + write + read:.1f} s")
    print(f"draw {draw:.1f} s, write {write:.1f} s, read {read:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pipeline", type=Path)
    parser.add_argument("--scratch", type=Path, required=True)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--every", type=int, default=1)
    main(**vars(parser.parse_args()))
