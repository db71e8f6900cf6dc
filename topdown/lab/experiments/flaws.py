"""What a user of the tables would notice besides their errors: gaps, and sums that do not add up."""

from collections.abc import Iterator

import numpy as np

from topdown.common.arrays import Bools, Ints
from topdown.lab.evaluation.comparison import Comparison, membership, row_sums
from topdown.lab.evaluation.metrics import ALL, Score
from topdown.lab.evaluation.publication import Publication
from topdown.lab.evaluation.queries import Axes, Queries
from topdown.pipeline.model import Pipeline

WITHHELD, NOT_ADDING_UP = "withheld_share", "not_adding_up_share"


def flaw_rows(pipeline: Pipeline, publication: Publication, queries: Queries) -> Iterator[Score]:
    """For each level and overlay: the share of its non-zero counts that are withheld, and the share of its
    inhabited areas' tables that do not add up."""
    below = dict(zip(pipeline.levels, [*pipeline.levels[1:], None], strict=True))
    for name in pipeline.geographies:
        parts, published = below.get(name, pipeline.levels[-1]), queries.published(name).values()
        tables = [publication.table(name, axes) for axes in published]
        if inhabited := int(np.count_nonzero(tables[0].sizes)):
            withheld = sum(int(_withheld(publication, table).sum()) for table in tables)
            counts = sum(table.true.nnz for table in tables)
            yield Score(name, "", ALL, ALL, WITHHELD, inhabited, withheld / counts)
            wrong = [_off_total(publication, table, tables[0]) for table in tables]
            for marks, axes in zip(wrong, published, strict=True):
                if parts and axes in queries.published(parts).values():
                    marks |= _off_parts(publication, name, parts, axes)
            share = np.mean([marks[tables[0].sizes > 0] for marks in wrong])
            yield Score(name, "", ALL, ALL, NOT_ADDING_UP, inhabited, float(share))


def _off_total(publication: Publication, table: Comparison, total: Comparison) -> Bools:
    """Whether an area's figures miss its published total. A sum with a gap in it contradicts nothing."""
    whole = _withheld(publication, table) + _withheld(publication, total) == 0
    return np.asarray(whole & (table.published_sizes != total.published_sizes))


def _off_parts(publication: Publication, name: str, parts: str, axes: Axes) -> Bools:
    """Whether an area's table differs from the sum of those of its parts, again with no gap."""
    geography = publication.geography
    sums = (membership(geography, name) @ membership(geography, parts).T).sign()
    own, others = publication.table(name, axes), publication.table(parts, axes)
    whole = _withheld(publication, own) + sums @ _withheld(publication, others) == 0
    return np.asarray(whole & (np.diff((sums @ others.published - own.published).indptr) > 0))


def _withheld(publication: Publication, table: Comparison) -> Ints:
    """How many of each area's non-zero counts are withheld."""
    if not publication.withheld:
        return np.zeros_like(table.sizes)
    shown = row_sums(table.published, np.isin(table.published.data, publication.withheld, invert=True) * 1)
    return np.diff(table.true.indptr) - shown
