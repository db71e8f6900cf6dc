"""Tools for testing exact samplers."""

import mpmath
import numpy as np
from scipy import stats

PRECISION = 2048
"""Bits to which mpmath computes the laws."""


def real(fraction):
    return mpmath.mpf(fraction.numerator) / fraction.denominator


def fit(outcomes, probabilities):
    """The p-value of Pearson's test."""
    counts = np.bincount(outcomes, minlength=len(probabilities))
    return stats.chisquare(counts, len(outcomes) * np.asarray(probabilities)).pvalue


class Scripted:
    """A stream that spells out a chosen real in [0, 1), to steer one draw into any rare path.

    The sampler is expected to use `widths` leading bits of its first words, and all 64 of later ones.
    """

    def __init__(self, uniform, widths):
        self.rest, self.widths = uniform, iter(widths)

    def words(self, size, dtype):
        return np.array([self._word(8 * np.dtype(dtype).itemsize) for _ in range(size)], dtype)

    def _word(self, bits):
        width = next(self.widths, 64)
        word = int(self.rest * 2**width)
        self.rest = self.rest * 2**width - word
        return word << bits - width
