"""Counts that one release borrows from earlier ones."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow.compute as pc

from topdown.common.arrays import Counts, Ints
from topdown.common.errors import UserError
from topdown.geography.batches import Batch
from topdown.geography.tree import Geography
from topdown.pipeline.rules import Rules
from topdown.release.links import Link
from topdown.release.reader import Release


def borrow(rules: Rules, geography: Geography, sources: Sequence[Release]) -> Iterator[Counts]:
    """The borrowed counts as one table `(smallest areas, entries)`. `sources` match `rules.borrowed`."""
    offset = 0
    for borrowed, source in zip(rules.borrowed, sources, strict=True):
        try:
            link = Link.of(borrowed, rules.pipeline, source.pipeline)
            rows = _rows(geography, source.geography)
            for counts in source.smallest_counts():
                taken = link.take(counts)
                yield Counts(rows[taken.areas], taken.cells + offset, taken.counts)
        except UserError as error:
            raise UserError(f"{borrowed.name} does not fit the release {source.folder}: {error}") from None
        offset += borrowed.size


def _rows(ours: Geography, theirs: Geography) -> Ints:
    """Our row for each of their smallest areas."""
    our, their = ours.levels[-1].ids, theirs.levels[-1].ids.cast(ours.levels[-1].ids.type)
    rows = pc.index_in(their, our)
    if rows.null_count or len(our) != len(their):
        only = (
            their.filter(rows.is_null()) if rows.null_count else our.filter(pc.invert(pc.is_in(our, their)))
        )
        raise UserError(f"both must list the same smallest areas, but {only[0]} is in only one")
    return np.array(rows, np.int64)


def borrowed_answers(
    rules: Rules, geography: Geography, sources: Sequence[Release]
) -> Callable[[Batch], Ints]:
    """What `borrow` gives, held in memory, as `(areas, entries)` for any batch of smallest areas."""
    counts = Counts.join(list(borrow(rules, geography, sources))).summed()
    size = sum(each.size for each in rules.borrowed)
    return lambda batch: counts.between(batch.start, batch.stop).dense(len(batch), size)
