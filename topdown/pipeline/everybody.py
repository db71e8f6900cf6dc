"""Nobody is dropped: under `protect: person`, the members past the cap are records too.

Only what members share needs the cap. So such a person keeps their own attributes, has the last value of each
shared one in place of their household's, and is marked by one more attribute, `past_cap`. Every table, rule
and tie that speaks of a shared attribute is narrowed to the others. A release stores its pipeline so.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from topdown.common.errors import UserError
from topdown.pipeline.attributes import Attribute
from topdown.pipeline.constraints import PAST_CAP, Constraint, Tie
from topdown.pipeline.default_queries import with_default_queries
from topdown.pipeline.draft import AnyDraft, Draft
from topdown.pipeline.households import KEPT, attributes_in, tied_head, with_zeros, within_the_cap
from topdown.pipeline.tables import Table
from topdown.reading.fields import Where

_PAST: Where = {PAST_CAP: (1,)}


def counting_everybody(pipeline: AnyDraft) -> AnyDraft:
    """The pipeline, changed as above. It is unchanged if it has no cap, or hides whole households."""
    joined = pipeline.joined
    if not joined or joined.record != "member" or joined.everybody or pipeline.privacy.protect == "household":
        return pipeline
    if any(attributes_in(pipeline, median.axes) & set(joined.shared) for median in pipeline.medians):
        return pipeline  # A median is of all the records in its group.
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
        "sums": sums,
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
