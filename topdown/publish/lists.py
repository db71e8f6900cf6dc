"""A user's own list of smallest areas, and of the groups that they lie in."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from topdown.common.errors import UserError
from topdown.inputs.areas import read_whole
from topdown.inputs.ids import AreaIndex, larger_ids
from topdown.inputs.tables import table_name
from topdown.pipeline.document import Document
from topdown.pipeline.fields import Section
from topdown.pipeline.sources import TableSource
from topdown.publish.groups import Groups
from topdown.release.reader import GEOGRAPHY, Release

_WHOLE_LIST = "all"


class _Options(Section):
    areas: TableSource


def read_list(release: Release, settings: Mapping[str, Any], group_column: str | None) -> Groups:
    """`settings` are a `TableSource`'s. By default, ids are headed as in the pipeline's geography.

    With no `group_column`, the whole list is one group. An empty value in it means "in none".
    """
    given = {"area": release.pipeline.geography.area} | {k: v for k, v in settings.items() if v is not None}
    source = Document({"areas": given}).validate(_Options).areas
    listed, columns = read_whole(source, [group_column] if group_column else [], "areas")
    level = release.geography.levels[-1]
    areas = AreaIndex(level.ids).positions(listed, wider=True)
    if (areas < 0).any():
        raise listed.error(
            int(np.argmax(areas < 0)),
            f"is not a {level.name} of this release. Valid: the column {level.name} of "
            f"{release.folder / GEOGRAPHY}, such as {', '.join(level.ids[:3].to_pylist())}",
        )
    if not group_column:
        return Groups.listed(release.geography, pa.array([_WHOLE_LIST]), areas, np.zeros_like(areas))
    groups = larger_ids(columns[group_column])
    blank = int(groups.values[0].as_py() == "")  # It sorts first.
    kept = groups.codes >= blank
    if not kept.any():
        raise UserError(f"{table_name(source.path, 'areas')}: the column {group_column} is empty")
    return Groups.listed(release.geography, groups.values[blank:], areas[kept], groups.codes[kept] - blank)
