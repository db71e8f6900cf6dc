"""The queries and the split of a pipeline that declares `tables` and no `queries`.

Each table has a query of its own, from the top down to its lowest geography, and the total has one at every
level. They start with the *even* split, which `split` improves once the geography is known. The choice
becomes part of the pipeline, so a release stores it like one that was written out.

Where the whole table is fitted and a level's tables cross, their joint table gets a small share as well.
Otherwise a parent's crossing would be a guess, and its children could not share it and keep their own tables.
"""

from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from topdown.common import limits
from topdown.common.schema import Schema
from topdown.pipeline.approximation import partition_of
from topdown.pipeline.attributes import Recode
from topdown.pipeline.constraints import KEPT
from topdown.pipeline.crosstabs import Crosstab, coarsest_axis
from topdown.pipeline.draft import AnyDraft, Draft, LevelSplit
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
    """The pipeline as if the queries, their recodes and the even split were written in it. It is open."""
    _check(pipeline)
    new: dict[str, dict[str, Any]] = {}
    queries = {
        each.query: _axes(pipeline.cells, each.name, each.table, new) for each in needed_tables(pipeline)
    }
    recodes = pipeline.recodes | {name: Recode.model_validate(each) for name, each in new.items()}
    chosen = pipeline.model_copy(update={"recodes": recodes, "queries": queries})
    chosen._declared_split = pipeline.privacy.split or {}
    return reopened(chosen)


def reopened(pipeline: AnyDraft) -> AnyDraft:
    """An open pipeline with the even split for the levels that it has now. Any other is unchanged."""
    given = pipeline._declared_split
    if given is None or pipeline.privacy.local or (given and given.keys() != set(pipeline.levels)):
        return pipeline  # The local model has no split, and a faulty one is refused later.
    even = with_weights(pipeline, _even_weights(pipeline))
    even._declared_split = given
    return even


def with_weights(pipeline: AnyDraft, weights: Sequence[Mapping[str, Fraction]]) -> AnyDraft:
    """An open pipeline, closed with these weights for each level's queries. Its own split is kept."""
    given, split = pipeline._declared_split or {}, {}
    queries = dict(pipeline.queries)
    if not any(weights[-1].values()):  # The smallest areas must have some measurement, even an idle one.
        weights = [*weights[:-1], {TOTAL: Fraction(sum(sum(own.values()) for own in weights) or 1) / 100}]
    largest = max(pipeline.cells.margin(queries[needed.query]).size for needed in needed_tables(pipeline))
    lowest = max(
        (pipeline.cells.margin(queries[name]).size for name, own in weights[-1].items() if own), default=1
    )
    is_whole = limits.is_fitted_whole(pipeline.cells.size, largest) and not pipeline.cells.has_idle_leaves(
        lowest
    )
    for depth, (level, joint) in enumerate(zip(pipeline.levels, joint_names(pipeline), strict=True)):
        own = {name: weight for name, weight in weights[depth].items() if weight}
        kept = given.get(level, LevelSplit(weight=sum(own.values(), Fraction())))
        informed = [name for below in weights[depth:] for name in below if below[name]]
        informed += [name for below in pipeline.levels[depth:] for name in pipeline.invariants.get(below, ())]
        if is_whole and (axes := _joint(pipeline, set(informed))):
            queries[joint] = axes
            own[joint] = _JOINT_SHARE * sum(own.values())
        own = kept.queries or (own if any(own.values()) else {TOTAL: Fraction(1)})
        split[level] = LevelSplit(weight=kept.weight, queries=own if kept.weight else None)
    privacy = pipeline.privacy.model_copy(update={"split": split})
    return _closed(pipeline, {"queries": queries, "privacy": privacy})


def _closed(pipeline: AnyDraft, choice: dict[str, Any]) -> AnyDraft:
    chosen = pipeline.model_copy(update=choice)
    chosen._declared_split = None
    return chosen


def with_earlier_choice(pipeline: AnyDraft, earlier: Draft) -> AnyDraft:
    """The pipeline with the choice by which its tables were measured before, perhaps by another version.

    It is unchanged if it has queries of its own, other tables, or a split that contradicts that choice.
    """
    declared, split = pipeline._declared_split, earlier.privacy.split or {}
    recodes = set(pipeline.recodes)
    if declared is None or _grounds(pipeline, recodes) != _grounds(earlier, recodes):
        return pipeline
    for level, own in declared.items():
        stored = split.get(level)
        if not stored or own.weight != stored.weight or own.queries not in (None, stored.queries):
            return pipeline
    privacy = pipeline.privacy.model_copy(update={"split": earlier.privacy.split})
    return _closed(pipeline, {"queries": earlier.queries, "recodes": earlier.recodes, "privacy": privacy})


def _grounds(pipeline: Draft, recodes: set[str]) -> tuple[list[str], dict[str, Any]]:
    """What the choice is made from. A table's title and notes are no part of it."""
    keys: dict[str, Any] = dict.fromkeys(["attributes", "invariants", *KINDS, "member_counts"], True)
    keys |= {"recodes": recodes, "tables": {"__all__": {"by", "where", "geographies"}}}
    return pipeline.levels, pipeline.model_dump(mode="json", include=keys)


def joint_names(pipeline: Draft) -> list[str]:
    """Of each level's joint query. It steers the fit, and is too noisy for a figure to rest on."""
    return [_unused(f"joint_{level}", pipeline.tables) for level in pipeline.levels]


def records_of_statistics(pipeline: Draft) -> list[tuple[str, Table]]:
    """The counts on which each statistic rests, unless that is the total."""
    return [
        (
            each.records_name(name),
            Table.model_construct(by=each.by, where=each.counted, geographies=each.levels),
        )
        for name, each in pipeline.named_statistics
        if each.by or each.counted
    ]


