"""Declared tables that a release would not support, found before any budget is spent.

One that would be wrong, or whose measurements would be overruled, is refused. One that nothing measures is
only left empty, so it gets a warning.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from topdown.common.errors import UserError
from topdown.pipeline.crosstabs import Crosstab
from topdown.pipeline.determined import Determined, Support
from topdown.pipeline.moments import CLIPPED_MEAN, MANY_TERMS, variance_of

_NOTABLE_BIAS = 20
"""In records. A smaller bias is like the noise that a reader expects."""


class _ClippedSum(NamedTuple):
    """A table's figure as the sum of `terms` entries of a query, and its bias if those are all empty."""

    bias: float
    terms: float
    query: str


def table_warnings(determined: Determined) -> list[str]:
    """Sentences with no last full stop, on tables that are not determined or that clipping will swamp."""
    warnings = list[str]()
    for name, supports in _declared(determined):
        warnings += _undetermined(name, {place: s for place, s in supports.items() if not s.complete})
        warnings += swamped(name, {place: s for place, s in supports.items() if s.complete})
    return warnings


def refuse_wrong_tables(determined: Determined) -> None:
    """Raise a `UserError` for a table that a guess would overrule, or that clipping would swamp."""
    for name, supports in _declared(determined):
        _refuse_overruled(f"tables.{name}", supports)
        for problem in swamped(name, {place: s for place, s in supports.items() if s.complete}):
            raise UserError(f"tables.{name}: {problem}")
    design = determined.design
    if determined.guess and not design.pipeline.tables:  # Then the queries say what is wanted.
        for level, queries in zip(design.pipeline.levels, design.budget.levels, strict=True):
            for query in queries:
                by = [axis.name for axis in query.margin.axes]
                _refuse_overruled(f"queries.{query.name}", {level: determined.support(by, None, level)})


def _declared(determined: Determined) -> Iterator[tuple[str, dict[str, Support]]]:
    """Each table's name, and its support in each of its geographies."""
    pipeline = determined.design.pipeline
    for name, table in pipeline.tables.items():
        places = [each for each in pipeline.geographies if each in (table.geographies or [each])]
        yield name, {place: determined.support(table.by, table.where, place) for place in places}


def _refuse_overruled(key: str, supports: dict[str, Support]) -> None:
    for place, support in supports.items():
        if support.overruled_by:
            raise UserError(
                f"{key}: its figures for {place} would be guesses. {support.reason}. {support.remedy}"
            )


def _undetermined(name: str, supports: dict[str, Support]) -> Iterator[str]:
    if supports:
        lowest = max(supports.values(), key=lambda support: support.needed)
        yield (
            f"The table {name} is not determined for {', '.join(supports)}, so exports will leave figures "
            f"of it empty. {lowest.reason}. {lowest.remedy}"
        )


def swamped(name: str, supports: dict[str, Support], advise: bool = True) -> Iterator[str]:
    """A warning for a table that is determined in these places. Its readers have no use for advice."""
    sums = {place: found for place, support in supports.items() if (found := _least_biased(support))}
    bad = {
        place: each for place, each in sums.items() if each.terms >= MANY_TERMS and each.bias >= _NOTABLE_BIAS
    }
    if bad:
        place = next(iter(bad))  # The highest. In small areas, their parents' counts limit the bias.
        worst, lowest = bad[place], max((supports[each] for each in bad), key=lambda support: support.needed)
        warning = (
            f"Small figures of the table {name} may be far too large for {', '.join(bad)}, and large ones "
            f"too small. Each is best measured as a sum of {worst.terms:,.0f} counts of the query "
            f"{worst.query}. No count is published below zero, so empty ones can add up to about "
            f"{worst.bias:,.0f} to a figure for {place}"
        )
        yield f"{warning}. {lowest.direct_measurement}" if advise else warning


def _least_biased(support: Support) -> _ClippedSum | None:
    """None if the table is the total, which is never rare, is known exactly, or is no one query's margin."""
    pipeline, wanted = support.determined.design.pipeline, support.wanted
    if pipeline.privacy.local or support.exact or Crosstab.of(pipeline.cells).covers(wanted):
        return None
    sums = []
    for name, query in support.determined.design.queries.items():
        if (
            query.covers(wanted)
            and (variance := _variance(support.determined, name, support.needed)) < math.inf
        ):
            terms = query.terms(wanted)
            sums.append(_ClippedSum(CLIPPED_MEAN * math.sqrt(variance) * terms, terms, name))
    return min(sums, default=None)


def _variance(determined: Determined, name: str, depth: int) -> float:
    """Of a query's entry in an average area, from its own measurement and those of its descendants."""
    levels = zip(determined.geography.levels, determined.design.budget.levels, strict=True)
    precision = sum(
        len(determined.geography.levels[depth]) / len(level) / max(variance_of(query.noise), 1e-12)
        for level, queries in list(levels)[depth:]
        for query in queries
        if query.name == name
    )
    return 1 / precision if precision else math.inf
