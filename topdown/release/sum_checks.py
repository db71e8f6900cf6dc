"""The checks on a release's sums. Like the others, they use none of the machinery that made them."""

import numpy as np
import pyarrow.parquet as pq

from topdown.common.arrays import Counts, run_starts
from topdown.common.errors import CheckError
from topdown.common.schedule import Scheduler, upward_graph
from topdown.geography.batches import Areas, Batch
from topdown.pipeline.sums import sums_at
from topdown.release.reader import Release
from topdown.release.sums import batch_sums


def check_sums(release: Release, workers: int) -> None:
    """Raise a `CheckError` unless every sum fits its count and is the sum of its children's."""
    if release.pipeline.sums:
        graph = upward_graph("sums", release.batched.all, _check_batch, release, pass_results=True)
        tops = [f"sums-{batch.key}" for batch in release.batched.batches[0]]
        Scheduler(threads=workers).run("Verifying the sums", graph, tops)


def _check_batch(release: Release, batch: Batch, *children: dict[str, Counts]) -> dict[str, Counts]:
    """Returns the batch's sums, added up by parent."""
    pipeline, declared = release.pipeline, sums_at(release.pipeline, batch.depth)
    if not declared:
        return {}
    areas = release.batched.areas(batch)
    _check_measurements(release, areas)
    (ids, official), cells, sums = areas.official, release.counts(areas), batch_sums(release, areas)
    for name, each in declared.items():
        own, counts = sums[name], each.entries(pipeline.cells, cells).summed()
        if not (np.array_equal(own.areas, counts.areas) and np.array_equal(own.cells, counts.cells)):
            level = pipeline.levels[batch.depth]
            raise CheckError(f"sums of {level}: {name} should have a row for each entry with records")
        low, high = (counts.counts * end for end in each.ends)
        faults = {
            "is not within its count times its ends": own.areas[(own.counts < low) | (own.counts > high)]
        }
        if batch.depth < each.depth(pipeline.levels):
            below = Counts.join([child[name] for child in children]).into(official)
            wrong = Counts.join([below, own._replace(counts=-own.counts)]).summed()
            faults["is not the sum of its children's"] = wrong.areas
        for fault, faulty in faults.items():
            if len(faulty):
                area = f"{pipeline.levels[batch.depth]} {ids[int(faulty[0])]}"
                raise CheckError(f"the sum {name} of {area} {fault}")
    return {name: own.into(areas.parents[run_starts(official)]) for name, own in sums.items()}


def _check_measurements(release: Release, areas: Areas) -> None:
    queries = release.design.budget.sums[areas.batch.depth]
    if not queries:
        return
    path = release.part("sums", areas.batch)
    with pq.ParquetFile(path) as file:
        table = file.read(use_threads=False)
    complete = (
        table["area"].to_pylist() == np.repeat(areas.ids.to_pylist(), len(queries)).tolist()
        and table["query"].to_pylist() == [query.name for query in queries] * len(areas)
        and table["values"].combine_chunks().value_lengths().to_pylist()
        == [query.margin.size for query in queries] * len(areas)
    )
    if not complete:
        raise CheckError(f"{path} does not measure each of its areas, sums and entries once")
    if not np.allclose(table["variance"], [query.noise.variance for query in queries] * len(areas), 1e-9, 0):
        raise CheckError(f"{path}: a variance is not that of the manifest's noise")
