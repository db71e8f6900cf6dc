"""The privacy boundary: true counts go in, and noisy answers or declared invariants come out."""

from collections.abc import Sequence

import numpy as np

from topdown.arrays import Counts, Ints
from topdown.batches import Batch
from topdown.budget import Query
from topdown.privacy.randomness import Stream
from topdown.privacy.samplers import sample
from topdown.schema import Margin


def answer(truth: Counts, areas: int, margins: Sequence[Margin]) -> Ints:
    """The exact answers `(areas, entries)`, margin after margin."""
    answers, offset = np.zeros((areas, sum(margin.size for margin in margins)), np.int64), 0
    rows = truth.areas * answers.shape[1]
    for margin in margins:
        np.add.at(answers.ravel(), rows + offset + margin.index[truth.cells], truth.counts)
        offset += margin.size
    return answers


def measure(truth: Counts, batch: Batch, queries: Sequence[Query], seed: int | None) -> Ints:
    """The answers `(areas, entries)` with independent noise on every entry of every area, empty or not."""
    answers, offset = answer(truth, len(batch), [query.margin for query in queries]), 0
    for query in queries:
        size = query.margin.size
        stream = Stream.open(seed, batch.depth, batch.start, query.name)
        answers[:, offset : offset + size] += sample(query.noise, len(batch) * size, stream).reshape(-1, size)
        offset += size
    return answers
