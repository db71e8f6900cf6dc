"""Unbiased estimates where the whole table is too large for least squares, as it is when records are dealt.

A margin is estimated from the queries that contain it: sex from sex by age and from sex by race, say.
Each entry is then one number for each area, so the passes over the tree weigh plain numbers by their
precision. That ignores what other entries and other queries tell, so it is not the best estimate, but its
variance is exact.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain

import numpy as np
from scipy.sparse import csr_array

from topdown.common.arrays import Bools, Floats, Ints
from topdown.common.margins import Margin
from topdown.common.scratch import Scratch
from topdown.engine.driver import Measured
from topdown.geography.batches import Areas, BatchedGeography
from topdown.geography.tree import Geography
from topdown.pipeline.crosstabs import Crosstab
from topdown.pipeline.design import Design
from topdown.pipeline.rules import split_columns
from topdown.postprocess.estimate.observed import LEAST_VARIANCE
from topdown.postprocess.groups import distinct_rows, sum_rows, tally
from topdown.postprocess.pooling import Pooled, pool, pooled_variance
from topdown.publish.breakdown import example_cells
from topdown.publish.groups import holders_of


@dataclass(frozen=True, eq=False)
class Direct:
    """Entries that are sums of equally many answers have one variance: that of `representatives[entry]`."""

    design: Design
    geography: Geography
    sums: dict[str, csr_array]
    """For each query that contains the margin, `(its entries, the margin's)`, without structural zeros."""
    terms: dict[str, Floats]
    """For each of those, how many of its answers an entry is the sum of: `(representatives,)`."""
    representatives: Ints

    @staticmethod
    def of(design: Design, geography: Geography, margin: Margin) -> "Direct":
        wanted = Crosstab.of_margin(margin)
        sums = {
            name: _sums(design, design.pipeline.cells.margin(design.pipeline.queries[name]), margin)
            for name, query in design.queries.items()
            if query.covers(wanted)
        }
        terms = np.array([each.sum(axis=0) for each in sums.values()]).reshape(len(sums), margin.size)
        possible = terms.all(axis=0)  # An entry is a structural zero if any query shows that.
        examples, representatives = distinct_rows(terms.T)
        own_terms = dict(zip(sums, (terms * possible)[:, examples], strict=True))
        sums = {name: csr_array(each * possible) for name, each in sums.items()}
        return Direct(design, geography, sums, own_terms, representatives)

    @property
    def count(self) -> int:
        """The number of representatives."""
        return int(self.representatives.max()) + 1

    def mean(self, members: csr_array, noise: Floats) -> Floats:
        """Each entry's variance, on average over the groups."""
        sums: Floats = self.variances(members, noise).sum(axis=0)
        return sums[self.representatives] / max(int(members.shape[0]), 1)

    def variances(self, members: csr_array, noise: Floats) -> Floats:
        """`(groups, representatives)`, infinite for a group that cuts the lowest areas that are measured.

        `members` is `(groups, smallest areas)`, and `noise` is as for `Variances`.
        """
        own = self._own_variances(noise)
        if not own:
            return np.full((members.shape[0], self.count), np.inf)
        below = self._below(own)
        holders, whole = holders_of(members, self.geography.ancestors(len(own) - 1))
        unpooled = np.outer(holders.sum(axis=0), own[-1])
        variances = unpooled.copy()
        for k in range(self.count):
            shared = holders * own[-1][k]  # The covariance of each area with its part of each group.
            for depth in reversed(range(len(own) - 1)):
                parents = self.geography.levels[depth + 1].parents
                shared = tally(parents, np.arange(len(parents)), len(below[depth]), len(parents)) @ shared
                weight = _ratio(np.ones(1), below[depth][:, k] + own[depth][k])
                variances[:, k] -= weight @ shared.power(2)
                shared = csr_array(shared * (1 - weight * below[depth][:, k])[:, None])
        variances[variances <= 1e-12 * unpooled] = 0  # Where an invariant cancels all but rounding errors.
        return np.where(whole[:, None], variances, np.inf)

    def estimates(
        self,
        batched: BatchedGeography,
        measured: Measured,
        members: csr_array,
        noise: Floats,
        scratch: Scratch,
        advance: Callable[[], object],
    ) -> Iterator[tuple[Ints, Floats]]:
        """Terms of the groups' estimates: some groups, and a row `(entries,)` to add to each."""
        if not (own := self._own_variances(noise)):
            return
        below, lowest = self._below(own), len(own) - 1
        for batch in chain.from_iterable(batched.batches[lowest::-1]):
            areas = batched.areas(batch)
            sources = list(self._answers(measured, areas, noise))
            if batch.depth < lowest:
                sums = np.concatenate([scratch.load(f"families-{key}")[0] for key in batch.child_keys])
                variances = below[batch.depth][batch.start : batch.stop]
                sources.append(Pooled(sums, variances[:, self.representatives]))
            means = pool(sources).means
            scratch.save(batch.key, [means])
            scratch.save(f"families-{batch.key}", [sum_rows(means, areas.families, areas.family_count)])
            advance()
        holders, _ = holders_of(members, self.geography.ancestors(lowest))
        for batch in chain.from_iterable(batched.batches[: lowest + 1]):
            areas, rows = batched.areas(batch), slice(batch.start, batch.stop)
            (means,) = scratch.load(batch.key)
            if batch.depth:
                variances = pooled_variance([below[batch.depth][rows], own[batch.depth]])
                totals = sum_rows(variances, areas.families, areas.family_count)
                (parents,), (sums,) = map(scratch.load, [batch.parent_key, f"families-{batch.key}"])
                shares = _ratio(variances, totals[areas.families])[:, self.representatives]
                means += shares * (parents[areas.parents] - sums[areas.families])
            if batch.depth < lowest:
                scratch.save(batch.key, [means])
            else:
                held, groups = holders[rows].nonzero()
                yield groups, means[held]

    def _sources(self, depth: int, noise: Floats) -> dict[str, Floats]:
        """For each query that is known at a level, the variance of its answer: `(representatives,)`."""
        known = dict(zip(self.design.pipeline.queries, np.maximum(noise[depth], LEAST_VARIANCE), strict=True))
        known |= dict.fromkeys(self.design.rules.invariants[depth], 0)
        return {name: terms * known[name] for name, terms in self.terms.items() if np.isfinite(known[name])}

    def _own_variances(self, noise: Floats) -> list[Floats]:
        """For each level down to the lowest that knows the margin, that of an area's own pooled answers."""
        levels = [self._sources(depth, noise) for depth in range(len(noise))]
        while levels and not levels[-1]:
            levels.pop()
        return [pooled_variance([np.full(self.count, np.inf), *each.values()]) for each in levels]

    def _answers(self, measured: Measured, areas: Areas, noise: Floats) -> Iterator[Pooled]:
        """What each query that is known in these areas says of the entries."""
        depth = areas.batch.depth
        sources = self._sources(depth, noise)
        margins = self.design.rules.invariants[depth]
        if margins.keys() & sources.keys():
            answers = measured.facts(areas).invariants
        elif sources:
            margins = {query.name: query.margin for query in self.design.budget.levels[depth]}
            answers = measured.answers(areas.batch)
        else:
            return
        parts = split_columns(answers, [margin.size for margin in margins.values()])
        for name, part in zip(margins, parts, strict=True):
            if name in sources:
                yield Pooled(part @ self.sums[name], sources[name][None, self.representatives])

    def _below(self, own: Sequence[Floats]) -> list[Floats]:
        """For each level, the variance of the sum of an area's children: `(areas, representatives)`."""
        levels = self.geography.levels[: len(own)]
        below = [np.broadcast_to(np.inf, (len(levels[-1]), self.count))]
        for depth in range(len(own) - 1, 0, -1):
            pooled = pooled_variance([below[0], own[depth]])
            below.insert(0, sum_rows(pooled, levels[depth].parents, len(levels[depth - 1])))
        return below


def _sums(design: Design, query: Margin, margin: Margin) -> csr_array:
    kept = np.flatnonzero(~structural_zeros(design, query))
    return tally(kept, margin.entries(example_cells(query)[kept]), query.size, margin.size)


def structural_zeros(design: Design, query: Margin) -> Bools:
    """The entries that lie wholly within one structural zero: `(entries,)`."""
    zeros = np.zeros(query.size, bool)
    schema = design.pipeline.cells
    for rule in design.pipeline.constraints:
        if rule.is_structural_zero:
            chosen = schema.chosen(rule.where)
            inside = [
                np.bincount(axis.codes, ~chosen.pop(axis.attribute, np.ones(len(axis.codes), bool))) == 0
                for axis in query.axes
            ]
            if all(values.all() for values in chosen.values()):
                zeros |= reduce(np.logical_and.outer, inside, np.ones(1, bool)).ravel()
    return zeros


def _ratio(part: Floats, whole: Floats) -> Floats:
    """Zero where the whole is."""
    return np.asarray(part / np.where(whole > 0, whole, np.inf))
