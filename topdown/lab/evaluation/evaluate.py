"""`topdown evaluate`: the errors of a release, or of another system's file, against the input."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from topdown.common.arrays import Counts, Ints
from topdown.common.errors import UserError, unknown
from topdown.common.schedule import progress
from topdown.geography.tree import Geography
from topdown.inputs.cells import with_headings
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_records
from topdown.lab.evaluation.areas import area_errors, check_areas
from topdown.lab.evaluation.attack import Attack, Resolution
from topdown.lab.evaluation.comparison import SlicedRecords, rows_in
from topdown.lab.evaluation.metrics import Queries, Score, Scores, require_truth, score
from topdown.lab.evaluation.report import Findings, add_chapters, opening
from topdown.lab.evaluation.risk import attack_rows
from topdown.lab.evaluation.sums import cap_rows, sum_rows
from topdown.lab.evaluation.targets import target_metric, target_rows
from topdown.lab.reports.builder import CONFIDENTIAL, Report, Reported, check_folder
from topdown.pipeline.model import PathName, Pipeline, PipelineSource
from topdown.pipeline.products import about, load_products
from topdown.release.products import ByProduct, by_product
from topdown.release.reader import Release
from topdown.release.summary import SEEDED

METRICS, AREAS = "metrics.csv", "areas.csv"
_WARNING = (
    f"{CONFIDENTIAL}: these errors are computed from the input without noise, and no budget covers them. "
    "Together with the release they give away true counts. Keep them as you keep the input."
)


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Reported):
    """`metrics` and `areas` are the contents of the CSV files. `folder` is where they went, if anywhere."""

    metrics: pd.DataFrame
    folder: Path | None
    areas: pd.DataFrame
    targets: pd.DataFrame
    _report: Report


def evaluate(
    pipeline: PipelineSource,
    release: PathName | None = None,
    out: PathName | None = None,
    *,
    protected: PathName | pd.DataFrame | None = None,
    count: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    input: pd.DataFrame | None = None,
    geography: pd.DataFrame | None = None,
    groups: str | None = None,
) -> Evaluation | ByProduct[Evaluation]:
    """Compare a release with the pipeline's input, and write the metrics and a report in `out`.

    The pipeline must have the release's attributes and smallest areas. Its levels, overlays, queries,
    constraints and targets are the ones evaluated, so they may be new. In place of a release, `protected`
    is a table that another system protected, laid out as the input is; `count` names its column of counts
    if that differs. `groups` names the query that defines an area's diversity; by default it is the most
    detailed. The result is as confidential as the input. Of several products, each has its report in
    `out`/NAME.
    """
    if (release is None) == (protected is None):
        raise UserError("give either a release folder, or a protected file with --protected")
    if count and protected is None:
        raise UserError("--count names a column of the protected file, so it needs --protected")
    products = load_products(pipeline, Path(release or ".").resolve(), overrides, input, geography)
    if protected is not None and not products.plain:
        raise UserError("--protected is one table, so it needs a pipeline of one product")
    results = {}
    for name, settings in products.with_shares(products.shares).items():
        with about(name):
            source = Release.open(Path(release or ".", name)) if protected is None else protected
            results[name] = _evaluate(
                settings, source, None if out is None else Path(out, name), count, groups
            )
    return by_product(results)


def _evaluate(
    pipeline: Pipeline,
    source: Release | PathName | pd.DataFrame,
    folder: Path | None,
    count: str | None,
    groups: str | None,
) -> Evaluation:
    require_truth(pipeline)
    release = source if isinstance(source, Release) else None
    if release and release.pipeline.joined and release.pipeline.joined.everybody:
        pipeline = with_headings(pipeline)
    queries = Queries.of(pipeline)
    with_attributes = [name for name, axes in queries.axes.items() if axes]
    if groups is not None and groups not in with_attributes:
        raise UserError(f"groups: {unknown('query with attributes', groups, with_attributes)}")
    groups = groups or queries.detailed
    if folder:
        check_folder(folder, "evaluate", {METRICS: "geography", AREAS: "geography"})
    with progress("Reading the protected tables and the input"):
        geography = read_geography(pipeline)
        if isinstance(source, Release):
            _check_release(pipeline, source)
            name, published = source.folder.resolve().name, _released(source.folder, geography)
        else:
            name = "DataFrame" if isinstance(source, pd.DataFrame) else Path(source).name
            published = _protected(pipeline, geography, source, count)
        records = SlicedRecords(pipeline.cells, geography, read_records(pipeline, geography), published)
        pa.default_memory_pool().release_unused()
    seeded = release is not None and not release.private
    marking = f"{CONFIDENTIAL}; NOT PRIVATE (seeded release)" if seeded else CONFIDENTIAL
    with progress("Measuring the errors"):
        checks = dict(check_areas(pipeline, records))
        scores = [*_scores(pipeline, records, release, queries, groups), *checks]
        areas = area_errors(pipeline, records).assign(marking=marking)
    metrics = pd.DataFrame(scores).assign(marking=marking)
    labels = {check.group: label for check, label in checks.items()}
    found = Findings(name, release, pipeline, queries, groups, Scores(scores), areas, labels)
    report = opening(found, [_WARNING, *(_doubts(pipeline, records, release) if release else ())])
    if folder:
        add_chapters(report, found, records)
        report.write(folder, {METRICS: metrics, AREAS: areas})
    for warning in report.warnings:
        logging.getLogger("topdown").warning("%s", warning)
    rows = [(str(each.target), target_metric(each.target), each.value, each.met) for _, each in found.targets]
    targets = pd.DataFrame(rows, columns=["target", "metric", "value", "met"]).astype({"met": "boolean"})
    return Evaluation(metrics, folder, areas, targets, report)


def _check_release(pipeline: Pipeline, release: Release) -> None:
    """Refuse a release that has other attributes or sums than the pipeline."""
    ours = {axis.name: axis.values for axis in pipeline.cells.attributes}
    theirs = {axis.name: axis.values for axis in release.pipeline.cells.attributes}
    if list(ours) != list(theirs):
        raise UserError(
            f"attributes: the pipeline has {', '.join(ours)}, but {release.folder} has {', '.join(theirs)}"
        )
    for name in ours:
        if ours[name] != theirs[name]:
            raise UserError(
                f"attributes.{name}: its values, or their order, differ from those in {release.folder}: "
                f"{list(theirs[name])!r:.200}"
            )
    terms = attrgetter("by", "where", "unit", "low", "high")
    for name, own in pipeline.sums.items():
        if name not in release.pipeline.sums or terms(own) != terms(release.pipeline.sums[name]):
            raise UserError(f"sums.{name}: {release.folder} has no sum with this name, margin, ends and unit")


def _released(folder: Path, geography: Geography) -> Iterator[Counts]:
    """The release's own geography is large, so it is read after the input, and is not kept."""
    release = Release.open(folder)
    trees = {"the pipeline's geography": geography, release.folder: release.geography}
    for (place, tree), other in zip(trees.items(), reversed(trees.values()), strict=True):
        if len(extra := tree.levels[-1].ids.filter(rows_in(other, tree) < 0)):
            raise UserError(f"the smallest areas must be the release's, but {extra[0]} is only in {place}")
    rows = rows_in(geography, release.geography)
    for counts in release.smallest_counts():
        yield counts._replace(areas=rows[counts.areas])


