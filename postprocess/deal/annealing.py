"""How long, and at what temperatures, the records of one family are moved."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.postprocess.deal.changing import change, interchange
from topdown.postprocess.deal.exchanging import exchange, shuffle
from topdown.postprocess.deal.moves import Moves
from topdown.postprocess.deal.records import Coding, Fit, Room, add_up

P = {
    "top_rounds": 12,
    "top_hot": 3,
    "top_cold": 0.2,
    "rounds": 5,
    "hot": 2,
    "cold": 0.2,
    "swaps": 4,
    "sample": 10,
    "refit": 6,
    "refit_hot": 0.3,
    "T": 1,
    "show": 0,
}
_OFFERS = 1024


@dataclass(frozen=True, eq=False)
class Annealing:
    records: Ints
    coding: Coding
    fit: Fit
    room: Room
    rng: np.random.Generator

    def change(self, shares: Sequence[Floats], interchanged: Sequence[int]) -> None:
        records, state = self.records, (self.coding, self.fit, self.room)
        for temperature in self._temperatures(P["top_hot"], P["top_cold"], P["top_rounds"]):
            size = max(_OFFERS, *(16 * len(each) for each in shares))
            offers = np.array(
                [
                    first + np.searchsorted(np.cumsum(each)[:-1], (np.arange(size) + 0.5) / size)
                    for first, each in zip(self.coding.firsts, shares, strict=False)
                ],
                np.int32,
            )
            for a in range(len(shares)):
                change(records, a, offers, *state, temperature, self._seed())
            for a in interchanged:
                interchange(records, a, *state, temperature, self._seed())
            if P["show"]:
                print(temperature, np.abs(self.fit.excess).sum())

    def exchange(self, moves: Moves, bayes: bool) -> None:
        self.__dict__["useful"] = np.ones(len(moves.keys), bool)
        for temperature in self._temperatures(P["hot"], P["cold"], P["rounds"]):
            self._round(moves, temperature)
        if bayes:
            ones = np.ones(len(self.records), np.int64)
            now, mean = np.zeros(self.fit.excess.shape), np.zeros(self.fit.excess.shape)
            for k in range(P["sample"] + 2):
                self._round(moves, P["T"])
                if k >= 2:
                    add_up(self.coding, self.records, ones, mean)
            add_up(self.coding, self.records, ones, now)
            self.fit.excess[:] = now - mean / P["sample"]
            for temperature in self._temperatures(P["refit_hot"], P["cold"] / 2, P["refit"]):
                self._round(moves, temperature)

    def _round(self, moves: Moves, temperature: float) -> None:
        shuffle(self.records, self._seed())
        out = []
        for m in [0] * P["swaps"] + np.flatnonzero(self.useful)[1:].tolist():
            pairs, made = exchange(
                self.records, moves, m, self.coding, self.fit, self.room, temperature, self._seed()
            )
            self.useful[m] = m == 0 or pairs > len(self.records) / 10
            out.append(f"{m}:{100 * pairs // len(self.records)}/{100 * made // len(self.records)}")
        if P["show"] and len(self.records) > 20000:
            print(temperature, np.abs(self.fit.excess).sum(), (self.fit.excess**2).sum(), *out)

    def _temperatures(self, hot: float, cold: float, rounds: int) -> list[float]:
        weights = self.fit.weights.mean(axis=0)
        return np.geomspace(hot * np.median(weights), cold * weights.min(), rounds).tolist()

    def _seed(self) -> int:
        return int(self.rng.integers(2**62))
