"""What a join of persons and households means for privacy and for the other sections."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from topdown.common.arrays import Bools, Ints
from topdown.common.errors import UserError
from topdown.pipeline.attributes import Attribute
from topdown.pipeline.constraints import KEPT, PAST_CAP, Bound, Constraint, Tie
from topdown.pipeline.default_queries import with_default_queries
from topdown.pipeline.draft import AnyDraft, Draft
from topdown.pipeline.statistics import Sum
from topdown.pipeline.tables import Table
from topdown.privacy.sensitivity import (
    AllMembers,
    Amount,
    Everybody,
    Household,
    Member,
    Person,
    PersonInHousehold,
    ProtectedUnit,
    counted_per_person,
    promoted_columns,
    shared_columns,
)
from topdown.reading.fields import KeyProblem, Where, at, known
from topdown.reading.sources import Choice, Joined, TableFile

_LARGEST_HOUSEHOLD = 10**7


def with_joined(pipeline: AnyDraft) -> AnyDraft:
    """The pipeline with `joined` as its `input` implies, whatever it held. A release's has no `input`."""
    source = pipeline.input
    if source is None or not (source.members or source.households or pipeline.joined):
        return pipeline
    if not (source.members or source.households):
        raise KeyProblem("follows from input.members or input.households, and cannot be set", "joined")
    read = {*attribute_columns(pipeline).values(), *sum_columns(pipeline).values()}
    of_household = source.households.columns if source.households else None
    shared, shared_sums = _reading(pipeline, shared_columns(read, of_household, source.derive))
    promoted, promoted_sums = _reading(pipeline, _changed_by_promotion(pipeline, read))
    joined = Joined(
        record="member" if source.households else "household",
        max_persons=source.households.max_persons if source.households else None,
        shared=shared,
        shared_sums=shared_sums,
        promoted=promoted,
        promoted_sums=promoted_sums,
    )
    counts = {
        name: each.model_copy(update={"per_person": _per_person(pipeline, name)})
        for name, each in pipeline.member_counts.items()
    }
    return pipeline.model_copy(update={"joined": joined, "member_counts": counts})


def members_counted(pipeline: Draft, name: str) -> dict[str, Choice] | None:
    """Whom an attribute of households counts, if it is a derived count."""
    source, column = pipeline.input, attribute_columns(pipeline).get(name)
    return source.derive[column].members if source and source.members and column in source.derive else None


def _per_person(pipeline: Draft, name: str) -> int:
    source, conditions = pipeline.input, members_counted(pipeline, name)
    assert source and source.members and conditions is not None
    read = {*attribute_columns(pipeline).values(), *sum_columns(pipeline).values()} - source.derive.keys()
    if _same_file(source, source.members) and (both := read & conditions.keys()):
        raise KeyProblem(
            f"counts members by {min(both)}, which is read as the household's too. If it is the head's, "
            "take it with input.derive",
            "member_counts",
            name,
        )
    marks_head = [*(source.members.head or ()), *pipeline.member_counts[name].head]
    return counted_per_person(conditions, marks_head)


