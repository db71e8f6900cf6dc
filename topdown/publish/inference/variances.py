"""The exact variance of the best linear unbiased estimate, from public facts alone.

The estimate uses every measurement, the invariants and the known zeros. Where they do not determine a
quantity, its variance is infinite. Where records are dealt, it is the variance of the `direct` estimate.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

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
from topdown.publish.inference.covariances import Intersections, LevelCovariances, downward, upward
from topdown.publish.inference.direct import Direct
from topdown.publish.inference.strata import Directions, Tree, distinct, find_directions


@dataclass(frozen=True, eq=False)
class Entries:
    """Entries that the symmetry exchanges, such as two races that no rule names, have one variance.

    It is worked out for one of them: `representatives[m][e]` stands for entry `e` of margin `m`.
    Its variance is the sum over parts `t` of `weights[t]`, `(representatives, classes²)`, times the
    operator's block. A margin need not be one that the symmetry was built for.
    """

    representatives: tuple[Ints, ...]
    weights: tuple[csr_array, ...]

    @staticmethod
    def of(design: Design, margins: Sequence[Margin]) -> "Entries":
        symmetry, representatives = design.symmetry, []
        rows: list[csr_array] = []
        for margin in margins:
            examples, own = distinct(_variance_labels(design, margin))
            representatives.append(own + len(rows))
            rows += [_weights(symmetry, np.flatnonzero(margin.index == entry)) for entry in examples]
        weights = vstack(rows, format="csr")
        parts = len(symmetry.parts)
        return Entries(tuple(representatives), tuple(weights[t::parts] for t in range(parts)))

    @property
    def count(self) -> int:
        return int(self.weights[0].shape[0])

    @property
    def parts(self) -> Ints:
        """The parts that matter to these margins."""
        return np.flatnonzero([weights.nnz for weights in self.weights])

    def read(self, covariances: Floats, parts: Ints) -> Floats:
        """These parts' share of the variances: `(areas, 2 layers, representatives)`."""
        areas, _, layers, size, _ = covariances.shape
        shares = np.zeros((self.count, areas * layers))
        for position, t in enumerate(parts):
            shares += self.weights[t] @ covariances[:, position].reshape(-1, size * size).T
        read = np.zeros((areas, 2, self.count))
        read[:, :layers] = shares.T.reshape(areas, layers, self.count)
        return read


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
        self._mean: Callable[[Floats], dict[str, list[Floats]]]
        if design.dealt:
            directs = [Direct.of(design, geography, margin) for margin in margins]
            self._mean = partial(
                _direct_means, directs, {name: Groups.named(geography, name) for name in names}
            )
        else:
            self._mean = _Jointly(design, geography, names, margins).mean

    def mean(self, noise: Floats | None = None) -> dict[str, list[Floats]]:
        """For each name and margin, the variance of each entry, on average over the areas: `(entries,)`."""
        return self._mean(noise_variances(self._design) if noise is None else noise)


def _direct_means(
    margins: Sequence[Direct], places: dict[str, Groups], noise: Floats
) -> dict[str, list[Floats]]:
    return {
        name: [
            each.variances(groups.members, noise).sum(axis=0)[each.representatives] / max(len(groups), 1)
            for each in margins
        ]
        for name, groups in places.items()
    }


class _Jointly:
    """Least squares on the whole table."""

    def __init__(
        self, design: Design, geography: Geography, names: Sequence[str], margins: Sequence[Margin]
    ) -> None:
        self._model = _MeasuredTree(Tree.of(design, geography))
        self._entries = Entries.of(design, margins)
        self._names, levels = list(names), design.pipeline.levels
        whole = {level: depth for depth, level in enumerate(levels) if not geography.is_cut(depth)}
        self._depths = {name: whole[name] for name in names if name in whole}
        groups = {name: Groups.named(geography, name) for name in names if name not in self._depths}
        self._intersections = {
            name: Intersections.of(self._model.tree, own.members) for name, own in groups.items()
        }
        self._counts = {
            name: len(groups[name] if name in groups else geography.levels[self._depths[name]])
            for name in names
        }

    def mean(self, noise: Floats) -> dict[str, list[Floats]]:
        tree = self._model.tree
        entries = self._entries
        deepest = max(self._depths.values(), default=-1)
        sums = {name: np.zeros((1, 2, entries.count)) for name in self._names}
        for parts, covariances in self._model.covariances(entries.parts, noise):
            levels = downward(tree, covariances[: deepest + 1])
            totals = {name: levels[depth] for name, depth in self._depths.items()}
            totals |= {name: each.total(covariances) for name, each in self._intersections.items()}
            for name, total in totals.items():
                sums[name] += entries.read(total[None], parts)
            del covariances
        means = {name: settled(each, max(self._counts[name], 1))[0] for name, each in sums.items()}
        return {name: [each[own] for own in entries.representatives] for name, each in means.items()}


class _MeasuredTree:
    """A tree and its queries, ready for any amounts of noise."""

    def __init__(self, tree: Tree) -> None:
        self.tree, pipeline = tree, tree.design.pipeline
        queries = [list(pipeline.attributes)] if pipeline.privacy.local else pipeline.queries.values()
        self._margins = [pipeline.cells.margin(axes) for axes in queries]
        self._grams = tree.design.symmetry.grams(self._margins)
        self._directions = cache(self._find_directions)

    def covariances(
        self, parts: Ints, noise: Floats | None = None
    ) -> Iterator[tuple[Ints, list[LevelCovariances]]]:
        """The upward pass for the given parts, a few at a time."""
        noise = noise_variances(self.tree.design) if noise is None else noise
        directions = self._directions(tuple(map(tuple, np.isfinite(noise).tolist())))
        precisions = np.tensordot(1 / np.maximum(noise, LEAST_VARIANCE), self._grams, 1)
        size = max(1, _NUMBERS // (max(map(len, self.tree.levels)) * self._grams[0, 0].size))
        for some in np.split(parts, range(size, len(parts), size)):
            yield some, upward(self.tree, directions, precisions, some)

    def _find_directions(self, measured: tuple[tuple[bool, ...], ...]) -> list[Directions]:
        margins = [[self._margins[q] for q in np.flatnonzero(level)] for level in measured]
        return find_directions(self.tree, margins)


def noise_variances(design: Design) -> Floats:
    """The design's own `noise`: `(levels, queries)`, with infinity where a query is not measured."""
    levels = design.budget.levels
    if response := design.budget.response:
        return np.array([*[[np.inf]] * (len(levels) - 1), [spread_of(response)]])
    known = [{query.name: variance_of(query.noise) for query in queries} for queries in levels]
    return np.array([[level.get(name, np.inf) for name in design.pipeline.queries] for level in known])


def add_variances(tree: Tree, entries: Entries, groups: Groups, sums: Floats) -> None:
    """Add each group's variances to `sums`, `(groups, 2 layers, representatives)`, for `settled`."""
    for parts, covariances in _MeasuredTree(tree).covariances(entries.parts):
        read = partial(entries.read, parts=parts)
        wholes = [read(level.own) for level in covariances]
        for start in range(0, len(groups), _GROUPS):
            own = Intersections.of(tree, groups.members[start : start + _GROUPS])
            sums[start : start + _GROUPS] += own.each(covariances, wholes, read)
        del covariances


def settled(sums: Floats, count: int = 1) -> Floats:
    """Mean variances `(areas, representatives)` from the two layers' sums over `count` areas each."""
    variances = sums[:, 0] / count
    variances[variances < _ROUNDING_ERROR] = 0
    variances[sums[:, 1] > 1e-5 + _ROUNDING_ERROR * count] = np.inf
    return variances
