"""What a product of persons needs of an earlier one of households, so that any draw can be tied to.

The households measure each tied count of members, meet an exact population, and hold no household that the
persons' cells could not fill. Then each household can be given members, and so can each area.
"""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import compress, product
from pathlib import Path

import numpy as np

from topdown.common.arrays import Bools
from topdown.common.errors import UserError
from topdown.pipeline.constraints import MemberCount, Tie
from topdown.pipeline.default_queries import with_default_queries
from topdown.pipeline.households import (
    attribute_columns,
    head_columns,
    members_counted,
    with_joined,
    with_zeros,
)
from topdown.pipeline.model import Pipeline
from topdown.pipeline.rules import Core
from topdown.postprocess.deal.zeros import Zero, Zeros
from topdown.reading.fields import Where, boxes
from topdown.reading.sources import Choice

_MEMBERS_SHARE = Fraction(1, 8)
"""Of the households' budget for counts, for each tied count. It is about that of one more table."""
_MOST_MEMBERS_SHARE = Fraction(1, 3)


def with_needs(pipelines: Mapping[Path, Pipeline]) -> dict[Path, Pipeline]:
    """The products, by their releases' folders, with what each needs of the earlier ones written in."""
    done = dict(pipelines)
    for folder, later in pipelines.items():
        for source in dict.fromkeys(tie.release for tie in later.ties if tie.release in done):
            earlier = done[source]
            ties = [_completed(tie, later, earlier) if tie.release == source else tie for tie in later.ties]
            later = done[folder] = with_default_queries(later.replacing(ties=tuple(ties)))
            own = [tie for tie in ties if tie.release == source and tie.persons]
            if derived := [tie for tie in own if members_counted(earlier, str(tie.persons)) is not None]:
                done[source] = _asked(earlier, later, derived)
    return done


def _completed(tie: Tie, later: Pipeline, earlier: Pipeline) -> Tie:
    """The tie with the cells that its count speaks of, and with "at least" for a top code."""
    declared = earlier.variables.get(tie.persons or "")
    if not (tie.persons and declared):
        return tie
    among, chosen = tie.among, later.input.where if later.input else {}
    for column, choice in ({} if among else members_counted(earlier, tie.persons) or {}).items():
        if chosen.get(column) != choice:  # Otherwise all the later records meet it.
            among = among | _cells_chosen(later, tie.persons, column, choice)
    cap = later.joined and later.joined.max_persons
    within_cap = not among and declared.top_code and cap and cap <= declared.numbers[-1]
    uncertain = (declared.top_code and not within_cap) or (among and later.privacy.protect == "household")
    return tie.replacing(among=among, at_least=tie.at_least or bool(uncertain))


def _cells_chosen(later: Pipeline, count: str, column: str, choice: Choice) -> Where:
    """The values of an attribute that the choice takes in, if it divides none of them."""
    for name in (name for name, own in attribute_columns(later).items() if own == column):
        attribute = later.attributes[name]
        chosen = np.isin(list(map(str, attribute.values)), choice.texts)
        if choice.ends:
            low, after = choice.ends[0], choice.ends[1] + 1
            ends, least = np.array([low, after]), attribute.numbers
            chosen[: len(least)] = (low <= least) & (least < after)
            divided = [end for end in ends[attribute.positions(ends) >= 0] if end not in least]
            # A range such as 65 to 120 is meant to take in all of the last band.
            if any(end == low or end < least[-1] or not chosen[len(least) - 1] for end in divided):
                continue
        if values := tuple(compress(attribute.values, chosen != choice.negated)):
            return {name: values}
    raise UserError(
        f"ties: {count} counts members by {column}, but no attribute of the persons sets them apart. "
        "Add one, or say which cells they are with the tie's among"
    )


