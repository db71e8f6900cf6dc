"""One batch's turn in the upward and in the downward pass, under either method.

What passes between batches is a list of arrays, which `tasks` keeps in files and `memory` as it is: the
fields of the core's estimate, and then, where records are dealt, those of the queries' estimates.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from topdown.common.arrays import Counts, Ints
from topdown.common.schema import Bounds
from topdown.engine import dealing, steps
from topdown.engine.observing import observe
from topdown.geography.batches import Areas
from topdown.pipeline.design import Design
from topdown.pipeline.rules import Facts
from topdown.postprocess.estimate.upward import Estimate, Merged
from topdown.postprocess.pooling import Pooled

Arrays = Sequence[NDArray[Any]]


def upward(design: Design, facts: Facts, answers: Ints, children: Sequence[Arrays]) -> tuple[Arrays, Arrays]:
    """A batch's estimates summed by parent, and what `downward` needs of its own, which is nothing for
    the smallest areas. `children` are the sums of its child batches."""
    areas, own, first = facts.areas, observe(design, facts.areas, answers), len(Estimate._fields)
    kept: Arrays = ()
    if children:
        sums, kept = steps.estimate_upper(design, facts, own, [Estimate(*each[:first]) for each in children])
    else:
        sums = steps.estimate_smallest(design, facts, own)
    if not design.dealt:
        return sums, kept
    pooled = dealing.estimate(design, areas, answers, [Pooled(*each[first:]) for each in children])
    return (*sums, *dealing.passed_up(design, areas, pooled)), (*kept, *pooled) if children else ()


def downward(
    design: Design,
    areas: Areas,
    answers: Callable[[], Ints],
    kept: Arrays,
    bounds: Bounds,
    above: Counts | None,
) -> tuple[Counts, Counter[str]]:
    """A batch's tables, from those of its parent batch, and a count of unusual events."""
    first, own = len(Merged._fields), None if kept else answers()
    known = Merged(*kept[:first]) if own is None else observe(design, areas, own)
    if not design.dealt:
        return steps.split(design, areas, known, bounds, above)
    core, events = steps.split(
        design, areas, known, bounds, above and dealing.core_above(design, areas, above)
    )
    pooled = Pooled(*kept[first:]) if own is None else dealing.estimate(design, areas, own, [])
    return dealing.deal(design, areas, pooled, bounds, core, above), events
