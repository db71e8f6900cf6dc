"""Which area is off, and by how much: areas.csv, the worst areas, and the maps."""

import numpy as np
import pandas as pd
import pyarrow as pa

from topdown.lab.evaluation.comparison import Records, membership, row_sums
from topdown.lab.reports.page import TextTable
from topdown.lab.reports.plots import Map
from topdown.lab.reports.words import number, percent
from topdown.pipeline.model import Pipeline

_WORST = 5
"""So many areas of each level and overlay are listed."""
_LAND_POINTS = 10_000
"""So many points show a country's shape, and are quick to draw."""


def area_errors(pipeline: Pipeline, records: Records) -> pd.DataFrame:
    """A row for every area's total. There is a column of names if the geography has any."""
    parts = []
    for name in pipeline.geographies:
        totals, ids = records.table(name, ()), records.geography.areas_of(name)[0].cast(pa.string())
        columns = {"geography": pa.repeat(name, len(ids)), "area": ids}
        columns |= {"true": totals.sizes, "published": totals.published_sizes, "error": totals.signed}
        if (names := records.geography.names_of(name)) is not None:
            columns["name"] = names.cast(pa.string())
        parts.append(pa.table(columns))
    return pd.DataFrame(pa.concat_tables(parts, promote_options="default").to_pandas())


def worst_areas(areas: pd.DataFrame, most: int = _WORST) -> pd.DataFrame:
    """The rows with the largest errors in each level and overlay, and a `label` for each."""
    sizes = areas["error"].abs()[lambda each: each > 0].groupby(areas["geography"], sort=False)
    worst = areas.loc[[row for _, own in sizes for row in own.nlargest(most).index]]
    names = worst["name"].fillna("") if "name" in worst else [""] * len(worst)
    labels = [f"{name} ({area})" if name else area for name, area in zip(names, worst["area"], strict=True)]
    return worst.assign(label=labels)


def worst_grid(areas: pd.DataFrame) -> TextTable:
    listed = worst_areas(areas)[["geography", "label", "true", "published", "error"]].to_numpy()
    rows = [
        [name, label, number(error, True), percent(abs(error) / (true or np.nan)), number(true), number(ours)]
        for name, label, true, ours, error in listed
    ]
    headings = ["geography", "area", "error", "of its total", "true", "published"]
    return TextTable(
        "The areas whose totals are furthest off. areas.csv has them all.", headings, rows, labels=2
    )


def error_maps(pipeline: Pipeline, records: Records) -> list[Map]:
    """One for each level and overlay with any error. An area stands at the mean of its smallest areas."""
    if not pipeline.geography.coordinates:
        return []
    points = np.array([records.geography.table[name] for name in pipeline.geography.coordinates], float).T
    known, maps = np.isfinite(points).all(axis=1), []
    land = points[known][:: 1 + len(points) // _LAND_POINTS]
    for name in pipeline.geographies:
        members = membership(records.geography, name)[:, np.flatnonzero(known)]
        counts = row_sums(members)
        shown = counts > 0
        x, y = (members @ points[known])[shown].T / counts[shown]
        errors = records.table(name, ()).signed[shown].astype(float)
        if len(errors) > 1 and errors.any():
            left_off = f" ({np.count_nonzero(~shown):,} without coordinates are left off)" * (not shown.all())
            maps.append(
                Map(name + left_off, x, y, errors, "too few  ←  error of the total  →  too many", land)
            )
    return maps
