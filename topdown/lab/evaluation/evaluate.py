"""`topdown evaluate`: the errors of a release, or of another system's file, against the input."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from topdown.common.arrays import Counts, Ints
from topdown.common.errors import UserError, unknown
from topdown.common.schedule import progress
from topdown.geography.tree import Geography
from topdown.inputs.cells import with_headings
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_records
from topdown.lab.evaluation.areas import area_errors, check_areas
from topdown.lab.evaluation.attack import Attack, Resolution
from topdown.lab.evaluation.metrics import Queries, Score, Scores, require_truth, score
from topdown.lab.evaluation.report import Findings, add_chapters, opening
from topdown.lab.evaluation.risk import attack_rows
from topdown.lab.evaluation.slices import SlicedRecords
from topdown.lab.evaluation.sums import cap_rows, sum_rows
from topdown.lab.evaluation.targets import is_met, target_metric, target_rows, target_values
from topdown.lab.reports.builder import CONFIDENTIAL, Report, Reported, check_folder
from topdown.pipeline.model import PathName, Pipeline, PipelineSource
from topdown.pipeline.products import about, load_products
from topdown.release.products import ByProduct, by_product
from topdown.release.reader import Release
from topdown.release.summary import SEEDED


@dataclass(frozen=True, eq=False)
class Sides:
    """Two tables of the smallest areas, as rows of `geography`. `name` is that of the release or the file."""

    pipeline: Pipeline
    geography: Geography
    records: SlicedRecords
    name: str
    release: Release | None = None

    @staticmethod
    def of_release(pipeline: Pipeline, release: Release) -> "Sides":
        _check_attributes(pipeline, release)
        geography = read_geography(pipeline)
        _check_areas(geography, release)
        ours, theirs = geography.levels[-1].ids, release.geography.levels[-1].ids
        rows = np.array(pc.index_in(theirs.cast(ours.type), ours))
        published = (each._replace(areas=rows[each.areas]) for each in release.smallest_counts())
        records = SlicedRecords(pipeline.cells, geography, read_records(pipeline, geography), published)
        return Sides(pipeline, geography, records, release.folder.resolve().name, release)

    @staticmethod
    def of_file(pipeline: Pipeline, source: PathName | pd.DataFrame, count: str | None) -> "Sides":
        """From a table that is laid out as the input is, but for the column of counts named `count`."""
        assert pipeline.input is not None
        geography = read_geography(pipeline)
        path = source if isinstance(source, pd.DataFrame) else Path(source)
        layout = {"count": count, "wide": None, "ignore": ("*",)} if count else {}
        changes = {"path": path, "total": None, **layout}
        theirs = pipeline.model_copy(update={"input": pipeline.input.model_copy(update=changes), "sums": {}})

        def published() -> Iterator[Counts]:
            try:
                yield from read_records(theirs, geography)
            except UserError as error:
                raise UserError(f"the protected table, read with the input's settings: {error}") from None

        records = SlicedRecords(pipeline.cells, geography, read_records(pipeline, geography), published())
        return Sides(pipeline, geography, records, path.name if isinstance(path, Path) else "DataFrame")

    @property
    def seeded(self) -> bool:
        return self.release is not None and not self.release.private

    def warnings(self) -> Iterator[str]:
        yield _WARNING
        if self.seeded:
            yield SEEDED
        # Invariants are exact, so an error in one shows that the input is another.
        invariants = self.release.design.budget.invariants if self.release else {}
        for level in self.pipeline.levels:
            for name, margin in invariants.get(level, {}).items():
                by = tuple(axis.name for axis in margin.axes)
                if any(each.absolute.any() for each in self.records.slices(level, by)):
                    yield (
                        f"The invariant {name} of {level} differs between the input and the release, so the "
                        "release was made from another input, and these are not its true errors."
                    )
                    return


def _check_attributes(pipeline: Pipeline, release: Release) -> None:
    ours, theirs = (
        {a.name: a.values for a in each.cells.attributes} for each in (pipeline, release.pipeline)
    )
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


def _check_areas(geography: Geography, release: Release) -> None:
    ours, theirs = geography.levels[-1].ids, release.geography.levels[-1].ids
    for ids, others, place in (ours, theirs, "the pipeline's geography"), (theirs, ours, release.folder):
        extra = ids.filter(pc.invert(pc.is_in(ids, others.cast(ids.type))))
        if len(extra):
            raise UserError(f"the smallest areas must be the release's, but {extra[0]} is only in {place}")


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
            opened = None if release is None else Release.open(Path(release, name))
            folder = None if out is None else Path(out, name)
            results[name] = _evaluate_product(settings, opened, folder, protected, count, groups)
    return by_product(results)


def _evaluate_product(
    settings: Pipeline,
    opened: Release | None,
    folder: Path | None,
    protected: PathName | pd.DataFrame | None,
    count: str | None,
    groups: str | None,
) -> Evaluation:
    require_truth(settings)
    if opened and opened.pipeline.joined and opened.pipeline.joined.everybody:
        settings = with_headings(settings)
    queries = Queries.of(settings)
    groups = _groups(queries, groups)
    if folder:
        check_folder(folder, "evaluate", {METRICS: "geography", AREAS: "geography"})
    with progress("Reading the protected tables and the input"):
        if opened:
            sides = Sides.of_release(settings, opened)
        elif protected is not None:
            sides = Sides.of_file(settings, protected, count)
    return _evaluation(sides, queries, groups, folder)


def _evaluation(sides: Sides, queries: Queries, groups: str, folder: Path | None) -> Evaluation:
    pipeline = sides.pipeline
    marking = f"{CONFIDENTIAL}; NOT PRIVATE (seeded release)" if sides.seeded else CONFIDENTIAL
    with progress("Measuring the errors"):
        checks = dict(check_areas(pipeline, sides.records))
        scores = [*_scores(sides, queries, groups), *checks]
        areas = area_errors(pipeline, sides.records).assign(marking=marking)
    metrics = pd.DataFrame(scores).assign(marking=marking)
    labels = {check.group: label for check, label in checks.items()}
    found = Findings(sides.name, sides.release, pipeline, queries, groups, Scores(scores), areas, labels)
    report = opening(found, list(sides.warnings()))
    if folder:
        add_chapters(report, found, sides.records)
        report.write(folder, {METRICS: metrics, AREAS: areas})
    for warning in report.warnings:
        logging.getLogger("topdown").warning("%s", warning)
    return Evaluation(metrics, folder, areas, _targets(pipeline, found.scores), report)


def _scores(sides: Sides, queries: Queries, groups: str) -> Iterator[Score]:
    def tables(rows: Ints) -> list[Counts]:
        return [sides.records.into(side, rows) for side in ("true", "published")]

    pipeline, geography, areas = sides.pipeline, sides.geography, np.arange(len(sides.geography.table))
    yield from score(sides.records, pipeline.geographies, queries, groups)
    yield from target_rows(pipeline, sides.records)
    # Protected records need no rebuilding: an attacker takes them as they stand.
    attack = Attack.of(Resolution.published(pipeline, queries), geography, seed=0)
    truth, published = tables(attack.needed)
    yield from attack_rows(attack, truth, [attack.as_published(published)], attack.baseline(published))
    if pipeline.joined:
        yield from cap_rows(pipeline, geography, sides.records.into("true", np.zeros_like(areas)))
    if sides.release and pipeline.sums:
        yield from sum_rows(pipeline, geography, sides.release, *tables(areas))


def _targets(pipeline: Pipeline, scores: Scores) -> pd.DataFrame:
    rows = [
        (str(target), target_metric(target), value, is_met(target, value))
        for target, value in target_values(pipeline, scores)
    ]
    return pd.DataFrame(rows, columns=["target", "metric", "value", "met"]).astype({"met": "boolean"})


def _groups(queries: Queries, given: str | None) -> str:
    with_attributes = [name for name, axes in queries.axes.items() if axes]
    if given is not None and given not in with_attributes:
        raise UserError(f"groups: {unknown('query with attributes', given, with_attributes)}")
    return given or queries.detailed
