"""Post-processing of one batch, as functions of arrays. `tasks` runs them on files, `memory` in memory."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Bools, Counts, Floats, Ints
from topdown.common.schema import Bounds
from topdown.engine.observing import allowed_classes, observe_invariants
from topdown.geography.batches import Areas
from topdown.pipeline.design import Design, decides
from topdown.pipeline.rules import Facts
from topdown.postprocess.downward import Splitter
from topdown.postprocess.estimate.observed import LEAST_VARIANCE, Observed, sum_rows
from topdown.postprocess.estimate.upward import Estimate, merge, total_variance
from topdown.postprocess.fit.evidence import Evidence, Totals, distinct_rows
from topdown.postprocess.fit.regions import Regions
from topdown.postprocess.implications import move_to_twins
from topdown.postprocess.prior.posterior import posterior_totals
from topdown.postprocess.prior.siblings import Siblings
from topdown.postprocess.round.nearest import nearest_table

_SLICE_NUMBERS = 200_000
"""Areas are merged in slices of about this many numbers, which stay in the processor's cache."""


class Merged(NamedTuple):
    """What the downward pass keeps of the estimates of a batch above the lowest level."""

    mean: Floats
    precision: Floats
    total_variance: Floats


def bound(design: Design, facts: Facts, children: Sequence[Bounds]) -> tuple[Bounds, str | None]:
    """A batch's bounds, from its child batches' sums, and what is wrong if some area cannot meet them."""
    areas, depth = facts.areas, facts.areas.batch.depth
    nothing = np.zeros((len(areas), 0))
    inherited = (
        Bounds(*map(np.concatenate, zip(*children, strict=True))) if children else Bounds(nothing, nothing)
    )
    rules, values = design.rules.levels[depth], design.rules.values(facts)
    bounds, failed = design.rows[depth].bound(inherited, values)
    faults = {rule.name: failed == number for number, rule in enumerate(rules)}
    for each in design.implications:
        for rule, (counts, _) in zip(rules, values, strict=True):
            if decides(rule, each):
                some = [
                    counts[:, np.unique(rule.sets[cells])].any(axis=1)
                    for cells in (each.if_any, each.then_some)
                ]
                faults[f"{each.name}, with {rule.name},"] = some[0] & ~some[1]
    # Otherwise the input itself shows that the rules can be met.
    if depth == 0 and (design.rules.borrowed or design.budget.response):
        faults["the rules of the top level"] = ~_have_tables(design, bounds)
    for name, broken in faults.items():
        if broken.any():
            area = areas.ids[int(broken.argmax())]
            return (
                bounds,
                f"{name} cannot be met in {design.pipeline.levels[depth]} {area}, given the other rules",
            )
    return bounds, None


def sum_bounds(areas: Areas, bounds: Bounds) -> Bounds:
    return Bounds(*(sum_rows(side, areas.families, areas.family_count) for side in bounds))


def estimate_smallest(design: Design, facts: Facts, own: Observed) -> Estimate:
    """The estimates of a batch of smallest areas, summed by parent.

    An estimate is linear in the answers. So siblings with the same zeros and weights are estimated at
    once, from the sums of their answers.
    """
    areas = facts.areas
    allowed = allowed_classes(design, areas)
    examples, groups = distinct_rows(np.column_stack([areas.families, allowed, own.weights]).astype(">f8"))
    own, exact = (each.pooled(groups, examples) for each in (own, observe_invariants(design, facts)))
    below = Estimate.blank(design.symmetry, allowed[examples])
    return _merge(design, areas, areas.families[examples], np.bincount(groups), below, own, exact)[0]


def estimate_upper(
    design: Design, facts: Facts, own: Observed, children: Sequence[Estimate]
) -> tuple[Estimate, Merged]:
    """The estimates of a batch summed by parent, and each area's own, from its child batches' sums."""
    areas, below = facts.areas, Estimate(*map(np.concatenate, zip(*children, strict=True)))
    exact = observe_invariants(design, facts)
    return _merge(design, areas, areas.families, np.ones(len(areas), np.int64), below, own, exact)


