"""How published tables do on a pipeline's targets."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from topdown.common.arrays import Counts, Floats, Ints
from topdown.common.errors import UserError, unknown
from topdown.geography.tree import Geography
from topdown.lab.evaluation.comparison import ProtectedTables, Records
from topdown.lab.evaluation.metrics import ERROR, Key, Score, Scores
from topdown.lab.reports import words
from topdown.pipeline.model import Pipeline
from topdown.pipeline.tables import Target

REACHED = "The share of areas that are within the tolerance, or the mean error."
"""What the value of a target's score is."""


@dataclass(frozen=True, eq=False)
class TargetResult:
    """`value` is as `REACHED` says, in one run or as a mean over several. It is NaN if no area is covered."""

    target: Target
    value: float

    @property
    def met(self) -> bool | None:
        """A target that covers no area is neither met nor missed."""
        if math.isnan(self.value):
            return None
        if self.target.within is None:
            return self.value <= float(self.target.limit)
        share = float(self.target.share or 1)
        return self.value >= share or math.isclose(self.value, share, rel_tol=1e-12)

    def __str__(self) -> str:
        """A share is rounded down, so that a near miss does not look met."""
        if self.target.within is None or math.isnan(self.value):
            return words.number(self.value)
        return words.percent(math.floor(round(1000 * self.value, 6)) / 1000)


@dataclass(frozen=True, eq=False)
class TargetScore(TargetResult):
    """That of one run. `errors` has a value for each area that is covered, in the unit of `target.limit`.

    It is the area's L1 error for an `error` target, and that of its worst entry for a `within` target.
    """

    errors: Floats


def score_targets(
    pipeline: Pipeline, geography: Geography, truth: Counts, published: Counts
) -> list[TargetScore]:
    """A score for each target, from the smallest areas' tables. It serves a schema of any width."""
    records = Records.of(pipeline.cells, geography, truth, published)
    return [score_target(target, pipeline, records) for target in pipeline.targets]


def score_target(target: Target, pipeline: Pipeline, publication: ProtectedTables) -> TargetScore:
    table = publication.table(target.geography, *target.subject(pipeline.queries, pipeline.tables))
    areas = named_areas(target, publication.geography)
    relative = target.within is not None and target.within.percent
    # Nothing is a percentage of nobody, so such a target leaves out empty areas.
    areas = areas[table.sizes[areas] >= max(target.min_total or 0, int(relative))]
    errors = (table.absolute if target.within is None else table.worst)[areas].astype(float)
    if relative:
        errors = 100 * errors / table.sizes[areas]
    outcomes = errors if target.within is None else errors <= float(target.limit)
    return TargetScore(target, float(outcomes.mean()) if len(areas) else math.nan, errors)


def target_rows(pipeline: Pipeline, publication: ProtectedTables) -> Iterator[Score]:
    """The targets as rows of metrics. One that covers no area has none."""
    for position, target in enumerate(pipeline.targets):
        score = score_target(target, pipeline, publication)
        if len(score.errors):
            yield Score(*target_key(position, target), len(score.errors), score.value)


def target_results(pipeline: Pipeline, scores: Scores) -> list[tuple[str, TargetResult]]:
    """Each target in a reader's words, with the value that `target_rows` gave it."""
    return [
        (words.target(pipeline, target), TargetResult(target, scores.at(target_key(position, target))))
        for position, target in enumerate(pipeline.targets)
    ]


def target_key(position: int, target: Target) -> Key:
    """Where a pipeline's target in this position stands among the metrics."""
    return target.geography, target.name, "target", f"{position + 1}: {target}", target_metric(target)


def target_metric(target: Target) -> str:
    return ERROR if target.within is None else "share_within"


def named_areas(target: Target, geography: Geography) -> Ints:
    """The positions of the target's `areas`, or of all, among those of `geography.areas_of`."""
    ids = geography.areas_of(target.geography)[0]
    if target.areas is None:
        return np.arange(len(ids))
    known: Sequence[str] = ids.to_pylist()
    positions = pd.Index(known).get_indexer(pd.Index(target.areas))
    if (positions < 0).any():
        raise UserError(f"targets: {unknown(target.geography, target.areas[positions.argmin()], known)}")
    return np.unique(positions)
