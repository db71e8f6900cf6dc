"""The invariant `populated`: an area is published as empty exactly when it is.

The kernel's answer becomes a column of the geography, and a constraint on that column keeps the empty areas
empty. Each of the others needs a record in one of its smallest areas, which may lie under different parents.
Which of them are inhabited is confidential, so the noisy answers choose one, and it gets a lower bound.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from topdown.common.arrays import Bools, Floats, Ints
from topdown.common.errors import UserError
from topdown.engine.observing import observe
from topdown.engine.storage import BatchStore
from topdown.geography.batches import Batch, BatchedGeography
from topdown.geography.tree import Geography
from topdown.pipeline.model import Pipeline
from topdown.postprocess.groups import tally
from topdown.postprocess.round.highs import Program, minimise_whole


def with_populated(pipeline: Pipeline, geography: Geography, answer: Bools) -> Geography:
    """The geography with the kernel's answer for each smallest area, which until now was taken to be yes."""
    table, name = geography.table, pipeline.populated_column
    column = pa.array(answer.astype(np.int64))
    return replace(geography, table=table.set_column(table.column_names.index(name), name, column))


def must_have_somebody(store: BatchStore, batched: BatchedGeography, measured: bool) -> Bools:
    """One smallest area in each populated area that the bounds would let be empty: `(smallest areas,)`.

    Whether there is a choice that meets the other rules does not depend on the noise. So this refuses, if
    ever, before anything is `measured`.
    """
    pipeline, geography, batches = store.design.pipeline, batched.geography, batched.batches[-1]
    areas = geography.areas_of(pipeline.populated[-1])[1]
    low, high = np.hstack([_bounds_of_totals(store, batch) for batch in batches])
    populated = (np.asarray(geography.table[pipeline.populated_column]) > 0) & (areas >= 0)
    needy = np.setdiff1d(areas[populated], areas[low > 0])
    options = np.flatnonzero(np.isin(areas, needy) & (high > 0))
    totals = np.zeros(len(areas))
    if measured:
        totals = np.concatenate([_noisy_totals(store, batch) for batch in batches])
    larger, room = _room(store, batched, low)
    chosen = _assign(
        np.searchsorted(needy, areas[options]), len(needy), larger[options], room, totals[options]
    )
    if chosen is None:
        raise UserError(
            f"invariants.{pipeline.populated[-1]}: the counts that are taken from an earlier release leave "
            "no record for some populated area. Declare populated there too, or not here"
        )
    return np.isin(np.arange(len(areas)), options[chosen])


def _assign(areas: Ints, count: int, larger: Ints, room: Floats, totals: Floats) -> Ints | None:
    """One option for each of `count` areas, with the greatest sum of `totals` that the `room` allows."""
    order = np.lexsort([-totals, areas])
    best = order[np.unique(areas[order], return_index=True)[1]]
    if len(best) == count and (np.bincount(larger[best], minlength=len(room)) <= room).all():
        return best
    # A transportation problem, whose vertices are whole.
    options, once = np.arange(len(areas)), np.ones(count)
    matrix = tally(
        np.r_[areas, count + larger], np.r_[options, options], count + len(room), len(areas)
    ).tocsc()
    limits = np.r_[once, np.zeros(len(room))], np.r_[once, room]
    taken = minimise_whole(
        Program(-totals, np.ones(len(areas)), matrix.indptr, matrix.indices, matrix.data, *limits)
    )
    return None if taken is None else np.flatnonzero(taken)


def _room(store: BatchStore, batched: BatchedGeography, low: Floats) -> tuple[Ints, Floats]:
    """Each smallest area's ancestor at the lowest level of exact totals, and what `low` leaves of those."""
    for depth, invariants in reversed(list(enumerate(store.design.rules.invariants))):
        for margin in invariants.values():
            exact = [store.facts(batch).invariants[:, : margin.size] for batch in batched.batches[depth]]
            larger = batched.geography.ancestors(depth)
            return larger, np.vstack(exact).sum(axis=1) - np.bincount(larger, low)
    return np.zeros(len(low), np.int64), np.array([np.inf])


def _bounds_of_totals(store: BatchStore, batch: Batch) -> Floats:
    """`(2, areas)`. Each cluster's last row is all of it, and the clusters hold every cell."""
    wholes = np.array(store.design.rows[-1].clusters.starts[1:]) - 1
    return np.array([side[:, wholes].sum(axis=1) for side in store.work.load(f"bounds-{batch.key}")])


def _noisy_totals(store: BatchStore, batch: Batch) -> Floats:
    """The sum of each query's answers, pooled by precision."""
    own = observe(store.design, store.areas(batch), store.answers("measurements", batch))
    sizes = [margin.size for margin in own.margins]
    if not sizes:
        return np.zeros(len(batch))
    weights = own.weights / sizes
    return np.asarray((np.repeat(weights, sizes, axis=1) * own.values).sum(axis=1) / weights.sum(axis=1))
