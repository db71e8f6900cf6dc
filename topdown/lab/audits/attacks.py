"""Scores by which someone who knows everybody else might tell two neighbouring inputs apart.

Each attack takes one query's stored answers, `(inputs, trials, areas, entries)`, to a score of each trial of
the first two inputs, `(2, trials)`. Any score gives a valid bound; these give a high one if there is a fault.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from topdown.common.arrays import Floats, Ints
from topdown.lab.audits.neighbours import SIBLING, TARGET
from topdown.lab.audits.probes import Claimed
from topdown.privacy.mechanisms import Gaussian, Geometric, Median


def scores(claimed: Claimed, first: Ints, second: Ints) -> dict[str, NDArray[Any]]:
    """Each attack's scores, from two runs. Comparing the runs gives half as many independent trials."""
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
    return np.asarray(
        drawn @ (second - first) * (1 / parameter if isinstance(noise, Gaussian) else parameter)
    )
