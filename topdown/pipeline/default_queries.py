"""The queries and the split of a pipeline that declares `tables` and no `queries`.

Each table has a query of its own, from the top down to its lowest geography, and the total has one at every
level. They start with the *even* split, which `split` improves once the geography is known. The choice
becomes part of the pipeline, so a release stores it like one that was written out.

Where the whole table is fitted and a level's tables cross, their joint table gets a small share as well.
Otherwise a parent's crossing would be a guess, and its children could not share it and keep their own tables.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from itertools import product
from typing import Any, NamedTuple

from topdown.common import limits
from topdown.common.schema import Schema
from topdown.pipeline.approximation import partition_of
from topdown.pipeline.attributes import Recode
from topdown.pipeline.constraints import KEPT
from topdown.pipeline.crosstabs import Crosstab, coarsest_axis
from topdown.pipeline.draft import AnyDraft, Draft, LevelSplit, Split
from topdown.pipeline.moments import MANY_TERMS
from topdown.pipeline.statistics import KINDS
from topdown.pipeline.tables import TOTAL, Table
from topdown.reading.fields import KeyProblem

_NOT_COUNTED = "(not counted)"
_JOINT_SHARE = Fraction(1, 50)
"""Of a level's weight. It adds 1% to the noise of the tables."""


class Needed(NamedTuple):
    """A table that must be measured. One that is not `declared` serves a statistic, or is the total."""

    name: str
    query: str
    table: Table
    declared: bool


def with_default_queries(pipeline: AnyDraft) -> AnyDraft:
    """The pipeline as if the queries, their recodes and the even split were written in it. It is *open*, so
    if it changes they can be chosen anew. One with queries of its own is unchanged."""
    declared = pipeline._declared_split if pipeline.queries else pipeline.privacy.split or {}
    if declared is None:
        return pipeline
    _check(pipeline)
    new: dict[str, Recode] = {}
    queries = {each.query: _axes(pipeline.cells, each, new) for each in needed_tables(pipeline)}
    recodes = pipeline.recodes | new
    return reopened(_with_choice(pipeline, declared or None, declared, queries=queries, recodes=recodes))


def reopened(pipeline: AnyDraft) -> AnyDraft:
    """An open pipeline with the even split for the levels that it has now. Any other is unchanged."""
    given = pipeline._declared_split
    if given is None or pipeline.privacy.local or (given and given.keys() != set(pipeline.levels)):
        return pipeline  # The local model has no split, and a faulty one is refused later.
    return with_weights(pipeline, _even_weights(pipeline), close=False)


def with_weights(pipeline: AnyDraft, weights: Sequence[Mapping[str, Fraction]], close: bool) -> AnyDraft:
    """An open pipeline with these weights for each level's queries. Its own split is kept."""
    schema, given, split = pipeline.cells, pipeline._declared_split or {}, {}
    queries = dict(pipeline.queries)
    weights = [{name: weight for name, weight in own.items() if weight} for own in weights]
    if not weights[-1]:  # The smallest areas must have some measurement, even an idle one.
        weights[-1] = {TOTAL: Fraction(sum(sum(own.values()) for own in weights) or 1) / 100}
    largest = max(schema.margin(queries[needed.query]).size for needed in needed_tables(pipeline))
    lowest = max(schema.margin(queries[name]).size for name in weights[-1])
    is_whole = limits.is_fitted_whole(schema.size, largest) and not schema.has_idle_leaves(lowest)
    for depth, (level, joint) in enumerate(zip(pipeline.levels, joint_names(pipeline), strict=True)):
        own, weight = dict(weights[depth]), sum(weights[depth].values(), Fraction())
        invariants = (pipeline.invariants.get(below, ()) for below in pipeline.levels[depth:])
        if is_whole and (axes := _joint(pipeline, set().union(*weights[depth:], *invariants))):
            queries[joint], own[joint] = axes, _JOINT_SHARE * weight
        kept = given.get(level, LevelSplit(weight=weight))
        own = kept.queries or (own if weight else {TOTAL: Fraction(1)})
        split[level] = LevelSplit(weight=kept.weight, queries=own if kept.weight else None)
    return _with_choice(pipeline, split, None if close else given, queries=queries)


def _with_choice(pipeline: AnyDraft, split: Split | None, declared: Split | None, **keys: Any) -> AnyDraft:
    """It is open unless `declared` is None."""
    chosen = pipeline.replacing(privacy=pipeline.privacy.replacing(split=split), **keys)
    chosen._declared_split = declared
    return chosen


