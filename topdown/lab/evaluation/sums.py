"""The errors of sums and means, and the bias that comes from clipping the amounts."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from topdown.common.arrays import Counts, Ints
from topdown.common.errors import UserError
from topdown.geography.tree import Geography
from topdown.inputs.records import read_true_sums
from topdown.lab.evaluation.findings import Findings
from topdown.lab.evaluation.metrics import ALL, Score
from topdown.lab.reports.page import Chapter, TextTable
from topdown.lab.reports.words import number, percent
from topdown.pipeline.model import Pipeline
from topdown.release.reader import Release
from topdown.release.sum_parts import level_sums

SUM = "sum"
_HEADINGS = {
    "sum_error": "sum: mean error",
    "mean_error": "mean: mean error",
    "max_mean_error": "mean: worst error",
    "mean_error_share": "mean: relative error",
    "clipping_bias": "clipping moves a mean by",
    "clipping_bias_share": "clipping moves all sums by",
}


def sum_rows(
    pipeline: Pipeline, geography: Geography, release: Release, truth: Counts, published: Counts
) -> Iterator[Score]:
    """Each sum's errors from the clipped truth, in every level and overlay in which it is published."""
    _check_sums(pipeline, release)
    clipped, whole = (read_true_sums(pipeline, geography, clipped) for clipped in (True, False))
    for name, each in (pipeline.sums or {}).items():
        depth = (release.pipeline.sums or {})[name].depth(release.pipeline.levels)
        sums, smallest = level_sums(release, name, depth), _first_members(release, depth, geography)
        tables = {
            "clipped": clipped[name],
            "whole": whole[name],
            "published": sums._replace(areas=smallest[sums.areas]),
            "count": each.entries(pipeline.cells, truth),
            "published_count": each.entries(pipeline.cells, published),
        }
        everywhere = depth == len(release.pipeline.levels) - 1
        for level in pipeline.geographies:
            if everywhere or level in release.pipeline.levels[: depth + 1]:
                ids, positions = geography.areas_of(level)
                table = pd.DataFrame({key: _summed(own, positions) for key, own in tables.items()}).fillna(0)
                table[["clipped", "whole", "published"]] *= float(each.unit)
                errors = _errors(table).dropna().items()
                yield from (Score(level, name, SUM, ALL, str(key), len(ids), value) for key, value in errors)


def sums_section(found: Findings) -> Chapter:
    listed = found.metrics.loc[found.metrics["breakdown"] == SUM, ["query", "geography"]].drop_duplicates()
    rows = []
    for name, level in listed.to_numpy():
        values = {key: found.banded(level, name, SUM, key).get(ALL, np.nan) for key in _HEADINGS}
        rows.append([name, level, *((percent if "share" in key else number)(values[key]) for key in values)])
    text = (
        "Amounts are clipped to their declared ends before any noise. Errors are measured from the clipped "
        "amounts. What clipping itself does comes on top of them, and no budget makes it smaller."
    )
    grid = TextTable(
        "Per figure, in the amounts' own unit.", ["sum", "geography", *_HEADINGS.values()], rows, 2
    )
    return Chapter("Sums and means", text, [grid])


def _errors(table: pd.DataFrame) -> "pd.Series[float]":
    """From a row for each area and entry. A mean is compared where both sides have a record."""
    true, ours = table["count"].replace(0, np.nan), table["published_count"].replace(0, np.nan)
    errors = (table["published"] / ours - table["clipped"] / true).abs()
    lost = table["clipped"] - table["whole"]
    values = (
        (table["published"] - table["clipped"]).abs().mean(),
        errors.mean(),
        errors.max(),
        (errors / (table["clipped"] / true).abs().replace(0, np.nan)).mean(),
        (lost / true).mean(),
        lost.sum() / (abs(table["whole"].sum()) or np.nan),
    )
    return pd.Series(values, list(_HEADINGS), float)


def _summed(table: Counts, positions: Ints) -> "pd.Series[float]":
    """A table of the smallest areas, summed by area of another geography and by entry."""
    inside = positions[table.areas] >= 0
    keys = [positions[table.areas[inside]], table.cells[inside]]
    return pd.Series(table.counts[inside], dtype=float).groupby(keys).sum()


def _first_members(release: Release, depth: int, geography: Geography) -> Ints:
    """For each area of a level of the release, a row of `geography` that lies in it, to carry its sums."""
    firsts = np.unique(release.geography.areas_of(release.pipeline.levels[depth])[1], return_index=True)[1]
    ids = release.geography.levels[-1].ids.take(firsts)
    ours = geography.levels[-1].ids
    return np.array(pc.index_in(ids.cast(ours.type), ours), np.int64)


def _check_sums(pipeline: Pipeline, release: Release) -> None:
    for name, ours in (pipeline.sums or {}).items():
        theirs = (release.pipeline.sums or {}).get(name)
        terms = ("by", "where", "unit", "low", "high")
        if theirs is None or any(getattr(ours, term) != getattr(theirs, term) for term in terms):
            raise UserError(f"sums.{name}: {release.folder} has no sum with this name, margin, ends and unit")
