"""How the cells of an earlier release count towards the sets of a tie or a borrowed bound."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from topdown.common.arrays import Bools, Counts, Ints
from topdown.common.errors import UserError
from topdown.common.margins import Axis, Margin
from topdown.common.schema import Schema, parents
from topdown.geography.batches import Batch
from topdown.geography.tree import Geography
from topdown.pipeline.constraints import PAST_CAP
from topdown.pipeline.households import within_the_cap
from topdown.pipeline.model import Pipeline
from topdown.pipeline.rules import Borrowed, Rules
from topdown.reading.fields import Where
from topdown.release.reader import Release


@dataclass(frozen=True, eq=False)
class Link:
    borrowed: Borrowed
    schema: Schema
    """The earlier release's, with those of our recodes that the link names and it lacks."""
    margin: Margin
    """Of its cells, with entries in the order of ours."""
    where: Where
    """Its cells that count."""
    cap: int | None
    """Ours, unless the link counts persons on both sides of it."""
    size: str | None
    """Its count of all members, if the link needs that to tell how many of some members we keep."""
    top_coded: set[str]

    @staticmethod
    def of(borrowed: Borrowed, ours: Pipeline, theirs: Pipeline) -> "Link":
        """Raises a `UserError` if the names or the values of the two pipelines do not match."""
        names = dict.fromkeys([*borrowed.by, *borrowed.where])
        declared = theirs.attributes.keys() | theirs.recodes.keys()
        carried = [_carried(name, ours, theirs) for name in names if name in ours.recodes.keys() - declared]
        schema = Schema(theirs.cells.attributes, (*theirs.cells.recodes, *carried))
        schema.chosen(borrowed.where)
        axes = [_reordered(axis, ours.cells.axis(axis.name)) for axis in schema.margin(borrowed.by).axes]
        for axis in axes:
            _check_same_groups(axis, ours, theirs)
        where = within_the_cap(theirs, [name for name in names if name in declared], {}) | borrowed.where
        joined = ours.joined
        cap = joined.max_persons if joined and (PAST_CAP in borrowed.among or not joined.everybody) else None
        sizes = (
            tie.persons for tie in ours.ties if tie.release == borrowed.release and not tie.of_some_members
        )
        of_some = cap and borrowed.at_least and borrowed.among.keys() - {PAST_CAP}
        size = next(filter(None, sizes), None) if of_some else None
        if borrowed.persons:
            _check_persons(borrowed, cap, theirs)
        top_coded = {name for name, each in (theirs.attributes | theirs.recodes).items() if each.top_code}
        return Link(borrowed, schema, Margin(tuple(axes), schema.shape), where, cap, size, top_coded)

    def take(self, counts: Counts) -> Counts:
        """What a table of the earlier release gives to each set. The result is not summed."""
        borrowed, kept = self.borrowed, self.schema.matches(self.where, counts.cells)
        areas, cells, records = (field[kept] for field in counts)
        entries = self.margin.entries(cells)
        if borrowed.persons is None:
            return Counts(areas, entries, records)
        each, or_more = self._persons(borrowed.persons, cells)
        parts = []
        if borrowed.head is not None:
            if not each.all():
                raise UserError(
                    f"some of its records have a {borrowed.persons} of 0, so they can have no head. Leave "
                    "them out with the tie's where"
                )
            parts.append(Counts(areas, 2 * entries, records))
            entries, each = 2 * entries + 1, each - 1
        if borrowed.at_least:
            parts.append(Counts(areas, entries + borrowed.size // 2, records * or_more))
        return Counts.join([*parts, Counts(areas, entries, records * each)])

    def _persons(self, name: str, cells: Ints) -> tuple[Ints, Bools]:
        """How many of our records a household of each cell stands for, and whether it may stand for more."""
        counts, or_more = self._counts(name, cells)
        if self.cap is None:
            return counts, or_more
        if self.borrowed.among.get(PAST_CAP) == (1,):
            return (counts - self.cap).clip(0), or_more
        if self.size:  # Any of them may be among those past the cap.
            sizes, larger = self._counts(self.size, cells)
            left_out = np.where(larger, counts, (sizes - self.cap).clip(0))
            return (counts - left_out).clip(0), or_more | larger | (left_out > 0)
        return counts.clip(max=self.cap), or_more & (counts < self.cap)

    def _counts(self, name: str, cells: Ints) -> tuple[Ints, Bools]:
        axis = self.schema.axis(name)
        counts = np.array(axis.values, np.int64)[self.schema.positions(axis, cells)]
        return counts, (counts == axis.values[-1]) & (name in self.top_coded)


def _reordered(their: Axis, our: Axis) -> Axis:
    their.positions(our.values)
    codes = np.array(our.positions(their.values))[list(their.codes)]
    return Axis(our.name, our.values, their.attribute, tuple(codes.tolist()))


def _carried(name: str, ours: Pipeline, theirs: Pipeline) -> Axis:
    """Our recode, made from their attribute or recode of the name that ours is made from."""
    recode, our = ours.recodes[name], ours.cells.axis(name)
    is_ours_alone = recode.of in ours.recodes.keys() - theirs.recodes.keys() - theirs.attributes.keys()
    base = _carried(recode.of, ours, theirs) if is_ours_alone else theirs.cells.axis(recode.of)
    attribute = theirs.attributes.get(recode.of)
    if attribute and not recode.groups:
        return recode.axis(name, base, attribute)
    of = ours.cells.axis(recode.of)
    groups = parents(of, our)[of.positions(base.values)]
    if attribute and attribute.top_code:
        top = len(attribute.numbers) - 1
        above = np.flatnonzero((ours.attributes | ours.recodes)[recode.of].numbers > attribute.numbers[top])
        if (parents(of, our)[above] != groups[top]).any():
            raise UserError(f"its {recode.of} is top-coded at {base.values[top]}, and {name} divides that")
    for group in sorted(set(our.codes) - set(groups.tolist())):
        raise UserError(f"no value of its {recode.of} falls in the group {our.values[group]!r} of {name}")
    return Axis(name, our.values, base.attribute, tuple(groups[list(base.codes)].tolist()))


def _check_same_groups(their: Axis, ours: Pipeline, theirs: Pipeline) -> None:
    """Two recodes of one attribute may share their name and their groups' names, and yet differ."""
    our_recode, their_recode = ours.recodes.get(their.name), theirs.recodes.get(their.name)
    if not (our_recode and their_recode and our_recode.of == their_recode.of):
        return
    our = ours.cells.axis(their.name)
    our_base, their_base = ours.cells.axis(our_recode.of), theirs.cells.axis(our_recode.of)
    groups = dict(zip(map(str, our_base.values), parents(our_base, our), strict=True))
    for value, group in zip(their_base.values, parents(their_base, their), strict=True):
        if groups.get(str(value), group) != group:
            raise UserError(
                f"it has the {our_recode.of} {value} in the group {our.values[group]!r} of {our.name}, and "
                f"this pipeline has it in {our.values[groups[str(value)]]!r}. Give ours another name"
            )


def _check_persons(borrowed: Borrowed, cap: int | None, theirs: Pipeline) -> None:
    name = str(borrowed.persons)
    values, declared = theirs.cells.axis(name).values, theirs.attributes.get(name) or theirs.recodes[name]
    if not all(isinstance(value, int) and value >= 0 for value in values):
        raise UserError(f"persons: the values of its {name} must all be whole numbers, and none negative")
    if declared.top_code and not (borrowed.at_least or (cap and cap <= int(values[-1]))):
        raise UserError(
            f"persons: its {name} is top-coded at {values[-1]}, so it does not say how many persons the "
            f"largest households have. Give the tie at_least: true, or set "
            f"input.households.max_persons to {values[-1]} or less"
        )


def borrow(rules: Rules, geography: Geography, sources: Sequence[Release]) -> Iterator[Counts]:
    """The borrowed counts as one table `(smallest areas, entries)`. `sources` match `rules.borrowed`."""
    offset = 0
    for borrowed, source in zip(rules.borrowed, sources, strict=True):
        try:
            link = Link.of(borrowed, rules.pipeline, source.pipeline)
            rows = our_rows(geography, source.geography)
            for counts in source.smallest_counts():
                taken = link.take(counts)
                yield Counts(rows[taken.areas], taken.cells + offset, taken.counts)
        except UserError as error:
            raise UserError(f"{borrowed.name} does not fit the release {source.folder}: {error}") from None
        offset += borrowed.size


def our_rows(ours: Geography, theirs: Geography) -> Ints:
    """Our row for each of their smallest areas."""
    our, their = ours.levels[-1].ids, theirs.levels[-1].ids.cast(ours.levels[-1].ids.type)
    rows = pc.index_in(their, our)
    if rows.null_count or len(our) != len(their):
        only = (
            their.filter(rows.is_null()) if rows.null_count else our.filter(pc.index_in(our, their).is_null())
        )
        raise UserError(f"both must list the same smallest areas, but {only[0]} is in only one")
    return np.array(rows, np.int64)


def borrowed_answers(
    rules: Rules, geography: Geography, sources: Sequence[Release]
) -> Callable[[Batch], Ints]:
    """What `borrow` gives, held in memory, as `(areas, entries)` for any batch of smallest areas."""
    counts = Counts.join(list(borrow(rules, geography, sources))).summed()
    size = sum(each.size for each in rules.borrowed)
    return lambda batch: counts.between(batch.start, batch.stop).dense(len(batch), size)
