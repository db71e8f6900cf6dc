"""`topdown evaluate`: the errors of a release, or of another system's file, against the input."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from topdown.common.arrays import Counts
from topdown.common.display import Displayed
from topdown.common.errors import UserError, unknown
from topdown.common.schedule import progress
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_truth
from topdown.lab.audits.matching import Attack
from topdown.lab.audits.resolution import Resolution
from topdown.lab.evaluation import report, sides
from topdown.lab.evaluation.areas import area_errors, error_maps
from topdown.lab.evaluation.findings import Findings
from topdown.lab.evaluation.impossible import impossible_areas
from topdown.lab.evaluation.metrics import Score, require_truth, score
from topdown.lab.evaluation.opening import opening
from topdown.lab.evaluation.publication import Records
from topdown.lab.evaluation.queries import Queries
from topdown.lab.evaluation.risk import attack_rows
from topdown.lab.evaluation.targets import target_rows
from topdown.lab.reports import output
from topdown.lab.reports.page import CONFIDENTIAL, Grid, Page, as_text
from topdown.pipeline.load import PathName, PipelineSource, load_pipeline
from topdown.pipeline.model import Pipeline
from topdown.release.reader import Release
from topdown.release.summary import SEEDED

METRICS, AREAS = "metrics.csv", "areas.csv"
_WARNING = (
    f"{CONFIDENTIAL}: these errors are computed from the input without noise, and no budget covers them. "
    "Together with the release they give away true counts. Keep them as you keep the input."
)


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Displayed):
    """`metrics` and `areas` are the contents of the CSV files. `folder` is where they went, if anywhere."""

    metrics: pd.DataFrame
    folder: Path | None
    areas: pd.DataFrame
    targets: pd.DataFrame
    _text: str
    _overview: Grid

    def __str__(self) -> str:
        files = [f"Wrote {METRICS}, {AREAS} and {output.REPORT} in {self.folder}"] if self.folder else []
        return "\n\n".join([self._text, *files])

    def _brief(self) -> tuple[str, pd.DataFrame]:
        return f"{CONFIDENTIAL}. {self._overview.caption}", self._overview.frame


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
) -> Evaluation:
    """Compare a release with the pipeline's input, and write the metrics and a report in `out`.

    The pipeline must have the release's attributes and smallest areas. Its levels, overlays, queries,
    constraints and targets are the ones evaluated, so they may be new. In place of a release, `protected`
    is a table that another system protected, laid out as the input is; `count` names its column of counts
    if that differs. `groups` names the query that defines an area's diversity; by default it is the most
    detailed. The result is as confidential as the input.
    """
    if (release is None) == (protected is None):
        raise UserError("give either a release folder, or a protected file with --protected")
    if count and protected is None:
        raise UserError("--count names a column of the protected file, so it needs --protected")
    settings = load_pipeline(pipeline, overrides, input, geography)
    opened, folder = None if release is None else Release.open(release), None if out is None else Path(out)
    require_truth(settings)
    queries = Queries.of(settings)
    groups = _groups(queries, groups)
    if folder:
        output.check_folder(folder, "evaluate", {METRICS: "geography", AREAS: "geography"})
    with progress("Reading the protected tables and the input"):
        tree = read_geography(settings)
        if protected is not None:
            published = sides.read_protected(settings, tree, protected, count)
        elif opened:
            published = sides.read_release(settings, tree, opened)
        truth = read_truth(settings, tree)
    records, seeded = Records.of(settings.cells, tree, truth, published), bool(opened and not opened.private)
    marking = CONFIDENTIAL + "; NOT PRIVATE (seeded release)" * seeded
    with progress("Measuring the errors"):
        scores = [*score(records, settings.geographies, queries, groups), *target_rows(settings, records)]
        scores += [*_attack(settings, records, truth, published), *impossible_areas(settings, records)]
        metrics, areas = (
            t.assign(marking=marking) for t in (pd.DataFrame(scores), area_errors(settings, records))
        )
    found, name = Findings(settings, queries, groups, metrics, areas), _name(opened, protected)
    summary = opening(found, name, opened)
    warnings = [_WARNING, *[SEEDED] * seeded, *(sides.other_input(opened, records) if opened else ())]
    if folder:
        sections = report.sections(found, error_maps(settings, records))
        sections += [report.privacy_statement(opened)] if opened else []
        page = Page("evaluate", f"How accurate is “{name}”?", True, warnings, summary, sections)
        output.write(folder, {METRICS: metrics, AREAS: areas}, page)
    for warning in warnings:
        logging.getLogger("topdown").warning("%s", warning)
    overview = report.overview(found)
    return Evaluation(metrics, folder, areas, found.targets, as_text(summary, overview), overview)


def _groups(queries: Queries, given: str | None) -> str:
    with_attributes = [name for name, axes in queries.axes.items() if axes]
    if given is not None and given not in with_attributes:
        raise UserError(f"groups: {unknown('query with attributes', given, with_attributes)}")
    return given or queries.detailed


def _attack(pipeline: Pipeline, records: Records, truth: Counts, published: Counts) -> Iterator[Score]:
    """Protected records need no rebuilding: an attacker takes them as they stand."""
    attack = Attack.of(Resolution.of(pipeline), records.geography, seed=0)
    return attack_rows(attack, truth, [attack.as_published(published)], attack.baseline(published))


def _name(release: Release | None, protected: PathName | pd.DataFrame | None) -> str:
    if release:
        return release.folder.resolve().name
    return (
        "the protected table"
        if protected is None or isinstance(protected, pd.DataFrame)
        else Path(protected).name
    )
