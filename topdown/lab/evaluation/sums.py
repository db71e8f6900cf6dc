"""The errors of sums and means, and what is lost by clipping amounts and by the cap on a household."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from topdown.common.arrays import Counts, Ints
from topdown.common.errors import UserError
from topdown.geography.tree import Geography
from topdown.inputs.records import read_left_out, read_true_sums
from topdown.lab.evaluation.metrics import ALL, Score
from topdown.pipeline.constraints import KEPT, PAST_CAP
from topdown.pipeline.households import is_marked
from topdown.pipeline.model import Pipeline
from topdown.release.reader import Release
from topdown.statistics.sums import lowest_sums

SUM, CAP = "sum", "cap"
LEFT_OUT, LEFT_OUT_SHARE = "left_out", "left_out_share"


def sum_rows(
    pipeline: Pipeline, geography: Geography, release: Release, truth: Counts, published: Counts
) -> Iterator[Score]:
    """Each sum's errors from the clipped truth, in every level and overlay in which it is published."""
    _check_sums(pipeline, release)
    clipped = read_true_sums(pipeline, geography, clipped=True)
    whole = read_true_sums(pipeline, geography, clipped=False)
    for name, each in pipeline.sums.items():
        depth = release.pipeline.sums[name].depth(release.pipeline.levels)
        sums = lowest_sums(release, name)
        smallest = _first_members(release, depth, geography)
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


def cap_rows(pipeline: Pipeline, geography: Geography, kept: Counts) -> Iterator[Score]:
    """How many persons are left out, and what share they are: in all, and of each group that loses any."""
    if not (pipeline.joined and pipeline.joined.max_persons):
        return
    lost, schema = read_left_out(pipeline, geography), pipeline.cells
    kept = kept._replace(counts=kept.counts * schema.matches(KEPT if is_marked(pipeline) else {}, kept.cells))
    groups = [(ALL, lost.counts.sum(), kept.counts.sum())]
    for axis in (each for each in schema.attributes + schema.recodes if each.name != PAST_CAP):
        labels = pipeline.labels_of(axis.name)
        out, counted = (
            np.bincount(schema.positions(axis, each.cells), each.counts, len(labels)) for each in (lost, kept)
        )
        groups += [(f"{axis.name} is {labels[k]}", out[k], counted[k]) for k in np.flatnonzero(out)]
    level = geography.levels[-1]
    for group, gone, left in groups:
        yield Score(level.name, "", CAP, group, LEFT_OUT, len(level), int(gone))
        yield Score(level.name, "", CAP, group, LEFT_OUT_SHARE, len(level), gone / max(gone + left, 1))


def _errors(table: pd.DataFrame) -> "pd.Series[float]":
    """From a row for each area and entry. A mean is compared where both sides have a record."""
    true, ours = table["count"].replace(0, np.nan), table["published_count"].replace(0, np.nan)
    errors = (table["published"] / ours - table["clipped"] / true).abs()
    lost = table["clipped"] - table["whole"]
    values = {
        "sum_error": (table["published"] - table["clipped"]).abs().mean(),
        "mean_error": errors.mean(),
        "max_mean_error": errors.max(),
        "mean_error_share": (errors / (table["clipped"] / true).abs().replace(0, np.nan)).mean(),
        "clipping_bias": (lost / true).mean(),
        "clipping_bias_share": lost.sum() / (abs(table["whole"].sum()) or np.nan),
    }
    return pd.Series(values, dtype=float)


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
    for name, ours in pipeline.sums.items():
        theirs = release.pipeline.sums.get(name)
        terms = ("by", "where", "unit", "low", "high")
        if theirs is None or any(getattr(ours, term) != getattr(theirs, term) for term in terms):
            raise UserError(f"sums.{name}: {release.folder} has no sum with this name, margin, ends and unit")
