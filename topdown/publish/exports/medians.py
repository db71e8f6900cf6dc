"""A release's medians, as further tables to publish."""

from collections.abc import Iterator, Mapping
from itertools import product

import pyarrow as pa

from topdown.publish.exports.grids import Column, Grid, Rows, longest, stubs_of
from topdown.publish.exports.headings import heading_of, labels_of
from topdown.publish.exports.notes import condition
from topdown.publish.questions import Publication

_NOTE = "Medians are drawn at random near the true ones, and may disagree with the counts."
_NO_MARGINS = "They have no margins of error."


def median_grids(publication: Publication, with_margins: bool) -> list[Grid]:
    """A table for each median, in the words of the first table that labels its values, if any does."""
    by_level = zip(publication.pipeline.levels, publication.release.design.budget.medians, strict=True)
    places: dict[str, dict[str, int]] = {}
    for level, queries in by_level:
        for number, query in enumerate(queries):
            places.setdefault(query.name, {})[level] = number
    notes = [_NOTE, *[_NO_MARGINS] * with_margins]
    return [
        _grid(publication, "medians" if len(places) == 1 else f"median {name}", own, notes)
        for name, own in places.items()
    ]


def _grid(publication: Publication, name: str, places: Mapping[str, int], notes: list[str]) -> Grid:
    """`places` gives the median's position among those of each of its levels."""
    release, pipeline = publication.release, publication.pipeline
    level, number = next(iter(places.items()))
    query = release.design.budget.medians[pipeline.levels.index(level)][number]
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
            for batch in release.batched.batches[pipeline.levels.index(rows.name)]:
                medians = release.medians(release.batched.areas(batch))[places[rows.name]]
                yield [*rows.stubs(stubs, slice(start, start + len(medians))), *map(values.take, medians.T)]
                start += len(medians)

    length = sum(len(rows.groups) for rows in geographies)
    return Grid(name, f"Median {query.name}", notes, list(places), length, stubs, columns, blocks)