def _protected(
    pipeline: Pipeline, geography: Geography, source: PathName | pd.DataFrame, count: str | None
) -> Iterator[Counts]:
    """A table that is laid out as the input is, but for the column of counts named `count`."""
    assert pipeline.input is not None
    path = source if isinstance(source, pd.DataFrame) else Path(source)
    table = pipeline.input.replacing(path=path, total=None)
    if count:
        table = table.replacing(count=count, wide=None, ignore=("*",))
    try:
        yield from read_records(pipeline.replacing(input=table).with_sums({}), geography)
    except UserError as error:
        raise UserError(f"the protected table, read with the input's settings: {error}") from None


def _scores(
    pipeline: Pipeline, records: SlicedRecords, release: Release | None, queries: Queries, groups: str
) -> Iterator[Score]:
    def tables(rows: Ints) -> list[Counts]:
        return [records.into(side, rows) for side in ("true", "published")]

    geography, areas = records.geography, np.arange(len(records.geography.table))
    yield from score(records, pipeline.geographies, queries, groups)
    yield from target_rows(pipeline, records)
    # Protected records need no rebuilding: an attacker takes them as they stand.
    attack = Attack(Resolution.published(pipeline, queries), geography, seed=0)
    truth, published = tables(attack.needed)
    yield from attack_rows(attack, truth, [attack.as_published(published)], attack.baseline(published))
    if pipeline.joined and pipeline.joined.max_persons:
        yield from cap_rows(pipeline, geography, records.into("true", np.zeros_like(areas)))
    if release and pipeline.sums:
        yield from sum_rows(pipeline, geography, release, *tables(areas))


def _doubts(pipeline: Pipeline, records: SlicedRecords, release: Release) -> Iterator[str]:
    """Warnings. Invariants are exact, so an error in one shows that the input is another."""
    if not release.private:
        yield SEEDED
    for level in pipeline.levels:
        for name, margin in release.design.budget.invariants.get(level, {}).items():
            by = tuple(axis.name for axis in margin.axes)
            if any(each.absolute.any() for each in records.slices(level, by)):
                yield (
                    f"The invariant {name} of {level} differs between the input and the release, so the "
                    "release was made from another input, and these are not its true errors."
                )
                return
