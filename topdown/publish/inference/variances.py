"""The exact variance of the best linear unbiased estimate, from public facts alone.

The estimate uses every measurement, the invariants and the known zeros. Where they do not determine a
quantity, its variance is infinite. Where records are dealt, it is the variance of the `direct` estimate.
"""

from collections.abc import Iterator, Sequence
from functools import cache, cached_property, partial

import numpy as np
from scipy.sparse import csr_array, vstack

from topdown.common.arrays import Floats, Ints
from topdown.common.margins import Margin
from topdown.geography.tree import Geography
from topdown.pipeline.design import Design
from topdown.pipeline.moments import spread_of, variance_of
from topdown.postprocess.estimate.observed import LEAST_VARIANCE
from topdown.postprocess.estimate.symmetry import Symmetry
from topdown.publish.groups import Groups
from topdown.publish.inference import strata
from topdown.publish.inference.direct import Direct
from topdown.publish.inference.strata import Directions, Intersections, LevelCovariances, Tree

_NUMBERS = 4_000_000
"""As many parts are worked on together as keep an array within this many numbers."""
_GROUPS = 100_000
"""Groups are intersected with the tree so many at a time, so that memory does not grow with them."""
_ROUNDING_ERROR = 1e-8
"""A smaller variance is what floating point leaves of an exact count's."""


class Variances:
    """The variances of some margins in some levels and overlays, ready for any amounts of noise.

    `noise` is `(levels, queries)` in the pipeline's order: the variance of the noise, or infinity where
    the query is not measured. By default it is the design's. In the local model there is one query, the
    reports, and every smallest area is taken to hold one respondent.
    """

    def __init__(
        self, design: Design, geography: Geography, names: Sequence[str], margins: Sequence[Margin]
    ) -> None:
        self._design = design
        self._geography = geography
        self._names = names
        self._directs = [Direct.of(design, geography, margin) for margin in margins if design.dealt]
        self._joint = None if design.dealt else Joint(Tree.of(design, geography), margins)

    def mean(self, noise: Floats | None = None) -> dict[str, list[Floats]]:
        """For each name and margin, the variance of each entry, on average over the areas: `(entries,)`."""
        noise = noise_variances(self._design) if noise is None else noise
        if self._joint:
            return self._joint.means(self._names, noise)
        return {
            name: [each.mean(self._members[name], noise) for each in self._directs] for name in self._names
        }

    @cached_property
    def _members(self) -> dict[str, csr_array]:
        return {name: Groups.named(self._geography, name).members for name in self._names}


