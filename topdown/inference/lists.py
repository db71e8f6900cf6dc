"""A user's own list of smallest areas, and of the groups that they lie in."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from topdown.errors import UserError
from topdown.inference.groups import Groups
from topdown.pipeline.load import PathName
from topdown.pipeline.sources import TableSource
from topdown.reading.areas import read_whole
from topdown.reading.ids import AreaIndex, larger_ids
from topdown.reading.tables import table_name
from topdown.release.reader import GEOGRAPHY, Release

_WHOLE_LIST = "all"


def read_list(
    release: Release, table: PathName | pd.DataFrame, area_column: str | None, group_column: str | None
) -> Groups:
    """Ids are headed as in the pipeline's geography, unless `area_column` is given.

    With no `group_column`, the whole list is one group. An empty value in it means "in none".
    """
    path = table if isinstance(table, pd.DataFrame) else Path(table)
    source = TableSource.model_construct(path=path, area=area_column or release.pipeline.geography.area)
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
        raise UserError(f"{table_name(path, 'areas')}: the column {group_column} is empty")
    return Groups.listed(release.geography, groups.values[blank:], areas[kept], groups.codes[kept] - blank)
