"""The steps that a dealt run adds to those of the core, as functions of one batch's arrays."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np

from topdown.common.arrays import Counts, Ints, run_starts
from topdown.common.schema import Bounds
from topdown.geography.batches import Areas
from topdown.pipeline.design import Design
from topdown.postprocess.deal.dealer import Dealer, Family
from topdown.postprocess.deal.records import Bounded
from topdown.postprocess.estimate.observed import LEAST_VARIANCE
from topdown.postprocess.pooling import Pooled, pool


def estimate(design: Design, areas: Areas, answers: Ints, children: Sequence[Pooled]) -> Pooled:
    """A batch's estimates of the queries measured at or below it, from its child batches' sums."""
    depth = areas.batch.depth
    informed, queries = design.informed(depth), design.budget.levels[depth]
    numbers = [list(informed).index(query.name) for query in queries]
    variances = [max(query.noise.variance, LEAST_VARIANCE) for query in queries]
    own = Pooled(answers, np.tile(variances, (len(areas), 1)))  # type: ignore[arg-type]
    if not children:
        return own
    below = Pooled(*map(np.concatenate, zip(*children, strict=True)))
    sizes = [margin.size for margin in informed.values()]
    return pool(sizes, [(numbers, own), (range(below.variances.shape[1]), below)])


def passed_up(design: Design, areas: Areas, estimates: Pooled) -> Pooled:
    """The estimates summed by parent."""
    sums, depth = estimates.into(areas.families, areas.family_count), areas.batch.depth
    if design.pipeline.postprocess.estimator == "classic" and depth:
        # A parent goes by its own answer where it has one, unless it has an only child.
        measured = np.isin(list(design.informed(depth)), [q.name for q in design.budget.levels[depth - 1]])
        sums.variances[np.ix_(np.bincount(areas.families) > 1, measured)] = np.inf
    return sums


def core_above(design: Design, areas: Areas, above: Counts) -> Counts:
    """The core of these areas' parents, from the whole tables of the parent batch."""
    first = areas.parents[0]
    core = design.core.of(above.between(first, areas.parents[-1] + 1))
    return core._replace(areas=core.areas + first)


def deal(
    design: Design, areas: Areas, estimates: Pooled, bounds: Bounds, core: Counts, above: Counts | None
) -> Counts:
    """A batch's whole tables, from its fitted `core` and the whole tables of its parent batch."""
    dealer, tables = _dealer(design, areas.batch.depth), []
    for start, stop in pairwise([*run_starts(areas.families).tolist(), len(areas)]):
        rows, parent = slice(start, stop), int(areas.parents[start])
        family = Family(
            core.between(start, stop), Bounds(*(side[rows] for side in bounds)), estimates.of(rows)
        )
        if len(family.core.counts):
            table = dealer.deal(above.between(parent, parent + 1), family) if above else dealer.make(family)
            tables.append(table._replace(areas=table.areas + start))
    return Counts.join(tables)


@lru_cache(maxsize=16)
def _dealer(design: Design, depth: int) -> Dealer:
    pipeline, rules = design.pipeline, design.rules
    invariants = [list(level.values()) for level in rules.invariants]
    exact = [margin for level in invariants[depth:] for margin in level]
    exact += [pipeline.cells.margin(tie.by) for tie in pipeline.ties if tie.persons or tie.head is None]
    # Records that agree on the exact margins can be exchanged freely, unless some rule is not a margin.
    has_sets = any(not each.is_structural_zero for each in pipeline.constraints)
    has_sets |= any(tie.head is not None for tie in pipeline.ties)
    return Dealer(
        queries=tuple(design.informed(depth).values()),
        kept=(*design.informed(0).values(), *(margin for level in invariants for margin in level)),
        fixed=tuple(axis for margin in exact for axis in margin.axes),
        core=design.core.margin,
        zeros=rules.zeros,
        bounded=Bounded.of(design.rows[depth], design.implications) if has_sets or not depth else None,
        crossing=sum(margin.size > 1 for margin in exact) > 1,
        bayes=pipeline.postprocess.estimator == "bayes" and depth == len(pipeline.levels) - 1,
    )
