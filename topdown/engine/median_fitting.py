"""The driver's steps for medians. Each stands as drawn, unless its published count shows it to be chance."""

import numpy as np

from topdown.common.arrays import Counts
from topdown.engine.storage import BatchStore
from topdown.geography.batches import Areas, BatchedGeography
from topdown.pipeline.determined import Determined
from topdown.pipeline.rules import split_columns
from topdown.release.median_parts import as_table, group_count, to_publish
from topdown.release.parts import Tables


def mark_determined(store: BatchStore, batched: BatchedGeography, known: Determined) -> None:
    """Tell each batch which of its groups have counts that are no guess. That takes the whole geography."""
    for depth, level in enumerate(store.design.pipeline.levels):
        queries = store.design.budget.queries("medians", depth)
        supports = [
            known.support([axis.name for axis in each.margin.axes[:-1]], None, level) for each in queries
        ]
        official = batched.geography.official(depth)[1]
        for batch in batched.batches[depth] if queries else ():
            rows = slice(official[batch.start], official[batch.stop - 1] + 1)
            marks = [np.ones(1, bool) if each.complete else each.figures(rows) for each in supports]
            store.work.save(f"median-determined-{batch.key}", marks)


def median_tables(store: BatchStore, areas: Areas, counts: Counts) -> Tables:
    batch = areas.batch
    queries = store.design.budget.queries("medians", batch.depth)
    drawn = split_columns(store.answers("medians", batch), [group_count(query) for query in queries])
    determined = store.work.load(f"median-determined-{batch.key}")
    return {
        query.name: as_table(to_publish(query, own, counts, marks))
        for query, own, marks in zip(queries, drawn, determined, strict=True)
    }
