"""Fitting the sums, after the counts. A run and a simulation take the same steps, batch by batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from topdown.common import limits
from topdown.common.arrays import Counts, Ints
from topdown.common.errors import UserError
from topdown.geography.batches import Areas
from topdown.geography.tree import Geography
from topdown.pipeline.design import Design
from topdown.pipeline.determined import Determined
from topdown.pipeline.statistics import Sum, sums_at
from topdown.postprocess.sums import SumEstimate, fit_sums

_ARRAYS = 8  # About so many arrays of a family's size are held while it is fitted.


class Store(Protocol):
    """Where one batch leaves arrays for another."""

    def save(self, name: str, arrays: Sequence[NDArray[Any]]) -> None: ...
    def load(self, name: str) -> Sequence[NDArray[Any]]: ...


def refuse_unfit_sums(design: Design, geography: Geography, known: Determined | None = None) -> None:
    """Raise a `UserError` for a sum that would rest on invented counts, or that would not fit in memory.

    `known` also says what the sources of ties left undetermined.
    """
    pipeline = design.pipeline
    for name, each in (pipeline.sums or {}).items():
        depth = each.depth(pipeline.levels)
        known = known or Determined.of(design, geography)
        support = known.support(each.by, each.where, pipeline.levels[depth])
        if not support.complete:
            raise UserError(
                f"sums.{name}: a sum is fitted to the number of its records. {support.reason}. "
                f"{support.remedy}"
            )
        most = limits.FAMILY // (_ARRAYS * pipeline.cells.margin(each.by).size)
        for level in geography.levels[1 : depth + 1]:
            if (children := np.bincount(level.parents).max()) > most:
                raise UserError(
                    f"sums.{name}: one parent has {children:,} areas of {level.name}; with this margin the "
                    f"limit is {most:,}. Add a level in between, or sum by fewer attributes"
                )


@dataclass(frozen=True, eq=False)
class SumFit:
    """`upward` takes each batch after its children, and then `downward` each after its parent."""

    design: Design
    store: Store

    def upward(self, areas: Areas, smallest: Counts | None, noisy: Sequence[Ints]) -> None:
        """`smallest` is the batch's published table if it has no children, and `noisy` its measured sums."""
        pipeline, batch = self.design.pipeline, areas.batch
        queries = self.design.budget.sums[batch.depth]
        measured = {query.name: (query, answers) for query, answers in zip(queries, noisy, strict=True)}
        for number, (name, each) in enumerate((pipeline.sums or {}).items()):
            counts = self._counts(number, each, areas, smallest)
            self.store.save(f"sum{number}-counts-{batch.key}", counts.into(areas.parents))
            if batch.depth > each.depth(pipeline.levels):
                continue
            records, estimates = counts.dense(len(areas), pipeline.cells.margin(each.by).size), []
            if batch.depth < each.depth(pipeline.levels):
                parts = [self.store.load(f"sum{number}-families-{key}") for key in batch.child_keys]
                estimates.append(SumEstimate(*map(np.concatenate, zip(*parts, strict=True))))
            if name in measured:
                query, answers = measured[name]
                assert query.amount
                # Each record was measured less the centre, which the published count puts back.
                uncentred = answers + float(query.amount.centre) * records
                estimates.append(SumEstimate.measured(uncentred, query.noise.variance))
            estimate = estimates[0].merged(estimates[1]) if len(estimates) == 2 else estimates[0]
            self.store.save(f"sum{number}-estimates-{batch.key}", [records, *estimate])
            self.store.save(f"sum{number}-families-{batch.key}", estimate.by_family(areas.families))

    def downward(self, areas: Areas) -> dict[str, Counts]:
        """The sums of the batch's level, for the entries of `areas.official` that have records."""
        pipeline, batch, sums = self.design.pipeline, areas.batch, {}
        for name, each in sums_at(pipeline, batch.depth).items():
            number = list(pipeline.sums or ()).index(name)
            records, *estimate = self.store.load(f"sum{number}-estimates-{batch.key}")
            parents = None
            if batch.depth:
                above = self.store.load(f"sum{number}-fitted-{batch.parent_key}")[0]
                parents = above[areas.parents[0] : areas.parents[-1] + 1]
            low, high = (records * end for end in each.ends)
            fitted = fit_sums(SumEstimate(*estimate), low, high, areas.families, parents)
            if batch.depth < each.depth(pipeline.levels):
                self.store.save(f"sum{number}-fitted-{batch.key}", [fitted])
            sums[name] = _official(areas, records, fitted)
        return sums

    def _counts(self, number: int, declared: Sum, areas: Areas, smallest: Counts | None) -> Counts:
        """The published records by entry. They come from below, as pieces have no published tables."""
        if smallest is not None:
            return declared.entries(self.design.pipeline.cells, smallest)
        parts = [Counts(*self.store.load(f"sum{number}-counts-{key}")) for key in areas.batch.child_keys]
        return Counts.join(parts)


def sum_distance(first: Mapping[str, Counts], second: Mapping[str, Counts]) -> int:
    """The sum of |first - second| over sums, areas and entries, in units."""
    differences = (
        Counts.join([own, second[name]._replace(counts=-second[name].counts)]) for name, own in first.items()
    )
    return sum(int(np.abs(each.summed().counts).sum()) for each in differences)


def _official(areas: Areas, records: Ints, fitted: Ints) -> Counts:
    starts = np.searchsorted(areas.official[1], np.arange(len(areas.official[0])))
    rows, entries = np.nonzero(np.add.reduceat(records, starts))
    return Counts(rows, entries, np.add.reduceat(fitted, starts)[rows, entries])
