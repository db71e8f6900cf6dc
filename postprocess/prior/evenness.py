"""How closely each area's mix of cells follows its parent's: the concentration of the Dirichlet prior."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from topdown.common.arrays import Floats
from topdown.postprocess.prior.cells import Moments, clusters
from topdown.postprocess.prior.siblings import Siblings
from topdown.postprocess.prior.totals import Tilted

_LOWEST, _FIRST, _HIGHEST = np.array([[np.log(2), 0], [np.log(16), 0.25], [np.log(32), 0.5]])
"""A typical record's log concentration, and its slope in log size. The parent's mix is made from these
very areas, so the likelihood overstates the concentration, and too little of it does little harm."""
_RIDGE, _LONGEST_STEP = np.diag([1, 10]), np.array([1, 0.2])
"""Both keep a step of the line within about a third of its range, when a batch says little about it."""
_OFFSET_PRECISION = 2
"""A priori, two areas in three are within a factor of 2 of the line."""


@dataclass(frozen=True, eq=False)
class Evenness:
    """Log concentration is a `line` in log size, plus each area's own offset: `(areas,)`."""

    line: Floats
    offsets: Floats
    sizes: Floats

    @staticmethod
    def first(sizes: Floats) -> "Evenness":
        return Evenness(_FIRST, np.zeros(len(sizes)), sizes)

    @cached_property
    def concentrations(self) -> Floats:
        return np.asarray(np.exp(self._regressors @ self.line + self.offsets))

    def refitted(self, siblings: Siblings, shares: Floats, cells: Moments, tilted: Tilted) -> "Evenness":
        """One step of Fisher scoring on the likelihood of the measurements."""
        areas, regressors = siblings.areas, self._regressors
        expected = clusters(tilted.concentration, tilted.mean, tilted.variance)
        marginal = tilted.concentration / (tilted.concentration + tilted.mean)
        usual = shares * (expected - marginal * tilted.mean)[areas]
        surprises = cells.clusters - usual - marginal[areas] * cells.means
        scores, information = siblings.by_area(surprises), siblings.by_area(surprises**2)
        step = np.linalg.solve(regressors.T * information @ regressors + _RIDGE, scores @ regressors)
        line = np.clip(self.line + np.clip(step, -_LONGEST_STEP, _LONGEST_STEP), _LOWEST, _HIGHEST)
        own_steps = (scores - _OFFSET_PRECISION * self.offsets) / (information + _OFFSET_PRECISION)
        return replace(
            self, line=line, offsets=self.offsets + np.clip(own_steps, -1, 1), sizes=tilted.mean + 1
        )

    @cached_property
    def _regressors(self) -> Floats:
        typical = self.sizes @ self.sizes / self.sizes.sum()
        return np.column_stack([np.ones(len(self.sizes)), np.log(self.sizes / typical)])
