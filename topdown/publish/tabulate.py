"""`topdown tabulate`: any margin for any areas, from a release alone."""

import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from statistics import NormalDist
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from topdown.common.arrays import Counts, Floats, Ints
from topdown.common.errors import UserError, unknown
from topdown.common.margins import Margin
from topdown.common.schedule import progress
from topdown.common.scratch import Scratch
from topdown.engine.memory import Measured
from topdown.pipeline.load import PathName
from topdown.publish.exports.destination import open_destination
from topdown.publish.exports.files import MARK, write_rows
from topdown.publish.groups import Groups
from topdown.publish.inference.unbiased import Unbiased
from topdown.publish.lists import read_list
from topdown.release.reader import Release
from topdown.release.summary import SEEDED

_ENDINGS = (".csv", ".csv.gz", ".parquet")
_ROWS_AT_ONCE = 500_000
_log = logging.getLogger("topdown")


def tabulate(
    release: PathName,
    geography: str | None = None,
    by: str | Sequence[str] = (),
    *,
    interval: float | None = None,
    zeros: bool = False,
    areas: PathName | pd.DataFrame | None = None,
    area_column: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    out: PathName | None = None,
) -> pd.DataFrame | None:
    """The table of a level or an overlay by some attributes and recodes. It is returned, or written to `out`.

    `interval`, such as 0.9, adds the unbiased estimate, its standard error and that interval. Rows that
    count nobody are left out, except with `zeros` or `interval`. `areas` is your own list of smallest
    areas, with their ids in `area_column`; `geography` then names its column of groups, if it has one.
    `encoding` and `sheet` are those of its file.
    """
    if interval is not None and not 0 < interval < 1:
        raise UserError(f"--interval: must be between 0 and 1, such as 0.9, not {interval:g}")
    if out is not None and (not Path(out).name.endswith(_ENDINGS) or Path(out).is_dir()):
        raise UserError(f"{out}: --out must be a file that ends in {', '.join(_ENDINGS)}")
    opened = Release.open(release)
    margin = opened.pipeline.cells.margin([by] if isinstance(by, str) else by)
    groups = _groups(
        opened, geography, {"path": areas, "area": area_column, "encoding": encoding, "sheet": sheet}
    )
    if not opened.private:
        _log.warning(SEEDED)
    if out is None:
        frame: pd.DataFrame = pa.concat_tables(_rows(opened, groups, margin, interval, zeros)).to_pandas()
        return frame if opened.private else frame.assign(**{MARK: "seeded"})
    with open_destination(Path(out), [Path(out).suffix], (), opened.private) as destination:
        rows = _rows(opened, groups, margin, interval, zeros, destination.folder)
        with closing(rows):
            write_rows(destination.folder / Path(out).name, rows, opened.private)
    return None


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
    return Groups.named(release.geography, name)


def _rows(
    release: Release,
    groups: Groups,
    margin: Margin,
    interval: float | None,
    zeros: bool,
    within: Path | None = None,
) -> Generator[pa.Table, None, None]:
    """The table, in one or more runs of groups. Scratch files go in a folder `within`."""
    with TemporaryDirectory(dir=within) as folder:
        scratch, unbiased, undetermined = Scratch(Path(folder)), None, 0
        scratch.spill("counts", _counts(release, groups, margin))
        if interval:
            measured = Measured(release.measurements, release.facts)
            unbiased = Unbiased.of(release.design, release.batched, measured, groups, margin, Path(folder))
        step = max(1, _ROWS_AT_ONCE // (margin.size if zeros or interval else min(margin.size, 16)))
        for start in range(0, max(len(groups), 1), step):
            ids = groups.ids[start : start + step].cast(pa.string())
            counts = scratch.gather("counts", start, start + step)
            table = _labelled(_dense(counts, len(ids), margin) if zeros or interval else counts, ids, margin)
            if unbiased and interval:
                table = _with_intervals(table, *unbiased.read(slice(start, start + step)), interval)
                undetermined += table["estimate"].null_count
            yield table
    if undetermined:
        _log.warning(
            "The measurements do not determine %s of the counts, so those have no estimate and no interval.",
            f"{undetermined:,}",
        )


def _counts(release: Release, groups: Groups, margin: Margin) -> Iterator[Counts]:
    """The published counts of the groups, as terms to be added up."""
    depth, holders = groups.coarsest(release.geography)
    if release.geography.aligned and depth == len(release.batched.batches) - 2:  # Pieces are not published.
        depth, holders = depth + 1, groups.members.T.tocsr()
    with progress("Adding up", len(release.batched.batches[depth])) as advance:
        for batch in release.batched.batches[depth]:
            if (own := holders[batch.start : batch.stop]).nnz:
                areas, cells, counts = release.counts(release.batched.areas(batch))
                terms, holding = own[areas].nonzero()
                yield Counts(holding, margin.index[cells[terms]], counts[terms])
            advance()


def _dense(counts: Counts, areas: int, margin: Margin) -> Counts:
    table = counts.margin(areas, np.arange(margin.size), margin.size).ravel()
    return Counts(*np.divmod(np.arange(len(table)), margin.size), table)


def _labelled(counts: Counts, ids: pa.Array, margin: Margin) -> pa.Table:
    columns = {"area": ids.take(counts.areas)}
    positions: Sequence[Ints] = np.unravel_index(counts.cells, margin.shape) if margin.axes else ()
    for axis, position in zip(margin.axes, positions, strict=True):
        columns[axis.name] = pa.array(axis.values).take(position)
    return pa.table(columns | {"count": counts.counts})


def _with_intervals(table: pa.Table, estimates: Floats, errors: Floats, interval: float) -> pa.Table:
    reach = -NormalDist().inv_cdf((1 - interval) / 2) * errors
    columns = {
        "estimate": estimates,
        "std_error": errors,
        "lower": estimates - reach,
        "upper": estimates + reach,
    }
    for name, values in columns.items():
        table = table.append_column(name, pa.array(values.ravel(), from_pandas=True))
    return table
