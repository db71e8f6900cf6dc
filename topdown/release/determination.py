"""What a release determines. Tied counts are only as real as they were in the release that they came from.

Where a source did not determine all of a tie or a borrowed bound in the smallest areas, the manifest lists
under `tied_parts` what it did determine, since the source need not be at hand later.

A manifest with no `determination` is of version 1. Its `classic` guessed whatever a level did not measure
itself, and its `tied_parts` may claim too much, so they are worked out again if the sources lie beside it.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from topdown.common.errors import UserError
from topdown.common.margins import Axis
from topdown.common.schema import Schema
from topdown.geography.tree import Geography, members_of
from topdown.pipeline.constraints import Tie
from topdown.pipeline.crosstabs import Crosstab
from topdown.pipeline.design import Design
from topdown.pipeline.determined import NOWHERE, Determined, Guess, Tied, refuse_wrong_tables
from topdown.release.borrowing import Link, our_rows
from topdown.release.reader import Release

_VERSION = 2
_BY_RULES_ALONE = Guess(
    NOWHERE,
    "No table near the measurements met the rules of the top level, so the rules alone gave one",
    "Declare fewer invariants there",
)
TiedParts = list[dict[str, Any]]
"""Each has a `tie`, by its number among the manifest's `ties`, and its `parts`: a lowest `level`, and for
each axis its values' `groups`."""


def determined(release: Release) -> Determined:
    design, geography, parts = release.design, release.geography, stored_parts(release)
    if release.manifest.get("fallbacks", {}).get("invariants_only"):
        return Determined.by_rules(design, geography, _tied(design, parts), _BY_RULES_ALONE)
    return Determined.of(design, geography, _tied(design, parts), _unpooled(release))


def manifest_entries(parts: TiedParts) -> dict[str, Any]:
    return {"determination": _VERSION} | ({"tied_parts": parts} if parts else {})


def stored_parts(release: Release) -> TiedParts:
    if "determination" not in release.manifest and release.design.rules.borrowed:
        sources = [each for k in range(len(release.manifest["ties"])) if (each := release.source(k))]
        if len(sources) == len(release.manifest["ties"]):
            return tied_parts(release.design, release.geography, sources)
    return list(release.manifest.get("tied_parts", []))


def _unpooled(release: Release) -> int | None:
    """The highest level at which the `classic` of version 1 guessed."""
    design, levels = release.design, release.geography.levels
    if "determination" in release.manifest or design.pipeline.postprocess.estimator != "classic":
        return None
    if design.core.schema.size == 1:  # Dealing pooled each query by itself, so only the core was guessed.
        return None
    # An only child was pooled with its parent.
    return next(
        (depth for depth in design.dependent_depths if len(levels[depth]) < len(levels[depth + 1])), None
    )


def with_ties(design: Design, geography: Geography, stored: TiedParts) -> Determined:
    return Determined.of(design, geography, _tied(design, stored))


def _tied(design: Design, stored: TiedParts) -> Tied:
    pipeline, tied = design.pipeline, {}
    for each in stored:
        axes = pipeline.cells.margin(design.rules.borrowed[each["tie"] - 1].by).axes
        tied[each["tie"] - 1] = [
            (pipeline.levels.index(part["level"]), _grouped(axes, part["groups"])) for part in each["parts"]
        ]
    return tied


def tied_parts(design: Design, geography: Geography, sources: Sequence[Release]) -> TiedParts:
    """The manifest's entry. `sources` are those of the borrowed counts, which must fit them."""
    stored = []
    for number, (borrowed, source) in enumerate(zip(design.rules.borrowed, sources, strict=True), 1):
        link, theirs = Link.of(borrowed, design.pipeline, source.pipeline), determined(source)
        whole = [range(len(axis.values)) for axis in link.margin.axes]
        if _depth_in_source(link, whole, theirs) < len(source.pipeline.levels) - 1:
            stored.append({"tie": number, "parts": list(_parts(link, geography, theirs))})
    return stored


def refuse_wrong_figures(ours: Determined, sources: Sequence[Release]) -> None:
    """Raise a `UserError` for an invariant or a table that could not come out right."""
    if any(ours.design.budget.invariants.values()):
        _refuse_noisy_invariants(ours.design, ours.geography, sources)
    refuse_wrong_tables(ours)


def _refuse_noisy_invariants(design: Design, geography: Geography, sources: Sequence[Release]) -> None:
    """A count cannot be both the true one and that of an earlier release which has noise in it."""
    pipeline, schema = design.pipeline, design.pipeline.cells
    invariants = [
        (level, name, Crosstab.of_margin(margin))
        for level, own in design.budget.invariants.items()
        for name, margin in own.items()
    ]
    for tie, borrowed, source in zip(pipeline.ties, design.rules.borrowed, sources, strict=False):
        link, axes = Link.of(borrowed, pipeline, source.pipeline), schema.margin(tie.by).axes
        exact = Determined.by_rules(source.design, source.geography)
        needs = _their_depths(geography, exact)
        for level, name, invariant in invariants:
            groups = [_shared_groups(axis, invariant) for axis in axes]
            fixed = _fixed_beside(tie, schema, _grouped(axes, groups), source, needs[level])
            if any(map(invariant.covers, fixed)) and _depth_in_source(link, groups, exact) < needs[level]:
                raise UserError(
                    f"the invariant {name} of {level} cannot be met: {borrowed.name} fixes some of the same "
                    f"counts, and the release {source.folder} has noise in them. Drop it from "
                    f"invariants.{level}, or tie to a release in which they are exact too"
                )


def _fixed_beside(tie: Tie, schema: Schema, part: Crosstab, source: Release, depth: int) -> list[Crosstab]:
    """What a part of a tie would fix but for top codes, less a total that is exact down to `depth`."""
    among = tie.among if tie.of_some_members else {}
    fixed = tie.model_copy(update={"among": among, "at_least": False}).fixes(schema, part)
    count = source.pipeline.member_counts.get(tie.persons or "")
    if count and count.exact and not tie.where and source.pipeline.levels.index(count.exact) >= depth:
        return [table for table in fixed if not Crosstab.of(schema).covers(table)]
    return fixed


def _depth_in_source(link: Link, groups: Sequence[Sequence[int]], theirs: Determined) -> int:
    """The lowest level at which the source determines these groups of the tie's margin."""
    # These decide whether a record of the source counts towards the tie, and how many times.
    persons, where = link.borrowed.persons, link.borrowed.where
    weights = Crosstab.of(link.schema, [persons] if persons else [], where)
    return int(theirs.depths(_grouped(link.margin.axes, groups).crossed(weights)).min())


def _parts(link: Link, geography: Geography, theirs: Determined) -> Iterator[dict[str, Any]]:
    """Of all that the tie has in common with a table that the source knew, that which it determined."""
    axes, needs = link.margin.axes, _their_depths(geography, theirs)
    tables = [*chain(*theirs.known), Crosstab.of_margin(link.margin), Crosstab.of(link.schema)]
    for groups in sorted({tuple(_shared_groups(axis, table) for axis in axes) for table in tables}):
        depth = _depth_in_source(link, groups, theirs)
        if levels := [name for name, need in needs.items() if need <= depth]:
            yield {"level": levels[-1], "groups": list(map(list, groups))}


def _their_depths(geography: Geography, theirs: Determined) -> dict[str, int]:
    """For each of our levels, the depth in the source at which a table must be known to give ours."""
    rows = our_rows(geography, theirs.geography)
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
