"""Post-processing of one batch, as functions of arrays. `tasks` runs them on files, `memory` in memory."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from topdown.common.arrays import Bools, Counts, Floats
from topdown.common.schema import Bounds, Rule
from topdown.engine.observing import observe_invariants, smallest
from topdown.geography.batches import Areas
from topdown.pipeline.design import Design, decides
from topdown.pipeline.rules import Facts, split_columns
from topdown.postprocess.bayes import Siblings, posterior_totals
from topdown.postprocess.downward import Splitter
from topdown.postprocess.estimate.crossing import raked
from topdown.postprocess.estimate.observed import LEAST_VARIANCE, Observed
from topdown.postprocess.estimate.upward import Estimate, Merged, Smallest, merge_upper
from topdown.postprocess.fit.evidence import Evidence, Totals
from topdown.postprocess.groups import sum_rows
from topdown.postprocess.implications import move_to_twins
from topdown.postprocess.round.repair import without_table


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


def estimate_smallest(design: Design, facts: Facts, own: Observed) -> Estimate:
    """The estimates of a batch of smallest areas, summed by parent."""
    areas, known = facts.areas, smallest(design, facts, own)
    sums = known.into(areas.families, areas.family_count)
    if design.crossing(areas.batch.depth):
        guess = _plausible_tables(design, facts, known)
        sums = sums.guessing(design.symmetry, sum_rows(guess, areas.families, areas.family_count))
    return _passed_up(design, areas, sums)


def _plausible_tables(design: Design, facts: Facts, known: Smallest) -> Floats:
    """For each smallest area, a table with about its measured margins, its ties and its invariants."""
    rules, margins = design.rules, known.own.margins
    measured = split_columns(known.own.values, [margin.size for margin in margins])
    answers = [(margin.index, values.astype(float)) for margin, values in zip(margins, measured, strict=True)]
    for rule, bounds in zip(rules.levels[-1], rules.values(facts), strict=True):
        if rule.exact or rule in rules.ties:
            answers.append((rule.sets, bounds.low))
    return raked(known.allowed.take(design.symmetry.classes, axis=1).astype(float), answers)


def estimate_upper(
    design: Design, facts: Facts, own: Observed, children: Sequence[Estimate]
) -> tuple[Estimate, Merged]:
    """The estimates of a batch summed by parent, and each area's own, from its child batches' sums."""
    areas, below = facts.areas, Estimate(*map(np.concatenate, zip(*children, strict=True)))
    exact, crossing = observe_invariants(design, facts), design.crossing(areas.batch.depth)
    sums, merged = merge_upper(design.symmetry, below, own, exact, areas.families, crossing)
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
        design.symmetry,
        design.rows[depth],
        design.chains[depth],
        design.implications,
        settings.solver,
        design.twins,
    )
    if parents and design.implications:
        ruled = max((depth for depth, rules in enumerate(design.rules.levels) if rules), default=0)
        parents = splitter.provide(evidence, bounds, areas.families, parents, areas.lineages(ruled))
    counts = splitter.split(evidence, bounds, areas.families, parents)
    if not areas.batch.children:
        counts = move_to_twins(counts, len(areas), design.implications, design.twins)
    return counts, splitter.events


def _prior(design: Design, areas: Areas, own: Observed, bounds: Bounds, parents: Counts) -> Totals | None:
    rows, size = design.rows[-1], design.pipeline.geography.size
    hints = areas.column(size) if size else np.zeros(len(areas))
    return posterior_totals(
        own, Siblings.of(areas.families, parents, rows.atoms, rows.open_atoms(bounds)), hints
    )


def _passed_up(design: Design, areas: Areas, sums: Estimate) -> Estimate:
    """What the parents are told of their children. Under `classic`, nothing if they can do without."""
    symmetry, above = design.symmetry, areas.batch.depth - 1
    if design.pipeline.postprocess.estimator != "classic" or above < 0:
        return sums
    if design.budget.levels[above] and above not in design.dependent_depths:
        ignored = np.bincount(areas.families) > 1  # An only child is pooled with its parent.
        blank = Estimate.blank(symmetry, np.ones((1, symmetry.shape[1]), bool))
        if design.crossing(above):  # The mean then only says where the fit starts.
            blank = blank._replace(mean=sums.mean[ignored])
        for total, nothing in zip(sums, blank, strict=True):
            total[ignored] = nothing
    return sums
