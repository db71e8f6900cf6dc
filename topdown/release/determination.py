"""What a release determines. Tied counts are only as real as they were in the release that they came from.

Where a source did not determine all of a tie in the smallest areas, the manifest lists under `tied_parts`
what it did determine, since the source need not be at hand later.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from topdown.common.margins import Axis
from topdown.geography.tree import Geography
from topdown.pipeline.constraints import Tie
from topdown.pipeline.crosstabs import Crosstab
from topdown.pipeline.design import Design
from topdown.pipeline.determined import Determined, members_of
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
    stored = []
    for number, (tie, source) in enumerate(zip(design.pipeline.ties, sources, strict=False), 1):
        theirs = determined(source)
        if not theirs.support(tie.by, tie.where, source.pipeline.levels[-1]).complete:
            stored.append({"tie": number, "parts": list(_parts(tie, design, geography, theirs))})
    return stored


def _parts(tie: Tie, design: Design, geography: Geography, theirs: Determined) -> Iterator[dict[str, Any]]:
    """Of all that the tie has in common with a table that the source knew, that which it determined."""
    schema, needs = theirs.design.pipeline.cells, _their_depths(geography, theirs)
    axes, ours = schema.margin(tie.by).axes, design.pipeline.cells.margin(tie.by).axes
    shared = {
        tuple(_shared_groups(axis, table) for axis in axes)
        for level in theirs.known
        for table in [*level, Crosstab.of(schema, tie.by), Crosstab.of(schema)]
    }
    for groups in sorted(shared):
        depth = theirs.depths(_grouped(axes, groups).within(schema, tie.where)).min()
        for level in [name for name, need in needs.items() if need <= depth][-1:]:
            reordered = [
                [own[position] for position in their.positions(our.values)]
                for own, their, our in zip(groups, axes, ours, strict=True)
            ]
            yield {"level": level, "groups": reordered}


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
