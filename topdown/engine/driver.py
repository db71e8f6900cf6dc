"""The run's steps in one process and in memory, for simulations and replays. It publishes nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from threadpoolctl import ThreadpoolController

from topdown.common.arrays import Counts, Ints
from topdown.common.errors import UserError
from topdown.common.schema import Bounds
from topdown.engine import steps
from topdown.engine.passes import Arrays, downward, upward
from topdown.geography.batches import Areas, Batch, BatchedGeography
from topdown.pipeline.design import Design
from topdown.pipeline.rules import Facts

thread_pools = cache(ThreadpoolController)


@dataclass(frozen=True)
class Measured:
    """What post-processing may know: each batch's noisy answers `(areas, entries)` and exact facts."""

    answers: Callable[[Batch], Ints]
    facts: Callable[[Areas], Facts]


def postprocess(design: Design, batched: BatchedGeography, measured: Measured) -> Counts:
    """The tables of the smallest areas, sorted. They are those that a run makes from the same answers."""
    with thread_pools().limit(limits=1):
        kept = _upward(design, batched, measured)
        tables: dict[str, Counts] = {}
        for batch in batched.all:
            areas, (bounds, own) = batched.areas(batch), kept.pop(batch.key)
            answers, above = partial(measured.answers, batch), tables.get(batch.parent_key)
            tables[batch.key] = downward(design, areas, answers, own, bounds, above)[0]
    parts = [(batch.start, tables[batch.key]) for batch in batched.batches[-1]]
    return Counts.join([counts._replace(areas=counts.areas + np.int64(start)) for start, counts in parts])


def _upward(
    design: Design, batched: BatchedGeography, measured: Measured
) -> dict[str, tuple[Bounds, Arrays]]:
    kept: dict[str, tuple[Bounds, Arrays]] = {}

    def visit(batch: Batch) -> tuple[Bounds, Arrays]:
        children = [visit(batched.batches[batch.depth + 1][number]) for number in batch.children]
        facts = measured.facts(batched.areas(batch))
        bounds, fault = steps.bound(design, facts, [child[0] for child in children])
        if fault:
            raise UserError(fault)
        sums, own = upward(design, facts, measured.answers(batch), [child[1] for child in children])
        kept[batch.key] = bounds, own
        return steps.sum_bounds(facts.areas, bounds), sums

    for batch in batched.batches[0]:
        visit(batch)
    return kept
