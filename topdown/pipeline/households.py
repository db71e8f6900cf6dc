"""The keys of `input` that join persons and households, and what the join means for privacy."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from topdown.pipeline.fields import KeyProblem, Section, Where
from topdown.pipeline.reading import Choice, TableFile

if TYPE_CHECKING:
    from topdown.pipeline.model import Pipeline

Cap = Annotated[int, Field(ge=1, le=10_000)]


def _same_headings(given: Any) -> Any:
    names = given if isinstance(given, list | tuple) else [given]
    return given if isinstance(given, dict) else {str(name): name for name in names}


class JoinedFile(TableFile):
    """The file that the input's own is joined to."""

    key: Annotated[dict[str, str], BeforeValidator(_same_headings), Field(min_length=1)]
    """The columns that name a household: each one's heading in the input's file, and then in this one."""
    head: Annotated[dict[str, Choice], Field(min_length=1)] | None = None
    """What marks a household's head, in the columns of the persons' file."""


class Households(JoinedFile):
    max_persons: Cap
    columns: tuple[str, ...] | None = None
    """The columns that are read from this file. By default, its headings say."""


class Derived(Section):
    """A column of a household that its members give: how many of them match, or the head's own value."""

    members: dict[str, Choice] | None = None
    head: str | None = None

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if (self.members is None) == (self.head is None):
            raise ValueError("give members, as in {members: {}} for all of them, or head, as in {head: age}")
        return self


class Joined(Section):
    """What a release keeps of the join, as its noise depends on it. It is worked out from `input`."""

    record: Literal["member", "household"]
    max_persons: Cap | None = None
    shared: tuple[str, ...] = ()
    """The attributes that another member of the household can change."""
    shared_sums: tuple[str, ...] = ()
    """The sums to which another member can change what a record adds."""


def with_joined(pipeline: "Pipeline") -> "Pipeline":
    """The pipeline with `joined` as its `input` implies, whatever it held. A release's has no `input`."""
    source, sums = pipeline.input, pipeline.sums or {}
    if source is None or not (source.members or source.households or pipeline.joined):
        return pipeline
    if not (source.members or source.households):
        raise KeyProblem("follows from input.members or input.households, and cannot be set", "joined")
    columns = source.households.columns if source.households else None

    def is_shared(column: str) -> bool:
        return columns is None or column in columns or column in source.derive

    shared = tuple(name for name, column in attribute_columns(pipeline).items() if is_shared(column))
    joined = Joined(
        record="member" if source.households else "household",
        max_persons=source.households.max_persons if source.households else None,
        shared=shared,
        shared_sums=tuple(
            name
            for name, column in sum_columns(pipeline).items()
            if is_shared(column) or set(shared) & attributes_in(pipeline, sums[name].where)
        ),
    )
    return pipeline.model_copy(update={"joined": joined})


def attribute_columns(pipeline: "Pipeline") -> dict[str, str]:
    """The column, read or derived, of each attribute."""
    headings = pipeline.input.columns if pipeline.input else {}
    return {name: headings.get(name, name) for name in pipeline.attributes}


def sum_columns(pipeline: "Pipeline") -> dict[str, str]:
    return {name: each.column or name for name, each in (pipeline.sums or {}).items()}


def attributes_in(pipeline: "Pipeline", where: Where) -> set[str]:
    """The attributes that a condition names, themselves or through their recodes."""
    return {pipeline.cells.attributes[pipeline.cells.axis(name).attribute].name for name in where}


def tied_head(pipeline: "Pipeline") -> Where | None:
    """The cells that a tie calls the heads'. It serves where `input.households` names no head."""
    return next((tie.head for tie in pipeline.ties if tie.head), None)


def check_households(pipeline: "Pipeline") -> None:
    """Raise a `KeyProblem` for a join that does not fit the rest of the pipeline."""
    source = pipeline.input
    if source is None:
        return
    other, key = (source.members, "members") if source.members else (source.households, "households")
    if other is None:
        if source.derive:
            raise KeyProblem("needs input.members or input.households", "input", "derive")
        if pipeline.privacy.protect == "household":
            raise KeyProblem(
                "household needs input.members or input.households, which say who lives together. If each "
                "row is a household, it is protected already: remove this key",
                *("privacy", "protect"),
            )
        return
    if source.members and source.households:
        raise KeyProblem("give members if a record is a household, or households if it is a person", "input")
    for name in ("count", "wide", "reports"):
        if getattr(source, name):
            raise KeyProblem(f"cannot go with {key}, which needs a row for each record", "input", name)
    if pipeline.privacy.local:
        raise KeyProblem("cannot go with neighbours: local, where each person reports alone", "input", key)
    for name, derived in source.derive.items():
        if derived.head and not (other.head or (source.households and tied_head(pipeline))):
            problem = f"needs input.{key}.head to say who the head is, as in {{relationship: [0]}}"
            raise KeyProblem(problem, "input", "derive", name)
