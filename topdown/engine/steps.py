"""Post-processing of one batch, as functions of arrays.

Going up, `bound` and `estimate` take each batch after its children. Going down, `split` takes each after its
parent. Least squares fits the *core*: the whole table or, where records are dealt, the part that rules name.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from topdown.common.arrays import Bools, Counts, Floats, Ints
from topdown.common.schema import Bounds, Rule
from topdown.engine.observing import observe, observe_invariants, observe_queries, smallest
from topdown.geography.batches import Areas
from topdown.pipeline.design import Design, decides
from topdown.pipeline.rules import Facts, split_columns
from topdown.postprocess.deal.dealer import Dealer, Dealing
from topdown.postprocess.deal.records import Bounded
from topdown.postprocess.downward import Fitting
from topdown.postprocess.estimate.crossing import Crossing, answers_of, crossed_as, raked
from topdown.postprocess.estimate.observed import Observed
from topdown.postprocess.estimate.upward import Estimate, Merged, Smallest, merge_upper
from topdown.postprocess.estimators import ESTIMATORS, Estimator
from topdown.postprocess.groups import sum_rows
from topdown.postprocess.pooling import Pooled, pool
from topdown.postprocess.round.repair import without_table
from topdown.postprocess.round.rounding import number_chain


@dataclass(frozen=True, eq=False)
class Summed:
    """What a batch tells its parents: its areas' estimates, summed by family."""

    core: Estimate
    queries: Pooled | None
    """Where records are dealt, the estimates of every query measured at or below the level."""

    def arrays(self) -> list[NDArray[Any]]:
        return [*self.core, *(self.queries or ())]

    @classmethod
    def from_arrays(cls, arrays: Sequence[NDArray[Any]]) -> "Summed":
        core, queries = arrays[: len(Estimate._fields)], arrays[len(Estimate._fields) :]
        return cls(Estimate(*core), Pooled(*queries) if queries else None)

    @classmethod
    def join(cls, batches: Sequence["Summed"]) -> "Summed":
        fields = zip(*(each.arrays() for each in batches), strict=True)
        return cls.from_arrays([np.concatenate(parts) for parts in fields])


@dataclass(frozen=True, eq=False)
class Known:
    """What `split` knows of each area of a batch from its own subtree."""

    core: Merged | Observed
    """For the smallest areas, just their measurements."""
    queries: Pooled | None

    def arrays(self) -> list[NDArray[Any]]:
        assert isinstance(self.core, Merged), "measurements are stored already"
        return [*self.core, *(self.queries or ())]

    @classmethod
    def from_arrays(cls, arrays: Sequence[NDArray[Any]]) -> "Known":
        core, queries = arrays[: len(Merged._fields)], arrays[len(Merged._fields) :]
        return cls(Merged(*core), Pooled(*queries) if queries else None)


def bound(
    design: Design, facts: Facts, children: Sequence[Bounds], least: Bools | None = None
) -> tuple[Bounds, str | None]:
    """A batch's bounds, from its child batches' sums, and what is wrong if some area cannot meet them.

    `least` marks the smallest areas that must have a record, for the last constraint, that of `populated`.
    """
    areas, depth = facts.areas, facts.areas.batch.depth
    nothing = np.zeros((len(areas), 0))
    inherited = (
        Bounds(*map(np.concatenate, zip(*children, strict=True))) if children else Bounds(nothing, nothing)
    )
    rules = design.rules.levels[depth]
    values = design.rules.values(facts)
    if least is not None:
        position = rules.index(design.rules.bounded[-1][0])
        values[position] = values[position]._replace(low=least[:, None].astype(float))
    bounds, failed = design.rows[depth].bound(inherited, values)
    faults = {rule.name: failed == number for number, rule in enumerate(rules)}
    for name, broken in (faults | _contradictions(design, rules, values)).items():
        if broken.any():
            area = f"{design.pipeline.levels[depth]} {areas.ids[int(broken.argmax())]}"
            return bounds, f"{name} cannot be met in {area}, {_given(design)}"
    return bounds, None if depth else _top_fault(design, areas, bounds)


def _contradictions(design: Design, rules: Sequence[Rule], values: Sequence[Bounds]) -> dict[str, Bools]:
    """The areas in which an exact rule's counts break an if_any rule, under the names of both."""
    found = {}
    for each, (rule, (counts, _)) in product(design.implications, zip(rules, values, strict=True)):
        if decides(rule, each):
            if_any, then_some = (
                counts[:, np.unique(rule.sets[cells])].any(axis=1) for cells in (each.if_any, each.then_some)
            )
            found[f"{each.name}, with {rule.name},"] = np.asarray(if_any & ~then_some)
    return found