def with_earlier_choice(pipeline: AnyDraft, earlier: Draft) -> AnyDraft:
    """The pipeline with the choice by which its tables were measured before, perhaps by another version.

    It is unchanged if it has queries of its own, other tables, or a split that contradicts that choice.
    """
    declared, split = pipeline._declared_split, earlier.privacy.split
    recodes = set(pipeline.recodes)
    if declared is None or _grounds(pipeline, recodes) != _grounds(earlier, recodes):
        return pipeline
    for level, own in declared.items():
        stored = split and split.get(level)
        if not stored or own.weight != stored.weight or own.queries not in (None, stored.queries):
            return pipeline
    return _with_choice(pipeline, split, None, queries=earlier.queries, recodes=earlier.recodes)


def _grounds(pipeline: Draft, recodes: set[str]) -> tuple[list[str], dict[str, Any]]:
    """What the choice is made from. A table's title and notes are no part of it."""
    sections = ["attributes", "invariants", *KINDS, "member_counts"]
    keys: dict[str, Any] = {"recodes": recodes, "tables": {"__all__": {"by", "where", "geographies"}}}
    return pipeline.levels, pipeline.model_dump(mode="json", include=keys | dict.fromkeys(sections, True))


def joint_names(pipeline: Draft) -> list[str]:
    """Of each level's joint query. It steers the fit, and is too noisy for a figure to rest on."""
    return [_unused(f"joint_{level}", pipeline.tables) for level in pipeline.levels]


def records_of_statistics(pipeline: Draft) -> list[tuple[str, Table]]:
    """The counts on which each statistic rests, unless that is the total."""
    return [
        (each.records_name(name), Table(by=each.by, where=each.counted, geographies=each.levels))
        for name, each in pipeline.named_statistics
        if each.by or each.counted
    ]


def needed_tables(pipeline: Draft) -> list[Needed]:
    """A query has its table's name. One for a table with a `where` counts more, and is named NAME_all."""
    total = Table(geographies=tuple(pipeline.geography.levels))
    of_statistics = records_of_statistics(pipeline)
    serving = [(name, table) for name, table in of_statistics if name in pipeline.sums]
    serving += [(name, total.replacing(by=(*each.by, name))) for name, each in pipeline.member_counts.items()]
    for k, tie in enumerate(pipeline.ties, 1):
        # Where a top-coded household's further members belong would be a guess, and bind the areas below.
        if tie.at_least and tie.by and not tie.of_some_members:
            serving.append((f"tie_{k}", total.replacing(by=(*tie.by, *tie.among), weight=_JOINT_SHARE)))
    serving += [(name, table) for name, table in of_statistics if name not in pipeline.sums]
    needed, taken = [Needed(TOTAL, TOTAL, total, declared=False)], {TOTAL, *pipeline.tables}
    for name, table in pipeline.tables.items():
        needed.append(Needed(name, _unused(f"{name}_all", taken) if _has_where(table) else name, table, True))
        taken.add(needed[-1].query)
    for name, table in serving:
        needed.append(Needed(name, _unused(f"{name}_count", taken), table, declared=False))
        taken.add(needed[-1].query)
    return needed


def _has_where(table: Table) -> bool:
    """One of the user's own."""
    return bool(table.where.keys() - KEPT.keys())


def subtotals(schema: Schema, table: Table) -> list[tuple[str, ...]]:
    """The axes of each rank: the total, and then each leading part of `by` at each level of its trees."""
    levels = [[axis.name for axis in schema.levels(name)] for name in table.by]
    ranks = [by for count in range(len(levels) + 1) for by in product(*levels[:count])]
    return ranks[:-1] if table.totals else []


def spare_queries(pipeline: Draft) -> dict[str, tuple[tuple[str, ...], int]]:
    """Queries that no table needs but that may serve, each with its axes and the lowest level for it.

    They are the joint tables, which stand in for all that they cross, and the subtotals that are long sums.
    """
    schema, queries, joints = pipeline.cells, pipeline.queries, joint_names(pipeline)
    found = [(queries[name], depth) for depth, name in enumerate(joints) if name in queries]
    for _, query, table, declared in needed_tables(pipeline):
        whole, conditions = schema.margin(queries[query]), schema.chosen(table.where)
        kept = [axis.name for axis in whole.axes if axis.attribute in conditions]
        for by in subtotals(schema, table) if declared else ():
            axes = (*(name for name in by if schema.axis(name).attribute not in conditions), *kept)
            if schema.margin(axes).size * MANY_TERMS <= whole.size:
                found.append((axes, lowest_depth(pipeline, table)))
    taken = {frozenset(by) for name, by in queries.items() if name not in joints}
    lowest = {frozenset(by): (by, depth) for by, depth in sorted(found, key=lambda each: each[1])}
    return {
        _unused("_".join(["by", *each[0]]), queries): each for key, each in lowest.items() if key not in taken
    }


