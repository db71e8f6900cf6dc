"""The least share of each measurement, which keeps the search from starving what no target names."""

import numpy as np

from topdown.common.arrays import Floats
from topdown.geography.tree import Geography
from topdown.pipeline.crosstabs import Crosstab, finest
from topdown.pipeline.default_queries import records_of_sums
from topdown.pipeline.design import Design
from topdown.pipeline.determined import Determined

RESERVE = 0.01
"""The share that the finest queries keep between them, each at the lowest level that measured it."""
TABLE_RESERVE = 0.05
"""The share that the declared tables keep between them. A table then has at most √20 times the noise that
it would have if all tables shared the whole budget equally."""


def find_floors(design: Design, geography: Geography) -> Floats:
    """`(levels, queries)`"""
    queries = query_tables(design)
    shares = (RESERVE, _finest(design, queries)), (TABLE_RESERVE, _declared(design, geography, queries))
    return np.asarray(sum(share * kept / max(kept.sum(), 1) for share, kept in shares))


def query_tables(design: Design) -> list[Crosstab]:
    return [Crosstab.of(design.pipeline.cells, by) for by in design.pipeline.queries.values()]


def most_direct(queries: list[Crosstab], table: Crosstab) -> int | None:
    """The query of which the table is the shortest sums, if it is any one's margin."""
    covering = [number for number, query in enumerate(queries) if query.covers(table)]
    return min(covering, key=lambda number: queries[number].terms(table), default=None)


def _finest(design: Design, queries: list[Crosstab]) -> Floats:
    """A query that was measured nowhere is kept in the smallest areas, and those always keep one."""
    names, levels = list(design.pipeline.queries), design.budget.levels
    kept = np.zeros((len(levels), len(queries)))
    lowest = {query.name: depth for depth, own in enumerate(levels) for query in own}
    for number in map(queries.index, finest(queries)):
        kept[lowest.get(names[number], -1), number] = 1
    if not kept[-1].any():
        kept[-1, np.argmin([query.size for query in queries])] = 1
    return kept


def _declared(design: Design, geography: Geography, queries: list[Crosstab]) -> Floats:
    """Each declared table's own query, and each sum's, at the level that each of its geographies needs."""
    pipeline, determined = design.pipeline, Determined.of(design, geography)
    kept = np.zeros((len(pipeline.levels), len(queries)))
    for table in [*pipeline.tables.values(), *records_of_sums(pipeline).values()]:
        for place in table.geographies or pipeline.geographies:
            support = determined.support(table.by, table.where, place)
            if not support.exact and (number := most_direct(queries, support.wanted)) is not None:
                kept[support.needed, number] = 1
    return kept
