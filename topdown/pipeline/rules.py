"""The pipeline's constraints, ties and invariants as sets of cells, and their values in given areas."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from topdown.common import limits
from topdown.common.arrays import Bools, Counts, Floats, Ints
from topdown.common.errors import UserError
from topdown.common.margins import Axis, Margin
from topdown.common.schema import Bounds, Rule, Schema, common_classes, follows_from
from topdown.geography.batches import Areas
from topdown.pipeline.constraints import Bound, Constraint, Tie
from topdown.pipeline.model import Pipeline
from topdown.postprocess.deal.zeros import Zero, Zeros
from topdown.postprocess.estimate.observed import Observed
from topdown.postprocess.groups import sum_rows
from topdown.privacy.proposal import Budget
from topdown.reading.fields import Where

Answers = TypeVar("Answers", Ints, Floats)


@dataclass(frozen=True, eq=False)
class Core:
    """The table that least squares and HiGHS fit in every area.

    Under the dense method it is the whole table. Where records are dealt, it is the smallest margin that
    tells apart all that invariants, ties, bounds and if_any rules speak of. With a bound on `housing: [home]`
    and an invariant total, say, it has two cells: those in homes, and the rest.

    Value `v` of attribute `a` of the `whole` schema is `classes[a][v]` in the core. The axes in `kept` are
    those of the invariants, which must pass into the core as they are.
    """

    whole: Schema
    classes: tuple[Ints, ...]
    kept: tuple[Axis, ...] = ()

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
        return margin if self.is_whole else self._shared(margin)[0]

    def project(self, observed: Observed) -> Observed:
        """What answers say about the core. Those that say the same are pooled by their precision."""
        if self.is_whole:
            return observed
        weights: dict[tuple[Axis, ...], Any] = defaultdict(float)
        totals = weights.copy()
        parts = split_columns(observed.values, [margin.size for margin in observed.margins])
        for q, (margin, part) in enumerate(zip(observed.margins, parts, strict=True)):
            own, of_entries = self._shared(margin)
            # Entries of the core may sum different numbers of answers. Their mean number sets the weight.
            weight = observed.weights[:, q, None] * (own.size / margin.size)
            weights[own.axes] += weight
            totals[own.axes] += weight * sum_rows(part.T, of_entries.index, own.size).T
        nothing = np.zeros((len(observed.values), 0))
        return Observed(
            tuple(Margin(axes, self.schema.shape) for axes in totals),
            np.hstack([nothing, *(totals[axes] / weights[axes] for axes in totals)]),
            np.hstack([nothing, *weights.values()]),
        )

    @property
    def example_cells(self) -> Ints:
        """`(core cells,)`: one cell of the whole table in each."""
        return np.ravel(np.ravel_multi_index(np.ix_(*self._examples), self.whole.shape))

    @cached_property
    def _examples(self) -> list[Ints]:
        """For each attribute, one value of each class."""
        return [np.unique(classes, return_index=True)[1] for classes in self.classes]

    def _shared(self, margin: Margin) -> tuple[Margin, Margin]:
        """What it has in common with the core: as a margin of the core's cells, and of its own entries."""
        of_cells, of_entries = [], []
        for number, axis in enumerate(margin.axes):
            a, codes = axis.attribute, np.array(axis.codes)
            if axis in self.kept:
                of_cells.append(replace(axis, codes=tuple(codes[self._examples[a]].tolist())))
                positions = np.arange(len(axis.values))
            elif self.classes[a].any() and follows_from(self.classes[a], codes):
                of_cells.append(self.schema.attributes[a])
                positions = self.classes[a][np.unique(codes, return_index=True)[1]]
            else:
                continue
            of_entries.append(replace(of_cells[-1], attribute=number, codes=tuple(positions.tolist())))
        return Margin(tuple(of_cells), self.schema.shape), Margin(tuple(of_entries), margin.shape)


@dataclass(frozen=True, eq=False)
class Facts:
    """What is known exactly of a batch: its areas, and the answers `(areas, entries)` of its level's
    invariants and of the borrowed counts."""

    areas: Areas
    invariants: Ints
    borrowed: Ints


class Borrowed(Tie):
    """Counts that each smallest area takes from an earlier release, for a tie or for one side of a bound."""

    name: str
    size: int
    """With `at_least`, the counts are followed by as many more: the records that may stand for more."""

    @property
    def weighed_by(self) -> list[str]:
        """The earlier release's attributes that say whether a record counts, and how many times."""
        return [*self.where, *([self.persons] if self.persons else [])]