def member_amounts(pipeline: Draft) -> dict[str, Amount]:
    """Each of `member_counts`, as the kernel is told of it."""
    ends = {name: each.cap or _LARGEST_HOUSEHOLD for name, each in pipeline.member_counts.items()}
    return {
        name: Amount(f"members counted in {name}", 0, ends[name], True, -(ends[name] // 2), each.per_person)
        for name, each in pipeline.member_counts.items()
    }


def has_exact_members(pipeline: Draft, level: str) -> bool:
    """Such a level must not be cut into pieces, or each piece's members would be disclosed."""
    return any(each.exact == level for each in pipeline.member_counts.values())


def member_weights(pipeline: Draft, cells: Ints) -> tuple[Ints, Bools]:
    """What a household of each cell adds to each of `member_counts`, and whether it may add more."""
    least = np.zeros((len(cells), len(pipeline.member_counts)), np.int64)
    top_coded = least > 0
    for k, (name, each) in enumerate(pipeline.member_counts.items()):
        axis, cap = pipeline.cells.axis(name), each.cap or _LARGEST_HOUSEHOLD
        counts = np.array(axis.values)[pipeline.cells.positions(axis, cells)]
        least[:, k] = counts.clip(max=cap)
        top_coded[:, k] = pipeline.attributes[name].top_code & (counts == axis.values[-1]) & (counts < cap)
    return least, top_coded


def within_the_cap(pipeline: Draft, by: Sequence[str], where: Where) -> Where:
    """The cells that a table counts: all of `where`, or, by anything that members share, those kept."""
    joined = pipeline.joined
    if joined and joined.everybody and attributes_in(pipeline, [*by, *where]) & set(joined.shared):
        if where.get(PAST_CAP) == (1,):
            raise UserError("persons past the cap are not counted by their households' attributes")
        return where | KEPT
    return where


def left_out_note(pipeline: Draft, where: Where) -> list[str]:
    """What a table of these cells says beside its figures, if it leaves out the persons past the cap."""
    joined = pipeline.joined
    if not (joined and joined.max_persons) or (joined.everybody and where.get(PAST_CAP) != KEPT[PAST_CAP]):
        return []
    elsewhere = (
        " They are in the total, and in tables by a person's own attributes." if joined.everybody else ""
    )
    return [
        f"At most {joined.max_persons} persons of a household are counted here. "
        f"Any past that cap are left out.{elsewhere}"
    ]


def with_zeros(
    pipeline: Draft, constraints: Sequence[Constraint], empty: Iterable[Where]
) -> tuple[Constraint, ...]:
    """These constraints and further structural zeros. That of `populated` stays the last."""
    last = len(constraints) - bool(pipeline.populated)
    zeros = (Constraint(where=where, max=Bound(times=0)) for where in empty)
    return (*constraints[:last], *zeros, *constraints[last:])


def _reading(pipeline: Draft, chosen: set[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The attributes, and the sums, that depend on a chosen column."""
    attributes = tuple(name for name, column in attribute_columns(pipeline).items() if column in chosen)
    sums = tuple(
        name
        for name, each in pipeline.sums.items()
        if (each.column or name) in chosen or set(attributes) & attributes_in(pipeline, each.where)
    )
    return attributes, sums


def _changed_by_promotion(pipeline: Draft, read: set[str]) -> set[str]:
    """A household must have a head, so when one leaves, the columns that mark the head change in another."""
    source = pipeline.input
    if not (source and source.households):
        return set()
    chosen = source.households.where if _same_file(source, source.households) else ()
    return promoted_columns(read, head_columns(pipeline), chosen)


def head_columns(pipeline: Draft) -> set[str]:
    """The columns that are said to mark the head, where a record is a person."""
    households, columns = pipeline.input and pipeline.input.households, attribute_columns(pipeline)
    named = {columns[name] for tie in pipeline.ties for name in attributes_in(pipeline, tie.head or {})}
    return named | set(households.head or ()) if households else named


def _same_file(one: TableFile, other: TableFile) -> bool:
    if isinstance(one.path, Path) and isinstance(other.path, Path):
        return one.path.resolve() == other.path.resolve() and one.sheet == other.sheet
    return one.path is other.path


def contribution_of(pipeline: Draft) -> ProtectedUnit:
    """What the kernel is told of the protected unit. With no join, a row is that unit's own."""
    privacy, joined = pipeline.privacy, pipeline.joined
    terms = privacy.neighbours, privacy.records_per_person
    hides_household = privacy.protect == "household"
    if joined is None:
        return Household(*terms) if hides_household else Person(*terms)
    if joined.record == "household":
        return Household(*terms) if hides_household else PersonInHousehold(*terms)

    def numbers(names: tuple[str, ...]) -> frozenset[int]:
        return frozenset(pipeline.cells.axis(name).attribute for name in names)

    promoted = numbers(joined.promoted) | frozenset(joined.promoted_sums)
    unit = AllMembers if hides_household else Everybody if joined.everybody else Member
    shared = (*joined.shared, PAST_CAP) if is_marked(pipeline) else joined.shared
    return unit(*terms, cap=joined.max_persons or 1, shared=numbers(shared), promoted=promoted)


def is_marked(pipeline: Draft) -> bool:
    """Whether an attribute marks the persons past the cap."""
    return bool(pipeline.joined and pipeline.joined.everybody and PAST_CAP in pipeline.attributes)


def household_sources(pipeline: Draft) -> set[Path]:
    """The earlier releases whose records, by the way that this pipeline uses them, are not persons."""
    own = contribution_of(pipeline).record == "household"
    sources = {tie.release for tie in pipeline.ties if own or tie.persons or tie.head}
    names = pipeline.attributes.keys() | pipeline.recodes.keys()
    for bound in pipeline.bounds:
        # Such as at least one person for each occupied home, or at most ten.
        if bound.release and not own and (bound.times != 1 or bound.where.keys() - names):
            sources.add(bound.release)
    return sources


def attribute_columns(pipeline: Draft) -> dict[str, str]:
    """The column, read or derived, of each attribute."""
    headings = pipeline.input.columns if pipeline.input else {}
    read = [name for name in pipeline.attributes if name != PAST_CAP or not is_marked(pipeline)]
    return {name: headings.get(name, name) for name in read}


def sum_columns(pipeline: Draft) -> dict[str, str]:
    return {name: each.column or name for name, each in pipeline.sums.items()}


def attributes_in(pipeline: Draft, where: Iterable[str]) -> set[str]:
    """The attributes that a condition or a margin names, themselves or through their recodes."""
    return {pipeline.cells.attributes[pipeline.cells.axis(name).attribute].name for name in where}


def tied_head(pipeline: Draft) -> Where | None:
    """The cells that a tie calls the heads'. It serves where `input.households` names no head."""
    return next((tie.head for tie in pipeline.ties if tie.head), None)


def check_households(pipeline: Draft) -> None:
    """Raise a `KeyProblem` for a join that does not fit the rest of the pipeline."""
    _check_member_counts(pipeline)
    source = pipeline.input
    if source is None:
        return
    other, key = (source.members, "members") if source.members else (source.households, "households")
    if other is None:
        if source.derive:
            raise KeyProblem("needs input.members or input.households", "input", "derive")
        if pipeline.privacy.protect == "household" and any(tie.persons or tie.head for tie in pipeline.ties):
            raise KeyProblem(
                "a tie with persons or head says that a row is a person, so household needs "
                "input.households, which says who lives together",
                "privacy",
                "protect",
            )
        return
    if source.members and source.households:
        raise KeyProblem("give members if a record is a household, or households if it is a person", "input")
    for name in ("count", "wide", "reports"):
        if getattr(source, name):
            raise KeyProblem(f"cannot go with {key}, which needs a row for each record", "input", name)
    for name, derived in source.derive.items():
        if derived.head and not (other.head or (source.households and tied_head(pipeline))):
            problem = f"needs input.{key}.head to say who the head is, as in {{relationship: [0]}}"
            raise KeyProblem(problem, "input", "derive", name)


def _check_member_counts(pipeline: Draft) -> None:
    known("attribute", pipeline.member_counts, pipeline.attributes, "member_counts")
    for name, each in pipeline.member_counts.items():
        with at("member_counts", name):
            known("level", filter(None, [each.exact]), pipeline.levels, "exact")
            pipeline.cells.margin(each.by)
            if pipeline.input and members_counted(pipeline, name) is None:
                raise KeyProblem("must be an attribute that input.derive counts")
            if not all(isinstance(value, int) for value in pipeline.attributes[name].values):
                raise KeyProblem("needs an attribute whose values are whole numbers, and not bands")
            if each.exact and pipeline.privacy.neighbours == "add-remove":
                raise KeyProblem(
                    "add-remove cannot go with an exact count, which shows that a person was added"
                )
            if each.share and pipeline.privacy.protect == "household" and not each.cap:
                raise KeyProblem("with protect: household, only a cap bounds what a household adds", "cap")


_PAST: Where = {PAST_CAP: (1,)}


def counting_everybody(pipeline: AnyDraft) -> AnyDraft:
    """The pipeline, changed as above. It is unchanged if it has no cap, or hides whole households."""
    joined = pipeline.joined
    if not joined or joined.record != "member" or joined.everybody or pipeline.privacy.protect == "household":
        return pipeline
    for each in pipeline.statistics:
        if not isinstance(each, Sum) and attributes_in(pipeline, each.axes) & set(joined.shared):
            return pipeline  # Only an amount can leave out some of the records in its group.
    if PAST_CAP in pipeline.attributes or PAST_CAP in pipeline.recodes:
        raise UserError(f"{PAST_CAP!r} is the name of an output column; give yours another")
    pipeline = pipeline.model_copy(update={"joined": joined.model_copy(update={"everybody": True})})
    if joined.shared or joined.shared_sums:
        marked = pipeline.attributes | {PAST_CAP: Attribute.model_validate([0, 1])}
        pipeline = pipeline.model_copy(update={"attributes": marked})
        sections = _sections(pipeline)
    else:
        sections = {
            "ties": tuple(tie.model_copy(update={"at_least": bool(tie.persons)}) for tie in pipeline.ties)
        }
    return with_queries_anew(pipeline.model_copy(update=sections))


def with_queries_anew(pipeline: AnyDraft) -> AnyDraft:
    """A changed pipeline with default queries that suit it. Those of the user's own stay."""
    if pipeline._declared_split is None:
        return pipeline
    privacy = pipeline.privacy.model_copy(update={"split": pipeline._declared_split or None})
    return with_default_queries(pipeline.model_copy(update={"queries": {}, "privacy": privacy}))


def narrowed(pipeline: Draft, tables: Mapping[str, Table]) -> dict[str, Table]:
    """The tables, of which those by a shared attribute leave out the persons past the cap."""
    return {
        name: table.model_copy(update={"where": within_the_cap(pipeline, table.by, table.where)})
        for name, table in tables.items()
    }


def _sections(pipeline: Draft) -> dict[str, Any]:
    assert pipeline.joined
    sums = {}
    for name, each in pipeline.sums.items():
        shared = name in pipeline.joined.shared_sums
        where = each.where | KEPT if shared else within_the_cap(pipeline, each.by, each.where)
        sums[name] = each.model_copy(update={"where": where})
    return {
        "queries": {name: (*by, *within_the_cap(pipeline, by, {})) for name, by in pipeline.queries.items()},
        "tables": narrowed(pipeline, pipeline.tables),
        **(pipeline.with_sums(sums).model_extra or {}),
        "constraints": _constraints(pipeline),
        "ties": tuple(_ties(pipeline)),
    }


def _constraints(pipeline: Draft) -> tuple[Constraint, ...]:
    """The user's own, and the zeros that hold those past the cap to their cells."""
    assert pipeline.joined
    own = []
    for each in pipeline.constraints:
        sets = {"where": each.where, "if_any": each.if_any, "then_some": each.then_some}
        changes = {key: within_the_cap(pipeline, (), where) for key, where in sets.items() if where}
        own.append(each.model_copy(update=changes))
    empty = [{name: pipeline.attributes[name].values[:-1]} for name in pipeline.joined.shared]
    empty.append(tied_head(pipeline) or {})
    return with_zeros(pipeline, own, [where | _PAST for where in empty if where and all(where.values())])


def _ties(pipeline: Draft) -> Iterator[Tie]:
    """A tie of all members holds for those who are kept, and is followed by one for the others."""
    assert pipeline.joined and pipeline.joined.max_persons
    rest = []
    for tie in pipeline.ties:
        among, at_least = within_the_cap(pipeline, tie.by, tie.among), tie.at_least
        if tie.of_some_members:
            at_least |= PAST_CAP in among
        elif tie.persons:
            among, own = KEPT, pipeline.attributes.get(tie.persons)
            at_least |= bool(own and own.top_code and own.numbers[-1] < pipeline.joined.max_persons)
            rest.append(tie.model_copy(update={"by": (), "head": None, "among": _PAST, "at_least": True}))
        yield tie.model_copy(update={"among": among, "at_least": at_least})
    yield from rest
