"""The local mechanisms: one record's report, and the counts of many reports, with exactly the same law."""

from fractions import Fraction

import numpy as np

from topdown.common.arrays import Ints
from topdown.privacy.choices import bernoulli, failures, uniform
from topdown.privacy.randomness import Stream

_RECORDS = 1 << 20  # Randomised at once, which bounds the memory however large a count is.


def rappor_report(cell: int, cells: int, epsilon: Fraction, stream: Stream) -> Ints:
    """The cells that the report of one record names, in order."""
    kept = bernoulli(1, epsilon / 2, cells, stream)
    return np.flatnonzero(kept == (np.arange(cells) == cell))


def randomised_response(cell: int, cells: int, epsilon: Fraction, stream: Stream) -> Ints:
    """The one cell that the report of one record names."""
    # The other cell is drawn even if it is not used, or a quick report would be known to be true.
    other = (cell + 1 + uniform(max(cells - 1, 1), 1, stream)) % cells
    return np.where(bernoulli(cells - 1, epsilon, 1, stream), cell, other)


def randomised_responses(table: Ints, epsilon: Fraction, stream: Stream) -> Ints:
    """How many reports name each cell, if every record of `table`, `(areas, cells)`, makes one."""
    cells, reports = table.shape[1], table.flatten()
    held = np.flatnonzero(reports)
    moved = failures(reports[held], cells - 1, epsilon, stream)
    reports[held] -= moved
    ends, total = moved.cumsum(), int(moved.sum())
    for start in range(0, total, _RECORDS):
        area, cell = np.divmod(
            held[ends.searchsorted(np.arange(start, min(start + _RECORDS, total)), "right")], cells
        )
        np.add.at(reports, area * cells + (cell + 1 + uniform(cells - 1, len(cell), stream)) % cells, 1)
    return reports.reshape(table.shape)


def rappor_reports(table: Ints, epsilon: Fraction, stream: Stream) -> Ints:
    """The same for one-time RAPPOR: a cell keeps its own records' bits, and gains others' flipped ones."""
    own, others = table.ravel(), (table.sum(axis=1, keepdims=True) - table).ravel()
    lost, gained = (failures(bits, 1, epsilon / 2, stream) for bits in (own, others))
    return (own - lost + gained).reshape(table.shape)