@dataclass(frozen=True, eq=False)
class Rules:
    """Sets of cells are given in the core, which is the whole table unless records are `dealt`."""

    pipeline: Pipeline
    budget: Budget
    dealt: bool

    @cached_property
    def invariants(self) -> tuple[dict[str, Margin], ...]:
        """For each level, the invariants declared there. The local model's totals imply all others."""
        return tuple(dict(self.budget.invariants.get(level, {})) for level in self.pipeline.levels)

    def invariants_from(self, depth: int) -> list[Margin]:
        """Those that hold in a level's areas: its own, and those of the levels below."""
        return [margin for level in self.invariants[depth:] for margin in level.values()]

    @cached_property
    def core(self) -> Core:
        return self._core([tie for tie in self.pipeline.ties if not self._is_mended(tie)])

    @cached_property
    def mending_core(self) -> Core:
        """The core, and what the weighted sums that are rules tell apart too. To fit a parent by those would
        bind its children to a guess."""
        exact = [name for name, each in self.pipeline.member_counts.items() if each.exact]
        return self._core(self.pipeline.ties, exact)

    def _core(self, ties: Sequence[Tie], attributes: Sequence[str] = ()) -> Core:
        pipeline, schema = self.pipeline, self.pipeline.cells
        if not self.dealt:
            return Core(schema, tuple(map(np.arange, schema.shape)))
        margins = [schema.margin(tie.by) for tie in pipeline.ties] + [schema.margin(attributes)]
        loose = [each for each in pipeline.constraints if not each.is_structural_zero]
        sets = [where for each in loose for where in each.sets.values()]
        sets += [where for tie in ties for where in (tie.head or {}, tie.among)]
        return Core.holding(schema, self.invariants_from(0) + margins, sets)

    @cached_property
    def bounded(self) -> list[tuple[Rule, Constraint]]:
        """The constraints with a min or a max. They are numbered apart from the if_any rules, so that
        their names stay the same when only those change."""
        listed = [each for each in self.pipeline.constraints if each.if_any is None]
        return [(self._bound(k, each.where), each) for k, each in enumerate(listed, 1)]

    @cached_property
    def zeros(self) -> Zeros:
        """The structural zeros."""
        listed = {rule.name: each.where for rule, each in self.bounded if each.is_structural_zero}
        zeros = (Zero(name, self.pipeline.cells.chosen(where)) for name, where in listed.items())
        return Zeros(tuple(zeros), self.core.classes)

    @cached_property
    def mending_zeros(self) -> Zeros:
        return Zeros(self.zeros.rules, self.mending_core.classes)

    @cached_property
    def allowed(self) -> Bools:
        """`(core cells,)`: false where structural zeros leave no room for a record."""
        if self.dealt:
            return self.zeros.allowed
        allowed = np.ones(self.pipeline.cells.size, bool)
        for rule, each in self.bounded:
            if each.is_structural_zero:
                allowed[rule.sets == 0] = False
        return allowed

    @cached_property
    def ties(self) -> list[Rule]:
        ties = self.pipeline.ties
        of_all = {(tie.release, tie.persons) for tie in ties if tie.of_all_members}
        if len(of_all) > len(dict(of_all)):
            raise UserError(
                "ties: two different counts cannot each stand for all the records. Say whom one of them "
                "counts, as in among: {age: {from: 0, to: 17}}"
            )
        return [self._tie(f"tie {k}", tie) for k, tie in enumerate(ties, 1)]

    @cached_property
    def mended(self) -> list[Rule]:
        """The ties that cut across that of all members. No bounds that pass up the tree could guarantee
        them, so they are met by exchanging and changing records, after each level is fitted."""
        return [rule for rule, tie in zip(self.ties, self.pipeline.ties, strict=True) if self._is_mended(tie)]

    def _is_mended(self, tie: Tie) -> bool:
        return tie.of_some_members and any(each.of_all_members for each in self.pipeline.ties)

    @property
    def has_weighted_sums(self) -> bool:
        return bool(self.mended or self.pipeline.member_counts)

    @property
    def marks(self) -> Ints:
        """`(core cells,)`: the same for cells between which a record can move, and change no level's rule."""
        return common_classes(len(self.allowed), [rule.sets + 1 for level in self.levels for rule in level])

    def check_mendable(self) -> None:
        """Raise a `UserError` unless records can always be changed to meet each exact weighted sum."""
        pipeline = self.pipeline
        loose = any(not each.is_structural_zero for each in pipeline.constraints)
        if self.mended and (loose or any(margin.axes for margin in self.invariants_from(0))):
            raise UserError(
                f"{self.mended[0].name} cuts across the tie of all members, so beside them only structural "
                "zeros and exact totals can be guaranteed. Drop that tie, or the other rules"
            )
        for name, each in pipeline.member_counts.items():
            if not each.exact:
                continue
            axis, below = pipeline.cells.axis(name), self.invariants_from(pipeline.levels.index(each.exact))
            if any(axis in margin.axes for margin in below):
                continue  # The invariants give the count already.
            cells = self.mending_core.example_cells[self.mending_zeros.allowed]
            marks, values = self.marks[self.core.cells(cells)], pipeline.cells.positions(axis, cells)
            found = np.array(axis.values)[np.unique(values)]
            # Each household may then take any size, and there are neither too many nor too few of them.
            resizable = len(set(zip(marks, values, strict=True))) == (marks.max() + 1) * len(found)
            in_steps = found.min() <= 1 and np.ptp(found) < len(found)
            has_if_any = any(rule.if_any is not None for rule in pipeline.constraints)
            if has_if_any or not (resizable and in_steps and (below or not any(self.levels))):
                raise UserError(
                    f"the exact number of members in each {each.exact} cannot be guaranteed. The households "
                    f"need every {name} from 1 up, no if_any rule, no other rule that limits {name} and, if "
                    f"they have any rule, an exact total in each {each.exact} too"
                )

    @cached_property
    def borrowed(self) -> list[Borrowed]:
        borrowed = [
            Borrowed(name=rule.name, size=rule.size * (2 if tie.at_least else 1), **dict(tie))
            for rule, tie in zip(self.ties, self.pipeline.ties, strict=True)
        ]
        for rule, each in self.bounded:
            for side, bound in ("min", each.min), ("max", each.max):
                if bound and bound.release:
                    total = Tie(release=bound.release, by=(), where=bound.where)
                    borrowed.append(Borrowed(name=f"{side} of {rule.name}", size=1, **dict(total)))
        return borrowed

    @cached_property
    def levels(self) -> tuple[tuple[Rule, ...], ...]:
        """Each level's rules but the structural zeros: smaller sets first, then the finest margins."""
        levels = []
        for level, invariants in zip(self.pipeline.levels, self.invariants, strict=True):
            exact = [
                Rule(_invariant(level, name), self.core.restrict(each).index, each.size, True, each.entries)
                for name, each in invariants.items()
            ]
            loose = []
            if level == self.pipeline.levels[-1]:
                exact = [rule for rule in self.ties if rule.exact] + exact
                loose = [rule for rule, each in self.bounded if not each.is_structural_zero]
                loose += [rule for rule in self.ties if not (rule.exact or rule in self.mended)]
            loose.sort(key=lambda rule: np.count_nonzero(self.allowed[rule.sets >= 0]) / rule.size)
            levels.append((*loose, *sorted(exact, key=lambda rule: -rule.size)))
        return tuple(levels)

    def values(self, facts: Facts) -> list[Bounds]:
        """The bounds of each of the level's rules, in the order of `levels`."""
        depth = facts.areas.batch.depth
        level, invariants = self.pipeline.levels[depth], self.invariants[depth]
        answers = split_columns(facts.invariants, [margin.size for margin in invariants.values()])
        names = [_invariant(level, name) for name in invariants]
        values = dict(zip(names, map(_exactly, answers), strict=True))
        if not facts.areas.batch.children:
            values |= self.borrowed_bounds(facts)
            values |= {rule.name: _bounds(rule, each, facts.areas, values) for rule, each in self.bounded}
        return [values[rule.name] for rule in self.levels[depth]]

    def borrowed_bounds(self, facts: Facts) -> dict[str, Bounds]:
        """What each of `borrowed` says of a batch of smallest areas, by its name."""
        answers = split_columns(facts.borrowed, [each.size for each in self.borrowed])
        return {
            each.name: _at_least(*np.hsplit(answer, 2)) if each.at_least else _exactly(answer)
            for each, answer in zip(self.borrowed, answers, strict=True)
        }

    def input_bounds(self, areas: Areas) -> Iterator[tuple[Rule, Bounds]]:
        """The bounds that the input must meet in some smallest areas: all but the borrowed ones."""
        return ((rule, _bounds(rule, each, areas, {})) for rule, each in self.bounded)

    @property
    def emptiable(self) -> list[Bools]:
        """The sets of cells that the input's bounds can make empty."""
        return [rule.sets == 0 for rule, each in self.bounded if each.can_empty]

    def verified(self, facts: Facts) -> Iterator[tuple[Rule, Bounds]]:
        """Each rule that a batch's tables must meet, but the structural zeros, with its bounds."""
        yield from zip(self.levels[facts.areas.batch.depth], self.values(facts), strict=True)
        if not facts.areas.batch.children:
            yield from ((rule, self.borrowed_bounds(facts)[rule.name]) for rule in self.mended)

    def _bound(self, number: int, where: Where) -> Rule:
        schema, name = self.pipeline.cells, f"constraint {number} (where {show(where)})"
        locate = partial(_sets_of, schema, schema.margin([]), [where], None) if self.dealt else None
        return Rule(name, self.core.select(where) - np.int64(1), 1, False, locate)

    def _tie(self, name: str, tie: Tie) -> Rule:
        """With `head`, each entry of the margin has a set of heads. With `persons` too, a set of the other
        members follows it."""
        schema, margin = self.pipeline.cells, self.pipeline.cells.margin(tie.by)
        only_heads, by_role = (tie.head, None) if tie.persons is None else (None, tie.head)
        locate = partial(_sets_of, schema, margin, [tie.among, only_heads or {}], by_role)
        size = margin.size * (1 if by_role is None else 2)
        exact = only_heads is None and not (tie.among or tie.at_least)
        return Rule(name, locate(self.core.example_cells), size, exact, locate, fixed=not tie.at_least)


