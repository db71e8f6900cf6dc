"""A user's own list of areas of any level or overlay, and of the groups that they lie in."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from topdown.common.arrays import Ints
from topdown.common.errors import UserError
from topdown.inputs.chunks import read_headings, table_name
from topdown.inputs.columns import Column
from topdown.inputs.formats.text import fold
from topdown.inputs.ids import AreaIndex, larger_ids, read_whole
from topdown.pipeline.document import Document
from topdown.pipeline.fields import Section
from topdown.pipeline.sources import TableSource
from topdown.postprocess.groups import tally
from topdown.publish.groups import Groups
from topdown.release.reader import GEOGRAPHY, Release

_WHOLE_LIST = "all"


class _Options(Section):
    areas: TableSource


def read_list(release: Release, settings: Mapping[str, Any], group_column: str | None) -> Groups:
    """`settings` are a `TableSource`'s. With no `group_column`, the whole list is one group.

    An empty value in that column means "in none".
    """
    given = {"area": release.pipeline.geography.area} | {k: v for k, v in settings.items() if v is not None}
    source, columns = Document({"areas": given}).validate(_Options).areas, [*filter(None, [group_column])]
    if settings.get("area") is None:
        source = source.model_copy(update={"area": _id_column(release, source, columns)})
    ids, read = read_whole(source, columns, "areas")
    name, areas = _areas(release, ids, source.area)
    units = Groups.named(release.geography, name).members
    if not group_column:
        listed = tally(np.zeros_like(areas), areas, 1, units.shape[0])
        return Groups(pa.array([_WHOLE_LIST]), (listed @ units).sign())
    groups = larger_ids(read[group_column])
    blank = int(groups.values[0].as_py() == "")  # It sorts first.
    kept = groups.codes >= blank
    if not kept.any():
        raise UserError(f"{table_name(source.path, 'areas')}: the column {group_column} is empty")
    listed = tally(groups.codes[kept] - blank, areas[kept], len(groups.values) - blank, units.shape[0])
    return Groups(groups.values[blank:].cast(pa.string()), (listed @ units).sign())


def _headings(release: Release) -> dict[str, list[str]]:
    """For each level from the lowest, and then each overlay, the headings that its ids go by."""
    geography = release.pipeline.geography
    levels = {name: [*filter(None, [level.column]), name] for name, level in geography.levels.items()}
    return dict(reversed(levels.items())) | {name: [name] for name in geography.overlays}


def _id_column(release: Release, source: TableSource, others: Sequence[str]) -> object:
    """The heading of the smallest areas that the file has. Our own tables head theirs `area`."""
    present = set(fold(read_headings(source, others, "areas"))) - set(fold(others))
    if present >= set(fold(source.area_columns)) or set(source.area_columns) <= set(others):
        return source.area
    known = [heading for own in _headings(release).values() for heading in own] + ["area"]
    return next((each for each, key in zip(known, fold(known), strict=True) if key in present), source.area)


def _areas(release: Release, ids: Column, heading: object) -> tuple[str, Ints]:
    """The level or overlay that the heading names, or else the lowest with the most of these ids.

    Also each id's position in it.
    """
    headings, geography = _headings(release), release.geography
    usual = heading == release.pipeline.geography.area
    named = [name for name, own in headings.items() if not usual and fold([str(heading)])[0] in fold(own)]
    found: dict[str, Ints] = {}
    for name in named[:1] or reversed(release.pipeline.levels):
        found[name] = AreaIndex(geography.areas_of(name)[0]).positions(ids, wider=True)
        if (found[name] >= 0).all():
            if name != release.pipeline.levels[-1]:
                logging.getLogger("topdown").info("The list's areas are taken to be those of %s.", name)
            return name, found[name]
    name = max(found, key=lambda name: np.count_nonzero(found[name] >= 0))
    raise ids.error(
        int(np.argmax(found[name] < 0)),
        f"is not a {name} of this release. Valid: the column {name} of {release.folder / GEOGRAPHY}, "
        f"such as {', '.join(geography.areas_of(name)[0][:3].to_pylist())}",
    )