class Joint:
    """The variances of some margins under least squares on the whole table.

    Entries that the symmetry exchanges, such as two races that no rule names, have one variance. It is
    worked out for one of them: `representatives[m][e]`, of which there are `count`, stands for entry `e` of
    margin `m`. A margin need not be one that the symmetry was built for.
    """

    def __init__(self, tree: Tree, margins: Sequence[Margin]) -> None:
        self._tree = tree
        symmetry, pipeline = tree.design.symmetry, tree.design.pipeline
        self.representatives: list[Ints] = []
        rows: list[csr_array] = []
        for margin in margins:
            examples, own = strata.distinct(_variance_labels(tree.design, margin))
            self.representatives.append(own + len(rows))
            rows += [_weights(symmetry, np.flatnonzero(margin.index == entry)) for entry in examples]
        self.count = len(rows)
        weights, parts = vstack(rows, format="csr"), len(symmetry.parts)
        self._weights = [weights[t::parts] for t in range(parts)]
        """For each part, `(representatives, classes²)`: what its block of an operator adds to a variance."""
        queries = [list(pipeline.attributes)] if pipeline.privacy.local else pipeline.queries.values()
        self._queries = [pipeline.cells.margin(axes) for axes in queries]
        self._grams = symmetry.grams(self._queries)
        self._directions = cache(self._find_directions)
        self._intersections = cache(self._intersect)

    def means(self, names: Sequence[str], noise: Floats) -> dict[str, list[Floats]]:
        """As `Variances.mean`. The levels that are not cut share one downward pass."""
        geography = self._tree.geography
        whole = {each.name: k for k, each in enumerate(geography.levels) if not geography.is_cut(k)}
        deepest = max((whole.get(name, -1) for name in names), default=-1)
        sums = {name: np.zeros((1, 2, self.count)) for name in names}
        for parts, levels in self._upward(noise):
            totals = strata.downward(self._tree, levels[: deepest + 1])
            for name in sums:
                total = totals[whole[name]] if name in whole else self._intersections(name).total(levels)
                sums[name] += self._read(parts, total[None])
            del levels
        means = {}
        for name, own in sums.items():
            count = len(geography.levels[whole[name]]) if name in whole else self._intersections(name).count
            variances = settled(own, max(count, 1))[0]
            means[name] = [variances[each] for each in self.representatives]
        return means

    def add_variances(self, members: csr_array, sums: Floats) -> None:
        """Add each group's variances to `sums`, `(groups, 2 layers, representatives)`, for `settled`."""
        for parts, levels in self._upward(noise_variances(self._tree.design)):
            read = partial(self._read, parts)
            wholes = [read(level.own) for level in levels]
            for start in range(0, len(sums), _GROUPS):
                rows = slice(start, start + _GROUPS)
                sums[rows] += Intersections(self._tree, members[rows]).each(levels, wholes, read)
            del levels

    def _upward(self, noise: Floats) -> Iterator[tuple[Ints, list[LevelCovariances]]]:
        """The upward pass for the parts that matter to the margins, a few at a time."""
        parts = np.flatnonzero([weights.nnz for weights in self._weights])
        directions = self._directions(tuple(map(tuple, np.isfinite(noise).tolist())))
        precisions = np.tensordot(1 / np.maximum(noise, LEAST_VARIANCE), self._grams, 1)
        size = max(1, _NUMBERS // (max(map(len, self._tree.levels)) * self._grams[0, 0].size))
        for some in np.split(parts, range(size, len(parts), size)):
            yield some, strata.upward(self._tree, directions, precisions, some)

    def _read(self, parts: Ints, covariances: Floats) -> Floats:
        """These parts' share of the variances: `(areas, 2 layers, representatives)`."""
        areas, _, layers, size, _ = covariances.shape
        shares = np.zeros((areas, 2, self.count))
        for position, t in enumerate(parts):
            own = self._weights[t] @ covariances[:, position].reshape(-1, size * size).T
            shares[:, :layers] += own.T.reshape(areas, layers, self.count)
        return shares

    def _find_directions(self, measured: tuple[tuple[bool, ...], ...]) -> list[Directions]:
        margins = [[self._queries[q] for q in np.flatnonzero(level)] for level in measured]
        return strata.find_directions(self._tree, margins)

    def _intersect(self, name: str) -> Intersections:
        return Intersections(self._tree, Groups.named(self._tree.geography, name).members)


def _variance_labels(design: Design, margin: Margin) -> Ints:
    """A label for each entry. Values of an axis are alike if they hold as many cells of each class."""
    symmetry, labels = design.symmetry, np.zeros(1, np.int64)
    for axis in margin.axes:
        held = np.zeros((len(axis.values), symmetry.shape[1]), np.int64)
        np.add.at(held, (design.pipeline.cells.codes(axis), symmetry.classes), 1)
        own = np.unique(held, axis=0, return_inverse=True)[1].ravel()
        labels = (labels[:, None] * len(own) + own).ravel()
    return labels


def _weights(symmetry: Symmetry, cells: Ints) -> csr_array:
    """`(parts, classes²)`: what each number of an operator adds to the variance of these cells' sum."""
    parts, size, _ = symmetry.shape
    used, classes = np.unique(symmetry.classes[cells], return_inverse=True)
    pairs = np.empty((parts, len(used), len(used)))
    for t in range(parts):
        keys = np.unique(symmetry.keys[t, cells] // size, return_inverse=True)[1]
        held = np.bincount(keys * len(used) + classes, minlength=(keys.max() + 1) * len(used))
        agreeing = held.reshape(-1, len(used)).astype(np.float64)
        pairs[t] = agreeing.T @ agreeing / symmetry.scale[t][np.ix_(used, used)]
    weights = symmetry.differences.T @ pairs.reshape(parts, -1)
    part, pair = np.nonzero(abs(weights) > 1e-13 * pairs.max())
    columns = (used[:, None] * size + used).ravel()
    return csr_array((weights[part, pair], (part, columns[pair])), shape=(parts, size * size))


def noise_variances(design: Design) -> Floats:
    """The design's own `noise`: `(levels, queries)`, with infinity where a query is not measured."""
    levels = design.budget.levels
    if response := design.budget.response:
        return np.array([*[[np.inf]] * (len(levels) - 1), [spread_of(response)]])
    known = [{query.name: variance_of(query.noise) for query in queries} for queries in levels]
    return np.array([[level.get(name, np.inf) for name in design.pipeline.queries] for level in known])


def settled(sums: Floats, count: int = 1) -> Floats:
    """Mean variances `(areas, representatives)` from the two layers' sums over `count` areas each."""
    variances = sums[:, 0] / count
    variances[variances < _ROUNDING_ERROR] = 0
    variances[sums[:, 1] > 1e-5 + _ROUNDING_ERROR * count] = np.inf
    return variances
