"""Differencing: subtracting the tables of overlapping areas, to learn about the sliver between them."""

from collections.abc import Iterator, Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Counts, Ints
from topdown.geography.tree import Geography
from topdown.lab.audits.certainty import Clues
from topdown.lab.evaluation.comparison import Table, membership, sparse
from topdown.lab.evaluation.publication import Publication
from topdown.lab.evaluation.queries import Queries


class Slivers(NamedTuple):
    """Each is an area of `outer` less some areas of `inner` that lie wholly inside it.

    `wholes` is `(slivers, areas of outer)` and `parts` is `(slivers, areas of inner)`.
    """

    outer: str
    inner: str
    wholes: Table
    parts: Table


def between_overlays(geography: Geography, overlays: Sequence[str]) -> Iterator[Slivers]:
    """Such as a town less the tracts inside it, and a tract less the towns inside it."""
    larger = [*(level.name for level in geography.levels[:-1]), *overlays]
    members = {name: membership(geography, name) for name in larger}
    for outer, inner in permutations(larger, 2):
        if outer in overlays or inner in overlays:
            shared = (members[outer] @ members[inner].T).tocoo()
            inside = shared.data == members[inner].sum(axis=1)[shared.col]
            covered = np.bincount(shared.row[inside], shared.data[inside], shared.shape[0])
            cut = np.flatnonzero((covered > 0) & (covered < members[outer].sum(axis=1)))
            parts = _ones(shared.row[inside], shared.col[inside], shared.shape)
            yield Slivers(outer, inner, _chosen(cut, shared.shape[0]), parts[cut])


def between_siblings(geography: Geography, areas: Ints) -> Iterator[Slivers]:
    """Each of these smallest areas, as its parent less its siblings."""
    for above in geography.levels[-2:-1]:
        children, level = membership(geography, above.name), geography.levels[-1]
        parents = _chosen(geography.areas_of(above.name)[1][areas], children.shape[0])
        yield Slivers(above.name, level.name, parents, parents @ children - _chosen(areas, len(level)))


def differences(publication: Publication, queries: Queries, slivers: Sequence[Slivers]) -> Iterator[Clues]:
    """The slivers' tables, found by subtraction, for each query that both of their geographies publish."""
    for each in slivers:
        for _, axes in queries.published(each.outer).items() & queries.published(each.inner).items():
            outer, inner = publication.table(each.outer, axes), publication.table(each.inner, axes)
            seen = each.wholes @ outer.published - each.parts @ inner.published
            yield Clues(seen, each.wholes @ outer.true - each.parts @ inner.true, seen.shape[0] * outer.size)


def _chosen(areas: Ints, count: int) -> Table:
    return _ones(np.arange(len(areas)), areas, (len(areas), count))


def _ones(rows: Ints, columns: Ints, shape: tuple[int, int]) -> Table:
    return sparse(Counts(rows, columns, np.ones_like(rows)), shape)