def first_broken(counts: Counts, rule: Rule, bounds: Bounds) -> int | None:
    """The position of the first area whose counts are outside the bounds."""
    sums = rule.tally(counts, len(bounds.low))
    broken = np.flatnonzero(((sums < bounds.low) | (sums > bounds.high)).any(axis=1))
    return int(broken[0]) if len(broken) else None


def split_columns(answers: Answers, sizes: Sequence[int]) -> list[Answers]:
    """Each query's part of answers that stand side by side."""
    return [answers[:, start:stop] for start, stop in pairwise(np.cumsum([0, *sizes]))]


def show(where: Where) -> str:
    parts = [
        f"{name} is {', '.join(map(str, values if len(values) < 6 else [*values[:2], '...', values[-1]]))}"
        for name, values in where.items()
    ]
    return " and ".join(parts) or "any cell"


def _invariant(level: str, query: str) -> str:
    return f"the invariant {query} of {level}"


def _exactly(counts: Ints) -> Bounds:
    return Bounds(counts.astype(np.float64), counts.astype(np.float64))


def _at_least(counts: Ints, top_coded: Ints) -> Bounds:
    return Bounds(counts.astype(np.float64), np.where(top_coded > 0, np.inf, counts))


def _sets_of(schema: Schema, margin: Margin, within: list[Where], head: Where | None, cells: Ints) -> Ints:
    """Each cell's entry, which `head` divides in two, or -1 unless the cell is `within` all those sets."""
    sets = margin.entries(cells) if head is None else 2 * margin.entries(cells) + ~schema.matches(head, cells)
    for where in filter(None, within):
        sets = np.where(schema.matches(where, cells), sets, -1)
    return sets


def _bounds(rule: Rule, constraint: Constraint, areas: Areas, borrowed: dict[str, Bounds]) -> Bounds:
    def side(name: str, bound: Bound | None, otherwise: float) -> Floats:
        if bound is None or (bound.release and not borrowed):
            return np.full((len(areas), 1), otherwise)
        if bound.release:
            return borrowed[f"{name} of {rule.name}"].low * bound.times
        return (areas.column(bound.column) if bound.column else np.ones(len(areas)))[:, None] * bound.times

    most = side("max", constraint.max, np.inf)
    return Bounds(side("min", constraint.min, 0.0), np.where(most < limits.POPULATION, most, np.inf))
