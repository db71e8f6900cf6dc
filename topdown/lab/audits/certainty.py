"""One measure of risk for every attack: how sure it lets an attacker be of a count of 1."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from topdown.common.arrays import Ints
from topdown.lab.evaluation.comparison import Table, ones_of

_WIDEST = 15
"""Values further from zero than this are pooled, since each alone is too rare to learn from."""


class Clues(NamedTuple):
    """What an attacker has `seen` for each `true` count. Of the `size` counts, those not stored are zero."""

    seen: Table
    true: Table
    size: int


def certainty(clues: Iterable[Clues]) -> float:
    """The mean, over the true counts of 1, of the chance that the attacker gives to that count being 1.

    The attacker is taken to know how often each value that is seen comes from a 1, which is the best use
    of it, whatever the method. Exact tables give 1, and guessing 1 everywhere gains nothing. With no count
    of 1 the result is NaN.
    """
    every, ones = np.zeros((2, 2 * _WIDEST + 1))
    for seen, true, size in clues:
        lone = ones_of(true)
        every += _histogram(seen, size)
        ones += _histogram(csr_array(seen.multiply(lone)), lone.nnz)
    return float((ones**2 / np.maximum(every, 1)).sum() / ones.sum()) if ones.any() else math.nan


def _histogram(values: Table, size: int) -> Ints:
    counts = np.bincount(np.clip(values.data, -_WIDEST, _WIDEST) + _WIDEST, minlength=2 * _WIDEST + 1)
    counts[_WIDEST] += size - len(values.data)
    return counts
