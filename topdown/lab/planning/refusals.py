"""What a run would refuse before it measures, as far as public facts show it."""

import secrets
from dataclasses import replace
from itertools import takewhile

import numpy as np

from topdown.common.arrays import Ints
from topdown.common.errors import UserError
from topdown.common.schema import Bounds
from topdown.engine import charging
from topdown.geography.batches import Areas, BatchedGeography
from topdown.pipeline.design import Design
from topdown.pipeline.rules import Facts
from topdown.publish.inference.strata import alike_bounds
from topdown.release.reader import Release
from topdown.release.ties import borrowed_answers

_AREAS = 4096


def check_ledger(design: Design, earlier: list[Release]) -> None:
    private = all(release.private for release in earlier)
    charging.check_ledger(design, secrets.token_hex(16), "this release", private)


def check_rules(design: Design, batched: BatchedGeography, earlier: list[Release]) -> None:
    """Refuse bounds and ties that no table can meet in some smallest area, whatever the invariants are."""
    if earlier:
        borrowed = borrowed_answers(design.rules, batched.geography, earlier)
        for batch in batched.batches[-1]:
            _check(design, batched.areas(batch), borrowed(batch))
    elif design.rules.bounded:
        areas = alike_bounds(design, batched.geography)[0]
        for start in range(0, len(areas), _AREAS):
            rows = areas.table[start : start + _AREAS]
            _check(
                design, Areas(replace(areas.batch, stop=len(rows)), rows), np.zeros((len(rows), 0), np.int64)
            )


def _check(design: Design, areas: Areas, borrowed: Ints) -> None:
    rules, rows = design.rules, design.rows[-1]
    public = list(takewhile(lambda rule: not rule.exact or rule in rules.ties, rules.levels[-1]))
    unknown = np.zeros((len(areas), sum(each.size for each in rules.invariants[-1].values())), np.int64)
    values, nothing = rules.values(Facts(areas, unknown, borrowed)), np.zeros((len(areas), 0))
    first = replace(rows, steps=rows.steps[: len(public)])
    failed = first.bound(Bounds(nothing, nothing), values[: len(public)])[1]
    for area in np.flatnonzero(failed >= 0)[:1].tolist():
        raise UserError(
            f"{public[failed[area]].name} cannot be met in {design.pipeline.levels[-1]} {areas.ids[area]}, "
            "given the other rules, whatever the input"
        )
