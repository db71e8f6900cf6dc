"""A release's files of counts, the noisy ones in `measurements/` and the fitted ones in `counts/`."""

from collections.abc import Sequence
from typing import SupportsInt

import numpy as np

from topdown.common.arrays import Counts, Ints
from topdown.common.errors import CheckError
from topdown.geography.batches import Areas
from topdown.pipeline.budget import variances
from topdown.pipeline.households import member_amounts, member_weights
from topdown.pipeline.moments import could_report
from topdown.pipeline.rules import first_broken, split_columns
from topdown.reading.fields import Where
from topdown.release.measurements import MeasurementLayout, read_measurements
from topdown.release.parts import Tables, difference
from topdown.release.reader import Release

COUNTS = "counts"
"""The name of the one table that counts have."""


def check_counts(release: Release, areas: Areas, children: Sequence[Tables]) -> Tables:
    """The counts are the sums of the children's, and meet every rule. Returns them added up by parent."""
    level = release.pipeline.levels[areas.batch.depth]
    _check_measurements(release, areas)
    stored = release.counts(areas)
    counts = published = stored.summed()
    if (stored.counts <= 0).any() or len(published.counts) != len(stored.counts):
        raise CheckError(f"counts of {level}: a count is not positive, or a row is repeated")
    if children:
        counts = Counts.join([child[COUNTS] for child in children])
        ids, official = areas.official
        wrong = difference(counts.into(official), published)
        if len(wrong.areas):
            raise CheckError(f"{level} {ids[int(wrong.areas[0])]} is not the sum of its children")
    _check_rules(release, areas, counts)
    _check_members(release, areas, counts)
    return {COUNTS: counts.into(areas.parents)}


def _check_measurements(release: Release, areas: Areas) -> None:
    budget, batch = release.design.budget, areas.batch
    queries, path = budget.levels[batch.depth], release.part("measurements", batch)
    respondents = release.facts(areas).invariants if budget.response else np.zeros((len(areas), 0), np.int64)
    MeasurementLayout(release.design, areas, release.format_version).check(
        path, variances(queries, respondents)
    )
    if budget.response and queries:
        answers = split_columns(release.measurements(batch), [query.margin.size for query in queries])
        if not all(
            could_report(q.noise, each, respondents[:, 0]) for q, each in zip(queries, answers, strict=True)
        ):
            raise CheckError(f"{path}: the reports do not fit the numbers of respondents")


def _check_rules(release: Release, areas: Areas, counts: Counts) -> None:
    rules, depth = release.design.rules, areas.batch.depth

    def having(where: Where | None) -> Ints:
        return counts.areas[release.pipeline.cells.matches(where or {}, counts.cells)]

    broken: dict[str, SupportsInt | None] = {}
    for rule, each in rules.bounded:
        if each.is_structural_zero and not areas.batch.children:  # The sums then have none either.
            broken[f"a structural zero, {rule.name}"] = next(iter(having(each.where)), None)
    for rule, bounds in rules.verified(release.facts(areas)):
        broken[rule.name] = first_broken(counts, rule, bounds)
    conditional = (each for each in release.pipeline.constraints if each.if_any is not None)
    for named, each in zip(release.design.implications, conditional, strict=True):
        has, lacks = np.zeros(len(areas), bool), np.ones(len(areas), bool)
        has[having(each.if_any)] = True
        lacks[having(each.then_some)] = False
        broken[named.name] = next(iter(np.flatnonzero(has & lacks)), None)
    for name, area in broken.items():
        if area is not None:
            raise CheckError(f"{release.pipeline.levels[depth]} {areas.ids[int(area)]} breaks {name}")


def _check_members(release: Release, areas: Areas, counts: Counts) -> None:
    """An exact number of members is what the households imply, or more if one of them is top-coded."""
    if not (queries := release.design.budget.queries("members", areas.batch.depth)):
        return
    path = release.part("members", areas.batch)
    names = [amount.name for amount in member_amounts(release.pipeline).values()]
    weights = member_weights(release.pipeline, counts.cells)
    for query, exact in zip(queries, read_measurements(path, len(areas)).T, strict=True):
        k = names.index(query.name)
        implied, top_coded = (
            np.bincount(counts.areas, own[:, k] * counts.counts, len(areas)) for own in weights
        )
        wrong = (implied > exact) | ((implied < exact) & (top_coded == 0))
        if query.is_invariant and wrong.any():
            raise CheckError(f"{areas.ids[int(wrong.argmax())]} breaks the invariant {query.name}")
