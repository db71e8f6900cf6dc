"""Which choices of a rounding are in doubt, by min-sum message passing (Gamarnik, Shah and Wei, 2012).

A row tells each of its choices the price at which it would change places with another. A choice's
*belief* is its cost less all those prices: what its ceiling would cost the whole family. Most beliefs
are far from zero after a few rounds, so HiGHS is left a small program.
"""

from typing import NamedTuple

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.postprocess.compiled import compiled, inner
from topdown.postprocess.round.choices import Choices

_ROUNDS = 5
"""At once. By then a family of blocks breaks about one row."""
_BOLDNESS = 0.9
"""At 1 the messages are min-sum's, which can oscillate. At 0 they are one price for the row, which stalls."""
_FORCED = 100.0
"""Far above any cost: the price of a choice that a row's bounds leave no way around."""
_GOLDEN, _JITTER = (5**0.5 - 1) / 2, 1e-4
"""Equal costs would leave all their choices in doubt, so multiples of the golden ratio set them apart."""


class Beliefs(NamedTuple):
    """Row `r` holds the choices `members[starts[r] : starts[r + 1]]`, and has told them those `prices`."""

    values: Floats
    starts: Ints
    members: Ints
    prices: Floats

    @staticmethod
    def of(choices: Choices) -> "Beliefs":
        rows, size = choices.rows, len(choices.cost)
        starts = np.bincount(rows.ravel(), minlength=len(choices.low) + 1).cumsum()
        members = np.empty(rows.size, np.int64)
        _list_members(rows, starts, members)
        return Beliefs(
            choices.cost + np.arange(size) * _GOLDEN % 1 * _JITTER, starts, members, np.zeros(rows.size)
        )

    def refine(self, choices: Choices, reinforcement: float) -> None:
        """Add so much of each belief to its choice's cost, and pass a few more rounds of messages."""
        self.values[:] *= 1 + reinforcement
        _pass_messages(self, choices.low, choices.high, np.empty(len(self.values)))


@compiled
def _list_members(rows: Ints, ends: Ints, members: Ints) -> None:
    """Fill in each row's members, from its end. That turns the rows' ends into their starts."""
    for layer in range(rows.shape[0]):
        for v in range(rows.shape[1]):
            ends[rows[layer, v]] -= 1
            members[ends[rows[layer, v]]] = v


@compiled
def _pass_messages(beliefs: Beliefs, low: Floats, high: Floats, costs: Floats) -> None:
    """`costs` is scratch space for one row's choices, as the other rows see them."""
    values, starts, members, prices = beliefs
    for _ in range(_ROUNDS):
        for row in range(1, len(low)):
            first, stop = starts[row], starts[row + 1]
            if first == stop:
                continue
            for k in range(first, stop):
                costs[k - first] = values[members[k]] + prices[k]
            to_enter, to_leave = _margins(costs, stop - first, low[row], high[row])
            middle, half = (to_enter + to_leave) / 2, (to_leave - to_enter) / 2 * _BOLDNESS
            for k in range(first, stop):
                cost = values[members[k]] + prices[k]
                prices[k] = middle + half if cost < middle else middle - half
                values[members[k]] = cost - prices[k]


@inner
def _margins(costs: Floats, size: int, low: float, high: float) -> tuple[float, float]:
    """A row raises its cheapest choices. Below what cost would another enter, and above what one leave?"""
    raised = 0
    for k in range(size):
        raised += costs[k] < 0
    raised = int(low) if raised < low else int(high) if raised > high else raised
    _partition(costs, size, raised)
    dearest_in, cheapest_out = -_FORCED, _FORCED
    for k in range(size):
        if k < raised:
            dearest_in = costs[k] if costs[k] > dearest_in else dearest_in
        else:
            cheapest_out = costs[k] if costs[k] < cheapest_out else cheapest_out
    # Where the row's bounds allow one more or one fewer, a choice need not take another's place.
    to_enter = dearest_in if raised == high or dearest_in > 0 else 0.0
    to_leave = cheapest_out if raised == low or cheapest_out < 0 else 0.0
    return to_enter, to_leave


@inner
def _partition(values: Floats, size: int, count: int) -> None:
    """Bring the `count` smallest of the first `size` values to the front, by Hoare's selection."""
    left, right = 0, size - 1
    while left < count <= right:
        pivot, i, j = values[(left + right) // 2], left, right
        while i <= j:
            while values[i] < pivot:
                i += 1
            while values[j] > pivot:
                j -= 1
            if i <= j:
                values[i], values[j] = values[j], values[i]
                i, j = i + 1, j - 1
        left, right = (left, j) if count <= j else (i, right)
