"""The core: the table that least squares and HiGHS fit in every area.

Under the dense method it is the whole table. Where records are dealt, it is the smallest margin that tells
apart all that invariants, ties, bounds and if_any rules speak of. With a bound on `housing: [home]` and an
invariant total, say, it has two cells: those in homes, and the rest.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from topdown.common.arrays import Bools, Counts, Floats, Ints
from topdown.common.margins import Axis, Margin
from topdown.common.schema import Schema, common_classes, follows_from
from topdown.pipeline.fields import Where
from topdown.postprocess.estimate.observed import Observed
from topdown.postprocess.groups import sum_rows


@dataclass(frozen=True, eq=False)
class Core:
    """Value `v` of attribute `a` of the `whole` schema is `classes[a][v]` in the core.

    The axes in `kept` are those of the invariants, which must pass into the core as they are.
    """

    whole: Schema
    classes: tuple[Ints, ...]
    kept: tuple[Axis, ...] = ()

    @staticmethod
    def all_of(schema: Schema) -> "Core":
        return Core(schema, tuple(np.arange(size) for size in schema.shape))

    @staticmethod
    def holding(schema: Schema, margins: Sequence[Margin], sets: Sequence[Where]) -> "Core":
        """The smallest core in which these margins and these sets of cells can be counted."""
        axes = [axis for margin in margins for axis in margin.axes]
        marks = [(axis.attribute, np.array(axis.codes)) for axis in axes]
        marks += [(a, chosen.astype(int)) for where in sets for a, chosen in schema.chosen(where).items()]
        classes = (
            common_classes(size, [mark for attribute, mark in marks if attribute == a])
            for a, size in enumerate(schema.shape)
        )
        return Core(schema, tuple(classes), tuple(axes))

    @cached_property
    def is_whole(self) -> bool:
        return all(classes.max() + 1 == len(classes) for classes in self.classes)

    @cached_property
    def schema(self) -> Schema:
        """The core's own cells. It has all the attributes, most of them with a single value."""
        if self.is_whole:
            return self.whole
        numbers = [tuple(range(len(examples))) for examples in self._examples]
        return Schema(
            tuple(Axis(axis.name, numbers[a], a, numbers[a]) for a, axis in enumerate(self.whole.attributes))
        )

    @cached_property
    def margin(self) -> Margin:
        """The core as a margin of the whole schema, so that an entry is a core cell."""
        axes = (
            Axis(axis.name, axis.values, a, tuple(self.classes[a].tolist()))
            for a, axis in enumerate(self.schema.attributes)
        )
        return Margin(tuple(axis for axis in axes if len(axis.values) > 1), self.whole.shape)

    def cells(self, cells: Ints) -> Ints:
        """The core cell of each of these cells."""
        return cells if self.is_whole else self.margin.entries(cells)

    def of(self, counts: Counts) -> Counts:
        """A sorted table, summed to the core."""
        return counts if self.is_whole else counts._replace(cells=self.cells(counts.cells)).summed()

    def select(self, where: Where) -> Bools:
        """The core cells that lie wholly within `where`: `(core cells,)`."""
        selected = np.ones(self.schema.size, bool)
        for a, chosen in self.whole.chosen(where).items():
            inside = np.bincount(self.classes[a], ~chosen) == 0
            selected &= inside[self.schema.codes(self.schema.attributes[a])]
        return selected

    def restrict(self, margin: Margin) -> Margin:
        """As much of a margin as can be counted in the core, as a margin of the core's cells."""
        if self.is_whole:
            return margin
        return Margin(tuple(axis for _, axis, _ in self._shared(margin)), self.schema.shape)

    def project(self, observed: Observed) -> Observed:
        """What answers say about the core. Those that say the same are pooled by their precision."""
        if self.is_whole:
            return observed
        sums: dict[tuple[Axis, ...], list[tuple[Floats, Floats]]] = {}
        start = 0
        for q, margin in enumerate(observed.margins):
            part, own = observed.values[:, start : start + margin.size], self.restrict(margin)
            # Entries of the core may sum different numbers of answers. Their mean number sets the weight.
            weight = observed.weights[:, q, None] * (own.size / margin.size)
            summed = sum_rows(part.T, self._targets(margin), own.size).T
            sums.setdefault(own.axes, []).append((weight, summed))
            start += margin.size
        nothing = np.zeros((len(observed.values), 0))
        weights = [sum(weight for weight, _ in parts) for parts in sums.values()]
        totals = [sum(weight * summed for weight, summed in parts) for parts in sums.values()]
        return Observed(
            tuple(Margin(axes, self.schema.shape) for axes in sums),
            np.hstack([nothing, *map(np.divide, totals, weights)]),
            np.hstack([nothing, *weights]),
        )

    @cached_property
    def _examples(self) -> list[Ints]:
        """For each attribute, one value of each class."""
        return [np.unique(classes, return_index=True)[1] for classes in self.classes]

    def _shared(self, margin: Margin) -> Iterator[tuple[int, Axis, Ints]]:
        """For each axis of the margin that is of use in the core: its number, the axis that it becomes
        there, and the position on that of each of its own positions."""
        for number, axis in enumerate(margin.axes):
            a, codes = axis.attribute, np.array(axis.codes)
            if axis in self.kept:
                kept = Axis(axis.name, axis.values, a, tuple(codes[self._examples[a]].tolist()))
                yield number, kept, np.arange(len(axis.values))
            elif self.classes[a].any() and follows_from(self.classes[a], codes):
                examples = np.unique(codes, return_index=True)[1]
                yield number, self.schema.attributes[a], self.classes[a][examples]

    def _targets(self, margin: Margin) -> Ints:
        """The entry of `restrict(margin)` that each entry of the margin counts towards."""
        targets = np.zeros(margin.shape, np.int64)
        for number, axis, positions in self._shared(margin):
            line = positions.reshape([-1 if k == number else 1 for k in range(len(margin.shape))])
            targets = targets * len(axis.values) + line
        return targets.ravel()
