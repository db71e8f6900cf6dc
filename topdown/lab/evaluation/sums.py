"""The errors of sums and means, and what is lost by clipping amounts and by the cap on a household."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from topdown.common.arrays import Counts, Ints
from topdown.geography.tree import Geography
from topdown.inputs.records import read_left_out, read_true_sums
from topdown.lab.evaluation.comparison import rows_in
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
    clipped = read_true_sums(pipeline, geography, clipped=True)
    whole = read_true_sums(pipeline, geography, clipped=False)
    for name, each in pipeline.sums.items():
        depth = release.pipeline.sums[name].depth(release.pipeline.levels)
        sums = lowest_sums(release, name)
        # The first of an area's smallest areas carries its sums.
        members = release.geography.areas_of(release.pipeline.levels[depth])[1]
        smallest = rows_in(geography, release.geography)[np.unique(members, return_index=True)[1]]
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
