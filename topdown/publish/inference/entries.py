"""The variances of a margin's entries, read from a covariance operator."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array, vstack

from topdown.common.arrays import Floats, Ints
from topdown.common.margins import Margin
from topdown.pipeline.design import Design
from topdown.postprocess.estimate.symmetry import Symmetry
from topdown.publish.inference.kinds import distinct


@dataclass(frozen=True, eq=False)
class Entries:
    """Entry `e` of margin `m` is of sort `sorts[m][e]`, and entries of one sort have one variance.

    That is the sum over parts `t` of `weights[t]`, `(sorts, classes²)`, times the operator's block.
    A margin need not be one that the symmetry was built for.
    """

    sorts: tuple[Ints, ...]
    weights: tuple[csr_array, ...]

    @staticmethod
    def of(design: Design, margins: Sequence[Margin]) -> "Entries":
        symmetry, sorts = design.symmetry, []
        rows: list[csr_array] = []
        for margin in margins:
            examples, own = distinct(_sorts(design, margin))
            sorts.append(own + len(rows))
            rows += [_weights(symmetry, np.flatnonzero(margin.index == entry)) for entry in examples]
        weights = vstack(rows, format="csr")
        parts = len(symmetry.parts)
        return Entries(tuple(sorts), tuple(weights[t::parts] for t in range(parts)))

    @property
    def count(self) -> int:
        return int(self.weights[0].shape[0])

    @property
    def parts(self) -> Ints:
        """The parts that matter to these margins."""
        return np.flatnonzero([weights.nnz for weights in self.weights])

    def read(self, covariances: Floats, parts: Ints) -> Floats:
        """These parts' share of the variances: `(areas, 2 layers, sorts)`."""
        areas, _, layers, size, _ = covariances.shape
        shares = np.zeros((self.count, areas * layers))
        for position, t in enumerate(parts):
            shares += self.weights[t] @ covariances[:, position].reshape(-1, size * size).T
        read = np.zeros((areas, 2, self.count))
        read[:, :layers] = shares.T.reshape(areas, layers, self.count)
        return read


def _sorts(design: Design, margin: Margin) -> Ints:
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
        agreeing = held.reshape(-1, len(used)) * 1.0
        pairs[t] = agreeing.T @ agreeing / symmetry.scale[t][np.ix_(used, used)]
    weights = np.linalg.inv(symmetry.within).round().T @ pairs.reshape(parts, -1)
    part, pair = np.nonzero(abs(weights) > 1e-13 * pairs.max())
    columns = (used[:, None] * size + used).ravel()
    return csr_array((weights[part, pair], (part, columns[pair])), shape=(parts, size * size))
