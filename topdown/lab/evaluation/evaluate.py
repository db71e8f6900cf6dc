"""`topdown evaluate`: a release's errors against the confidential input."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.compute as pc

from topdown.common.arrays import Counts
from topdown.common.errors import UserError, unknown
from topdown.common.schedule import progress
from topdown.geography.tree import Geography
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_truth
from topdown.lab.evaluation.comparison import Comparison, reordered
from topdown.lab.evaluation.findings import Findings
from topdown.lab.evaluation.impossible import impossible_areas
from topdown.lab.evaluation.metrics import evaluated_queries, require_truth, score
from topdown.lab.evaluation.report import overview, sections
from topdown.lab.reports import output
from topdown.lab.reports.page import CONFIDENTIAL, Page, as_text, number, render
from topdown.pipeline.load import PathName, PipelineSource, load_pipeline
from topdown.pipeline.model import Pipeline
from topdown.release.reader import Release
from topdown.release.summary import SEEDED

METRICS = "metrics.csv"
_WARNING = (
    f"{CONFIDENTIAL}: these errors are computed from the input without noise, and no budget covers them. "
    "Together with the release they give away true counts. Keep them as you keep the input."
)


@dataclass(frozen=True, eq=False)
class Evaluation:
    """`metrics` is the content of metrics.csv. `folder` is where it was written, if anywhere."""

    metrics: pd.DataFrame
    folder: Path | None
    _text: str

    def __str__(self) -> str:
        files = [f"Wrote {self.folder / METRICS} and {self.folder / output.REPORT}"] if self.folder else []
        return "\n\n".join([self._text, *files])


def evaluate(
    pipeline: PipelineSource,
    release: PathName,
    out: PathName | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    input: pd.DataFrame | None = None,
    geography: pd.DataFrame | None = None,
    groups: str | None = None,
) -> Evaluation:
    """Compare a release with the pipeline's input, and write metrics.csv and report.html in `out`.

    The pipeline must have the release's attributes and smallest areas. Its levels, overlays, queries and
    constraints are the ones evaluated, so they may be new. `groups` names the query that defines an area's
    diversity; by default it is the full table. The result is as confidential as the input.
    """
    settings, opened = load_pipeline(pipeline, overrides, input, geography), Release.open(release)
    queries = evaluated_queries(settings)
    groups = list(queries)[-1] if groups is None else groups
    if groups not in list(queries)[1:]:
        raise UserError(f"groups: {unknown('query with attributes', groups, list(queries)[1:])}")
    if out is not None:
        output.check_folder(Path(out), "evaluate", {METRICS: "geography"})
    tree, tables = _compare(settings, opened)
    with progress("Measuring the errors"):
        scores = score(tables, tree, settings.geographies, queries, queries[groups])
        metrics = pd.DataFrame([*scores, *impossible_areas(settings, tree, tables)])
    metrics["marking"] = CONFIDENTIAL + "; NOT PRIVATE (seeded release)" * (not opened.private)
    findings = Findings(metrics, list(queries), groups, settings.targets)
    warnings = [_WARNING, *[SEEDED] * (not opened.private), *_other_input(opened, tables, tree)]
    if out is not None:
        title = f"Errors of the release {opened.folder.resolve().name}"
        page = Page("evaluate", title, True, warnings, _facts(opened, tables), sections(findings))
        _write(Path(out), metrics, page)
    for warning in warnings:
        logging.getLogger("topdown").warning("%s", warning)
    return Evaluation(metrics, None if out is None else Path(out), as_text(overview(findings)))


def _compare(pipeline: Pipeline, release: Release) -> tuple[Geography, Comparison]:
    require_truth(pipeline)
    _check_attributes(pipeline, release)
    with progress("Reading the release and the input"):
        geography = read_geography(pipeline)
        _check_areas(geography, release)
        published = reordered(Counts.join(list(release.smallest_counts())), release.geography, geography)
        return geography, Comparison.of(
            geography, pipeline.cells.size, read_truth(pipeline, geography), published
        )


def _check_attributes(pipeline: Pipeline, release: Release) -> None:
    ours, theirs = pipeline.attributes, release.pipeline.attributes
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


def _other_input(release: Release, tables: Comparison, geography: Geography) -> list[str]:
    """Invariants are exact, so an error in one shows that the release was made from other records."""
    levels = {level.name for level in geography.levels}
    for level, invariants in zip(release.pipeline.levels, release.design.rules.invariants, strict=True):
        for name, margin in invariants.items() if level in levels else ():
            if tables.within(geography, level).by(margin).absolute.any():
                return [
                    f"The invariant {name} of {level} differs between the input and the release, so the "
                    "release was made from another input, and these are not its true errors."
                ]
    return []


def _facts(release: Release, tables: Comparison) -> dict[str, str]:
    privacy = release.manifest["privacy"]
    epsilon = f"ε = {privacy['epsilon']:g}"
    gaussian = f"{epsilon} at δ = {privacy['delta']:.3g} (ρ = {privacy['rho']:g})"
    return {
        "Budget": gaussian if privacy["delta"] else f"pure {epsilon}",
        "Neighbours": privacy["neighbours"],
        "Estimator": release.pipeline.postprocess.estimator,
        "Smallest areas": number(len(tables.sizes)),
        "True records": number(int(tables.sizes.sum())),
        "Cells": number(release.pipeline.cells.size),
    }


def _write(out: Path, metrics: pd.DataFrame, page: Page) -> None:
    output.make_folder(out, confidential=True)
    output.write_text(out / METRICS, output.as_csv(metrics), confidential=True)
    output.write_text(out / output.REPORT, render(page), confidential=True)
