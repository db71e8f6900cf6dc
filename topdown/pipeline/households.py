"""What a join of persons and households means for privacy and for the other sections.

Nobody is dropped: under `protect: person`, the members past the cap are records too, since only what members
share needs the cap. Such a person keeps their own attributes, has the last value of each shared one in place
of their household's, and is marked by one more attribute, `past_cap`. Every table, rule and tie that speaks
of a shared attribute is narrowed to the others. A release stores its pipeline so.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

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
_PAST: Where = {PAST_CAP: (1,)}


def with_joined(pipeline: AnyDraft) -> AnyDraft:
    """The pipeline with `joined` as its `input` implies, whatever it held. A release's has no `input`."""
    if (source := pipeline.input) is None:
        return pipeline
    households = source.households
    if not (source.members or households):
        pipeline.refuse("follows from input.members or input.households, and cannot be set", "joined")
        return pipeline
    read, of_promotion = _columns_read(pipeline), set[str]()
    if households:  # When a head leaves, the columns that mark the head change in another member.
        chosen = households.where if _same_file(source, households) else ()
        of_promotion = promoted_columns(read, head_columns(pipeline), chosen)
    of_household = shared_columns(read, households.columns if households else None, source.derive)
    shared, shared_sums = _reading(pipeline, of_household)
    promoted, promoted_sums = _reading(pipeline, of_promotion)
    joined = Joined(
        record="member" if households else "household",
        max_persons=households.max_persons if households else None,
        shared=shared,
        shared_sums=shared_sums,
        promoted=promoted,
        promoted_sums=promoted_sums,
    )
    counts = pipeline.member_counts.items()
    moved = {name: each.replacing(per_person=_per_person(pipeline, name)) for name, each in counts}
    return pipeline.replacing(joined=joined, member_counts=moved)


def _columns_read(pipeline: Draft) -> set[str]:
    return {*attribute_columns(pipeline).values(), *sum_columns(pipeline).values()}


def members_counted(pipeline: Draft, name: str) -> dict[str, Choice] | None:
    """Whom an attribute of households counts, if it is a derived count."""
    source, column = pipeline.input, attribute_columns(pipeline).get(name)
    return source.derive[column].members if source and source.members and column in source.derive else None


def _per_person(pipeline: Draft, name: str) -> int:
    source, conditions = pipeline.input, members_counted(pipeline, name)
    assert source and source.members and conditions is not None
    both = (_columns_read(pipeline) - source.derive.keys()) & conditions.keys()
    if both and _same_file(source, source.members):
        problem = f"counts members by {min(both)}, which is read as the household's too"
        raise KeyProblem(f"{problem}. If it is the head's, take it with input.derive", "member_counts", name)
    marks_head = [*(source.members.head or ()), *pipeline.member_counts[name].head]
    return counted_per_person(conditions, marks_head)


