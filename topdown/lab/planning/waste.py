"""Warnings of budget that buys nothing or next to nothing, and of tables that nothing determines."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from topdown.geography.tree import Geography
from topdown.lab.planning.accuracy import LevelQuery
from topdown.pipeline.design import Design

_LEAST_WEIGHT = 0.02
"""A measurement with less than this weight in its own estimate hardly changes any estimate."""
_NOTABLE_SHARE = 0.01


def find_waste(design: Design, geography: Geography, queries: Sequence[LevelQuery]) -> list[str]:
    warnings = [] if design.budget.response else [*_exact(design, queries), *_outweighed(queries)]
    if design.budget.pure:
        warnings += _repeated(design, geography)
    # Where tables are declared, they say what is wanted, and have warnings of their own.
    return warnings if design.pipeline.tables else [*warnings, *_undetermined(queries)]


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _exact(design: Design, queries: Sequence[LevelQuery]) -> Iterator[str]:
    levels = design.pipeline.levels
    exact = {(each.level, each.query) for each in queries if each.std_error == 0}
    # An exact official area says nothing of its measured pieces.
    measured_as = {levels[-2]: levels[-1]} if design.pipeline.geography.align else {}
    for each in queries:
        if each.share and (measured_as.get(each.level, each.level), each.query) in exact:
            yield f"{_gets(each)}, which is wasted: the invariants give it exactly. {_remedy(each)}"


def _outweighed(queries: Sequence[LevelQuery]) -> Iterator[str]:
    for each in queries:
        if each.share >= _NOTABLE_SHARE and each.variance and each.std_error:
            weight = each.std_error**2 / each.variance
            if weight < _LEAST_WEIGHT:
                yield (
                    f"{_gets(each)}, which is nearly wasted: it has {percent(weight)} of the weight in its "
                    f"own estimate, as the rest give that far better. {_remedy(each)}"
                )


def _repeated(design: Design, geography: Geography) -> Iterator[str]:
    """Geometric noise has a variance near 1/ε², so two measurements at ε/2 are half as good as one at ε."""
    levels = zip(geography.levels, design.budget.levels, strict=True)
    for above, below in pairwise(level for level, queries in levels if queries):
        if len(above) == len(below):
            yield (
                f"{above.name} and {below.name} are the same areas. With a pure epsilon, measuring them "
                "twice wastes budget: give one of them both weights"
            )


def _undetermined(queries: Sequence[LevelQuery]) -> Iterator[str]:
    lost: dict[str, list[str]] = {}
    for each in queries:
        if each.std_error is None:
            lost.setdefault(each.level, []).append(each.query)
    for level, names in lost.items():
        yield (
            f"At the level {level}, the measurements do not determine {', '.join(names)}. Tables leave "
            "such figures empty, unless they are asked for as modelled"
        )


def _gets(each: LevelQuery) -> str:
    return f"{each.level} {each.query} gets {percent(each.share)} of the budget"


def _remedy(each: LevelQuery) -> str:
    return f"Give it a weight of 0 in privacy.split.{each.level}"
