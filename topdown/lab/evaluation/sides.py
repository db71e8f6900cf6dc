"""The two sides of an evaluation: the true counts, and those of a release or of another system's file."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd
import pyarrow.compute as pc

from topdown.common.arrays import Counts
from topdown.common.errors import UserError
from topdown.geography.tree import Geography
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_truth
from topdown.lab.evaluation.comparison import reordered
from topdown.lab.evaluation.publication import Records
from topdown.pipeline.load import PathName
from topdown.pipeline.model import Pipeline
from topdown.release.reader import Release


@dataclass(frozen=True, eq=False)
class Sides:
    """Two tables of the smallest areas, as rows of `geography`. `name` is that of the release or the file."""

    pipeline: Pipeline
    geography: Geography
    truth: Counts
    published: Counts
    name: str
    release: Release | None = None

    @staticmethod
    def of_release(pipeline: Pipeline, release: Release) -> "Sides":
        _check_attributes(pipeline, release)
        geography = read_geography(pipeline)
        _check_areas(geography, release)
        published = reordered(Counts.join(list(release.smallest_counts())), release.geography, geography)
        name = release.folder.resolve().name
        return Sides(pipeline, geography, read_truth(pipeline, geography), published, name, release)

    @staticmethod
    def of_file(pipeline: Pipeline, source: PathName | pd.DataFrame, count: str | None) -> "Sides":
        """From a table that is laid out as the input is, but for the column of counts named `count`."""
        assert pipeline.input is not None
        geography, path = (
            read_geography(pipeline),
            source if isinstance(source, pd.DataFrame) else Path(source),
        )
        truth = read_truth(pipeline, geography)
        layout = {"count": count, "wide": None, "ignore": ("*",)} if count else {}
        changes = {"path": path, "total": None, **layout}
        theirs = pipeline.model_copy(
            update={"input": pipeline.input.model_copy(update=changes), "sums": None}
        )
        try:
            published = read_truth(theirs, geography)
        except UserError as error:
            raise UserError(f"the protected table, read with the input's settings: {error}") from None
        return Sides(
            pipeline, geography, truth, published, path.name if isinstance(path, Path) else "DataFrame"
        )

    @cached_property
    def records(self) -> Records:
        return Records.of(self.pipeline.cells, self.geography, self.truth, self.published)

    @property
    def seeded(self) -> bool:
        return self.release is not None and not self.release.private

    def other_input(self) -> list[str]:
        """A warning, if any. Invariants are exact, so an error in one shows that the input is another."""
        for level, invariants in self.release.design.budget.invariants.items() if self.release else ():
            for name, margin in invariants.items() if level in self.pipeline.levels else ():
                if self.records.smallest.within(self.geography, level).by(margin).absolute.any():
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