def member_amounts(pipeline: Draft) -> dict[str, Amount]:
    """Each of `member_counts`, as the kernel is told of it."""
    amounts = {}
    for name, each in pipeline.member_counts.items():
        most = each.cap or _LARGEST_HOUSEHOLD
        amounts[name] = Amount(f"members counted in {name}", 0, most, True, -(most // 2), each.per_person)
    return amounts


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
    cap = joined.max_persons
    note = f"At most {cap} persons of a household are counted here. Any past that cap are left out."
    elsewhere = " They are in the total, and in tables by a person's own attributes."
    return [note + elsewhere if joined.everybody else note]


def with_zeros(pipeline: AnyDraft, empty: Iterable[Where]) -> AnyDraft:
    """The pipeline with further structural zeros. The constraint of `populated` stays the last."""
    own, last = pipeline.constraints, len(pipeline.constraints) - bool(pipeline.populated)
    zeros = (Constraint(where=where, max=Bound(times=0)) for where in empty)
    return pipeline.replacing(constraints=(*own[:last], *zeros, *own[last:]))


def _reading(pipeline: Draft, chosen: set[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The attributes, and the sums, that depend on a chosen column."""
    attributes = tuple(name for name, column in attribute_columns(pipeline).items() if column in chosen)
    sums = tuple(
        name
        for name, each in pipeline.sums.items()
        if (each.column or name) in chosen or set(attributes) & attributes_in(pipeline, each.where)
    )
    return attributes, sums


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
    for bound in pipeline.bounds:
        # Such as at least one person for each occupied home, or at most ten.
        if bound.release and not own and (bound.times != 1 or bound.where.keys() - pipeline.variables):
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
    if (source := pipeline.input) is None:
        return
    other, key = (source.members, "members") if source.members else (source.households, "households")
    if other is None:
        pipeline.refuse("needs input.members or input.households", "input.derive")
        if pipeline.privacy.protect == "household" and any(tie.persons or tie.head for tie in pipeline.ties):
            problem = "a tie with persons or head says that a row is a person, so household needs"
            pipeline.refuse(f"{problem} input.households, which says who lives together", "privacy.protect")
        return
    if source.members and source.households:
        raise KeyProblem("give members if a record is a household, or households if it is a person", "input")
    problem = f"cannot go with {key}, which needs a row for each record"
    pipeline.refuse(problem, "input.count", "input.wide", "input.reports")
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


def counting_everybody(pipeline: AnyDraft) -> AnyDraft:
    """The pipeline with those past the cap too. It is unchanged if it has no cap, or hides households."""
    joined = pipeline.joined
    if not joined or joined.record != "member" or joined.everybody or pipeline.privacy.protect == "household":
        return pipeline
    for each in pipeline.statistics:
        if not isinstance(each, Sum) and attributes_in(pipeline, each.axes) & set(joined.shared):
            return pipeline  # Only an amount can leave out some of the records in its group.
    if PAST_CAP in pipeline.variables:
        raise UserError(f"{PAST_CAP!r} is the name of an output column; give yours another")
    pipeline = pipeline.replacing(joined=joined.replacing(everybody=True))
    if joined.shared or joined.shared_sums:
        return with_default_queries(_with_mark(pipeline, joined))
    ties = tuple(tie.replacing(at_least=bool(tie.persons)) for tie in pipeline.ties)
    return with_default_queries(pipeline.replacing(ties=ties))


def narrowed(pipeline: Draft, tables: Mapping[str, Table]) -> dict[str, Table]:
    """The tables, of which those by a shared attribute leave out the persons past the cap."""
    wheres = {name: within_the_cap(pipeline, table.by, table.where) for name, table in tables.items()}
    return {name: tables[name].replacing(where=where) for name, where in wheres.items()}


def _with_mark(pipeline: AnyDraft, joined: Joined) -> AnyDraft:
    """With `past_cap`, its sections narrowed, and the zeros that hold those past the cap to their cells."""
    pipeline = pipeline.replacing(attributes=pipeline.attributes | {PAST_CAP: Attribute(values=(0, 1))})
    narrow, sums = partial(within_the_cap, pipeline), {}
    for name, each in pipeline.sums.items():
        where = each.where | KEPT if name in joined.shared_sums else narrow(each.by, each.where)
        sums[name] = each.replacing(where=where)
    constraints = (
        each.replacing(**{key: narrow((), where) for key, where in each.sets.items()})
        for each in pipeline.constraints
    )
    marked = pipeline.with_sums(sums).replacing(
        queries={name: (*by, *narrow(by, {})) for name, by in pipeline.queries.items()},
        tables=narrowed(pipeline, pipeline.tables),
        constraints=tuple(constraints),
        ties=tuple(_ties(pipeline, joined.max_persons or 0)),
    )
    empty = [{name: pipeline.attributes[name].values[:-1]} for name in joined.shared]
    empty.append(tied_head(pipeline) or {})
    return with_zeros(marked, [where | _PAST for where in empty if where and all(where.values())])


def _ties(pipeline: Draft, cap: int) -> list[Tie]:
    """A tie of all members holds for those who are kept, and is followed by one for the others."""
    ties, of_the_rest = [], []
    for tie in pipeline.ties:
        among = within_the_cap(pipeline, tie.by, tie.among)
        may_be_more = tie.of_some_members and PAST_CAP in among
        if tie.of_all_members:
            among, own = KEPT, pipeline.attributes.get(str(tie.persons))
            may_be_more = bool(own and own.top_code and own.numbers[-1] < cap)
            of_the_rest.append(tie.replacing(by=(), head=None, among=_PAST, at_least=True))
        ties.append(tie.replacing(among=among, at_least=tie.at_least or may_be_more))
    return ties + of_the_rest