def _top_fault(design: Design, areas: Areas, bounds: Bounds) -> str | None:
    """What is wrong if no table is found for some area of the top level, whose rules may have any shape."""
    rows = design.rows[0]
    # Otherwise the input itself shows that there is a table, and a linear program finds one.
    if not (rows.crossing or design.rules.borrowed or design.budget.response):
        return None
    if (missing := without_table(rows, bounds)) is None:
        return None
    area = f"{design.pipeline.levels[0]} {areas.ids[missing]}"
    if rows.crossing:
        return (
            f"the rules of the top level cannot be guaranteed in {area}: they cross, and a search of bounded "
            "length found no table of whole numbers that meets them all. Declare fewer invariants there"
        )
    return f"the rules of the top level cannot be met in {area}, {_given(design)}"


def _given(design: Design) -> str:
    """Borrowed counts have noise, so they are the likely cause of a conflict."""
    borrowed = ", ".join(each.name for each in design.rules.borrowed)
    noisy = f". These take noisy counts from an earlier release: {borrowed}" if borrowed else ""
    return f"given the other rules{noisy}"


def sum_bounds(areas: Areas, bounds: Bounds) -> Bounds:
    return Bounds(*(sum_rows(side, areas.families, areas.family_count) for side in bounds))


def measured(design: Design, areas: Areas, answers: Ints) -> Known:
    """What is known of a batch of smallest areas."""
    queries = observe_queries(design, areas, answers) if _pools_queries(design) else None
    return Known(observe(design, areas, answers), queries)


def estimate(
    design: Design, facts: Facts, answers: Ints, children: Sequence[Summed]
) -> tuple[Summed, Known | None]:
    """What a batch tells its parents, and what `split` needs of it. The smallest areas have `measured`."""
    areas = facts.areas
    own, joint = observe(design, areas, answers), None
    if (position := design.joint(areas.batch.depth)) is not None:
        own, joint = own.apart(position)
    queries = observe_queries(design, areas, answers) if _pools_queries(design) else None
    if not children:
        return _summed(design, areas, _estimate_smallest(design, facts, own, joint), queries), None
    below = Summed.join(children)
    sums, merged = _estimate_upper(design, facts, own, joint, below.core)
    if queries and below.queries:
        queries = _pool_queries(design, areas.batch.depth, queries, below.queries)
    return _summed(design, areas, sums, queries), Known(merged, queries)


def _pools_queries(design: Design) -> bool:
    return design.dealt or design.rules.has_weighted_sums


def _estimate_smallest(design: Design, facts: Facts, own: Observed, joint: Observed | None) -> Estimate:
    """The estimates of a batch of smallest areas, summed by parent."""
    areas, known = facts.areas, smallest(design, facts, own)
    sums = known.into(areas.families, areas.family_count)
    if design.crossing(areas.batch.depth):
        guess = _plausible_tables(design, facts, known, joint)
        sums = sums.guessing(design.symmetry, sum_rows(guess, areas.families, areas.family_count))
    return sums


def _plausible_tables(design: Design, facts: Facts, known: Smallest, joint: Observed | None) -> Floats:
    """For each smallest area, a table with about its measured margins, its ties and its invariants."""
    rules, margins = design.rules, known.own.margins
    parts = split_columns(known.own.values, [margin.size for margin in margins])
    answers = [(margin.index, values.astype(float)) for margin, values in zip(margins, parts, strict=True)]
    for rule, bounds in zip(rules.levels[-1], rules.values(facts), strict=True):
        if rule.exact or rule.fixed:
            answers.append((rule.sets, bounds.low))
    start = known.allowed.take(design.symmetry.classes, axis=1).astype(float)
    return raked(crossed_as(joint, start) if joint else start, answers)


def _estimate_upper(
    design: Design, facts: Facts, own: Observed, joint: Observed | None, below: Estimate
) -> tuple[Estimate, Merged]:
    """The estimates of a batch summed by parent, and each area's own, from the sums of its children's."""
    depth, start = facts.areas.batch.depth, below.mean
    if joint:  # The children must still find their own margins in it.
        start = raked(crossed_as(joint, start), answers_of(start, list(design.informed(depth + 1).values())))
    margins = design.crossing(depth)
    crossing = Crossing(margins, start) if margins else None
    exact = observe_invariants(design, facts)
    sums, merged = merge_upper(design.symmetry, below, own, exact, facts.areas.families, crossing)
    if joint:  # Or the fit would be free to drift from that crossing.
        merged = merged._replace(precision=merged.precision + joint.precision(design.symmetry))
    return sums, merged


