"""What a join of persons and households means for privacy and for the other sections."""

from pathlib import Path

from topdown.pipeline.draft import AnyDraft, Draft
from topdown.pipeline.fields import KeyProblem, Where
from topdown.pipeline.sources import Joined, TableFile
from topdown.privacy.sensitivity import (
    AllMembers,
    Household,
    Member,
    Person,
    PersonInHousehold,
    ProtectedUnit,
    promoted_columns,
    shared_columns,
)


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
    return pipeline.model_copy(update={"joined": joined})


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
    households, columns = source.households, attribute_columns(pipeline)
    named = {columns[name] for tie in pipeline.ties for name in attributes_in(pipeline, tie.head or {})}
    named |= set(households.head or ())
    chosen = households.where if _same_file(source, households) else ()
    return promoted_columns(read, named, chosen)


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
    unit = AllMembers if hides_household else Member
    return unit(*terms, cap=joined.max_persons or 1, shared=numbers(joined.shared), promoted=promoted)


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
    return {name: headings.get(name, name) for name in pipeline.attributes}


def sum_columns(pipeline: Draft) -> dict[str, str]:
    return {name: each.column or name for name, each in pipeline.sums.items()}


def attributes_in(pipeline: Draft, where: Where) -> set[str]:
    """The attributes that a condition names, themselves or through their recodes."""
    return {pipeline.cells.attributes[pipeline.cells.axis(name).attribute].name for name in where}


def tied_head(pipeline: Draft) -> Where | None:
    """The cells that a tie calls the heads'. It serves where `input.households` names no head."""
    return next((tie.head for tie in pipeline.ties if tie.head), None)


def check_households(pipeline: Draft) -> None:
    """Raise a `KeyProblem` for a join that does not fit the rest of the pipeline."""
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
