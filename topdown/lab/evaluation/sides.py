"""The two sides of an evaluation: the true counts, and those of a release or of another system's file."""

from pathlib import Path

import pandas as pd
import pyarrow.compute as pc

from topdown.common.arrays import Counts
from topdown.common.errors import UserError
from topdown.geography.tree import Geography
from topdown.inputs.records import read_truth
from topdown.lab.evaluation.comparison import reordered
from topdown.lab.evaluation.publication import Records
from topdown.pipeline.load import PathName
from topdown.pipeline.model import Pipeline
from topdown.release.reader import Release


def read_release(pipeline: Pipeline, geography: Geography, release: Release) -> Counts:
    """The release's smallest areas, as rows of the pipeline's geography."""
    _check_attributes(pipeline, release)
    _check_areas(geography, release)
    return reordered(Counts.join(list(release.smallest_counts())), release.geography, geography)


def read_protected(
    pipeline: Pipeline, geography: Geography, source: PathName | pd.DataFrame, count: str | None
) -> Counts:
    """A table that is laid out as the input is, but for its column of counts if `count` names one."""
    assert pipeline.input is not None
    path = source if isinstance(source, pd.DataFrame) else Path(source)
    layout = pipeline.input.model_copy(
        update={"path": path} | ({"count": count, "wide": None} if count else {})
    )
    try:
        return read_truth(pipeline.model_copy(update={"input": layout}), geography)
    except UserError as error:
        raise UserError(f"the protected table must be laid out as the input is: {error}") from None


def other_input(release: Release, records: Records) -> list[str]:
    """A warning, if any. Invariants are exact, so an error in one shows that the input is another."""
    levels = {level.name for level in records.geography.levels}
    for level, invariants in release.design.budget.invariants.items():
        for name, margin in invariants.items() if level in levels else ():
            if records.smallest.within(records.geography, level).by(margin).absolute.any():
                return [
                    f"The invariant {name} of {level} differs between the input and the release, so the "
                    "release was made from another input, and these are not its true errors."
                ]
    return []


def _check_attributes(pipeline: Pipeline, release: Release) -> None:
    ours, theirs = (
        {a.name: a.values for a in each.cells.attributes} for each in (pipeline, release.pipeline)
    )
    if list(ours) != list(theirs):
        raise UserError(
            f"attributes: the pipeline has {', '.join(ours)}, but {release.folder} has {', '.join(theirs)}"
        )
    for name in ours:
        if ours[name] != theirs[name]:
            raise UserError(
                f"attributes.{name}: its values, or their order, differ from those in {release.folder}: "
                f"{list(theirs[name])!r:.200}"
            )


def _check_areas(geography: Geography, release: Release) -> None:
    ours, theirs = geography.levels[-1].ids, release.geography.levels[-1].ids
    for ids, others, place in (ours, theirs, "the pipeline's geography"), (theirs, ours, release.folder):
        extra = ids.filter(pc.invert(pc.is_in(ids, others.cast(ids.type))))
        if len(extra):
            raise UserError(f"the smallest areas must be the release's, but {extra[0]} is only in {place}")
