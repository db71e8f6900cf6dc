"""The driver's steps for sums, which follow those for the counts."""

from collections.abc import Iterator

import numpy as np

from topdown.common import limits
from topdown.common.arrays import Counts, Ints
from topdown.common.errors import UserError
from topdown.engine.storage import BatchStore
from topdown.geography.batches import Areas, Batch
from topdown.geography.tree import Geography
from topdown.pipeline.design import Design
from topdown.pipeline.determined import Determined
from topdown.pipeline.moments import variance_of
from topdown.pipeline.rules import split_columns
from topdown.pipeline.statistics import Sum
from topdown.postprocess.pooling import Pooled, pool
from topdown.postprocess.sums import fit_sums, measured_sums
from topdown.release.parts import Tables

_ARRAYS = 8  # About so many arrays of a family's size are held while it is fitted.


def refuse_unfit_sums(design: Design, geography: Geography, known: Determined | None = None) -> None:
    """Raise a `UserError` for a sum that would rest on invented counts, or that would not fit in memory.

    `known` also says what the sources of ties left undetermined.
    """
    pipeline = design.pipeline
    for name, each in pipeline.sums.items():
        depth = each.depth(pipeline.levels)
        known = known or Determined.of(design, geography)
        support = known.support(each.by, each.where, pipeline.levels[depth])
        if not support.complete:
            raise UserError(
                f"sums.{name}: a sum is fitted to the number of its records. {support.reason}. "
                f"{support.remedy}"
            )
        most = limits.FAMILY // (_ARRAYS * pipeline.cells.margin(each.by).size)
        for level in geography.levels[1 : depth + 1]:
            if (children := np.bincount(level.parents).max()) > most:
                raise UserError(
                    f"sums.{name}: one parent has {children:,} areas of {level.name}; with this margin the "
                    f"limit is {most:,}. Add a level in between, or sum by fewer attributes"
                )


def estimate_sums(store: BatchStore, batch: Batch) -> None:
    """Merge a batch's noisy sums with its children's."""
    pipeline, work, areas = store.design.pipeline, store.work, store.areas(batch)
    queries = {query.name: query for query in store.design.budget.queries("sums", batch.depth)}
    noisy = {}
    if queries:
        sizes = [query.margin.size for query in queries.values()]
        noisy = dict(zip(queries, split_columns(store.answers("sums", batch), sizes), strict=True))
    for number, (name, each) in enumerate(pipeline.sums.items()):
        counts = _records(store, batch, number, each)
        work.save(f"sum{number}-counts-{batch.key}", counts.into(areas.parents))
        lowest = each.depth(pipeline.levels)
        if batch.depth > lowest:
            continue
        records = counts.dense(len(areas), pipeline.cells.margin(each.by).size)
        estimates = []
        if batch.depth < lowest:
            parts = [work.load(f"sum{number}-families-{key}") for key in batch.child_keys]
            estimates.append(Pooled(*map(np.concatenate, zip(*parts, strict=True))))
        if query := queries.get(name):
            assert query.amount
            # Each record was measured less the centre, which the published count puts back.
            uncentred = noisy[name] + float(query.amount.centre) * records
            estimates.append(measured_sums(uncentred, variance_of(query.noise)))
        estimate = pool(estimates) if len(estimates) > 1 else estimates[0]
        work.save(f"sum{number}-estimates-{batch.key}", [records, *estimate])
        work.save(f"sum{number}-families-{batch.key}", estimate.into(areas.families, areas.family_count))


def split_sums(store: BatchStore, batch: Batch) -> None:
    """Share each parent's fitted sums among a batch's areas, within what their counts allow."""
    for number, _, each in _numbered(store, batch):
        areas = store.areas(batch)
        records, *estimate = store.work.load(f"sum{number}-estimates-{batch.key}")
        parents = None
        if batch.depth:
            _, above = store.work.load(f"sum{number}-fitted-{batch.parent_key}")
            parents = above[areas.parents[0] : areas.parents[-1] + 1]
        low, high = (records * end for end in each.ends)
        fitted = fit_sums(Pooled(*estimate), low, high, areas.families, parents)
        store.work.save(f"sum{number}-fitted-{batch.key}", [records, fitted])


def sum_tables(store: BatchStore, areas: Areas) -> Tables:
    """The sums of the batch's level, for the entries of `areas.official` that have records."""
    return {
        name: _official(areas, *store.work.load(f"sum{number}-fitted-{areas.batch.key}"))
        for number, name, _ in _numbered(store, areas.batch)
    }


def _numbered(store: BatchStore, batch: Batch) -> Iterator[tuple[int, str, Sum]]:
    """The sums of the batch's level. Scratch files go by number, as a user's name may not suit a file."""
    pipeline = store.design.pipeline
    for name, each in pipeline.sums_at(batch.depth).items():
        yield list(pipeline.sums).index(name), name, each


def _records(store: BatchStore, batch: Batch, number: int, declared: Sum) -> Counts:
    """The published records by entry. They come from below, as pieces have no published tables."""
    if batch.children:
        return Counts.join(
            [Counts(*store.work.load(f"sum{number}-counts-{key}")) for key in batch.child_keys]
        )
    return declared.entries(store.design.pipeline.cells, Counts(*store.work.load(f"tables-{batch.key}")))


def _official(areas: Areas, records: Ints, fitted: Ints) -> Counts:
    starts = np.searchsorted(areas.official[1], np.arange(len(areas.official[0])))
    rows, entries = np.nonzero(np.add.reduceat(records, starts))
    return Counts(rows, entries, np.add.reduceat(fitted, starts)[rows, entries])
