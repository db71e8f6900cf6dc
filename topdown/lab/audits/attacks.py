"""Scores by which someone who knows everybody else might tell two neighbouring inputs apart.

Each attack takes one part's stored answers, `(inputs, trials, areas, entries)`, to a score of each trial of
the first two inputs, `(2, trials)`. Any score gives a valid bound; these give a high one if there is a fault.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from topdown.common.arrays import Floats, Ints
from topdown.lab.audits.probes import ORIGIN, SIBLING, TARGET
from topdown.pipeline.privacy import Privacy
from topdown.privacy.proposal import Query


def scores(privacy: Privacy, query: Query, first: Ints, second: Ints) -> dict[str, NDArray[Any]]:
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
        "likelihood ratio": _likelihood(privacy, query, answers[:2]),
        **{name: same.all(axis=-1) for name, same in matches.items()},
    }


def _likelihood(privacy: Privacy, query: Query, answers: Ints) -> Floats:
    """The logarithm of the likelihood ratio that the manifest implies, but for a constant."""
    first, last = query.margin.index[[0, -1]]
    came = _sign(query, answers[:, :, TARGET], last, privacy.records_per_person)
    if privacy.neighbours == "add-remove":
        return came
    origin = answers[:, :, TARGET if privacy.local else ORIGIN]
    return came - _sign(query, origin, first, privacy.records_per_person)


def _sign(query: Query, answers: Ints, entry: int, records: int) -> Floats:
    """How strongly an area's answers suggest that a person's records count towards an entry."""
    parameter = float(query.noise.parameter)
    match query.noise.name:
        case "discrete_gaussian":
            sign = answers[..., entry] * (records / parameter)
        case "geometric":
            sign = answers[..., entry].clip(0, records) * (2 / parameter)
        case "exponential":
            sign = (answers[..., 0] == entry) * (records * parameter)
        case _:
            sign = answers[..., entry] * parameter
    return np.asarray(sign, np.float64)
