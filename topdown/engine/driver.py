"""The one driver of post-processing, for runs, replays, replicates and experiments.

A pass takes one step for each batch. A step reads from a store and writes to it, returns almost nothing, and
may be taken again at no harm. So the same passes run on Dask over files, and in one process in memory.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from topdown.common.arrays import Bools, Counts, Ints
from topdown.common.errors import UserError
from topdown.common.schedule import Order, Scheduler
from topdown.common.schema import Bounds
from topdown.engine import steps, weighted_fitting
from topdown.engine.populated import must_have_somebody
from topdown.engine.storage import BatchStore, MemoryStore
from topdown.geography.batches import Areas, Batch, BatchedGeography
from topdown.pipeline.design import Design
from topdown.pipeline.rules import Facts
from topdown.privacy.proposal import Draw

thread_pools = cache(ThreadpoolController)


@dataclass(frozen=True)
class Pass:
    title: str
    step: Callable[[Any, Batch], Any]
    """A function of the store and a batch."""
    order: Order
    done: Callable[[Any, Batch], bool] = lambda store, batch: False
    """Whether the step can be left out, which spares scheduling it."""


@dataclass(frozen=True)
class Driver:
    """With no `scheduler`, it takes the steps in this process, and shows no progress."""

    store: BatchStore
    batched: BatchedGeography
    scheduler: Scheduler | None = None

    def bound(self) -> None:
        """Pass the bounds up the tree, and refuse rules that cannot be met. This needs no measurement."""
        faults = self.run(Pass("Bounding", _bound, "light"))
        for batch in reversed(self.batched.all):
            if fault := faults[batch]:
                raise UserError(fault)
        if self.store.design.pipeline.populated:
            must_have_somebody(self.store, self.batched, measured=False)

    def fit(self) -> Counter[str]:
        """Fit the counts, after `bound`. Returns the count of unusual events."""
        if self.store.design.pipeline.populated:
            least = must_have_somebody(self.store, self.batched, measured=True)
            for batch in self.batched.batches[-1]:
                self.store.work.save(f"least-{batch.key}", [least[batch.start : batch.stop]])
            self.run(Pass("Bounding the populated areas", _bound_populated, "light"))
        self.run(Pass("Estimating", estimate, "upward", _is_estimated))
        return sum(self.run(Pass("Fitting and rounding", _split, "downward")).values(), Counter())

    def run(self, each: Pass) -> dict[Batch, Any]:
        """What the step gave for each batch. More threads than one would only compete for the cores."""
        store, upward = self.store, self._children_first(self.batched.batches[0])
        ordered = self.batched.all if each.order == "downward" or self.scheduler else upward
        batches = [batch for batch in ordered if not each.done(store, batch)]
        if self.scheduler is None:
            with thread_pools().limit(limits=1):
                return {batch: each.step(store, batch) for batch in batches}
        step = each.step if each.order == "light" else partial(on_one_thread, each.step)
        return self.scheduler.over(each.title, batches, step, store, each.order)

    def _children_first(self, batches: Sequence[Batch]) -> Iterator[Batch]:
        """Depth first, so that few results wait for their parent."""
        for batch in batches:
            yield from self._children_first(
                [self.batched.batches[batch.depth + 1][k] for k in batch.children]
            )
            yield batch


@dataclass(frozen=True)
class Measured:
    """What was measured of the counts: each batch's noisy answers `(areas, entries)` and exact facts."""

    answers: Callable[[Batch], Ints]
    facts: Callable[[Areas], Facts]
    members: Callable[[Batch], Ints] | None = None
    """The answers to any `member_counts`."""

    @property
    def draws(self) -> dict[Draw, Callable[[Batch], Ints]]:
        return {"measurements": self.answers, **({"members": self.members} if self.members else {})}


def postprocess(design: Design, batched: BatchedGeography, measured: Measured) -> Counts:
    """The tables of the smallest areas, sorted. They are those that a run makes from the same answers."""
    store = MemoryStore(design, batched, measured.draws, measured.facts)
    return fit_in_memory(store)


