"""DP-SGD, with integer gradients and exact noise.

In each epoch every record joins one batch, independently at random. Whatever the other records do, it then
changes one noisy sum, by a vector no longer than the amount's reach. So an epoch costs what one sum of that
amount costs, and no amplification by sampling is claimed.
"""

from pathlib import Path
from typing import Protocol

import numpy as np

from topdown.common.arrays import Floats, Ints
from topdown.privacy import ledger
from topdown.privacy.mechanisms import Gaussian, Refused
from topdown.privacy.proposal import Budget, Query, check_budget
from topdown.privacy.randomness import Stream
from topdown.privacy.samplers import uniform
from topdown.privacy.store import commit_once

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


def train_once(
    budget: Budget,
    account: tuple[ledger.Terms | None, ledger.Run],
    files: tuple[Path, Path],
    records: Floats,
    learner: Learner,
    seed: int | None,
) -> None:
    """Check, charge, and commit the trained learner, unless that is done already.

    Each query of the budget is an epoch. `files` are the part and its receipt.
    """
    check_budget(budget)
    epochs = [(query.noise, _reach(query)) for query in budget.every_query]
    if budget.contribution.record != "person":
        raise Refused("a gradient must come from one row alone")
    terms, run = account
    if terms:
        ledger.charge(terms, ledger.Charge.of(budget, run))

    def train() -> bytes:
        stream = Stream.open(seed, "gradients")
        for noise, reach in epochs:
            chosen = uniform(learner.batches, len(records), stream)
            for batch in range(learner.batches):
                total = clipped_sum(learner, records[chosen == batch], reach)
                learner.step(noise.draw(total, stream) / reach)
        return learner.encode()

    commit_once(*files, train)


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


def _reach(query: Query) -> int:
    """A gradient may point any way, so it costs as much as an amount whose ends are equally far."""
    amount = query.amount
    if not (
        amount and isinstance(query.noise, Gaussian) and amount.low == -amount.high and not amount.offset
    ):
        raise Refused("gradients are bounded in length alone, so they need equal ends and Gaussian noise")
    if amount.reach > _LARGEST_REACH:
        raise Refused("a sum of gradients could overflow")
    return amount.reach
