"""Rates of the exact samplers on one core, beside OpenDP's. Run as `python benchmarks/sampler.py`.

Each rate is the best of three calls, in CPU time. "tables" is the first call, which builds them.
"""

import time
import timeit
from collections.abc import Callable
from fractions import Fraction

import numpy as np
import opendp.prelude as dp
from tabulate import tabulate

from topdown.privacy.mechanisms import Gaussian, Geometric, Mechanism
from topdown.privacy.randomness import Stream
from topdown.privacy.samplers import bernoulli, choose, gaussian, geometric

LAWS = [
    *(Gaussian(Fraction(sigma2)) for sigma2 in (10, 8000, 10**6, 10**18)),
    *(Geometric(Fraction(scale)) for scale in (2, 1000, 10**9)),
]


def seconds(call: Callable[[], object], repeat: int = 3) -> float:
    return min(timeit.repeat(call, timer=time.process_time, repeat=repeat, number=1))


def opendp_rate(noise: Mechanism) -> float:
    space = dp.vector_domain(dp.atom_domain(T="i64"))
    if noise.name == "geometric":
        mechanism = dp.m.make_laplace(space, dp.l1_distance(T="i64"), float(noise.parameter))
    else:
        mechanism = dp.m.make_gaussian(space, dp.l2_distance(T="i64"), float(noise.parameter) ** 0.5)
    zeros = np.zeros(10_000, np.int64)
    return len(zeros) / seconds(lambda: mechanism(zeros))


def row(noise: Mechanism, stream: Stream) -> list[object]:
    sample = gaussian if isinstance(noise, Gaussian) else geometric
    tables = seconds(lambda: sample(noise.parameter, 1, stream), repeat=1)
    size = 8_000_000 if noise.parameter < 10**6 else 500_000
    ours, theirs = size / seconds(lambda: sample(noise.parameter, size, stream)), opendp_rate(noise)
    return [noise.name, float(noise.parameter), 1e3 * tables, ours / 1e6, theirs / 1e6, ours / theirs]


def main() -> None:
    dp.enable_features("contrib")
    stream = Stream.open(None)
    headers = ["law", "σ² or scale", "tables, ms", "million/s", "OpenDP, million/s", "ratio"]
    print(
        tabulate(
            [row(noise, stream) for noise in LAWS], headers, floatfmt=["", "g", ".0f", ".1f", ".3f", ".0f"]
        )
    )
    trials = seconds(lambda: bernoulli(2015, Fraction(4), 8_000_000, stream))
    print(f"\nbernoulli: {8 / trials:.0f} million/s")
    scores = np.random.default_rng(0).integers(0, 100, (1_000_000, 116), np.int8)
    choices = seconds(lambda: choose(scores, Fraction(1, 2), stream))
    print(f"choose, a million areas x 116 options: {choices:.1f} s")


if __name__ == "__main__":
    main()
