"""How long, and at what temperatures, the records of one family are moved.

A move that raises the error by `d` is made with probability exp(−d / temperature), as in Kirkpatrick,
Gelatt and Vecchi (1983). A *round* offers the records each kind of move once.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.postprocess.deal.changing import Offers, change, copy, interchange
from topdown.postprocess.deal.exchanging import Moves, exchange, shuffle
from topdown.postprocess.deal.records import AREA, CORE, Records, State, add_up

_FEWEST_ROUNDS, _MOST_ROUNDS, _ROUNDS_AT_UNIT_NOISE = 6, 20, 16
"""Rounds go with 1 / σ. What the fewest leave unfitted is lost in noise of σ = 3, and even without noise
more than the most gain little."""
_TOP_WORK = 1_500_000
"""Records times rounds that an area of the top level gets in any case, which take about a second."""
_EXTRA_ROUNDS, _STILL_FALLING = 20, 0.3
"""The most repeats of rounds. One is repeated if it lowered the error by this part of what is left."""
_FAR, _NEARER, _CATCHING_UP = 5, 0.05, 30
"""An entry is far if it is so many σ from its estimate. It is pursued while each try takes this part off the
distance beyond that, up to so many times."""
_SURPLUS = 4
"""So many times the records that must leave an entry are offered, as not all find a place."""
_COOLING = 10
"""The first temperature over the last. The first leaves counts about σ from their estimates, so the last
leaves them a tenth of that."""
_RARE_EVERY = 6
"""The moves other than the usual ones only free what those leave stuck, so each has a turn in so many."""
_MOST_RARE = 16
"""In a round. Each query brings such a move and slows all the others, so time would go with their square."""
_FEW_PAIRS = 0.03
"""A move that finds partners for a smaller part of the records is not worth its time, and is dropped."""
_STUCK, _PATIENCE = 10, 25
"""Polishing is for entries so many σ too full, and ends when so many turns running gain under 1% of that."""
_POLISHED, _BYSTANDERS = 4_000, 0.02
"""About how many records a turn takes, and the relative chance of a record that is in no such entry."""
_AT_ONCE = 10_000_000
"""Offers in one call of compiled code. They take under a second, after which Python can heed a signal."""

Round = Callable[[float], float]
"""Makes a round at a temperature, and returns the rise in error."""


@dataclass(frozen=True, eq=False)
class Annealing:
    """Its methods alter `records` and `state` in place."""

    records: Records
    state: State
    sizes: Sequence[int]
    """The entries of each query."""
    is_last: bool
    """Whether these are single records. Bundles need only a rough fit, which later stages mend."""
    rng: np.random.Generator

    def change(self, offers: Offers, interchanged: Sequence[int]) -> None:
        """Fit an area of the top level."""
        records, state = self.records, self.state
        temperatures = self._temperatures(_TOP_WORK // len(records))

        def make_round(temperature: float) -> float:
            # Copies make records more alike, so later rounds are left to undo that.
            early = temperature >= temperatures[len(temperatures) // 2]
            rise = copy(records, state, self._seed()) if early else 0.0
            for a in np.flatnonzero(offers.free).tolist():
                rise += change(records, a, offers, state, temperature, self._seed())
            return rise + sum(interchange(records, a, state, temperature, self._seed()) for a in interchanged)

        self._cool(make_round, temperatures)

    def exchange(self, moves: Moves) -> None:
        """Fit the children of one parent."""
        make_round = partial(self._exchange, moves, np.full(len(moves.keys), len(self.records)), count())
        self._cool(make_round, self._temperatures())
        if self.is_last:
            self._catch_up(moves)
            self._polish(moves)

    def _catch_up(self, moves: Moves) -> None:
        """Go on while entries that are far from their estimates come nearer.

        A small area seldom meets a partner in a large family. So it is slow to gather the records that
        belong almost wholly to it, such as those who work there. These rounds leave out most records that
        have no reason to move, and the others then meet.
        """
        before = np.inf
        near = _FAR * np.maximum(np.repeat(self.state.weights, self.sizes, axis=1) ** -0.5, 1)
        for _ in range(_CATCHING_UP):
            left = float(np.maximum(np.abs(self.state.excess) - near, 0).sum())
            if not 0 < left < (1 - _NEARER) * before:
                break
            before = left
            self._exchange_some(moves, _SURPLUS * self._in_excess())

    def _in_excess(self) -> Floats:
        """For each record, the largest share of any of its entries that is in excess."""
        records, counts = self.records, np.zeros(self.state.excess.shape)
        add_up(self.state.coding, records, np.ones(len(records), np.int64), counts)
        shares, largest = self.state.excess / np.maximum(counts, 1), np.zeros(len(records))
        for entries in records.T[CORE - len(self.sizes) : CORE]:
            np.maximum(largest, shares[records[:, AREA], entries], out=largest)
        return largest

    def _polish(self, moves: Moves) -> None:
        """Go on with the records of entries that are far too full. Among few, they find their partners."""
        records, (coding, excess, weights, _) = self.records, self.state
        limits = np.repeat(np.maximum(_STUCK * weights**-0.5, 0.5), self.sizes, axis=1)
        least = np.inf
        idle = 0
        while idle < _PATIENCE and (full := excess > limits).any():
            idle += 1
            if (left := excess[full].sum()) < 0.99 * least:
                least = left
                idle = 0
            in_full = full[records[:, AREA, None], records[:, len(coding.firsts) - 1 : CORE]].sum(axis=1)
            urgency = in_full + _BYSTANDERS
            self._exchange_some(moves, urgency * _POLISHED / urgency.sum())

    def _exchange_some(self, moves: Moves, chances: Floats) -> None:
        """Offer every move, at the last temperature, to a sample of the records with these chances."""
        chosen = np.flatnonzero(self.rng.random(len(self.records)) < chances)
        if not len(chosen):
            return
        few = replace(self, records=self.records[chosen])
        temperature = self._temperatures()[-1]
        turns = count()
        for _ in range(_RARE_EVERY):
            few._exchange(moves, np.full(len(moves.keys), len(chosen)), turns, temperature)
        self.records[chosen] = few.records

    def _exchange(self, moves: Moves, found: Ints, turns: Iterator[int], temperature: float) -> float:
        """A round of two swaps, the usual trades and some rare ones. A swap stands in for a dropped trade."""
        shuffle(self.records, self._seed())
        useful = found > _FEW_PAIRS * len(self.records)
        usual = np.flatnonzero(moves.usual)
        rare = np.flatnonzero(useful & ~moves.usual)
        every = max(_RARE_EVERY, math.ceil(len(rare) / _MOST_RARE))
        rare = rare[next(turns) % every :: every]
        chosen = np.concatenate([[0], np.where(useful[usual], usual, 0), rare])
        step = 1 + _AT_ONCE // len(self.records)
        return sum(
            exchange(self.records, moves, chosen[k : k + step], self.state, temperature, self._seed(), found)
            for k in range(0, len(chosen), step)
        )

    def _cool(self, make_round: Round, temperatures: Sequence[float]) -> None:
        starts = np.cumsum([0, *self.sizes[:-1]])
        squares = np.add.reduceat(np.square(self.state.excess), starts, axis=1, dtype=np.float64)
        error = float((squares * self.state.weights).sum()) / 2
        spare = _EXTRA_ROUNDS
        for temperature in temperatures:
            while True:
                fall = -make_round(temperature)
                error -= fall
                if not spare or fall <= _STILL_FALLING * max(error, 0):
                    break
                spare -= 1

    def _temperatures(self, rounds: int = 0) -> list[float]:
        """From one that suits a typical query to one that suits the noisiest, in `rounds` or more.

        At a temperature of k / σ², a count is left about k from its estimate. So k starts at σ or, since
        counts are whole, at 1.
        """
        weights = self.state.weights.mean(axis=0, dtype=np.float64)
        ends = np.array([np.median(weights), weights.min()])
        sigmas = ends**-0.5
        first, last = ends * np.maximum(sigmas, 1) / [1, _COOLING]
        wanted = max(rounds, _ROUNDS_AT_UNIT_NOISE / sigmas[0]) if self.is_last else 0
        rounds = int(np.clip(wanted, _FEWEST_ROUNDS, _MOST_ROUNDS))
        return [float(each) for each in np.geomspace(first, last, rounds)]

    def _seed(self) -> int:
        return int(self.rng.integers(2**61))
