"""What least squares is told about a batch: its measurements, its invariants and its known zeros."""

import numpy as np

from topdown.common.arrays import Bools, Ints
from topdown.geography.batches import Areas
from topdown.pipeline.design import Design
from topdown.pipeline.moments import spread_of, unbiased_counts, variance_of
from topdown.pipeline.rules import Facts
from topdown.postprocess.estimate.observed import LEAST_VARIANCE, Observed
from topdown.postprocess.estimate.upward import Smallest
from topdown.postprocess.pooling import Pooled


def observe(design: Design, areas: Areas, answers: Ints) -> Observed:
    """A batch's stored measurements as unbiased answers with weights."""
    queries = design.budget.levels[areas.batch.depth]
    response = design.budget.response
    if queries and response:
        # The respondents are an invariant, so they need no weight of their own.
        respondents, reports = answers[:, 0], answers[:, 1:]
        return Observed.of(
            [queries[-1].margin],
            unbiased_counts(response, reports, respondents),
            [respondents.astype(float) * spread_of(response)],
        )
    variances = [variance_of(query.noise) for query in queries]
    return design.core.project(Observed.of([query.margin for query in queries], answers, variances))


def observe_queries(design: Design, areas: Areas, answers: Ints) -> Pooled:
    """The measurements as dealing takes them: each query whole, where `observe` sums it to the core."""
    queries = design.budget.levels[areas.batch.depth]
    variances = [max(variance_of(query.noise), LEAST_VARIANCE) for query in queries]
    # The answers stay 32-bit integers, which halves their room.
    return Pooled(answers, np.tile(variances, (len(areas), 1)))  # type: ignore[arg-type]


def observe_invariants(design: Design, facts: Facts) -> Observed:
    margins = list(design.rules.invariants[facts.areas.batch.depth].values())
    return design.core.project(Observed.of(margins, facts.invariants, [1.0] * len(margins)))


def smallest(design: Design, facts: Facts, own: Observed) -> Smallest:
    """All that is known of a batch of smallest areas."""
    allowed = allowed_classes(design, facts.areas)
    return Smallest(design.symmetry, allowed, own, observe_invariants(design, facts))


def allowed_classes(design: Design, areas: Areas) -> Bools:
    """`(smallest areas, classes)`: false where a constraint that the input met says that there is nobody."""
    examples = design.symmetry.examples
    allowed = np.ones((len(areas), len(examples)), bool)
    for rule, bounds in design.rules.input_bounds(areas):
        allowed &= (bounds.high > 0) | (rule.sets[examples] < 0)
    return allowed