def _asked(earlier: Pipeline, later: Pipeline, ties: Sequence[Tie]) -> Pipeline:
    whole = [tie for tie in ties if not tie.where]
    of_all = next((tie for tie in whole if not tie.among), None)
    counts, left = dict(earlier.member_counts), earlier.share_of_counts
    share = left * min(_MEMBERS_SHARE, _MOST_MEMBERS_SHARE / len(ties))
    hides_household = later.privacy.protect == "household"
    exact = next((level for level in reversed(later.levels) if later.invariants.get(level)), None)
    if exact and whole and not of_all:
        raise UserError(
            f"ties: the households' {whole[0].persons} could pass an exact number of persons. Tie all "
            "members too, as with persons: size, or drop the invariants"
        )
    for tie in whole:
        level = exact if tie is of_all else None
        counts[str(tie.persons)] = MemberCount(
            # A whole household moves the count nearly as far as it moves the tables' own sum.
            share=Fraction(0) if hides_household or level == earlier.levels[-1] else share,
            exact=level,
            cap=later.joined.max_persons if later.joined and hides_household else None,
            by=tuple(name for name in tie.by if name != tie.persons and name in earlier.variables),
            head=tuple(sorted(head_columns(later))),
        )
    impossible = _impossible(earlier, later, of_all, [tie for tie in whole if tie.among]) if of_all else ()
    return with_default_queries(with_joined(with_zeros(earlier, impossible).replacing(member_counts=counts)))


def _impossible(earlier: Pipeline, later: Pipeline, of_all: Tie, of_some: Sequence[Tie]) -> Iterator[Where]:
    """The households that no persons could fill, such as those with more children than members."""
    schema, theirs = later.cells, earlier.cells
    by = [name for name in of_all.by if name in earlier.variables]
    core = Core.holding(schema, [schema.margin(by)], [of_all.head or {}, *(tie.among for tie in of_some)])
    empty = [each.where for each in later.constraints if each.is_structural_zero]
    allowed = Zeros(tuple(Zero("a zero", schema.chosen(where)) for where in empty), core.classes).allowed
    is_head = core.select(of_all.head or {})
    groups = core.restrict(schema.margin(by)).index
    kinds = np.array([core.select(tie.among) for tie in of_some], int).reshape(len(of_some), len(groups)).T
    size, *counts = (theirs.axis(str(tie.persons)) for tie in (of_all, *of_some))
    for axis in size, *counts:
        if not all(isinstance(value, int) and value >= 0 for value in axis.values):
            raise UserError(f"ties: the values of {axis.name} must all be whole numbers, and none negative")
    for name in by:
        if set(schema.axis(name).values) != set(theirs.axis(name).values):
            raise UserError(f"ties: {name} must have the same values in both products")
    top_coded = {name for name, each in earlier.attributes.items() if each.top_code}
    tops = [max(map(int, axis.values)) + (axis.name not in top_coded) for axis in counts]
    axes = [*(schema.axis(name) for name in by), *([size] * (size.name not in by)), *counts]
    largest, bad = max(map(int, size.values)), np.zeros([len(axis.values) for axis in axes], bool)
    for group, keys in enumerate(np.ndindex(bad.shape[: len(by)])):
        own = allowed & (groups == group)
        first, others = (kinds[own & is_head], kinds[own & ~is_head]) if of_all.head else (kinds[own],) * 2
        possible = _possible_counts(first, others, tops, largest + sum(tops))
        for rest in np.ndindex(bad.shape[len(by) :]):
            values = {axis.name: axis.values[k] for axis, k in zip(axes, keys + rest, strict=True)}
            members, wanted = int(values[size.name]), tuple(int(values[axis.name]) for axis in counts)
            bad[keys + rest] = wanted not in possible[members]
            if size.name in top_coded and members == largest:
                fitting = [wanted in each for each in possible[members:]]
                if any(fitting) and not all(fitting):
                    found = " and ".join(f"{axis.name} {values[axis.name]}" for axis in counts)
                    raise UserError(
                        f"ties: a household with {found} cannot have every {size.name} from {largest} up, so "
                        f"the ties cannot be guaranteed together. Raise the top code of {size.name}, or "
                        "tie fewer counts"
                    )
    return boxes(bad, axes)


def _possible_counts(
    first: Bools, others: Bools, tops: Sequence[int], most: int
) -> list[set[tuple[int, ...]]]:
    """For each number of members up to `most`, the derived counts that they can have, cut at `tops`.

    A row of `first` says which counts the head may add to, and one of `others` does so for the rest.
    """
    possible = [set(), set(map(tuple, first.tolist()))]
    further = set(map(tuple, others.tolist()))
    while len(possible) <= most:
        sums = (np.minimum(np.add(*pair), tops) for pair in product(possible[-1], further))
        possible.append({tuple(each.tolist()) for each in sums})
    return possible
