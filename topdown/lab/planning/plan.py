"""`topdown plan`: check a pipeline and say what it will give, without reading any record."""

import math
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
from topdown.inputs.cells import with_headings
from topdown.inputs.layout import read_and_choose
from topdown.lab.planning.accuracy import find_errors, find_waste
from topdown.lab.planning.losses import find_losses
from topdown.lab.planning.needs import find_needs
from topdown.lab.planning.result import Plan, PlannedLevel, Plans
from topdown.pipeline.design import Design
from topdown.pipeline.determined import refuse_unfit_statistics, table_warnings
from topdown.pipeline.model import PipelineSource
from topdown.pipeline.products import PLAIN, about, load_products
from topdown.pipeline.rules import Facts
from topdown.publish.inference.strata import alike_bounds
from topdown.release import ancestry
from topdown.release.ancestry import sources_of, statement_for
from topdown.release.borrowing import borrowed_answers
from topdown.release.determination import manifest_entries, refuse_wrong_figures, tied_parts, with_ties
from topdown.release.products import Promised, check_fit
from topdown.release.reader import Release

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
    plans, promised = Plans(), dict[Path, Release]()
    for name, settings in products.with_shares(products.shares).items():
        with about(name):
            chosen, measured = read_and_choose(with_headings(settings))
            design = Design.of(chosen)
            _check_options(design, workers, groups, respondents, records)
            earlier = sources_of(design, promised)
            own = Promised.of(
                products.out / name,
                design,
                statement_for(design, earlier),
                all(each.private for each in earlier),
            )
            plans[name] = _plan(own, design.batched(measured), earlier, workers, groups, respondents, records)
            promised[own.folder] = own
    runs = [
        ancestry.run_of(each.design, secrets.token_hex(16), each.folder, each.private, not products.plain)
        for each in promised.values()
    ]
    bill = ancestry.Bill.of(list(promised.values()), runs)
    bill.check()
    plans.privacy = bill.statement
    return plans[PLAIN] if products.plain else plans


def _plan(
    own: Promised,
    batched: BatchedGeography,
    earlier: list[Release],
    workers: int | None,
    groups: Sequence[int],
    respondents: int | None,
    records: int | None,
) -> Plan:
    design = own.design
    _check_rules(design, batched, earlier)
    parts = tied_parts(design, batched.geography, earlier)
    own.geography = batched.geography
    own.manifest |= manifest_entries(parts)
    determined = with_ties(design, batched.geography, parts)
    refuse_unfit_statistics(design, batched.geography, determined)
    refuse_wrong_figures(determined, earlier)
    smallest = len(batched.geography.table)
    with progress("Working out the variances"), thread_pools().limit(limits=1):
        tables, queries, overlays = find_errors(
            design, batched.geography, (respondents or smallest) / smallest
        )
    return Plan(
        privacy=own.manifest["privacy"],
        cells=design.pipeline.cells.size,
        levels=_levels(design, batched),
        tables=tables,
        queries=queries,
        overlays=overlays,
        cuts=list(design.pipeline.geography.layout),
        statistics={kind: kind.plan(design) for kind in design.pipeline.kinds},
        losses=find_losses(design, groups),
        respondents=(respondents or smallest) if design.budget.response else None,
        costs=find_needs(design, batched, earlier, workers, records or respondents),
        warnings=[
            *_caveats(design, earlier, respondents),
            *table_warnings(determined),
            *find_waste(design, batched.geography, queries),
        ],
        method="dealt" if design.dealt else "dense",
        method_reason=design.method_reason,
        sensitivities=_sensitivities(design),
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


def _check_options(
    design: Design, workers: int | None, groups: Sequence[int], respondents: int | None, records: int | None
) -> None:
    worker_count(workers)
    for option, numbers in (
        ("--group", groups),
        ("--respondents", [] if respondents is None else [respondents]),
        ("--records", [] if records is None else [records]),
    ):
        for number in numbers:
            if not 1 <= number <= limits.POPULATION:
                raise UserError(f"{option}: must be from 1 to {limits.POPULATION:,}, not {number}")
    if respondents and not design.budget.response:
        raise UserError("--respondents needs privacy.neighbours: local; other noise does not depend on it")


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
            _check_areas(
                design, Areas(replace(areas.batch, stop=len(rows)), rows), np.zeros((len(rows), 0), np.int64)
            )


def _check_areas(design: Design, areas: Areas, borrowed: Ints) -> None:
    rules, rows = design.rules, design.rows[-1]
    public = list(takewhile(lambda rule: not rule.exact or rule in rules.ties, rules.levels[-1]))
    unknown = np.zeros((len(areas), sum(each.size for each in rules.invariants[-1].values())), np.int64)
    values = rules.values(Facts(areas, unknown, borrowed))
    nothing = np.zeros((len(areas), 0))
    first = replace(rows, steps=rows.steps[: len(public)])
    failed = first.bound(Bounds(nothing, nothing), values[: len(public)])[1]
    if (failed >= 0).any():
        area = int(np.argmax(failed >= 0))
        raise UserError(
            f"{public[failed[area]].name} cannot be met in {design.pipeline.levels[-1]} {areas.ids[area]}, "
            "given the other rules, whatever the input"
        )


def _levels(design: Design, batched: BatchedGeography) -> list[PlannedLevel]:
    return [
        PlannedLevel(
            level.name,
            len(batched.geography.official(depth)[0]),
            len(level),
            float(sum(query.share for query in design.budget.levels[depth])),
        )
        for depth, level in enumerate(batched.geography.levels)
    ]


def _sensitivities(design: Design) -> dict[str, float]:
    budget = design.budget
    each = {
        q.name: budget.contribution.sensitivity(q.margin) for own in budget.levels for q in own if q.share
    }
    return {name: own.l1 if budget.pure else math.sqrt(own.l2_squared) for name, own in each.items()}
