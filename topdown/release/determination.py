"""What a release determines. Tied counts are only as real as they were in the release that they came from.

Where a source did not determine all of a tie in the smallest areas, the manifest lists under `tied_parts`
what it did determine, since the source need not be at hand later.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow.compute as pc
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from topdown.common.margins import Axis
from topdown.geography.tree import Geography
from topdown.pipeline.crosstabs import Crosstab
from topdown.pipeline.design import Design
from topdown.pipeline.determined import Determined, members_of
from topdown.release.links import Link
from topdown.release.reader import Release

KEY = "tied_parts"
TiedParts = list[dict[str, Any]]
"""Each has a `tie`, by number, and its `parts`: a lowest `level`, and for each axis its values' `groups`."""


def determined(release: Release) -> Determined:
    return with_ties(release.design, release.geography, release.manifest.get(KEY, []))


def with_ties(design: Design, geography: Geography, stored: TiedParts) -> Determined:
    pipeline, tied = design.pipeline, {}
    for each in stored:
        axes = pipeline.cells.margin(pipeline.ties[each["tie"] - 1].by).axes
        tied[each["tie"] - 1] = [
            (pipeline.levels.index(part["level"]), _grouped(axes, part["groups"])) for part in each["parts"]
        ]
    return Determined.of(design, geography, tied)


def tied_parts(design: Design, geography: Geography, sources: Sequence[Release]) -> TiedParts:
    """The manifest's entry. `sources` begin with those of the ties, which must fit them."""
    stored, ties = [], design.rules.borrowed[: len(design.pipeline.ties)]
    for number, (borrowed, source) in enumerate(zip(ties, sources, strict=False), 1):
        link, theirs = Link.of(borrowed, design.pipeline, source.pipeline), determined(source)
        lowest = theirs.depths(Crosstab.of_margin(link.margin).crossed(_weights(link))).min()
        if lowest < len(source.pipeline.levels) - 1:
            stored.append({"tie": number, "parts": list(_parts(link, geography, theirs))})
    return stored


def _weights(link: Link) -> Crosstab:
    """What decides whether a record of the source counts towards the tie, and how many times."""
    borrowed = link.borrowed
    return Crosstab.of(link.schema, [borrowed.persons] if borrowed.persons else [], borrowed.where)


def _parts(link: Link, geography: Geography, theirs: Determined) -> Iterator[dict[str, Any]]:
    """Of all that the tie has in common with a table that the source knew, that which it determined."""
    axes, needs = link.margin.axes, _their_depths(geography, theirs)
    tables = [*chain(*theirs.known), Crosstab.of_margin(link.margin), Crosstab.of(link.schema)]
    for groups in sorted({tuple(_shared_groups(axis, table) for axis in axes) for table in tables}):
        depth = theirs.depths(_grouped(axes, groups).crossed(_weights(link))).min()
        if levels := [name for name, need in needs.items() if need <= depth]:
            yield {"level": levels[-1], "groups": list(map(list, groups))}


def _their_depths(geography: Geography, theirs: Determined) -> dict[str, int]:
    """For each of our levels, the depth in the source at which a table must be known to give ours."""
    our, their = geography.levels[-1].ids, theirs.geography.levels[-1].ids
    rows = np.array(pc.index_in(their.cast(our.type), our))
    return {
        level.name: int(theirs.area_depths(members_of(geography.ancestors(depth)[rows], len(level))).max())
        for depth, level in enumerate(geography.levels)
    }


def _shared_groups(axis: Axis, table: Crosstab) -> tuple[int, ...]:
    """The finest grouping of the axis's values in which each group is a union of the table's."""
    size, codes = len(axis.values), np.array(axis.codes)
    others = size + 1 + table.groups.get(axis.attribute, np.zeros_like(codes))
    links = coo_array((np.ones(len(codes)), (codes, others)), shape=(others.max() + 1,) * 2)
    return tuple(connected_components(links, directed=False)[1][:size].tolist())


def _grouped(axes: Sequence[Axis], groups: Sequence[Sequence[int]]) -> Crosstab:
    pairs = list(zip(axes, map(np.array, groups), strict=True))
    return Crosstab(
        {axis.attribute: own[list(axis.codes)] for axis, own in pairs},
        {axis.attribute: int(own.max()) + 1 for axis, own in pairs},
    )
