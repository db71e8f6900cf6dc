"""A table from `tabulate` as a workbook, with its caveats, methods and dictionary."""

from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa

from topdown.common.errors import UserError
from topdown.pipeline.tables import Table
from topdown.publish.exports.grids import NOTE, Column, Grid, longest
from topdown.publish.exports.headings import title_of
from topdown.publish.exports.workbook import ROWS_PER_SHEET, export_workbook
from topdown.publish.rows import LongTable

_ABOUT = "The table has a row for each area and entry. An entry that counts nobody may be left out."
_FIGURES = {
    "count": ("The published count", "number"),
    "margin": ("The count's margin of error", "margin"),
    "estimate": ("The unbiased estimate, which may be fractional or negative", "decimal"),
    "std_error": ("The estimate's standard error", "decimal"),
    "lower": ("The lower end of the interval", "number"),
    "upper": ("The upper end of the interval", "number"),
    "share": ("The count as a part of the area's total", "share"),
    "share_margin": ("The share's margin of error", "share margin"),
    "sum": ("The sum of the amount, after clipping to its declared ends", "decimal"),
    "mean": ("The sum divided by the count", "decimal"),
    "mean_margin": ("The mean's margin of error", "decimal margin"),
    "note": (NOTE.meaning, NOTE.style),
}
_STUBS = {"area": "The area's id, as text", "area_name": "The area's name"}


def write_long_sheet(path: Path, table: LongTable, rows: Iterable[pa.Table]) -> None:
    parts, length = [], 0
    for part in rows:
        if (length := length + len(part)) > ROWS_PER_SHEET:
            raise UserError(
                f"the table has more than the {ROWS_PER_SHEET:,} rows of a sheet; write .csv or .parquet"
            )
        parts.append(part)
    whole, tables = pa.concat_tables(parts), table.figures.tables
    names, first = whole.column_names, whole.column_names.index("count")
    stubs = [
        Column(
            (name,), _STUBS.get(name, "The entry's value, or its label"), "text", width=longest(whole[name])
        )
        for name in names[:first]
    ]
    columns = [Column((name,), *_FIGURES[name.partition(" (")[0]]) for name in names[first:]]
    title = title_of(Table(by=table.breakdown.by, where=table.breakdown.where))
    geographies = [tables.groups.geography or "your own areas"]
    grid = Grid(
        "Table",
        title,
        list(table.caveats()),
        geographies,
        length,
        stubs,
        columns,
        lambda: (each.columns for each in parts),
    )
    export_workbook(tables.source.release, [grid], [_ABOUT, *table.showing.about_margins()], path)
