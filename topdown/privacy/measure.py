"""The privacy boundary: true tables go in, and noisy answers come out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Bools, Counts, Ints
from topdown.common.margins import Margin
from topdown.privacy.mechanisms import Gaussian, Geometric, Refused
from topdown.privacy.proposal import Budget, Draw, Query, check_budget
from topdown.privacy.randomness import Stream
from topdown.privacy.sensitivity import Amount


class InputRows(NamedTuple):
    """Rows of the input and, by the amount's name, what each one of a row's records carries."""

    counts: Counts
    amounts: Mapping[str, Ints]

    def weighted(self, amount: Amount) -> Counts:
        """The table in which a record counts for its clipped amount, less the centre."""
        centred = self.amounts[amount.name].astype(np.int64).clip(amount.low, amount.high) - amount.centre
        return self.counts._replace(counts=self.counts.counts * centred)


class Mask(NamedTuple):
    """The entries of a query to draw: in area `i`, those where `patterns[kinds[i]]` is true.

    It must follow from public facts. To leave an entry out can then only withhold something.
    """

    patterns: Bools
    kinds: Ints


def answer(truth: Iterable[Counts], areas: int, margin: Margin, mask: Mask | None = None) -> Ints:
    """The exact answers `(areas, entries)` of a table that comes in pieces. With a mask, those that it
    keeps, area after area: `(kept,)`."""
    if mask is None:
        answers = np.zeros(areas * margin.size, np.int64)
        for piece in truth:
            positions = piece.areas * np.int64(margin.size) + margin.entries(piece.cells)
            np.add.at(answers, positions, piece.counts)
        return answers.reshape(areas, margin.size)
    ranks = mask.patterns.cumsum(axis=1) - 1
    sizes = mask.patterns.sum(axis=1)[mask.kinds]
    starts = sizes.cumsum() - sizes
    answers = np.zeros(sizes.sum(), np.int64)
    for piece in truth:
        places = mask.kinds[piece.areas], margin.entries(piece.cells)
        kept = mask.patterns[places]
        np.add.at(answers, (starts[piece.areas] + ranks[places])[kept], piece.counts[kept])
    return answers


def populated(table: Iterable[Counts], areas: Ints) -> Bools:
    """For each smallest area, whether its one of `areas` has a record. Of one in none, -1, it says yes."""
    found = np.zeros(areas.max() + 2, bool)
    for piece in table:
        found[areas[piece.areas[piece.counts > 0]]] = True
    return found[areas] | (areas < 0)


def measure(
    truth: Iterable[Counts], areas: int, query: Query, stream: Stream, mask: Mask | None = None
) -> Ints:
    """A query's answers with fresh noise in every area, empty or not. The shape is as for `answer`."""
    if mask and not isinstance(query.noise, Gaussian | Geometric):
        raise Refused(f"{query.noise.name} needs every entry of {query.name}")
    return query.noise.draw(answer(truth, areas, query.margin, mask), stream)


def respond(budget: Budget, cells: Iterable[int]) -> Iterator[Ints]:
    """For each record's cell, the cells that its report names. Every report spends the budget anew."""
    check_budget(budget)
    response, stream = budget.response, Stream.open(None)
    if response is None:
        raise Refused("only the local model has reports")
    for cell in cells:
        if not 0 <= cell < response.cells:
            raise Refused("a report would show that its record lies outside the cells")
        yield response.respond(cell, stream)


def streams(seed: int | None, draw: Draw, depth: int, start: int, queries: Sequence[Query]) -> list[Stream]:
    """The randomness for each query of the batch whose first area is `start`. Only a seed makes it repeat."""
    kind = [] if draw == "measurements" else [draw]  # A sum or a median may have the name of a count.
    return [Stream.open(seed, depth, start, query.name, *kind) for query in queries]