def lowest_depth(pipeline: Draft, table: Table) -> int:
    """The level down to which a table is determined."""
    levels, places = pipeline.levels, table.geographies or pipeline.geographies
    # Whatever the geography holds, an overlay's areas are unions of the smallest, or of those cut along it.
    of_overlay = {place: len(levels) - (2 if place in pipeline.geography.align else 1) for place in places}
    return max(levels.index(place) if place in levels else of_overlay[place] for place in places)


def _even_weights(pipeline: Draft) -> list[dict[str, Fraction]]:
    """The queries that each level needs, without repeats and without what invariants or ties give."""
    schema, known = pipeline.cells, pipeline.tied_tables
    tables = {name: Crosstab.of(schema, by) for name, by in pipeline.queries.items()}
    # Of equal queries, the one that goes lowest stands for all, so that it has one name at every level.
    lowest_first = sorted(needed_tables(pipeline), key=lambda each: -lowest_depth(pipeline, each.table))
    names = {partition_of(tables[each.query]): each.query for each in reversed(lowest_first)}
    needed = [(names[partition_of(tables[each.query])], each.table) for each in lowest_first]
    weights: list[dict[str, Fraction]] = [{} for _ in pipeline.levels]
    for depth, level in reversed(list(enumerate(pipeline.levels))):
        known += [tables[name] for name in pipeline.invariants.get(level, ()) if name in tables]
        for name, table in needed:
            wanted = tables[name].within(schema, KEPT if KEPT.keys() <= table.where.keys() else {})
            if lowest_depth(pipeline, table) >= depth and not wanted.is_given_by(known):
                weights[depth][name] = max(weights[depth].get(name, Fraction()), table.weight or Fraction(1))
    return weights


def _joint(pipeline: Draft, queries: Collection[str]) -> tuple[str, ...]:
    """Axes that cross all that these queries, the ties and the bounds tell apart, unless one of them does."""
    schema = pipeline.cells
    bounds = (rule for rule in pipeline.constraints if rule.where and not rule.is_structural_zero)
    tables = [Crosstab.of(schema, by) for name, by in pipeline.queries.items() if name in queries]
    tables += [Crosstab.of(schema, (), rule.where) for rule in bounds] + pipeline.tied_tables
    if any(all(map(table.covers, tables)) for table in tables):
        return ()
    attributes = sorted({attribute for table in tables for attribute in table.groups})
    return tuple(coarsest_axis(schema, tables, attribute).name for attribute in attributes)


def _check(pipeline: Draft) -> None:
    if pipeline.attributes and not (pipeline.tables or pipeline.sums):
        raise KeyProblem(
            "is missing. Declare the `tables` to publish, which then decide what is measured, "
            "or the `queries` to measure",
            "queries",
        )
    if (table := pipeline.tables.get(TOTAL)) and (table.by or table.where):
        raise KeyProblem(
            f"{TOTAL!r} names the count of all records; give this table another name", "tables", TOTAL
        )
    for level, names in pipeline.invariants.items():
        for name in names:
            if name in pipeline.tables and _has_where(pipeline.tables[name]):
                raise KeyProblem(
                    f"the table {name} has a where, and an invariant counts every record. Name a table "
                    "without one, all of whose figures may be published exactly",
                    "invariants",
                    level,
                )


def _axes(schema: Schema, needed: Needed, recodes: dict[str, Recode]) -> tuple[str, ...]:
    """Axes on which each figure of the table is one entry. Those that the schema lacks join `recodes`."""
    wanted, axes = Crosstab.of(schema, needed.table.by, needed.table.where), []
    shown = {axis.attribute: axis for axis in schema.margin(needed.table.by).axes}
    for attribute, groups in wanted.groups.items():
        own, axis = wanted.along(attribute), shown.get(attribute)
        if axis is None or not Crosstab.of(schema, [axis.name]).covers(own):
            axis = coarsest_axis(schema, [wanted], attribute)
        if Crosstab.of(schema, [axis.name]).terms(own) == 1:
            axes.append(axis.name)
        elif groups.any():  # Otherwise the where lists every value.
            of = schema.attributes[attribute]
            labels = shown[attribute].values if attribute in shown else ("counted",)
            members = defaultdict(list)
            for value, group in zip(of.values, groups, strict=True):
                members[_NOT_COUNTED if group < 0 else str(labels[group])].append(value)
            recode = Recode.model_validate({"of": of.name, "groups": members})
            taken = [*recodes, *(each.name for each in schema.attributes + schema.recodes)]
            same = (name for name, each in recodes.items() if each == recode)  # Tables may share a where.
            axes.append(next(same, _unused(f"{of.name}_in_{needed.name}", taken)))
            recodes[axes[-1]] = recode
    return tuple(axes)


def _unused(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_"
    return name