def needed_tables(pipeline: Draft) -> list[Needed]:
    """A query has its table's name. One for a table with a `where` counts more, and is named NAME_all."""
    total = Table.model_construct(geographies=tuple(pipeline.geography.levels))
    named = [
        (name, "_all" * bool(table.where.keys() - KEPT.keys()), table)
        for name, table in pipeline.tables.items()
    ]
    named += [(name, "_count", table) for name, table in records_of_statistics(pipeline)]
    named += [
        (name, "_count", Table.model_construct(by=(*each.by, name), geographies=total.geographies))
        for name, each in pipeline.member_counts.items()
    ]
    # Where a top-coded household's further members belong would be a parent's guess, and bind its children.
    named += [
        (
            f"tie_{k}",
            "_count",
            Table.model_construct(
                by=(*tie.by, *tie.among), geographies=total.geographies, weight=_JOINT_SHARE
            ),
        )
        for k, tie in enumerate(pipeline.ties, 1)
        if tie.at_least and tie.by and not tie.of_some_members
    ]
    needed, taken = [Needed(TOTAL, TOTAL, total, declared=False)], {TOTAL, *pipeline.tables}
    for name, suffix, table in named:
        query = _unused(name + suffix, taken) if suffix else name
        taken.add(query)
        needed.append(Needed(name, query, table, declared=suffix != "_count"))
    return needed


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
    return max(_depth(pipeline, place) for place in table.geographies or pipeline.geographies)


def _even_weights(pipeline: Draft) -> list[dict[str, Fraction]]:
    """The queries that each level needs, without repeats and without what invariants or ties give."""
    schema = pipeline.cells
    tables = {name: Crosstab.of(schema, by) for name, by in pipeline.queries.items()}
    known = [table for tie in pipeline.ties for table in tie.fixes(schema)]
    # Of equal queries, the one that goes lowest stands for all, so that it has one name at every level.
    lowest_first = sorted(needed_tables(pipeline), key=lambda each: -lowest_depth(pipeline, each.table))
    names = {partition_of(tables[each.query]): each.query for each in reversed(lowest_first)}
    needed = [(names[partition_of(tables[each.query])], each.table) for each in lowest_first]
    weights: list[dict[str, Fraction]] = [{} for _ in pipeline.levels]
    for depth, level in reversed(list(enumerate(pipeline.levels))):
        known += [tables[name] for name in pipeline.invariants.get(level, ()) if name in tables]
        for name, table in needed:
            wanted = tables[name].within(schema, KEPT if KEPT.keys() <= table.where.keys() else {})
            if lowest_depth(pipeline, table) >= depth and not any(each.covers(wanted) for each in known):
                weights[depth][name] = max(weights[depth].get(name, Fraction()), table.weight or Fraction(1))
    return weights


def _joint(pipeline: Draft, queries: Collection[str]) -> tuple[str, ...]:
    """Axes that cross all that these queries, the ties and the bounds tell apart, unless one of them does."""
    schema = pipeline.cells
    bounds = (rule for rule in pipeline.constraints if rule.where and not rule.is_structural_zero)
    tables = [Crosstab.of(schema, by) for name, by in pipeline.queries.items() if name in queries]
    tables += [Crosstab.of(schema, (), rule.where) for rule in bounds]
    tables += [table for tie in pipeline.ties for table in tie.fixes(schema)]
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
            if name in pipeline.tables and pipeline.tables[name].where.keys() - KEPT.keys():
                raise KeyProblem(
                    f"the table {name} has a where, and an invariant counts every record. Name a table "
                    "without one, all of whose figures may be published exactly",
                    "invariants",
                    level,
                )


def _axes(schema: Schema, name: str, table: Table, recodes: dict[str, dict[str, Any]]) -> tuple[str, ...]:
    """Axes on which each figure of the table is one entry. Those that the schema lacks join `recodes`."""
    wanted, axes = Crosstab.of(schema, table.by, table.where), []
    shown = {axis.attribute: axis for axis in schema.margin(table.by).axes}
    for attribute, groups in wanted.groups.items():
        own, axis = wanted.along(attribute), shown.get(attribute)
        if axis is None or not Crosstab.of(schema, [axis.name]).covers(own):
            axis = coarsest_axis(schema, [wanted], attribute)
        if Crosstab.of(schema, [axis.name]).terms(own) == 1:
            axes.append(axis.name)
        elif groups.any():  # Otherwise the where lists every value.
            of = schema.attributes[attribute]
            labels = shown[attribute].values if attribute in shown else ("counted",)
            members = {
                _NOT_COUNTED if group < 0 else str(labels[group]): [
                    of.values[v] for v in np.flatnonzero(groups == group)
                ]
                for group in dict.fromkeys(groups.tolist())
            }
            axes.append(_recode(schema, f"{of.name}_in_{name}", {"of": of.name, "groups": members}, recodes))
    return tuple(axes)


def _recode(schema: Schema, name: str, recode: dict[str, Any], recodes: dict[str, dict[str, Any]]) -> str:
    """The name of that recode, which tables with the same `where` share."""
    taken = [*recodes, *(axis.name for axis in schema.attributes + schema.recodes)]
    name = next((old for old, each in recodes.items() if each == recode), _unused(name, taken))
    recodes[name] = recode
    return name


def _depth(pipeline: Draft, place: str) -> int:
    """The level of whose areas those of a level or an overlay are unions, whatever the geography holds."""
    if place in pipeline.levels:
        return pipeline.levels.index(place)
    return len(pipeline.levels) - (2 if place in pipeline.geography.align else 1)


def _unused(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_"
    return name
