"""The driver's steps for weighted sums of cells: the `member_counts`, and the ties that cut across others."""

from functools import lru_cache

import numpy as np

from topdown.common.arrays import Counts, Ints
from topdown.engine.storage import BatchStore
from topdown.geography.batches import Batch
from topdown.pipeline.design import Design
from topdown.pipeline.households import member_amounts, member_weights
from topdown.pipeline.moments import variance_of
from topdown.postprocess.groups import sum_rows
from topdown.postprocess.pooling import Pooled, pool
from topdown.postprocess.weighted import FREE, Kinds, Targets, Weights, exchanged, mended

_RULE_VARIANCE = 1e-3
"""That of an exact target, over the least of any estimate's. It outweighs them, but they choose the way."""


def gather(store: BatchStore, batch: Batch) -> None:
    """A batch's targets, from its own answers and its children's targets. An exact one has no variance."""
    design, work, facts = store.design, store.work, store.facts(batch)
    areas, names = facts.areas, [amount.name for amount in member_amounts(design.pipeline).values()]
    if batch.children:
        parts = [work.load(f"summed-targets-{key}") for key in batch.child_keys]
        targets = Targets(*map(np.concatenate, zip(*parts, strict=True)))
    else:
        bounds = design.rules.borrowed_bounds(facts)
        unknown = np.zeros((len(areas), len(names)))
        low, high = (
            np.hstack([unknown, *(bounds[rule.name][side] for rule in design.rules.mended)])
            for side in (0, 1)
        )
        targets = Targets(low, high, np.zeros_like(low))
        targets.variances[:, : len(names)] = np.inf
    if queries := design.budget.queries("members", batch.depth):
        for query, answers in zip(queries, store.answers("members", batch).T, strict=True):
            k = names.index(query.name)
            own = Pooled(answers.astype(float), np.full(len(areas), variance_of(query.noise)))
            pooled = (
                own if query.is_invariant else pool([own, Pooled(targets.low[:, k], targets.variances[:, k])])
            )
            targets.low[:, k], targets.high[:, k], targets.variances[:, k] = pooled.means, *pooled
    work.save(f"targets-{batch.key}", targets)
    work.save(
        f"summed-targets-{batch.key}",
        [sum_rows(each, areas.families, areas.family_count) for each in targets],
    )


def meet(store: BatchStore, batch: Batch, estimates: Pooled, table: Counts) -> Counts:
    """A batch's fitted table, brought near to its targets, and to those that are rules at its level."""
    design, depth = store.design, batch.depth
    targets = Targets(*store.work.load(f"targets-{batch.key}"))
    least = _RULE_VARIANCE * estimates.variances.min(initial=1)
    table = exchanged(
        table,
        store.areas(batch).families if depth else None,
        _marks(design, depth)[design.core.cells(table.cells)],
        _weights(design, table.cells),
        targets._replace(variances=targets.variances.clip(least)),
        list(design.informed(depth).values()),
        estimates,
    )
    pipeline = design.pipeline
    exact = [each.exact == pipeline.levels[depth] for each in pipeline.member_counts.values()]
    exact += [not batch.children] * (targets.low.shape[1] - len(exact))
    if not any(exact):
        return table
    rules = targets._replace(low=np.where(exact, targets.low, 0), high=np.where(exact, targets.high, np.inf))
    return mended(table, rules, _kinds(design), design.rules.mending_zeros, design.rules.mending_core.cells)


def _weights(design: Design, cells: Ints) -> Weights:
    """A tie's records count once, and any top code of the earlier release is in its range."""
    least, top_coded = member_weights(design.pipeline, cells)
    sets = [
        rule.locate(cells)[:, None] == np.arange(rule.size) for rule in design.rules.mended if rule.locate
    ]
    least = np.hstack([least, *sets])
    return Weights(least, np.pad(top_coded, [(0, 0), (0, least.shape[1] - top_coded.shape[1])]))


@lru_cache(maxsize=16)
def _marks(design: Design, depth: int) -> Ints:
    """`(core cells,)`: cells of one mark are alike to every rule of this level and those below."""
    rows = design.rows[depth]
    marks = np.where(rows.members.sum(axis=1)[rows.atoms] > 0, rows.atoms, FREE)
    for each in design.implications:
        marks = 4 * (marks + 1) + 2 * each.if_any + each.then_some
    return marks


@lru_cache(maxsize=4)
def _kinds(design: Design) -> Kinds:
    """A change within one area must suit the rules of every level."""
    cells = design.rules.mending_core.example_cells
    marks = _marks(design, 0)[design.core.cells(cells)]
    return Kinds.of(design.rules.mending_zeros.allowed, marks, _weights(design, cells))
