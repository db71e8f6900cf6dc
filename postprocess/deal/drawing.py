"""New records: all those of the top level, and below it the few that an if_any rule calls for."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from topdown.common.arrays import Counts, Floats, Ints
from topdown.common.margins import Margin
from topdown.postprocess.deal.zeros import Zeros

_EVEN_SHARE = 0.1
"""This part of an attribute's shares is spread evenly, so that even its rarest values are often offered."""


def value_shares(sizes: Sequence[int], queries: Sequence[Margin], means: Floats) -> list[Floats]:
    """For attributes of these sizes, each value's share of the records, by the query that tells most of
    the values apart. `means` are the estimates `(areas, entries)`."""
    sums, seen = means.sum(axis=0, dtype=np.float64), []
    edges = np.cumsum([0, *(margin.size for margin in queries)])
    for margin, (start, stop) in zip(queries, pairwise(edges), strict=True):
        for k, axis in enumerate(margin.axes):
            table = np.moveaxis(sums[start:stop].reshape(margin.shape), k, 0).reshape(len(axis.values), -1)
            seen.append((len(table), -margin.size, axis, np.maximum(table.sum(axis=1), 1)))
    shares = [np.full(size, 1 / size) for size in sizes]
    for *_, axis, counts in sorted(seen, key=lambda each: each[:2]):
        spread = (counts / counts.sum() / np.bincount(axis.codes))[list(axis.codes)]
        shares[axis.attribute] = (1 - _EVEN_SHARE) * spread + _EVEN_SHARE / len(spread)
    return list(shares)


def to_cells(values: Ints, sizes: Sequence[int]) -> Ints:
    """The cells of records `(records, attributes)`."""
    return np.asarray(np.ravel_multi_index(tuple(values.T), tuple(sizes)))


def with_twins(parent: Counts, taken: Counts, zeros: Zeros, rng: np.random.Generator) -> Counts:
    """A parent's table, whose `areas` give its rows' core cells, with as many in each as its children take.

    They differ only where an if_any rule has moved a record to a twin cell. Such a record keeps what it
    can of its values.
    """
    given = Counts(0 * parent.areas, parent.areas, parent.counts)
    surplus = Counts.join([given, Counts(0 * taken.areas, taken.cells, -taken.counts)]).summed()
    if not len(surplus.counts):
        return parent
    counts, rows, sizes = parent.counts.copy(), [], [len(classes) for classes in zeros.classes]
    for cell in np.repeat(surplus.cells, np.maximum(surplus.counts, 0)):
        odds = counts * (parent.areas == cell)
        rows.append(rng.choice(len(odds), p=odds / odds.sum()))
        counts[rows[-1]] -= 1
    wanted = np.repeat(surplus.cells, np.maximum(-surplus.counts, 0))
    old = np.column_stack(np.unravel_index(parent.cells[rows], sizes))
    new = zeros.keep(old, zeros.draw(wanted, [np.ones(size) for size in sizes], rng))
    twins = Counts(wanted, to_cells(new, sizes), np.ones(len(wanted), np.int64))
    return Counts.join([parent._replace(counts=counts), twins]).summed()
