"""The rows that a family's solvers are given: the few that can bind, and others once they are broken."""

import numpy as np

from topdown.common.arrays import Bools, Floats, Ints
from topdown.postprocess.bounds import Rows
from topdown.postprocess.compiled import compiled
from topdown.postprocess.family import Region

_BROKEN = 1e-3


class Regions:
    """A family's `region`, which `tighten` narrows. `low` and `high` are `(children, rows)`."""

    def __init__(self, rows: Rows, cells: Ints, parent: Ints, low: Floats, high: Floats) -> None:
        self.cells, self.parent = cells, parent
        self._atoms, self._members = rows.atoms[cells], rows.members
        self._open, self._low, self._high, binding = _prune(*self._lookup, parent, low, high, rows.basic)
        self._given, self._waiting = binding & rows.basic, binding & ~rows.basic
        self.region = self._region()

    def tighten(self, table: Floats | Ints) -> bool:
        """Add each child's most broken row, and say whether there was any."""
        if not self._waiting.any():
            return False
        waiting = np.flatnonzero(self._waiting)
        sums = (self._members[self._atoms][:, waiting].T @ table).T
        excess = np.maximum(self._low[:, waiting] - sums, sums - self._high[:, waiting])
        broken = waiting[excess.argmax(axis=1)[excess.max(axis=1) > _BROKEN]]
        self._given[broken], self._waiting[broken] = True, False
        self.region = self._region()
        return len(broken) > 0

    @property
    def _lookup(self) -> tuple[Ints, Ints, Ints]:
        return self._atoms, self._members.indptr, self._members.indices

    def _region(self) -> Region:
        return Region(self.parent, self._open, *_select(*self._lookup, self._given, self._low, self._high))


@compiled
def _prune(
    atoms: Ints, starts: Ints, rows: Ints, parent: Ints, low: Floats, high: Floats, basic: Bools
) -> tuple[Bools, Floats, Floats, Bools]:
    """The open cells, the bounds without those that hold anyway, and the rows that keep a bound."""
    is_open, reach = np.ones((len(atoms), len(low)), np.bool_), np.zeros(low.shape[1])
    for j, atom in enumerate(atoms):
        for r in rows[starts[atom] : starts[atom + 1]]:
            reach[r] += parent[j] if len(parent) else np.inf
            if basic[r]:
                for i in range(len(low)):
                    is_open[j, i] &= high[i, r] > 0
    high, binding = high.copy(), np.zeros(low.shape[1], np.bool_)
    for i in range(len(low)):
        for r in range(low.shape[1]):
            if high[i, r] >= reach[r] or (basic[r] and high[i, r] == 0):
                high[i, r] = np.inf
            binding[r] |= low[i, r] > 0 or high[i, r] < np.inf
    return is_open, low, high, binding


@compiled
def _select(
    atoms: Ints, starts: Ints, rows: Ints, given: Bools, low: Floats, high: Floats
) -> tuple[Ints, Ints, Floats, Floats]:
    """The cells and the bounds of the given rows, as `Region` holds them."""
    numbers, count = np.empty(len(given), np.int64), 0
    for r in range(len(given)):
        numbers[r] = count
        count += given[r]
    least, most, ends = (
        np.empty((count, len(low))),
        np.empty((count, len(low))),
        np.zeros(count + 1, np.int64),
    )
    for atom in atoms:
        for r in rows[starts[atom] : starts[atom + 1]]:
            ends[numbers[r]] += given[r]
    for r in range(len(given)):
        if given[r]:
            ends[numbers[r] + 1] += ends[numbers[r]]
            for i in range(len(low)):
                least[numbers[r], i], most[numbers[r], i] = low[i, r], high[i, r]
    cells = np.empty(ends[-1], np.int64)
    for j, atom in enumerate(atoms):
        for r in rows[starts[atom] : starts[atom + 1]]:
            if given[r]:
                ends[numbers[r]] -= 1
                cells[ends[numbers[r]]] = j
    return ends, cells, least, most
