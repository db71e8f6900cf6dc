"""`topdown audit reconstruction`: how many of an office's own records its tables would give away."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from topdown.common import terminal
from topdown.common.arrays import Counts
from topdown.common.errors import UserError
from topdown.common.schedule import progress
from topdown.common.terminal import Displayed
from topdown.engine.simulation import Simulator
from topdown.inputs.cells import with_headings
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_truth
from topdown.lab.evaluation.attack import AREAS, Attack, Resolution
from topdown.lab.reports.words import percent
from topdown.pipeline.design import Design
from topdown.pipeline.model import Pipeline, PipelineSource, load_pipeline
from topdown.privacy.accounting import figure

EPSILONS = (16, 4, 1)
REPLICATES = 3
CONFIDENTIAL = (
    "CONFIDENTIAL: these rates are computed from the input without noise, and no budget covers them. "
    "Keep them as you keep the input."
)
_HEADINGS = {
    "match_rate": "rebuilt: everyone",
    "unique_match_rate": "rebuilt: unique",
    "unique_precision": "unique, and truly",
    "baseline_match_rate": "baseline: everyone",
    "baseline_unique_match_rate": "baseline: unique",
    "full_table_match_rate": "full table: everyone",
    "full_table_unique_match_rate": "full table: unique",
}


@dataclass(frozen=True, eq=False, repr=False)
class ReconstructionAudit(Displayed):
    """`rates` has a row for the exact tables, whose `epsilon` is infinite, and one for each budget."""

    rates: pd.DataFrame
    margins: tuple[tuple[str, ...], ...]
    areas: int
    confidential: bool
    attributes: tuple[str, ...]
    """Those on which records are matched: all, unless the schema is wide."""

    def __str__(self) -> str:
        heading, table = self._brief()
        guesses = table.set_index("tables").T.reset_index()
        return f"{heading}\n\n{terminal.table(guesses.to_numpy(), ['', *table['tables']], right_from=1)}"

    def _brief(self) -> tuple[str, pd.DataFrame]:
        margins = "; ".join(" x ".join(margin) or "total" for margin in self.margins)
        lines = [
            *[CONFIDENTIAL] * self.confidential,
            f"Records rebuilt in {self.areas:,} smallest areas from: {margins}",
            f"They are matched on area and on: {', '.join(self.attributes) or 'nothing else'}",
        ]
        budgets = [
            "exact" if math.isinf(each) else f"epsilon {figure(each, digits=4)}"
            for each in self.rates["epsilon"]
        ]
        shares = {heading: list(map(percent, self.rates[name])) for name, heading in _HEADINGS.items()}
        return "\n".join(lines), pd.DataFrame({"tables": budgets, **shares})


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
    own = Design.of(with_headings(load_pipeline(pipeline, overrides, input, geography)))
    if own.pipeline.input is None:
        raise UserError("the pipeline has no input section, so there are no records to rebuild")
    resolution = Resolution.of(own.pipeline, [_axes(own.pipeline, each) for each in margins])
    designs = {own.budget.epsilon: own}
    for epsilon in epsilons:
        changes = {**(overrides or {}), "privacy.rho": None, "privacy.epsilon": str(epsilon)}
        changes |= {"privacy.delta": str(own.budget.delta)} if own.budget.delta else {}
        design = Design.of(with_headings(load_pipeline(pipeline, changes, input, geography)))
        designs.setdefault(design.budget.epsilon, design)
    tree = read_geography(own.pipeline)
    truth = read_truth(own.pipeline, tree)

    def rates(published: Counts) -> dict[str, float]:
        return match_rates(Attack.of(resolution, tree, seed, areas), truth, published)

    rows = []
    for budget, design in sorted(designs.items(), reverse=True):
        with progress(f"Simulating releases at epsilon {figure(budget, digits=4)}"):
            simulator = Simulator.of(design, tree, truth)
            rows += [{"epsilon": float(budget), **rates(simulator.run(seed + k))} for k in range(replicates)]
    table = pd.DataFrame([{"epsilon": math.inf, **rates(truth)}, *rows])
    confidential = not own.pipeline.input.public
    if confidential:
        logging.getLogger("topdown").warning("The result is as confidential as the input.")
    means = table.groupby("epsilon", sort=False).mean().reset_index()
    attributes = tuple(resolution.attributes)
    sampled = min(areas, len(tree.levels[-1]))
    return ReconstructionAudit(means, resolution.margins, sampled, confidential, attributes)


def match_rates(attack: Attack, truth: Counts, published: Counts) -> dict[str, float]:
    """`Attack.rates` of the records rebuilt from margins of `published`, of the baseline, and of the
    `full_table`, which is `published` itself."""
    guesses = {
        "": attack.rebuilt(published),
        "baseline_": attack.baseline(published),
        "full_table_": attack.as_published(published),
    }
    rates = {
        prefix + name: rate
        for prefix, guess in guesses.items()
        for name, rate in attack.rates(truth, guess).items()
    }
    return {name: rates[name] for name in _HEADINGS}


def _axes(pipeline: Pipeline, margin: str | Sequence[str]) -> tuple[str, ...]:
    axes = pipeline.queries.get(margin, (margin,)) if isinstance(margin, str) else tuple(margin)
    try:
        pipeline.cells.margin(axes)
    except UserError as error:
        raise UserError(f"margin: {error}; or name a query: {', '.join(pipeline.queries)}") from None
    return axes
