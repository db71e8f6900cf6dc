"""Unbiased estimates where the whole table is too large for least squares, as it is when records are dealt.

A margin is estimated from the queries that contain it: sex from sex by age and from sex by race, say.
Each entry is then one number for each area, so the passes over the tree weigh plain numbers by their
precision. That ignores what other entries and other queries tell, so it is not the best estimate, but its
variance is exact.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy.sparse import csr_array

from topdown.common.arrays import Bools, Floats, Ints
from topdown.common.margins import Margin
from topdown.common.scratch import Scratch
from topdown.engine.driver import Measured
from topdown.geography.batches import Batch, BatchedGeography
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
        examples, representatives = distinct_rows(terms.T)
        return Direct(
            design, geography, sums, dict(zip(sums, terms[:, examples], strict=True)), representatives
        )

    @property
    def count(self) -> int:
        """The number of representatives."""
        return int(self.representatives.max()) + 1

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
        below = self._below(own)
        lowest = len(own) - 1
        holders = holders_of(members, self.geography.ancestors(lowest))[0]

        def children(batch: Batch) -> list[Batch]:
            return [batched.batches[batch.depth + 1][k] for k in batch.children if batch.depth < lowest]

        def upward(batch: Batch) -> Floats:
            """Store the areas' estimates from their subtrees, and return their sums by parent."""
            areas = batched.areas(batch)
            means = self._answers(batched, measured, batch, noise)
            if children(batch):
                sums = np.concatenate([upward(child) for child in children(batch)])
                spread = below[batch.depth][batch.start : batch.stop, self.representatives]
                answered = Pooled(means, own[batch.depth][None, self.representatives])
                means = pool([answered, Pooled(sums, spread)]).means
            scratch.save(batch.key, [means])
            advance()
            return sum_rows(means, areas.families, areas.family_count)

        def downward(batch: Batch, above: Floats | None) -> Iterator[tuple[Ints, Floats]]:
            areas = batched.areas(batch)
            (means,) = scratch.load(batch.key)
            if above is not None:
                variances = pooled_variance([below[batch.depth][batch.start : batch.stop], own[batch.depth]])
                totals, sums = (sum_rows(x, areas.families, areas.family_count) for x in (variances, means))
                shares = _ratio(variances, totals[areas.families])[:, self.representatives]
                means += shares * (above[areas.parents] - sums[areas.families])
            for child in children(batch):
                yield from downward(child, means)
            if batch.depth == lowest:
                rows, groups = holders[batch.start : batch.stop].nonzero()
                yield groups, means[rows]

        for top in batched.batches[0]:
            upward(top)
            yield from downward(top, None)

    @property
    def _possible(self) -> Floats:
        """0 for the representatives that are structural zeros, and otherwise 1."""
        return np.asarray(np.all([terms > 0 for terms in self.terms.values()], axis=0), np.float64)

    def _precisions(self, depth: int, noise: Floats) -> dict[str, Floats]:
        """Of each measured query's answer for an entry, `(representatives,)`, or 0 for a known zero."""
        variances = dict(zip(self.design.pipeline.queries, noise[depth], strict=True))
        return {
            name: _ratio(np.ones(1), terms * max(variances[name], LEAST_VARIANCE))
            for name, terms in self.terms.items()
            if np.isfinite(variances[name])
        }

    def _own_variances(self, noise: Floats) -> list[Floats]:
        """For each level down to the lowest that knows the margin, that of an area's own pooled answers."""
        levels: list[Floats] = []
        for depth, invariants in enumerate(self.design.rules.invariants):
            if invariants.keys() & self.sums.keys():
                levels.append(np.zeros(self.count))
            elif precisions := list(self._precisions(depth, noise).values()):
                levels.append(_ratio(self._possible, np.sum(precisions, axis=0)))
            else:
                levels.append(np.full(self.count, np.inf))
        while levels and np.isinf(levels[-1]).all():
            levels.pop()
        return levels

    def _answers(self, batched: BatchedGeography, measured: Measured, batch: Batch, noise: Floats) -> Floats:
        """Each area's own answers, pooled: `(areas, entries)`."""
        invariants = self.design.rules.invariants[batch.depth]
        queries = self.design.budget.levels[batch.depth]
        if invariants.keys() & self.sums.keys():
            exact = measured.facts(batched.areas(batch)).invariants
            parts = split_columns(exact, [margin.size for margin in invariants.values()])
            for name, part in zip(invariants, parts, strict=True):
                if name in self.sums:
                    return np.asarray(part @ self.sums[name])
        precisions = self._precisions(batch.depth, noise)
        pooled = np.zeros((len(batch), len(self.representatives)))
        if precisions:
            answers = split_columns(measured.answers(batch), [query.margin.size for query in queries])
            whole = np.sum(list(precisions.values()), axis=0)
            for query, own in zip(queries, answers, strict=True):
                if query.name in precisions:
                    weights = _ratio(precisions[query.name], whole)[self.representatives]
                    pooled += own @ self.sums[query.name] * weights
        return pooled * self._possible[self.representatives]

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
