"""The estimators: what each level's tables are fitted to, and dealt towards.

A new one is a class that meets `Estimator`, in a file of its own, and one line of `ESTIMATORS`.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol

import numpy as np

from topdown.common.arrays import Counts
from topdown.postprocess.bayes import Bayes
from topdown.postprocess.deal.dealer import Dealing
from topdown.postprocess.downward import Fitting
from topdown.postprocess.estimate.observed import LEAST_VARIANCE
from topdown.postprocess.estimate.upward import Merged, total_variance
from topdown.postprocess.fit.evidence import SumTerms


class Estimator(Protocol):
    """An estimator is given each batch from the top down, with the means to fit or deal it.

    It chooses only what to aim at, and may try several times. Every try meets all the rules.
    """

    pools_children: bool
    """Whether an area's estimate draws on its children's even where its own measurements would do."""
    has_prior: bool
    """If so, an experiment's attacker tries it, and replicates do without it."""
    relative_work: float
    """About how many times as long as `full` it spends in least squares."""

    def fit(self, batch: Fitting) -> Counts:
        """The batch's whole-number tables of the core, by `batch.fit`."""

    def deal(self, batch: Dealing) -> Counts:
        """Where records are dealt, the batch's whole tables, by `batch.deal`."""


class Full:
    """Least squares on all that was measured in each area's subtree."""

    pools_children = True
    has_prior = False
    relative_work = 1.0

    def fit(self, batch: Fitting) -> Counts:
        return batch.fit(batch.evidence())

    def deal(self, batch: Dealing) -> Counts:
        return batch.deal(batch.estimates)


class Classic(Full):
    """The 2020 census's way: each level goes by its own measurements, and its totals are fitted first."""

    pools_children = False
    relative_work = 3.0

    def fit(self, batch: Fitting) -> Counts:
        evidence, known = batch.evidence(), batch.known
        if isinstance(known, Merged):
            variances = total_variance(batch.symmetry, known.covariance)[:, None]
            weights, totals = 1 / np.maximum(variances, LEAST_VARIANCE), known.mean.sum(axis=1, keepdims=True)
            every_cell = np.zeros((1, known.mean.shape[1]), np.int64)
            evidence = replace(evidence, first=SumTerms(every_cell, weights, weights * totals))
        return batch.fit(evidence)


ESTIMATORS: Mapping[str, Estimator] = {
    "full": Full(),
    "classic": Classic(),
    "bayes": Bayes(),
}
"""By the names that `postprocess.estimator` takes."""
