"""`topdown audit reconstruction`: how many of an office's own records its tables would give away."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from tabulate import tabulate

from topdown.common.arrays import Counts, Ints
from topdown.common.errors import UserError
from topdown.common.schedule import progress
from topdown.engine.simulation import Simulator
from topdown.geography.tree import Geography
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_truth
from topdown.lab.audits.rebuilding import rebuild
from topdown.pipeline.design import Design
from topdown.pipeline.load import PipelineSource, load_pipeline
from topdown.pipeline.model import Pipeline

AREAS = 2000
"""By default, a geography with more smallest areas than this is sampled."""
EPSILONS = (16, 4, 1)
REPLICATES = 3
CONFIDENTIAL = (
    "CONFIDENTIAL: these rates are computed from the input without noise, and no budget covers them. "
    "Keep them as you keep the input."
)
_HEADINGS = {
    "match_rate": "rebuilt:\neveryone",
    "unique_match_rate": "rebuilt:\nunique",
    "unique_precision": "unique,\nand truly",
    "baseline_match_rate": "baseline:\neveryone",
    "baseline_unique_match_rate": "baseline:\nunique",
    "full_table_match_rate": "full table:\neveryone",
    "full_table_unique_match_rate": "full table:\nunique",
}

Margins = Sequence[Sequence[str]]
"""Each margin as its attributes and recodes."""


@dataclass(frozen=True, eq=False)
class ReconstructionAudit:
    """`rates` has a row for the exact tables, whose `epsilon` is infinite, and one for each budget."""

    rates: pd.DataFrame
    margins: tuple[tuple[str, ...], ...]
    areas: int
    confidential: bool

    def __str__(self) -> str:
        rows = [
            [
                "exact" if math.isinf(row["epsilon"]) else f"epsilon {row['epsilon']:.4g}",
                *("-" if math.isnan(row[name]) else f"{row[name]:.1%}" for name in _HEADINGS),
            ]
            for row in self.rates.to_dict("records")
        ]
        margins = "; ".join(" x ".join(margin) or "total" for margin in self.margins)
        lines = [f"Records rebuilt in {self.areas:,} smallest areas from: {margins}"]
        lines += [tabulate(rows, ["\ntables", *_HEADINGS.values()], stralign="right")]
        return "\n\n".join([CONFIDENTIAL] * self.confidential + lines)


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
    own = Design.of(load_pipeline(pipeline, overrides, input, geography))
    if own.pipeline.input is None:
        raise UserError("the pipeline has no input section, so there are no records to rebuild")
    chosen = tuple(_axes(own.pipeline, each) for each in margins) or default_margins(own.pipeline)
    designs = {own.budget.epsilon: own}
    for epsilon in epsilons:
        changes = {**(overrides or {}), "privacy.rho": None, "privacy.epsilon": str(epsilon)}
        changes |= {"privacy.delta": str(own.budget.delta)} if own.budget.delta else {}
        design = Design.of(load_pipeline(pipeline, changes, input, geography))
        designs.setdefault(design.budget.epsilon, design)
    tree = read_geography(own.pipeline)
    truth = read_truth(own.pipeline, tree)

    def rates(published: Counts) -> dict[str, float]:
        return match_rates(own, tree, truth, published, seed, margins=chosen, areas=areas)

    rows = []
    for budget, design in sorted(designs.items(), reverse=True):
        with progress(f"Simulating releases at epsilon {float(budget):.4g}"):
            simulator = Simulator.of(design, tree, truth)
            rows += [{"epsilon": float(budget), **rates(simulator.run(seed + k))} for k in range(replicates)]
    table = pd.DataFrame([{"epsilon": math.inf, **rates(truth)}, *rows])
    confidential = not own.pipeline.input.public
    if confidential:
        logging.getLogger("topdown").warning("The result is as confidential as the input.")
    means = table.groupby("epsilon", sort=False).mean().reset_index()
    return ReconstructionAudit(means, chosen, min(areas, len(tree.levels[-1])), confidential)


def match_rates(
    design: Design,
    geography: Geography,
    truth: Counts,
    published: Counts,
    seed: int,
    *,
    margins: Margins = (),
    areas: int = AREAS,
) -> dict[str, float]:
    """Shares of the true records that are matched on area and on every attribute, one to one.

    `truth` and `published` are the smallest areas' tables. Records are rebuilt from margins of
    `published`; the `baseline` shares out each area's total as in its parent; and the `full_table` is
    `published` itself. `unique` counts only people who are alone in their cell and area, and
    `unique_precision` is the share of unique rebuilt records that are truly unique. A share of nobody is
    NaN. The seed breaks ties, and chooses the sample where there are more than `areas` areas.
    """
    schema, random = design.pipeline.cells, np.random.default_rng(seed)
    tables = [schema.margin(axes) for axes in margins or default_margins(design.pipeline)]
    offsets = np.cumsum([0, *(table.size for table in tables)])
    entries = np.array([table.index for table in tables]) + offsets[:-1, None]
    allowed = np.flatnonzero(design.rules.allowed)
    possible = entries[:, allowed]
    parents = _parents(geography)
    truth, published = truth.summed(), published.summed()
    shares = published.into(parents)
    tally: Counter[str] = Counter()
    for area in np.sort(random.choice(len(parents), min(areas, len(parents)), replace=False)):
        true, table = _row(truth, area, schema.size), _row(published, area, schema.size)
        cells, totals, rebuilt = np.flatnonzero(table), np.zeros(offsets[-1], np.int64), np.zeros_like(table)
        np.add.at(totals, entries[:, cells].ravel(), np.tile(table[cells], len(entries)))
        rebuilt[allowed] = rebuild(possible, totals, random)
        baseline = _share_out(int(table.sum()), _row(shares, parents[area], schema.size))
        tally.update(_matches(true, {"": rebuilt, "baseline_": baseline, "full_table_": table}))
    wholes = {name: "unique people" if "unique" in name else "people" for name in _HEADINGS}
    wholes["unique_precision"] = "unique records"
    return {name: tally[name] / tally[whole] if tally[whole] else math.nan for name, whole in wholes.items()}


def default_margins(pipeline: Pipeline) -> tuple[tuple[str, ...], ...]:
    """The queries short of full detail and each attribute alone, less those that another one contains."""
    schema = pipeline.cells
    partial = [axes for axes in pipeline.queries.values() if schema.margin(axes).size < schema.size]
    margins = {frozenset(axes): axes for axes in [*partial, *((name,) for name in pipeline.attributes)]}

    def contains(margin: frozenset[str], other: frozenset[str]) -> bool:
        recodes = {name for name, recode in pipeline.recodes.items() if recode.of in margin}
        return margin != other and other <= margin | recodes

    return tuple(axes for key, axes in margins.items() if not any(contains(each, key) for each in margins))


def _axes(pipeline: Pipeline, margin: str | Sequence[str]) -> tuple[str, ...]:
    axes = pipeline.queries.get(margin, (margin,)) if isinstance(margin, str) else tuple(margin)
    try:
        pipeline.cells.margin(axes)
    except UserError as error:
        raise UserError(f"margin: {error}; or name a query: {', '.join(pipeline.queries)}") from None
    return axes


def _parents(geography: Geography) -> Ints:
    """Each smallest area's published parent. A geography of one level counts as one family."""
    parents = geography.levels[-1].parents
    return geography.official(len(geography.levels) - 2)[1][parents] if len(geography.levels) > 1 else parents


def _row(table: Counts, area: int, cells: int) -> Ints:
    row, part = np.zeros(cells, np.int64), table.between(area, area + 1)
    row[part.cells] = part.counts
    return row


def _share_out(total: int, parent: Ints) -> Ints:
    """`total` records in the parent's proportions, by largest remainders: `(cells,)`."""
    guess, cells = np.zeros_like(parent), np.flatnonzero(parent)
    if total:
        guess[cells], remainders = np.divmod(parent[cells] * float(total), parent.sum())
        guess[cells[np.argsort(-remainders, kind="stable")[: total - guess.sum()]]] += 1
    return guess


def _matches(true: Ints, guesses: Mapping[str, Ints]) -> dict[str, int]:
    unique, claimed = true == 1, guesses[""] == 1
    found = {"people": true, "unique people": unique, "unique records": claimed}
    found["unique_precision"] = unique & claimed
    for prefix, guess in guesses.items():
        found[f"{prefix}match_rate"] = np.minimum(true, guess)
        found[f"{prefix}unique_match_rate"] = guess[unique] > 0
    return {name: int(each.sum()) for name, each in found.items()}
