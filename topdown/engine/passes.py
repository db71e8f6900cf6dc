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
from topdown.engine import steps
from topdown.geography.batches import Areas
from topdown.pipeline.design import Design
from topdown.pipeline.rules import Facts

Arrays = Sequence[NDArray[Any]]


def upward(design: Design, facts: Facts, answers: Ints, children: Sequence[Arrays]) -> tuple[Arrays, Arrays]:
    sums, known = steps.estimate(design, facts, answers, [steps.Summed.from_arrays(c) for c in children])
    return sums.arrays(), known.arrays() if known else ()


def downward(
    design: Design,
    areas: Areas,
    answers: Callable[[], Ints],
    kept: Arrays,
    bounds: Bounds,
    above: Counts | None,
) -> tuple[Counts, Counter[str]]:
    known = steps.Known.from_arrays(kept) if kept else steps.measured(design, areas, answers())
    return steps.split(design, areas, known, bounds, above)
