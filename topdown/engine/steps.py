"""Post-processing of one batch, as functions of arrays. `tasks` runs them on files, `memory` in memory."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from topdown.common.arrays import Bools, Counts
from topdown.common.schema import Bounds
from topdown.engine.observing import observe_invariants, smallest
from topdown.geography.batches import Areas
from topdown.pipeline.design import Design, decides
from topdown.pipeline.rules import Facts
from topdown.postprocess.downward import Splitter
from topdown.postprocess.estimate.observed import LEAST_VARIANCE, Observed
from topdown.postprocess.estimate.upward import Estimate, merge_upper
from topdown.postprocess.estimate.upward import Merged as Merged
from topdown.postprocess.fit.evidence import Evidence, Totals
from topdown.postprocess.fit.regions import Regions
from topdown.postprocess.groups import sum_rows
from topdown.postprocess.implications import move_to_twins
from topdown.postprocess.prior.posterior import posterior_totals
from topdown.postprocess.prior.siblings import Siblings
from topdown.postprocess.round.nearest import nearest_table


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
    """The estimates of a batch of smallest areas, summed by parent."""
    areas = facts.areas
    return _passed_up(design, areas, smallest(design, facts, own).into(areas.families, areas.family_count))


def estimate_upper(
    design: Design, facts: Facts, own: Observed, children: Sequence[Estimate]
) -> tuple[Estimate, Merged]:
    """The estimates of a batch summed by parent, and each area's own, from its child batches' sums."""
    areas, below = facts.areas, Estimate(*map(np.concatenate, zip(*children, strict=True)))
    sums, merged = merge_upper(design.symmetry, below, own, observe_invariants(design, facts), areas.families)
    return _passed_up(design, areas, sums), merged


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


def _passed_up(design: Design, areas: Areas, sums: Estimate) -> Estimate:
    """What the parents are told of their children. Under `classic`, a measured parent is told nothing."""
    symmetry = design.symmetry
    depth = areas.batch.depth
    if design.pipeline.postprocess.estimator == "classic" and depth and design.budget.levels[depth - 1]:
        ignored = np.bincount(areas.families) > 1  # An only child is pooled with its parent.
        for total, blank in zip(
            sums, Estimate.blank(symmetry, np.ones((1, symmetry.shape[1]), bool)), strict=True
        ):
            total[ignored] = blank
    return sums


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
