"""The queries and the split of a pipeline that declares `tables` and no `queries`.

Each table is measured as a query of its own, from the top down to its lowest geography, and the total at
every level. All measurements get the same share, and so every measured figure gets the same noise. The
choice becomes part of the pipeline, so a release stores it like one that was written out.

Where the whole table is fitted and a level's tables cross, their joint table gets a small share as well.
Otherwise a parent's crossing would be a guess, and its children could not share it and keep their own tables.
"""

from collections.abc import Collection
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from topdown.common import limits
from topdown.common.schema import Schema
from topdown.pipeline.attributes import Recode
from topdown.pipeline.crosstabs import Crosstab, coarsest_axis, finest
from topdown.pipeline.draft import AnyDraft, Draft
from topdown.pipeline.fields import KeyProblem
from topdown.pipeline.privacy import LevelSplit
from topdown.pipeline.tables import TOTAL, Table

_NOT_COUNTED = "(not counted)"
_JOINT_SHARE = Fraction(1, 50)
"""Of a level's weight. It adds 1% to the noise of the tables."""


@dataclass(frozen=True)
class _Choice:
    queries: dict[str, tuple[str, ...]]
    depths: dict[str, int]
    """The lowest level at which each query is needed."""
    recodes: dict[str, dict[str, Any]]
    """New ones, as a file would give them. They set the cells that a table counts apart from the rest."""


def with_default_queries(pipeline: AnyDraft) -> AnyDraft:
    """The pipeline as if the chosen queries, their recodes and their split were written in it."""
    _check(pipeline)
    choice = _choose_queries(pipeline)
    recodes = pipeline.recodes | {name: Recode.model_validate(each) for name, each in choice.recodes.items()}
    chosen = pipeline.model_copy(update={"recodes": recodes})
    joints = _joints(chosen, choice)
    privacy = pipeline.privacy.model_copy(update={"split": _choose_split(chosen, choice, joints)})
    chosen = chosen.model_copy(update={"queries": choice.queries | joints, "privacy": privacy})
    chosen._declared_split = pipeline.privacy.split or {}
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
    chosen = {"queries": earlier.queries, "recodes": earlier.recodes, "privacy": privacy}
    return pipeline.model_copy(update=chosen)


def _grounds(pipeline: Draft, recodes: set[str]) -> tuple[list[str], dict[str, Any]]:
    """What the choice is made from. A table's title and notes are no part of it."""
    keys: dict[str, Any] = dict.fromkeys(["attributes", "invariants", "sums", "medians"], True)
    keys |= {"recodes": recodes, "tables": {"__all__": {"by", "where", "geographies"}}}
    return pipeline.levels, pipeline.model_dump(mode="json", include=keys)


def joint_names(pipeline: Draft) -> list[str]:
    """Of each level's joint query. It steers the fit, and is too noisy for a figure to rest on."""
    return [_unused(f"joint_{level}", pipeline.tables) for level in pipeline.levels]


def records_of_sums(pipeline: Draft) -> dict[str, Table]:
    """The counts to which each sum is fitted, unless that is the total."""
    return {
        name: Table.model_construct(by=each.by, where=each.where, geographies=each.levels)
        for name, each in pipeline.sums.items()
        if each.by or each.where
    }


def _choose_queries(pipeline: Draft) -> _Choice:
    """A query has its table's name. One for a table with a `where` counts more, and is named NAME_all."""
    choice = _Choice({TOTAL: ()}, {TOTAL: len(pipeline.levels) - 1}, {})
    needed = [(name, "_all" * bool(table.where), table) for name, table in pipeline.tables.items()]
    needed += [(name, "_count", table) for name, table in records_of_sums(pipeline).items()]
    # A median is shown only where somebody is known to be in its group.
    needed += [
        (f"median_{each.attribute}", "_count", Table.model_construct(by=each.by, geographies=each.levels))
        for each in pipeline.medians
        if each.by
    ]
    for name, suffix, table in needed:
        query = _unused(name + suffix, [*pipeline.tables, *choice.queries]) if suffix else name
        choice.queries[query] = _axes(pipeline.cells, name, table, choice.recodes)
        lowest = max(_depth(pipeline, place) for place in table.geographies or pipeline.geographies)
        choice.depths[query] = max(lowest, choice.depths.get(query, 0))
    return choice


def _choose_split(pipeline: Draft, choice: _Choice, joints: Collection[str]) -> dict[str, LevelSplit] | None:
    """For a pipeline that has the chosen recodes. Whatever its own split says is kept."""
    given = pipeline.privacy.split
    if pipeline.privacy.local or (given is not None and given.keys() != set(pipeline.levels)):
        return given  # The local model has no split, and a faulty one is refused later.
    split = {}
    for depth, level in enumerate(pipeline.levels):
        names = _measured(pipeline, choice, depth)
        own = given[level] if given else LevelSplit(weight=Fraction(len(names)))
        weights = own.queries or dict.fromkeys(names or [TOTAL], Fraction(1))
        if (joint := joint_names(pipeline)[depth]) in joints and not own.queries:
            weights[joint] = _JOINT_SHARE * len(weights)
        split[level] = LevelSplit(weight=own.weight, queries=weights if own.weight else None)
    return split


def _joints(pipeline: Draft, choice: _Choice) -> dict[str, tuple[str, ...]]:
    """The axes of a query that crosses all that a level's tables, ties and bounds tell apart."""
    schema = pipeline.cells
    largest = max(schema.margin(by).size for by in choice.queries.values())
    if pipeline.privacy.local or not limits.is_fitted_whole(schema.size, largest):
        return {}
    bounds = (rule for rule in pipeline.constraints if rule.where and not rule.is_structural_zero)
    ruled = [Crosstab.of(schema, (), rule.where) for rule in bounds]
    ruled += [table for tie in pipeline.ties for table in tie.fixes(schema)]
    joints = {}
    for depth, name in enumerate(joint_names(pipeline)):
        own = [
            Crosstab.of(schema, by) for query, by in choice.queries.items() if choice.depths[query] >= depth
        ]
        if len(tables := finest([*own, *ruled])) > 1:
            attributes = sorted({attribute for table in tables for attribute in table.groups})
            joints[name] = tuple(coarsest_axis(schema, tables, attribute).name for attribute in attributes)
    return joints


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
            if name in pipeline.tables and pipeline.tables[name].where:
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


def _measured(pipeline: Draft, choice: _Choice, depth: int) -> list[str]:
    """The queries that a level needs, without repeats and without what invariants or ties give."""
    exact = [name for level in pipeline.levels[depth:] for name in pipeline.invariants.get(level, ())]
    known = [Crosstab.of(pipeline.cells, choice.queries[name]) for name in exact if name in choice.queries]
    known += [table for tie in pipeline.ties for table in tie.fixes(pipeline.cells)]
    measured: dict[str, Crosstab] = {}
    # Of equal queries, the one that goes lowest stands for all, so that it has one name at every level.
    for name in sorted(choice.queries, key=lambda name: -choice.depths[name]):
        query = Crosstab.of(pipeline.cells, choice.queries[name])
        repeated = any(query.covers(other) and other.covers(query) for other in measured.values())
        if choice.depths[name] >= depth and not repeated and not any(each.covers(query) for each in known):
            measured[name] = query
    # The smallest areas must have some measurement.
    return list(measured) or [TOTAL] * (depth == len(pipeline.levels) - 1)


def _unused(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_"
    return name
