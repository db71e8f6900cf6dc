"""A release's medians, as further tables to publish."""

from collections.abc import Iterator, Mapping
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common.arrays import Bools
from topdown.pipeline.tables import Table
from topdown.privacy.proposal import Query
from topdown.publish.caveats import Showing
from topdown.publish.exports.grids import NOTE, Column, Grid, Rows, longest, stubs_of
from topdown.publish.exports.headings import heading_of, labels_of
from topdown.publish.exports.layout import Layout
from topdown.publish.exports.notes import condition
from topdown.publish.figures import Figures

_NOTE = "Medians are drawn at random near the true ones, and may disagree with the counts."
_NOBODY = "Left empty: the release counts nobody there, or too few for a median to be more than chance"
_LEAST_LOG_ODDS = 2
"""With lower odds of the true median against the farthest value, a draw is nearly uniform."""
_NO_MARGINS = "They have no margins of error."


def median_grids(layout: Layout) -> list[Grid]:
    """A table for each median, in the words of the first table that labels its values, if any does."""
    publication = layout.publication
    by_level = zip(publication.pipeline.levels, publication.release.design.budget.medians, strict=True)
    places: dict[str, dict[str, int]] = {}
    for level, queries in by_level:
        for number, query in enumerate(queries):
            places.setdefault(query.name, {})[level] = number
    notes = [_NOTE, _NO_MARGINS] if layout.showing.replicates else [_NOTE]
    return [
        _grid(layout, "medians" if len(places) == 1 else f"median {name}", own, notes)
        for name, own in places.items()
    ]


def _grid(layout: Layout, name: str, places: Mapping[str, int], notes: list[str]) -> Grid:
    """`places` gives the median's position among those of each of its levels."""
    publication = layout.publication
    release, pipeline = publication.release, publication.pipeline
    by_level = dict(zip(pipeline.levels, release.design.budget.medians, strict=True))
    queries = {level: by_level[level][number] for level, number in places.items()}
    query = next(iter(queries.values()))
    *by, axis = query.margin.axes
    own = {
        name: each
        for table in reversed(list(publication.tables.values()))
        for name, each in table.labels.items()
    }
    *group_labels, labels = (labels_of(pipeline, each, own) for each in query.margin.axes)
    values = pa.array(axis.values if labels == list(map(str, axis.values)) else labels)
    geographies = [Rows.of(publication, level) for level in places]
    stubs, columns = stubs_of(geographies), []
    for key in product(*(range(len(each.values)) for each in by)):
        headings = [
            heading_of(each, at, names[at]) for each, at, names in zip(by, key, group_labels, strict=True)
        ]
        where = condition({each.name: (each.values[at],) for each, at in zip(by, key, strict=True)})
        among = f" where {where}" if by else ""
        meaning = f"The middle value of {axis.name}{among}, in the order in which its values are listed"
        columns.append(Column((f"Median {axis.name}", *headings), meaning, width=longest(values)))

    def blocks() -> Iterator[list[pa.Array]]:
        for rows in geographies:
            start = 0
            counts = layout.figures(Table(by=tuple(each.name for each in by), totals=False), rows.name)
            for batch in release.batched.batches[pipeline.levels.index(rows.name)]:
                medians = release.medians(release.batched.areas(batch))[places[rows.name]]
                part = slice(start, start + len(medians))
                empty, reasons = _left_empty(queries[rows.name], counts, part, layout.showing)
                shown = (
                    values.take(pa.array(own, mask=mask))
                    for own, mask in zip(medians.T, empty.T, strict=True)
                )
                yield [*rows.stubs(stubs, part), *shown, reasons]
                start = part.stop

    length = sum(len(rows.groups) for rows in geographies)
    return Grid(name, f"Median {query.name}", notes, list(places), length, stubs, [*columns, NOTE], blocks)


def _left_empty(query: Query, counts: Figures, rows: slice, showing: Showing) -> tuple[Bools, pa.Array]:
    """Which medians say nothing, `(areas, groups)`, and each area's note.

    Every group gets a median, or the draw would show who is there. So the published counts must tell which
    are of nobody. Noise may put a few records in an empty group, but so few would not move the draw
    either: the values' scores differ by about half the records.
    """
    too_few = counts.read(rows).tallies[0] / 2 * float(query.noise.parameter) < _LEAST_LOG_ODDS
    known = counts.determined(rows)
    doubts = showing.notes(f"{counts.reason}, so a group may have nobody", np.asarray(known.all(axis=1)))
    notes = pc.if_else((too_few & known).any(axis=1), _NOBODY, doubts)
    return np.where(known, too_few, not showing.modelled), notes