def fit_in_memory(store: MemoryStore) -> Counts:
    """Fit the counts, and return the tables of the smallest areas."""
    driver = Driver(store, store.batched)
    driver.bound()
    driver.fit()
    parts = []
    for batch in store.batched.batches[-1]:
        counts = Counts(*store.work.load(f"tables-{batch.key}"))
        parts.append(counts._replace(areas=counts.areas + np.int64(batch.start)))
    return Counts.join(parts)


def published_counts(store: BatchStore, areas: Areas) -> Counts:
    """A batch's table by official area. Each is a sum of the smallest areas', so ask for children first."""
    batch = areas.batch
    names = [f"totals-{key}" for key in batch.child_keys] or [f"tables-{batch.key}"]
    counts = Counts.join([Counts(*store.work.load(name)) for name in names])
    store.work.save(f"totals-{batch.key}", counts.into(areas.parents))
    return counts.into(areas.official[1])


def on_one_thread(step: Callable[[BatchStore, Batch], Any], store: BatchStore, batch: Batch) -> Any:
    with thread_pools().limit(limits=1):
        return step(store, batch)


def _bound(store: BatchStore, batch: Batch, least: Bools | None = None) -> str | None:
    """Returns what is wrong if the batch's bounds cannot be met, in terms of public facts."""
    work, facts = store.work, store.facts(batch)
    children = [Bounds(*work.load(f"summed-bounds-{key}")) for key in batch.child_keys]
    bounds, fault = steps.bound(store.design, facts, children, least)
    work.save(f"bounds-{batch.key}", bounds)
    work.save(f"summed-bounds-{batch.key}", steps.sum_bounds(facts.areas, bounds))
    return fault


def _bound_populated(store: BatchStore, batch: Batch) -> None:
    _bound(store, batch, None if batch.children else store.work.load(f"least-{batch.key}")[0])


def estimate(store: BatchStore, batch: Batch, answers: Ints | None = None) -> None:
    """A batch's sums are a third of a run's scratch files, so they are removed once its parent is merged.

    A step that holds the batch's `answers` may call this ahead of `Driver.fit`.
    """
    work = store.work
    if _is_estimated(store, batch):  # Dask may run a task twice.
        return
    if store.design.rules.has_weighted_sums:
        weighted_fitting.gather(store, batch)
    children = [steps.Summed.from_arrays(work.load(f"estimates-{key}")) for key in batch.child_keys]
    answers = store.answers("measurements", batch) if answers is None else answers
    sums, known = steps.estimate(store.design, store.facts(batch), answers, children)
    work.save(f"estimates-{batch.key}", sums.arrays())
    if known:
        work.save(f"merged-{batch.key}", known.arrays())
    for key in batch.child_keys:
        work.remove(f"estimates-{key}")


def _is_estimated(store: BatchStore, batch: Batch) -> bool:
    if batch.children:
        return store.work.has(f"merged-{batch.key}")
    return store.work.has(f"estimates-{batch.key}") or store.work.has(f"merged-{batch.parent_key}")


def _split(store: BatchStore, batch: Batch) -> Counter[str]:
    """Fit and round a batch. Returns the count of its unusual events."""
    work = store.work
    if not work.has(f"events-{batch.key}"):
        areas, bounds = store.areas(batch), Bounds(*work.load(f"bounds-{batch.key}"))
        if batch.children:
            known = steps.Known.from_arrays(work.load(f"merged-{batch.key}"))
        else:
            known = steps.measured(store.design, areas, store.answers("measurements", batch))
        above = Counts(*work.load(f"tables-{batch.parent_key}")) if batch.depth else None
        counts, events = steps.split(store.design, areas, known, bounds, above)
        if known.queries and store.design.rules.has_weighted_sums:
            counts = weighted_fitting.meet(store, batch, known.queries, counts)
        work.save(f"tables-{batch.key}", counts)
        work.save(f"events-{batch.key}", [np.frombuffer(json.dumps(events).encode(), np.uint8)])
    return Counter(json.loads(work.load(f"events-{batch.key}")[0].tobytes()))