def _pool_queries(design: Design, depth: int, own: Pooled, below: Pooled) -> Pooled:
    """Each query on its own, from the areas' answers and the sums of their children's estimates."""
    if not design.informed(depth):
        return own
    asked = {query.name: query.margin for query in design.budget.levels[depth]}
    sources = own.by_query(asked), below.by_query(design.informed(depth + 1))
    return Pooled.side_by_side(
        [pool([source[name] for source in sources if name in source]) for name in design.informed(depth)]
    )


def _summed(design: Design, areas: Areas, core: Estimate, queries: Pooled | None) -> Summed:
    """`core` is summed by parent already."""
    summed = Summed(core, queries.into(areas.families, areas.family_count) if queries else None)
    if areas.batch.depth and not _estimator(design).pools_children:
        _withhold(design, areas, summed)
    return summed


def _withhold(design: Design, areas: Areas, summed: Summed) -> None:
    """Blank out what the parents can learn from their own measurements. An only child is still pooled."""
    symmetry, above = design.symmetry, areas.batch.depth - 1
    withheld = np.bincount(areas.families) > 1
    asked = [query.name for query in design.budget.levels[above]]
    if asked and above not in design.dependent_depths:
        blank = Estimate.blank(symmetry, np.ones((1, symmetry.shape[1]), bool))
        if design.crossing(above):  # The mean then only says where the fit starts.
            blank = blank._replace(mean=summed.core.mean[withheld])
        for field, nothing in zip(summed.core, blank, strict=True):
            field[withheld] = nothing
    if summed.queries:
        repeated = np.isin(list(design.informed(areas.batch.depth)), asked)
        summed.queries.variances[np.ix_(withheld, repeated)] = np.inf


def split(
    design: Design, areas: Areas, known: Known, bounds: Bounds, above: Counts | None
) -> tuple[Counts, Counter[str]]:
    """A batch's integer tables, from those of its parent batch, and a count of unusual events."""
    depth, size = areas.batch.depth, design.pipeline.geography.size
    parents = above.between(areas.parents[0], areas.parents[-1] + 1) if above else None
    fitting = Fitting(
        areas=areas,
        known=known.core,
        bounds=bounds,
        parents=design.core.of(parents) if parents and design.dealt else parents,
        size_hints=areas.column(size) if size else np.zeros(len(areas)),
        queries=tuple(map(design.core.restrict, design.informed(depth).values())),
        lowest_ruled=max((level for level, rules in enumerate(design.rules.levels) if rules), default=0),
        symmetry=design.symmetry,
        rows=design.rows[depth],
        chain=number_chain(design.chains[depth]),
        implications=design.implications,
        twins=design.twins,
        solver=design.pipeline.postprocess.solver,
    )
    counts = _estimator(design).fit(fitting)
    if known.queries and design.dealt:
        dealing = Dealing(_dealer(design, depth), areas, known.queries, bounds, counts, parents)
        counts = _estimator(design).deal(dealing)
    return counts, fitting.events


def _estimator(design: Design) -> Estimator:
    return ESTIMATORS[design.pipeline.postprocess.estimator]


@lru_cache(maxsize=16)
def _dealer(design: Design, depth: int) -> Dealer:
    pipeline, rules = design.pipeline, design.rules
    invariants = [list(level.values()) for level in rules.invariants]
    exact = [margin for level in invariants[depth:] for margin in level]
    exact += [pipeline.cells.margin(tie.by) for tie in pipeline.ties if tie.persons or tie.head is None]
    # Records that agree on the exact margins can be exchanged freely, unless some rule is not a margin.
    has_sets = any(not each.is_structural_zero for each in pipeline.constraints)
    has_sets |= any(tie.head is not None or tie.among or tie.at_least for tie in pipeline.ties)
    return Dealer(
        queries=tuple(design.informed(depth).values()),
        kept=(*design.informed(0).values(), *(margin for level in invariants for margin in level)),
        fixed=tuple(axis for margin in exact for axis in margin.axes),
        core=design.core.margin,
        zeros=rules.zeros,
        bounded=Bounded.of(design.rows[depth], design.implications) if has_sets or not depth else None,
        crossing=sum(margin.size > 1 for margin in exact) > 1,
    )
