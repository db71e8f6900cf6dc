"""`topdown audit reconstruction`: how many of an office's own records its tables would give away."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from topdown.common.arrays import Counts
from topdown.common.errors import UserError
from topdown.common.schedule import progress
from topdown.common.terminal import listed
from topdown.engine.simulation import Simulator
from topdown.inputs.cells import with_headings
from topdown.inputs.layout import as_chosen_before, read_and_choose
from topdown.inputs.records import read_truth
from topdown.lab.evaluation.attack import AREAS, Attack, Resolution
from topdown.lab.reports.builder import Report, Reported, TextTable
from topdown.lab.reports.words import percent, spaced, table_title
from topdown.pipeline.design import Design
from topdown.pipeline.model import Pipeline, PipelineSource, load_pipeline
from topdown.privacy.accounting import figure

EPSILONS = (16, 4, 1)
REPLICATES = 3
_WARNING = (
    "These rates are computed from the input without noise, and no budget covers them. "
    "Keep them as you keep the input."
)
_LABELS = {
    "match_rate": "rebuilt: of all records",
    "unique_match_rate": "rebuilt: of unique records",
    "unique_precision": "rebuilt as unique, and truly so",
    "baseline_match_rate": "a guess alone: of all records",
    "baseline_unique_match_rate": "a guess alone: of unique records",
    "full_table_match_rate": "the full table: of all records",
    "full_table_unique_match_rate": "the full table: of unique records",
}


@dataclass(frozen=True, eq=False, repr=False)
class ReconstructionAudit(Reported):
    """`rates` has a row for the exact tables, whose `epsilon` is infinite, and one for each budget."""

    rates: pd.DataFrame
    margins: tuple[tuple[str, ...], ...]
    areas: int
    confidential: bool
    attributes: tuple[str, ...]
    """Those on which records are matched: all, unless the schema is wide."""
    _report: Report


def audit_reconstruction(
    pipeline: PipelineSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    input: pd.DataFrame | None = None,
    geography: pd.DataFrame | None = None,
    margins: Sequence[str | Sequence[str]] = (),
    epsilons: Sequence[float | str] = EPSILONS,
    replicates: int = REPLICATES,
    areas: int = AREAS,
    seed: int = 0,
) -> ReconstructionAudit:
    """Rebuild the input's records from its exact margins, and from those of simulated releases.

    Releases are simulated at the pipeline's budget and at each of `epsilons`, and rates are means over
    `replicates`. A margin is a query's name, or a list of attributes and recodes. At most `areas` smallest
    areas are rebuilt. Nothing is written or charged, and the result is as confidential as the input.
    """
    for name, value, least in ("replicates", replicates, 1), ("areas", areas, 1), ("seed", seed, 0):
        if value < least:
            raise UserError(f"{name} must be at least {least}, not {value}")
    chosen, tree = read_and_choose(with_headings(load_pipeline(pipeline, overrides, input, geography)))
    own = Design.of(chosen)
    if own.pipeline.input is None:
        raise UserError("the pipeline has no input section, so there are no records to rebuild")
    resolution = Resolution.of(own.pipeline, [_axes(own.pipeline, each) for each in margins])
    designs = {own.budget.epsilon: own}
    for epsilon in epsilons:
        changes = {**(overrides or {}), "privacy.rho": None, "privacy.epsilon": str(epsilon)}
        if own.budget.delta:
            changes["privacy.delta"] = str(own.budget.delta)
        other = with_headings(load_pipeline(pipeline, changes, input, geography))
        design = Design.of(as_chosen_before(other, chosen))
        designs.setdefault(design.budget.epsilon, design)
    truth = read_truth(own.pipeline, tree)

    def rates(published: Counts) -> dict[str, float]:
        attack = Attack(resolution, tree, seed, areas)
        return attack.match_rates(truth, published, attack.rebuilt(published))

    with progress("Rebuilding records from the exact tables"):
        rows = [{"epsilon": math.inf, **rates(truth)}]
    for budget, design in sorted(designs.items(), reverse=True):
        with progress(f"Simulating releases at epsilon {figure(budget, digits=4)}"):
            simulator = Simulator.of(design, tree, truth)
            rows += [{"epsilon": float(budget), **rates(simulator.run(seed + k))} for k in range(replicates)]
    confidential = not own.pipeline.input.public
    if confidential:
        logging.getLogger("topdown").warning("The result is as confidential as the input.")
    means = pd.DataFrame(rows).groupby("epsilon", sort=False).mean().reset_index()
    attributes = tuple(resolution.attributes)
    sampled = min(areas, len(tree.levels[-1]))
    report = _report(means, resolution, sampled, confidential)
    return ReconstructionAudit(means, resolution.margins, sampled, confidential, attributes, report)


def _report(rates: pd.DataFrame, resolution: Resolution, areas: int, confidential: bool) -> Report:
    tables = "; ".join(table_title(resolution.pipeline, axes) for axes in resolution.margins)
    matched = listed(["area", *map(spaced, resolution.attributes)])
    caption = f"Records rebuilt in {areas:,} smallest areas from: {tables}. They are matched on {matched}."
    budgets = ["exact" if math.isinf(each) else f"ε = {figure(each, digits=4)}" for each in rates["epsilon"]]
    rows = [[label, *map(percent, rates[name])] for name, label in _LABELS.items()]
    summary = {"Warning": _WARNING} if confidential else {}
    return Report("audit", "Reconstruction", confidential, summary, TextTable(caption, ["", *budgets], rows))


def _axes(pipeline: Pipeline, margin: str | Sequence[str]) -> tuple[str, ...]:
    axes = pipeline.queries.get(margin, (margin,)) if isinstance(margin, str) else tuple(margin)
    try:
        pipeline.cells.margin(axes)
    except UserError as error:
        raise UserError(f"margin: {error}; or name a query: {', '.join(pipeline.queries)}") from None
    return axes
