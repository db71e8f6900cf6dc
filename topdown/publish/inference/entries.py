"""The variances of a margin's entries, read from a covariance operator."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array, vstack

from topdown.common.arrays import Floats, Ints
from topdown.common.margins import Margin
from topdown.pipeline.design import Design
from topdown.postprocess.estimate.symmetry import Symmetry
from topdown.publish.inference.strata import distinct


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
        agreeing = held.reshape(-1, len(used)) * 1.0
        pairs[t] = agreeing.T @ agreeing / symmetry.scale[t][np.ix_(used, used)]
    weights = np.linalg.inv(symmetry.within).round().T @ pairs.reshape(parts, -1)
    part, pair = np.nonzero(abs(weights) > 1e-13 * pairs.max())
    columns = (used[:, None] * size + used).ravel()
    return csr_array((weights[part, pair], (part, columns[pair])), shape=(parts, size * size))
