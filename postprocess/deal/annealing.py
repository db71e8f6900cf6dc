"""How long, and at what temperatures, the records of one family are moved.

A move that raises the error by `d` is made with probability exp(−d / temperature), as in Kirkpatrick,
Gelatt and Vecchi (1983). A *round* offers the records each kind of move once. Noise alone gives each entry
an error of ½, so work goes on only while it gains a fair part of that.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.postprocess.deal.changing import Offers, change, copy, interchange
from topdown.postprocess.deal.exchanging import Moves, exchange, shuffle
from topdown.postprocess.deal.records import AREA, Records, State, add_up, most_in_excess

SURPLUS = 4
"""So many times the records that must leave an entry are offered, as not all find a place."""
_MOST_STEPS, _STEPS_AT_UNIT_NOISE = 20, 4
"""The steps of cooling go with 1 / σ². What slow cooling gains is lost in noise of σ = 2, and even without
noise more than the most gain little."""
_TANGLED_STEPS, _QUERIES_PER_STEP = 6, 2
"""Whatever the noise, each query makes a record harder to move. So they ask for steps too, up to so many."""
_TOP_WORK = 1_500_000
"""Records times steps that an area of the top level gets in any case, which take about a second."""
_FROZEN = 100
"""Cooling ends early where the error is so many times what the first temperature causes."""
_REPEATS, _STILL_FALLING = 20, 0.07
"""The most repeats of rounds. One is repeated if it gained this part of the distance from the truth."""
_COOLING = 10
"""The first temperature over the last. The first leaves counts about σ from their estimates, so the last
leaves them a tenth of that."""
_RARE_EVERY = 6
"""The moves other than the usual ones only free what those leave stuck, so each has a turn in so many."""
_FEW_RARE, _MOST_RARE = 4, 16
"""In a round. Each query brings such a move and slows all the others, so time would go with their square."""
_FEW_PAIRS = 0.03
"""A move that finds partners for a smaller part of the records is not worth its time, and is dropped."""
_FAR, _NEARER = 5, 0.03
"""An entry is far beyond so many σ, and bundles, from its estimate. Progress takes this part off the rest."""
_SAMPLE, _BYSTANDERS = 4_000, 0.02
"""About the fewest records that a turn of pursuit takes, and the share of those with no reason to move."""
_PATIENCE = 100_000
"""The most records that are offered in pursuit without progress."""
_TURN_WORK = 20_000_000
"""A turn of pursuit ends early once its rounds have read so many fields of records, which takes seconds."""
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
        affordable = _TOP_WORK // len(records) if self.is_last else 0
        temperatures = self._temperatures(max(_TANGLED_STEPS, affordable))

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
        temperatures = self._temperatures(min(max(len(self.sizes) // _QUERIES_PER_STEP, 1), _TANGLED_STEPS))
        self._cool(self._exchanges(self.records, moves), temperatures)
        self._pursue(moves, temperatures[-1])

    def _cool(self, make_round: Round, temperatures: Sequence[float]) -> None:
        """The distance from the truth is the noise in the entries that can be filled, and any error that
        noise does not explain. So a fit that cannot be made good ends as soon as one that is."""
        excess = self.state.excess
        unexplained = float((self._weights * excess**2).sum(dtype=np.float64) - excess.size) / 2
        noise = sum(min(size * len(excess), len(self.records)) for size in self.sizes) / 2
        repeats = _REPEATS
        for temperature in temperatures:
            while True:
                fall = -make_round(temperature)
                unexplained -= fall
                if not repeats or fall <= _STILL_FALLING * (noise + max(unexplained, 0)):
                    break
                repeats -= 1
            if unexplained > _FROZEN * temperatures[0] * noise:
                return

    def _pursue(self, moves: Moves, temperature: float) -> None:
        """Go on with samples of the records that have reason to move, while far entries come nearer.

        Among few, they find their partners. By chance meetings alone, an area of a large family would be slow
        to gather the records that belong almost wholly to it, such as those who work there.
        """
        near = np.maximum(_FAR / np.sqrt(self._weights), 0.5 if self.is_last else _FAR)
        cycle = _cycle(int(np.count_nonzero(~moves.usual)))
        least, idle = np.inf, 0
        while True:
            left, error = self._beyond(near)
            if left < (1 - _NEARER) * least:
                least, idle = left, 0
            # Patience is as great as what is left to gain, beside the noise in one area.
            if idle + _SAMPLE > _PATIENCE * error / (error + sum(self.sizes)):
                return
            chosen = self._beside_partners(*self._restless(near))
            sample = self.records[chosen]
            swap, found = np.zeros((2, 1), np.int64)
            exchange(sample, moves, swap, self.state, temperature, self._seed(), found)
            make_round = self._exchanges(sample, moves)
            for _ in range(min(cycle, math.ceil(_TURN_WORK / sample.size))):
                make_round(temperature)
            self.records[chosen] = sample
            idle += max(len(chosen), _SAMPLE)

    def _beyond(self, near: Floats) -> tuple[float, float]:
        """The sum of the distances that lie beyond what is `near`, and of their weighted squares."""
        beyond = np.maximum(np.abs(self.state.excess) - near, 0)
        return float(beyond.sum()), float(np.vdot(self._weights * beyond, beyond))

    def _restless(self, near: Floats) -> tuple[Ints, Ints]:
        """A sample of the records, by the largest share of any of their entries that should leave, and those
        entries. What should leave is the excess, and a part of what other areas are far short of."""
        records, (coding, excess, _, _) = self.records, self.state
        counts, lacking = np.zeros_like(excess), np.maximum(-excess - near - 1, 0)
        add_up(coding, records, np.ones(len(records), np.int64), counts)
        leaving = counts * (lacking == 0)  # It is then changed in place, as a family can take GiBs.
        leaving *= lacking.sum(axis=0) / np.maximum(leaving.sum(axis=0), 1)
        leaving += excess.clip(0)
        leaving /= counts.clip(1)
        urgency, entries = most_in_excess(coding, records, leaving)
        urgency += _BYSTANDERS * urgency.mean() or 1
        chances = urgency * max(SURPLUS, _SAMPLE / urgency.sum())
        chosen = self.rng.permutation(np.flatnonzero(self.rng.random(len(records)) < chances))
        return chosen, entries[chosen]

    def _beside_partners(self, chosen: Ints, entries: Ints) -> Ints:
        """Neighbours are offered a swap. So half of the records stand in an area that lacks their entry."""
        ends = np.maximum(-self.state.excess.T, 1e-9, dtype=np.float64, order="C")
        ends /= ends.sum(axis=1, keepdims=True)
        np.cumsum(ends.ravel(), out=ends.ravel())
        areas, points = self.records[chosen, AREA], entries + self.rng.random(len(entries))
        areas[::2] = np.searchsorted(ends.ravel(), points[::2]) % ends.shape[1]
        return chosen[np.argsort(areas, kind="stable")]

    def _exchanges(self, records: Records, moves: Moves) -> Round:
        """Rounds of a swap, the usual trades and some rare ones. A swap stands in for a dropped trade."""
        found, turns, usual = np.full(len(moves.keys), len(records)), count(), np.flatnonzero(moves.usual)
        step = 1 + _AT_ONCE // len(records)

        def make_round(temperature: float) -> float:
            shuffle(records, self._seed())
            useful = found > _FEW_PAIRS * len(records)
            rare = np.flatnonzero(useful & ~moves.usual)
            every = max(_cycle(len(rare)), math.ceil(len(rare) / _MOST_RARE))
            chosen = np.concatenate([np.where(useful[usual], usual, 0), rare[next(turns) % every :: every]])
            return sum(
                exchange(records, moves, chosen[k : k + step], self.state, temperature, self._seed(), found)
                for k in range(0, len(chosen), step)
            )

        return make_round

    def _temperatures(self, steps: int) -> list[float]:
        """Down from one that suits a typical query to one that suits the noisiest, in `steps` or more.

        At a temperature of k / σ², a count is left about k from its estimate. So k starts at σ or, since
        counts are whole, at 1.
        """
        weights = sorted(self.state.weights.mean(axis=0, dtype=np.float64).tolist())
        typical = statistics.median(weights)
        first, last = max(typical, math.sqrt(typical)), max(weights[0], math.sqrt(weights[0])) / _COOLING
        if self.is_last:
            steps = int(min(max(steps, _STEPS_AT_UNIT_NOISE * typical), _MOST_STEPS))
        return [first * (last / first) ** (step / steps) for step in range(1, steps + 1)]

    @cached_property
    def _weights(self) -> Floats:
        """`(areas, entries)`."""
        return np.repeat(self.state.weights, self.sizes, axis=1)

    def _seed(self) -> int:
        return int(self.rng.integers(2**61))


def _cycle(rare: int) -> int:
    """The rounds in which so many rare moves each have a turn, unless they are very many."""
    return min(max(math.ceil(rare / _FEW_RARE), 1), _RARE_EVERY)
