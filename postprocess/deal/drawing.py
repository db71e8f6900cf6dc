"""New records: all those of the top level, and below it the few that an if_any rule calls for."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Bools, Counts, Floats, Ints
from topdown.common.margins import Margin
from topdown.postprocess.deal.records import Records
from topdown.postprocess.deal.zeros import Zeros

_EVEN_SHARE = 0.1
"""This part of an attribute's shares is spread evenly, so that even its rarest values are often offered."""
_OFFERS_PER_VALUE, _MOST_OFFERS = 64, 2**22
"""The length of a list of offers. With the even share, the rarest value stands in it six times."""


class Offers(NamedTuple):
    """The values that may take a value's place, each listed about as often as its share says.

    Those for value `v` are the `lengths[v]` from `starts[v]` on. Values are numbered as in records.
    """

    values: Records
    starts: Ints
    lengths: Ints
    free: Bools
    """`(attributes,)`: whether there is any choice."""

    @staticmethod
    def of(shares: Sequence[Floats], fixed: Sequence[Ints]) -> "Offers":
        """A value is only replaced by another of its class by the exact rules, which is `fixed[a][v]`."""
        firsts = np.cumsum([0, *(classes.max() + 1 for classes in fixed)])
        classes, odds = np.concatenate([*map(np.add, fixed, firsts)]), np.concatenate(shares)
        sizes, order = np.bincount(classes), np.argsort(classes, kind="stable")
        times = min(_OFFERS_PER_VALUE, 1 + _MOST_OFFERS // len(classes))
        copies = np.ceil(odds * (times * sizes / np.bincount(classes, odds))[classes]).astype(np.int64)
        lengths = np.bincount(classes, copies).astype(np.int64)
        values, starts = np.repeat(order, copies[order]).astype(np.uint32), np.cumsum(lengths) - lengths
        return Offers(values, starts[classes], lengths[classes], np.diff(firsts) < [*map(len, fixed)])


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
