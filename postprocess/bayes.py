"""The `bayes` estimator: every level under a prior that is fitted to its own measurements.

Least squares treats all cells alike, so each empty one gains a little, and no area learns from its parent.
Here each entry of a measured table has an expected value and a posterior around it (`prior`).
The posterior over the likelihood is the prior's part. As in one step of expectation propagation (Minka,
2001), it is taken to be Gaussian and added to all that `full` weighs. So a precise measurement prevails
over it, and with little noise the two estimators agree.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from topdown.common.arrays import Counts, Floats, Ints
from topdown.common.margins import Margin
from topdown.common.schema import follows_from
from topdown.postprocess.deal.dealer import Dealing
from topdown.postprocess.downward import Fitting
from topdown.postprocess.estimate.crossing import answers_of
from topdown.postprocess.estimate.observed import Observed
from topdown.postprocess.estimate.upward import entry_variances
from topdown.postprocess.fit.evidence import SumTerms
from topdown.postprocess.groups import distinct_rows, tally
from topdown.postprocess.pooling import Pooled
from topdown.postprocess.prior import LEAST_NOISE, DoubtfulEntries, Noisy, Posterior, posterior, rake

_MOST_ENTRIES = 2**23
"""The prior holds over 100 bytes for an entry. A batch has more only if it is one huge family, which is
then fitted as by `full`, so that the run can finish."""
_LEAST_DOUBT = 0.01
"""A count that is surely zero keeps this variance, so that a precise sum can still move it."""
_TRUST = 0.6
"""The weight in least squares of the prior on entries, whose expected values come from the same answers.
From 0.5 to 1 the error of tables moves by under 3%, but at 1 the prior begins to pull precise totals."""
_SHARPENING = 5
"""Dealing stops a part of a standard error from its aims, and posterior means deserve a closer fit."""


class Bayes:
    pools_children = True
    has_prior = True
    relative_work = 2.0

    def fit(self, batch: Fitting) -> Counts:
        evidence, tables = batch.evidence(), []
        if len(batch.areas) * sum(margin.size for margin in batch.queries) <= _MOST_ENTRIES:
            tables = [table for table in _core_tables(batch) if len(table.areas)]
        if _in_doubt(tables):
            families, independent = batch.areas.families, isinstance(batch.known, Observed)
            areas, totals = rake(tables, families, batch.size_hints, independent)
            evidence = replace(evidence, prior=_terms(batch, areas, totals, _finest(tables)))
        return batch.fit(evidence)

    def deal(self, batch: Dealing) -> Counts:
        """Dealing has one weight for all of a table's entries, so it is given the posterior means."""
        if batch.estimates.means.size > _MOST_ENTRIES:
            return batch.deal(batch.estimates)
        margins, families = batch.dealer.queries, batch.areas.families
        estimates = _each_query(batch.estimates, margins)
        pairs = zip(margins, estimates, strict=True)
        tables = [DoubtfulEntries.of(margin, own, families, batch.parents) for margin, own in pairs]
        if not _in_doubt(tables):
            return batch.deal(batch.estimates)
        totals = np.bincount(batch.core.areas, batch.core.counts, len(families)).astype(np.float64)
        exact = Pooled(totals[:, None], np.zeros((len(families), 1)))
        final = DoubtfulEntries.of(replace(margins[0], axes=()), exact, families, batch.parents)
        rake([final, *tables], families, totals, independent=True)
        aims = [Pooled(np.zeros(each.means.shape), each.variances / _SHARPENING) for each in estimates]
        for table, aim in zip(tables, aims, strict=True):
            weights, linear = _table_terms(table)
            means = (table.values + linear * table.variances) / (1 + weights * table.variances)
            aim.means[table.areas, table.entries] = means
        return batch.deal(Pooled.side_by_side(aims))


def _in_doubt(tables: Sequence[DoubtfulEntries]) -> bool:
    return any((table.variances > LEAST_NOISE).any() for table in tables)


def _each_query(estimates: Pooled, margins: Sequence[Margin]) -> list[Pooled]:
    return list(estimates.by_query({str(q): margin for q, margin in enumerate(margins)}).values())


def _core_tables(batch: Fitting) -> Iterator[DoubtfulEntries]:
    """The smallest areas' answers or, above them, the measured margins of each area's estimate."""
    known, rows = batch.known, batch.rows
    if isinstance(known, Observed):
        margins = known.margins
        estimates = _each_query(Pooled(known.values, 1 / known.weights), margins)
    else:
        margins = tuple({margin.axes: margin for margin in batch.queries}.values())
        estimates = [
            Pooled(means, entry_variances(batch.symmetry, known.covariance, margin))
            for margin, (_, means) in zip(margins, answers_of(known.mean, margins), strict=True)
        ]
    open_atoms = rows.open_atoms(batch.bounds)
    examples, kinds = distinct_rows(open_atoms)
    for margin, own in zip(margins, estimates, strict=True):
        members = tally(
            rows.atoms[rows.allowed], margin.index[rows.allowed], open_atoms.shape[1], margin.size
        )
        is_open = (open_atoms[examples] @ members > 0)[kinds]
        yield DoubtfulEntries.of(margin, own, batch.areas.families, batch.parents, is_open)


def _finest(tables: Sequence[DoubtfulEntries]) -> list[DoubtfulEntries]:
    """The prior on a table speaks of its margins too, which would otherwise count it twice."""
    finest: list[DoubtfulEntries] = []
    for table in sorted(tables, key=lambda table: -table.margin.size):
        coarse = table.margin.index
        if table.margin.size > 1 and not any(follows_from(coarse, each.margin.index) for each in finest):
            finest.append(table)
    return finest


def _terms(batch: Fitting, areas: Ints, totals: Noisy, tables: Sequence[DoubtfulEntries]) -> SumTerms:
    """The prior on the totals of these areas, and on the entries of these tables."""
    starts = np.cumsum([1, *(table.margin.size for table in tables)])
    columns = np.zeros((len(starts), len(batch.rows.allowed)), np.int64)
    terms = np.zeros((2, len(batch.areas), starts[-1]))
    if batch.parents:  # At the top, nothing is expected of a total.
        found = posterior(totals)
        # Posterior means would put a fraction of a record in every empty area, and rounding a whole in some.
        inhabited = found.empty < 0.5
        found = found._replace(means=found.means * inhabited, variances=found.variances * inhabited)
        terms[:, areas, 0] = _prior_part(totals, found)
    for number, table in enumerate(tables):
        columns[number + 1] = starts[number] + table.margin.index
        terms[:, table.areas, starts[number] + table.entries] = np.multiply(_table_terms(table), _TRUST)
    return SumTerms(columns, *terms)


def _table_terms(table: DoubtfulEntries) -> tuple[Floats, Floats]:
    noisy = Noisy(table.values, table.variances, table.expected)
    return _prior_part(noisy, posterior(noisy))


def _prior_part(noisy: Noisy, found: Posterior) -> tuple[Floats, Floats]:
    """The weights and linear terms that, with the answers, give the posterior's means and variances.

    A posterior that is wider than the noise gives only its mean, because least squares must stay convex.
    Both terms fade to nothing as the noise falls to where most answers are exact.
    """
    noise = np.maximum(noisy.variances, LEAST_NOISE)
    precision, fading = 1 / np.clip(found.variances, _LEAST_DOUBT, noise), 1 - LEAST_NOISE / noise
    return (precision - 1 / noise) * fading, (found.means * precision - noisy.values / noise) * fading
