"""`topdown tabulate`: any table for any areas, from a release alone."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from topdown.common.errors import UserError, unknown
from topdown.engine.driver import Measured
from topdown.pipeline.model import PathName
from topdown.pipeline.tables import Table
from topdown.publish.exports.files import MARK, open_destination, write_rows
from topdown.publish.exports.long import LongTable, check_size
from topdown.publish.figures import Figures, GroupTables, Source
from topdown.publish.groups import Groups
from topdown.publish.inference.unbiased import Unbiased
from topdown.publish.questions import ask, read_list
from topdown.publish.statistics import (
    CountFigures,
    ShareFigures,
    StatisticFigures,
)
from topdown.publish.table import PublishedTable, Showing, TablePart
from topdown.release.reader import Release
from topdown.release.summary import SEEDED
from topdown.statistics.sums import SumFigures, summed_records

_ENDINGS = (".csv", ".csv.gz", ".parquet", ".xlsx")
_log = logging.getLogger("topdown")


def tabulate(
    release: PathName,
    geography: str | None = None,
    by: str | Sequence[str] = (),
    *,
    where: Mapping[str, Any] | None = None,
    recodes: Mapping[str, Any] | None = None,
    share: bool = False,
    mean: str | None = None,
    difference: Sequence[str] | None = None,
    interval: float | None = None,
    replicates: PathName | None = None,
    zeros: bool = False,
    modelled: bool = False,
    areas: PathName | pd.DataFrame | None = None,
    area_column: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    out: PathName | None = None,
) -> pd.DataFrame | None:
    """The table of a level or an overlay by some attributes and recodes. It is returned, or written to `out`.

    `where` chooses the cells that count, and `recodes` adds recodes; both are written as in a pipeline.
    `share` adds each count's part of its area's total, and `mean` a declared sum and its mean. `difference`
    names two areas, and gives the first's figures less the second's.

    `replicates`, a folder made by `replicate`, adds margins of error for the `interval`, by default 0.9.
    Without them, `interval` adds the unbiased estimate, its standard error and an interval around it.
    Rows that count nobody are left out, except with `zeros` or an interval. A figure that nothing measured
    is empty, or marked if `modelled` ones are asked for.

    `areas` is your own list of areas, with their ids in `area_column`; `geography` then names its column of
    groups, if it has one. `encoding` and `sheet` are those of its file.
    """
    if out is not None and (not Path(out).name.endswith(_ENDINGS) or Path(out).is_dir()):
        raise UserError(f"{out}: --out must be a file that ends in {', '.join(_ENDINGS)}")
    opened = Release.open(release)
    showing = Showing.of(opened, replicates, interval, modelled)
    pipeline, breakdown = ask(opened.pipeline, [by] if isinstance(by, str) else by, where, recodes)
    if mean is not None:
        if modelled:
            raise UserError("--modelled cannot go with --mean: no sum is made up where none was measured")
        breakdown = summed_records(pipeline, mean, breakdown)
    listed = {"path": areas, "area": area_column, "encoding": encoding, "sheet": sheet}
    groups = _groups(opened, geography, listed)
    estimated = interval is not None and replicates is None
    pair = _pair(groups, difference, estimated)
    if not opened.private:
        _log.warning(SEEDED)
    with ExitStack() as stack:
        path = None
        if out is not None:
            destination = stack.enter_context(
                open_destination(Path(out), [Path(out).suffix], (), opened.private)
            )
            path = destination.folder / Path(out).name
        folder = Path(stack.enter_context(TemporaryDirectory(dir=path and path.parent)))
        source = Source.of(opened, showing.replicates, [breakdown], folder)
        counts = Figures(GroupTables(source, groups), [breakdown])
        part = TablePart(groups.geography or "your own areas", _statistics(counts, share, mean), showing)
        name = f"by {', '.join(breakdown.by) or 'area'}"
        declared = Table(by=breakdown.by, where=breakdown.where, totals=False)
        table = PublishedTable(name, declared, pipeline, [part], amount=mean or "")
        long = LongTable(table, zeros or estimated or bool(replicates))
        return _deliver(_with_estimates(long) if estimated else long, pair, path, opened.private)


def _statistics(counts: Figures, share: bool, mean: str | None) -> list[StatisticFigures]:
    statistics: list[StatisticFigures] = [CountFigures(counts)]
    if share:
        statistics.append(ShareFigures(counts))
    if mean is not None:
        statistics.append(SumFigures(counts, mean))
    return statistics


def _deliver(table: LongTable, pair: Sequence[int], path: Path | None, private: bool) -> pd.DataFrame | None:
    """Write the table or return it, and then give its caveats."""
    rows = [table.difference(*pair)] if pair else table.rows()
    frame = None
    if path is None:
        frame = pa.concat_tables(rows).to_pandas()
    elif path.suffix == ".xlsx":
        table.write_sheet(path, rows)
    else:
        write_rows(path, rows, private)
    for caveat in table.caveats():
        _log.warning("%s", caveat)
    return frame if frame is None or private else frame.assign(**{MARK: "seeded"})


def _groups(release: Release, name: str | None, listed: dict[str, Any]) -> Groups:
    if listed["path"] is not None:
        return read_list(release, listed, name)
    valid = release.pipeline.geographies
    if any(listed.values()):
        raise UserError("--areas.column, --areas.encoding and --areas.sheet need a list, given with --areas")
    if name is None:
        raise UserError(f"give --geography, which is one of {', '.join(valid)}; or --areas")
    if name not in valid:
        raise UserError(f"{unknown('level or overlay', name, valid)}. For a list of your own, give --areas")
    return Groups.published(release.geography, name)


def _pair(groups: Groups, ids: Sequence[str] | None, estimated: bool) -> list[int]:
    """The positions of the two areas of a difference, if one is asked for."""
    if ids is None:
        return []
    if isinstance(ids, str) or len(ids) != 2:
        raise UserError("--difference: give the ids of two areas")
    if estimated:
        raise UserError("--difference: its interval needs --replicates")
    positions = pc.index_in(pa.array(map(str, ids), pa.string()), groups.ids).to_pylist()
    if None in positions:
        raise UserError(
            f"--difference: {unknown('area', ids[positions.index(None)], groups.ids[:1000].to_pylist())}"
        )
    return list(positions)


def _with_estimates(table: LongTable) -> LongTable:
    check_size(table.breakdown)
    source = table.part.counts.tables.source
    release = source.release
    margin, places = table.breakdown.as_margin()
    measured = Measured(release.measurements, release.facts)
    unbiased = Unbiased.of(
        release.design, release.batched, measured, table.part.groups, margin, source.folder
    )
    return replace(table, unbiased=(unbiased, places))
