"""A release's medians, as one more table to publish."""

from collections.abc import Iterator, Mapping

import pyarrow as pa

from topdown.pipeline.tables import Table
from topdown.publish.exports.areas import Rows
from topdown.publish.exports.grids import Column, Grid, stubs_of
from topdown.release.reader import Release

_NOTE = "Medians are drawn at random near the true ones, and may disagree with the counts."


def median_grids(release: Release, tables: Mapping[str, Table]) -> list[Grid]:
    """One table if the release has medians, in the words of the first table that labels their values."""
    pipeline = release.pipeline
    if pipeline.medians is None:
        return []
    axis = pipeline.cells.axis(pipeline.medians[0].attribute)
    labels = next((table.labels[axis.name] for table in tables.values() if axis.name in table.labels), None)
    values = pa.array([labels.get(str(each), str(each)) for each in axis.values] if labels else axis.values)
    geographies = [
        Rows.of(release, level) for level in pipeline.levels if level in pipeline.medians[0].levels
    ]
    stubs = stubs_of(pipeline, geographies)

    def blocks() -> Iterator[list[pa.Array]]:
        for rows in geographies:
            start = 0
            for batch in release.batched.batches[pipeline.levels.index(rows.name)]:
                medians = values.take(release.medians(release.batched.areas(batch))[0][:, 0])
                yield [*rows.stubs(slice(start, start + len(medians)))[: len(stubs)], medians]
                start += len(medians)

    title = f"Median {axis.name}"
    column = Column((title,), f"The middle value of {axis.name}, in the order in which its values are listed")
    return [Grid("medians", title, _NOTE, geographies, stubs, [column], blocks)]
