"""Attacks that tell two neighbouring inputs apart, and the lower confidence bound on ε or ρ that they give.

An attacker who knows everybody else gives each trial a score. Any score gives a valid bound, and those here
give a high one if there is a fault.

The event "the score is at least t" has a chance p on one input and q on the other. (ε, δ)-DP implies
p ≤ exp(ε) q + δ, and ρ-zCDP implies that the two coins' Rényi divergence of each order α is at most αρ.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

from topdown.common.arrays import Floats, Ints
from topdown.lab.audits.probes import SIBLING, TARGET, Claimed
from topdown.privacy.mechanisms import Gaussian, Geometric, Median

Implied = Callable[[Floats, Floats], Floats]
"""The least budget that allows an event to have the chances p and q, where p ≥ q."""

_PILOT = 4  # One trial in so many serves to choose the event, and is left out of the bound.
_THRESHOLDS = 48  # The event is chosen among about so many.
_ORDERS = 1 + np.geomspace(1e-3, 1e3, 25)[:, None]  # Every order gives a valid bound on ρ.


def least_epsilon(delta: float) -> Implied:
    return lambda p, q: np.log(np.maximum(p - delta, q) / q)


def least_rho(p: Floats, q: Floats) -> Floats:
    terms = [_ORDERS * np.log(a) + (1 - _ORDERS) * np.log(b) for a, b in ((p, q), (1 - p, 1 - q))]
    return np.asarray((np.logaddexp(*terms) / (_ORDERS - 1) / _ORDERS).max(axis=0))


def lower_bound(first: Floats, second: Floats, implied: Implied, risk: float) -> float:
    """A bound that passes the true budget with a chance of at most `risk`.

    `first` and `second` are `(trials,)`, each of independent scores. They may depend on one another.
    """
    pilot = np.arange(len(first)) % _PILOT == 0
    values = np.unique([first[pilot], second[pilot]])
    thresholds = values[:: len(values) // _THRESHOLDS + 1]
    best = int(_bounds(first[pilot], second[pilot], thresholds, implied, risk).argmax())
    direction, threshold = divmod(best, len(thresholds))
    return float(_bounds(first[~pilot], second[~pilot], thresholds[[threshold]], implied, risk)[direction])


def _bounds(first: Floats, second: Floats, thresholds: Floats, implied: Implied, risk: float) -> Floats:
    """`(4 x thresholds,)`: for scores below a threshold or not, as the likelier event on either input."""
    trials = len(first)
    a, b = (np.sort(scores).searchsorted(thresholds) for scores in (first, second))
    likely = np.concatenate([a, b, trials - a, trials - b])
    unlikely = np.concatenate([b, a, trials - b, trials - a])
    p, q = _least_chance(likely, trials, risk / 2), 1 - _least_chance(trials - unlikely, trials, risk / 2)
    bounds = np.zeros(len(p))
    bounds[p > q] = implied(p[p > q], q[p > q])
    return bounds


def _least_chance(successes: Ints, trials: int, risk: float) -> Floats:
    """The one-sided bound of Clopper and Pearson."""
    return np.where(successes > 0, betaincinv(np.maximum(successes, 1), trials - successes + 1, risk), 0.0)


def scores(claimed: Claimed, first: Ints, second: Ints) -> dict[str, NDArray[Any]]:
    """Each attack's scores `(2, trials)`, from two runs' answers `(inputs, trials, areas, entries)`.

    Comparing the runs gives half as many independent trials.
    """
    answers = np.concatenate([first, second], axis=1)
    target = answers[:2, :, TARGET]
    matches = {
        "no noise where nobody lives": target == 0,
        "noise shared between cells": target == target[..., :1],
        "noise shared between siblings": target == answers[:2, :, SIBLING],
        "noise shared between batches": target == answers[2, :, TARGET],
        "noise shared between runs": second[:2, :, TARGET] == first[0, :, TARGET],
    }
    return {
        "likelihood ratio": _likelihood(claimed, answers[:2]),
        **{name: same.all(axis=-1) for name, same in matches.items()},
    }


def _likelihood(claimed: Claimed, answers: Ints) -> Floats:
    """The logarithm of the likelihood ratio that the manifest implies, but for a constant."""
    noise, parameter = claimed.query.noise, float(claimed.query.noise.parameter)
    drawn = answers.reshape(*answers.shape[:2], -1)
    if isinstance(noise, Median):
        scores = [
            noise.scores(each.round().astype(np.int64).reshape(-1, noise.values)) for each in claimed.truth
        ]
        gaps = scores[0] - scores[1]
        return np.asarray(gaps[np.arange(len(gaps)), drawn].sum(axis=-1) * parameter)
    first, second = claimed.truth.reshape(2, -1)
    moved = np.flatnonzero(first != second)
    first, second, drawn = first[moved], second[moved], drawn[..., moved]
    if isinstance(noise, Geometric):
        return np.asarray((np.abs(drawn - first) - np.abs(drawn - second)).sum(axis=-1) / parameter)
    weight = 1 / parameter if isinstance(noise, Gaussian) else parameter
    return np.asarray(drawn @ (second - first) * weight)
