"""DP-SGD, with integer gradients and exact noise.

In each epoch every record joins one batch, independently at random. Whatever the other records do, it then
changes one noisy sum, by a vector no longer than the amount's reach. So an epoch costs what one sum of that
amount costs, and no amplification by sampling is claimed.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.privacy import ledger
from topdown.privacy.mechanisms import Gaussian, Refused
from topdown.privacy.proposal import Budget, Query, check_budget
from topdown.privacy.randomness import Stream
from topdown.privacy.samplers import uniform
from topdown.privacy.store import Run, commit_once

_NUMBERS = 1 << 19  # Of the gradients that are held at once.
_LARGEST_REACH = 1 << 20  # With 2^40 records and 2^20 coefficients, sums and squared norms fit in 64 bits.


class Learner(Protocol):
    """Post-processing, but for `gradients`, each row of which must come from its own record alone."""

    batches: int

    def gradients(self, records: Floats) -> Floats:
        """`(records, coefficients)`, at the present coefficients. What is longer than 1 is cut to 1."""

    def step(self, gradient: Floats) -> None:
        """Take the noisy sum of one batch's gradients."""

    def encode(self) -> bytes:
        """What is to be published."""


@dataclass(frozen=True)
class Trainer:
    """As a `Measurer`, only a charge makes one. Each query of the budget is an epoch."""

    budget: Budget
    run: Run
    seed: int | None = field(repr=False)

    @staticmethod
    def charge(budget: Budget, terms: ledger.Terms | None, run: Run, seed: int | None) -> "Trainer":
        """Check the budget, and charge the ledger, if there is one, once for this run."""
        check_budget(budget)
        for query in budget.every_query:
            _check_epoch(query)
        if budget.contribution.record != "person":
            raise Refused("a gradient must come from one row alone")
        run.pin("gradients")
        if terms:
            ledger.charge(terms, ledger.Charge.of(budget, run))
        return Trainer(budget, run, seed)

    def commit(self, records: Floats, learner: Learner, part: Path) -> None:
        """Make sure that `part` holds the run's one trained learner."""
        commit_once(part, self.run.receipt("model", 0, 0), lambda: self._train(records, learner))

    def _train(self, records: Floats, learner: Learner) -> bytes:
        stream = Stream.open(self.seed, "gradients")
        for epoch in self.budget.every_query:
            assert epoch.amount
            chosen = uniform(learner.batches, len(records), stream)
            for batch in range(learner.batches):
                total = clipped_sum(learner, records[chosen == batch], epoch.amount.reach)
                learner.step(epoch.noise.draw(total, stream) / epoch.amount.reach)
        return learner.encode()


def clipped_sum(learner: Learner, records: Floats, reach: int) -> Ints:
    """The sum of the records' gradients, each scaled to whole numbers and no longer than `reach`."""
    total = np.zeros(learner.gradients(records[:0]).shape[1], np.int64)
    at_once = 1 + _NUMBERS // len(total)
    for start in range(0, len(records), at_once):
        gradients = np.nan_to_num(learner.gradients(records[start : start + at_once]))
        lengths = np.sqrt(np.einsum("ij,ij->i", gradients, gradients))
        whole = (gradients * (reach / np.maximum(lengths, 1))[:, None]).clip(-reach, reach).astype(np.int64)
        # Rounding towards zero shortens a gradient. Integers, and no float, have the last word.
        total += whole[np.einsum("ij,ij->i", whole, whole) <= reach**2].sum(axis=0)
    return total


def _check_epoch(query: Query) -> None:
    """A gradient may point any way, so it costs as much as an amount whose ends are equally far."""
    amount = query.amount
    if not (
        amount and isinstance(query.noise, Gaussian) and amount.low == -amount.high and not amount.offset
    ):
        raise Refused("gradients are bounded in length alone, so they need equal ends and Gaussian noise")
    if amount.reach > _LARGEST_REACH:
        raise Refused("a sum of gradients could overflow")
