"""The privacy boundary: true counts go in, and noisy answers or declared invariants come out."""

from collections.abc import Callable, Sequence

import numpy as np

from topdown.common.arrays import Counts, Ints
from topdown.common.margins import Margin
from topdown.geography.batches import Areas, Batch
from topdown.pipeline.budget import Query
from topdown.privacy.choices import choose
from topdown.privacy.mechanisms import Mechanism, Noise
from topdown.privacy.randomness import Stream
from topdown.privacy.responses import randomised_response, rappor
from topdown.privacy.samplers import sample


def answer(truth: Counts, areas: int, margins: Sequence[Margin]) -> Ints:
    """The exact answers `(areas, entries)`, margin after margin."""
    answers, offset = np.zeros((areas, sum(margin.size for margin in margins)), np.int64), 0
    rows = truth.areas * answers.shape[1]
    for margin in margins:
        np.add.at(answers.ravel(), rows + offset + margin.index[truth.cells], truth.counts)
        offset += margin.size
    return answers


def measure(truth: Counts, batch: Batch, queries: Sequence[Query], seed: int | None) -> Ints:
    """The answers `(areas, entries)` with fresh noise on every entry of every area, empty or not."""
    answers, offset = answer(truth, len(batch), [query.margin for query in queries]), 0
    for query in queries:
        entries = answers[:, offset : offset + query.margin.size]
        stream = Stream.open(seed, batch.depth, batch.start, query.name)
        entries[:] = _MECHANISMS[query.noise.mechanism](query.noise, entries, stream)
        offset += query.margin.size
    return answers


def measure_medians(truth: Counts, areas: Areas, query: Query, seed: int | None) -> Ints:
    """A noisy median of every official area, empty or not, as a position on the query's axis: `(areas,)`."""
    ids, official = areas.official
    table = answer(truth.into(official), len(ids), [query.margin])
    stream = Stream.open(seed, "medians", areas.batch.depth, areas.batch.start)
    return _MECHANISMS[query.noise.mechanism](query.noise, table, stream)


def median_scores(table: Ints) -> Ints:
    """The records below each value or those above it, whichever are more. A median has the least.

    Adding a record raises each score by 0 or 1.
    """
    up_to = table.cumsum(axis=1)
    scores: Ints = np.maximum(up_to - table, up_to[:, -1:] - up_to)
    return scores


def _added(noise: Noise, table: Ints, stream: Stream) -> Ints:
    table += sample(noise, table.size, stream).reshape(table.shape)
    return table


def _median(noise: Noise, table: Ints, stream: Stream) -> Ints:
    return choose(median_scores(table), noise.parameter, stream)


_MECHANISMS: dict[Mechanism, Callable[[Noise, Ints, Stream], Ints]] = {
    "discrete_gaussian": _added,
    "geometric": _added,
    "randomised-response": randomised_response,
    "rappor": rappor,
    "exponential": _median,
    "exact": lambda noise, table, stream: table,
}
"""Each takes a true margin `(areas, entries)` to what may be published of it, and may overwrite it."""