def split(
    design: Design, areas: Areas, known: Observed | Merged, bounds: Bounds, above: Counts | None
) -> tuple[Counts, Counter[str]]:
    """A batch's integer tables, from those of its parent batch, and a count of unusual events."""
    depth, settings = areas.batch.depth, design.pipeline.postprocess
    parents = above.between(areas.parents[0], areas.parents[-1] + 1) if above else None
    if isinstance(known, Observed):
        evidence = Evidence.measured(design.symmetry, known)
        # Any invariant fixes the totals, which are all that the prior speaks of.
        if settings.estimator == "bayes" and parents and not design.rules.invariants[depth]:
            evidence = replace(evidence, prior=_prior(design, areas, known, bounds, parents))
    else:
        evidence = Evidence.estimated(design.symmetry, known.mean, known.precision)
        if settings.estimator == "classic":
            weights = 1 / np.maximum(known.total_variance, LEAST_VARIANCE)
            evidence = replace(evidence, first=Totals(known.mean.sum(axis=1), weights))
    splitter = Splitter(
        design.symmetry, design.rows[depth], design.chains[depth], design.implications, settings.solver
    )
    counts = splitter.split(evidence, bounds, areas.families, parents)
    if not areas.batch.children:
        counts = move_to_twins(counts, len(areas), design.implications, design.twins)
    return counts, splitter.events


def _prior(design: Design, areas: Areas, own: Observed, bounds: Bounds, parents: Counts) -> Totals | None:
    rows, size = design.rows[-1], design.pipeline.geography.size
    is_open = (bounds.high == 0) @ rows.members.T == 0
    hints = areas.column(size) if size else np.zeros(len(areas))
    return posterior_totals(own, Siblings.of(areas.families, parents, rows.atoms, is_open), hints)


def _merge(
    design: Design,
    areas: Areas,
    families: Ints,
    copies: Ints,
    below: Estimate,
    own: Observed,
    exact: Observed,
) -> tuple[Estimate, Merged]:
    """Row `i` is the sum of `copies[i]` alike areas of family `families[i]`, which never decreases."""
    symmetry, count = design.symmetry, areas.family_count
    sums = Estimate(*(np.zeros((count, *field.shape[1:])) for field in below))
    merged = Merged(np.empty(below.mean.shape), np.empty(below.covariance.shape), np.empty(len(families)))
    size = 1 + _SLICE_NUMBERS // (below.mean[0].size + below.covariance[0].size)
    for rows in (slice(start, start + size) for start in range(0, len(families), size)):
        estimate, merged.precision[rows] = merge(symmetry, below.of(rows), own[rows], exact[rows])
        merged.mean[rows], merged.total_variance[rows] = (
            estimate.mean,
            total_variance(symmetry, estimate.covariance),
        )
        estimate = estimate._replace(covariance=estimate.covariance * copies[rows, None, None, None])
        first, last = families[rows][[0, -1]]
        for total, part in zip(sums, estimate.into(families[rows] - first, last - first + 1), strict=True):
            total[first : last + 1] += part
    depth = areas.batch.depth
    if design.pipeline.postprocess.estimator == "classic" and depth and design.budget.levels[depth - 1]:
        ignored = np.bincount(areas.families) > 1  # An only child is pooled with its parent.
        for total, blank in zip(
            sums, Estimate.blank(symmetry, np.ones((1, symmetry.shape[1]), bool)), strict=True
        ):
            total[ignored] = blank
    return sums, merged


def _have_tables(design: Design, bounds: Bounds) -> Bools:
    """Whether each top-level area has any integer table within its bounds."""
    rows = design.rows[0]
    cells = np.flatnonzero(rows.allowed)
    cells = cells[np.unique(rows.atoms[cells], return_index=True)[1]]
    found = []
    for low, high in zip(*bounds, strict=True):
        regions = Regions(rows, cells, cells[:0], low[None], high[None])
        table = nearest_table(np.zeros((len(cells), 1)), regions.region)
        while table is not None and regions.tighten(table):
            table = nearest_table(np.zeros((len(cells), 1)), regions.region)
        found.append(table is not None)
    return np.array(found)
