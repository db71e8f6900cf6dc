"""`topdown plan`: check a pipeline and say what it will give, without reading any record."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from topdown.common import limits
from topdown.common.arrays import Ints
from topdown.common.errors import UserError
from topdown.common.schedule import progress, worker_count
from topdown.common.schema import Bounds
from topdown.engine.driver import thread_pools
from topdown.geography.batches import Areas, BatchedGeography
from topdown.geography.tree import Geography
from topdown.inputs.cells import with_headings
from topdown.inputs.layout import read_and_choose
from topdown.lab.planning.accuracy import find_errors, find_waste
from topdown.lab.planning.losses import find_losses
from topdown.lab.planning.needs import Needs, find_needs
from topdown.lab.planning.result import Plan, PlannedLevel, Plans
from topdown.pipeline.design import Design
from topdown.pipeline.determined import refuse_unfit_statistics, table_warnings
from topdown.pipeline.model import PipelineSource
from topdown.pipeline.products import PLAIN, about, load_products
from topdown.pipeline.rules import Facts
from topdown.publish.inference.strata import alike_bounds
from topdown.release.borrowing import borrowed_answers
from topdown.release.determination import manifest_entries, refuse_wrong_figures, tied_parts, with_ties
from topdown.release.guarantee import sources_of, statement_for
from topdown.release.products import Promised, check_fit
from topdown.release.reader import Release
from topdown.release.spending import Bill, run_of

GROUPS = (2, 4, 10)
_AREAS_AT_ONCE = 4096
"""The rules are checked for so many areas together, which bounds the memory."""


def plan(
    pipeline: PipelineSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    geography: pd.DataFrame | None = None,
    workers: int | None = None,
    groups: Sequence[int] = GROUPS,
    respondents: int | None = None,
    records: int | None = None,
) -> Plan | Plans:
    """A pipeline's budget, noise, standard errors and costs. Raises a `UserError` where a run would.

    The time and memory are for so many `workers`, and so many `records` if that is known. `groups` are
    numbers of people whose joint loss is shown. In the local model, errors depend on the number of
    `respondents` that are expected in all.
    """
    products = load_products(pipeline, Path("this release").absolute(), overrides, geography=geography)
    worker_count(workers)
    numbers = [("respondents", respondents), ("records", records), *(("group", size) for size in groups)]
    for option, number in numbers:
        if number is not None and not 1 <= number <= limits.POPULATION:
            raise UserError(f"--{option}: must be from 1 to {limits.POPULATION:,}, not {number}")
    plans, promised, runs = Plans(), dict[Path, Release](), []
    for name, settings in products.with_shares(products.shares).items():
        with about(name):
            chosen, measured = read_and_choose(with_headings(settings))
            design, folder = Design.of(chosen), products.out / name
            batched, earlier = design.batched(measured), sources_of(design, promised)
            private = all(each.private for each in earlier)
            own = promised[folder] = Promised.of(folder, design, statement_for(design, earlier), private)
            _check_rules(design, batched, earlier)
            costs = find_needs(design, batched, earlier, workers, records or respondents)
            plans[name] = _plan(own, batched.geography, earlier, groups, respondents, costs)
            runs.append(run_of(design, secrets.token_hex(16), folder, private, not products.plain))
    bill = Bill.of(list(promised.values()), runs)
    bill.check()
    plans.privacy = bill.statement
    return plans[PLAIN] if products.plain else plans


def _plan(
    own: Promised,
    geography: Geography,
    earlier: list[Release],
    groups: Sequence[int],
    respondents: int | None,
    costs: Needs,
) -> Plan:
    design, budget, smallest = own.design, own.design.budget, len(geography.table)
    if respondents and not budget.response:
        raise UserError("--respondents needs privacy.neighbours: local; other noise does not depend on it")
    parts = tied_parts(design, geography, earlier)
    own.geography = geography
    own.manifest |= manifest_entries(parts)
    determined = with_ties(design, geography, parts)
    refuse_unfit_statistics(design, geography, determined)
    refuse_wrong_figures(determined, earlier)
    with progress("Working out the variances"), thread_pools().limit(limits=1):
        tables, queries, overlays = find_errors(design, geography, (respondents or smallest) / smallest)
    warnings = [*_caveats(design, earlier, respondents), *table_warnings(determined)]
    levels = []
    for depth, level in enumerate(geography.levels):
        share = float(sum(query.share for query in budget.levels[depth]))
        levels.append(PlannedLevel(level.name, len(geography.official(depth)[0]), len(level), share))
    margins = {query.name: query.margin for level in budget.levels for query in level if query.share}
    moves = {name: budget.contribution.sensitivity(margin) for name, margin in margins.items()}
    return Plan(
        privacy=own.manifest["privacy"],
        cells=design.pipeline.cells.size,
        levels=levels,
        tables=tables,
        queries=queries,
        overlays=overlays,
        cuts=list(design.pipeline.geography.layout),
        statistics={kind: kind.plan(design) for kind in design.pipeline.kinds},
        losses=find_losses(design, groups),
        respondents=(respondents or smallest) if budget.response else None,
        costs=costs,
        warnings=[*warnings, *find_waste(design, geography, queries)],
        method="dealt" if design.dealt else "dense",
        method_reason=design.method_reason,
        sensitivities={name: by.l1 if budget.pure else by.l2_squared**0.5 for name, by in moves.items()},
    )


def _caveats(design: Design, earlier: Sequence[Release], respondents: int | None) -> Iterator[str]:
    if not all(release.private for release in earlier):
        yield "NOT PRIVATE: this pipeline takes counts from a seeded release, and so will be marked"
    source = design.pipeline.input
    if source and source.households and source.households.columns is None:
        yield (
            "The headings of the input could not be read, so every column is taken for the household's. "
            "A run may add less noise than this. List the household's in input.households.columns"
        )
    if design.budget.response and not respondents:
        yield (
            f"These errors are for one respondent in each {design.pipeline.levels[-1]}. They grow with the "
            "root of the number, which is not public yet; give the expected number with --respondents"
        )


def _check_rules(design: Design, batched: BatchedGeography, earlier: list[Release]) -> None:
    """Refuse bounds and ties that no table can meet in some smallest area, whatever the invariants are."""
    if any(isinstance(each, Promised) for each in earlier):
        check_fit(design, batched.geography, earlier)
    elif earlier:
        borrowed = borrowed_answers(design.rules, batched.geography, earlier)
        for batch in batched.batches[-1]:
            _check_areas(design, batched.areas(batch), borrowed(batch))
    elif design.rules.bounded:
        areas = alike_bounds(design, batched.geography)[0]
        for start in range(0, len(areas), _AREAS_AT_ONCE):
            rows = areas.table[start : start + _AREAS_AT_ONCE]
            some = Areas(replace(areas.batch, stop=len(rows)), rows)
            _check_areas(design, some, np.zeros((len(rows), 0), np.int64))


def _check_areas(design: Design, areas: Areas, borrowed: Ints) -> None:
    rules, rows = design.rules, design.rows[-1]
    public = list(takewhile(lambda rule: not rule.exact or rule in rules.ties, rules.levels[-1]))
    unknown = np.zeros((len(areas), sum(each.size for each in rules.invariants[-1].values())), np.int64)
    values = rules.values(Facts(areas, unknown, borrowed))
    nothing = np.zeros((len(areas), 0))
    first = replace(rows, steps=rows.steps[: len(public)])
    failed = first.bound(Bounds(nothing, nothing), values[: len(public)])[1]
    for area in np.flatnonzero(failed >= 0).tolist():
        raise UserError(
            f"{public[failed[area]].name} cannot be met in {design.pipeline.levels[-1]} {areas.ids[area]}, "
            "given the other rules, whatever the input"
        )
