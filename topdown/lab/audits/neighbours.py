"""The invented records of the noise audit: many trials of two inputs that differ by one protected unit.

On the first input one person lives in the *origin*, in the first cell, and on the second in the *target*,
in the last cell. Under add-remove the first input lacks the person. In the local model nobody may move, so
the person changes cell within the target. Amounts lie beyond their ends, for the kernel to clip.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from topdown.common.arrays import Counts, Ints
from topdown.geography.tree import Geography
from topdown.inputs.households import read_joined
from topdown.pipeline.households import Joined
from topdown.pipeline.model import Pipeline
from topdown.pipeline.sources import Input
from topdown.privacy.measure import Rows

TARGET, SIBLING, ORIGIN = 0, 1, -1
"""Positions among a trial's areas of one level."""
INPUTS = 3
"""The trials come in three batches: of the first input, of the second, and of the first again."""
_CROWDING = 3
"""A household has this many times the cap, so that a join which keeps too many shows."""


class _Homes(NamedTuple):
    """A household in each of `areas`. What members share is at its `last` values, or else at its first."""

    areas: Ints
    last: bool
    newcomers: int = 0
    """Further members, whose own attributes are at their last values."""


def invent(pipeline: Pipeline, geography: Geography, areas: Ints) -> list[Rows]:
    """`areas` numbers the smallest areas: `(inputs, trials, areas of a trial)`."""
    if pipeline.joined:
        return list(_joined(pipeline, pipeline.joined, geography, areas))
    last = np.full(areas.shape, -1)
    if pipeline.privacy.local:
        last[:] = 0
    elif pipeline.privacy.neighbours == "replace":
        last[::2, :, ORIGIN] = 0
    last[1, :, TARGET] = 1
    areas, last = areas[last >= 0], last[last >= 0]
    counts = Counts(
        areas, last * (pipeline.cells.size - 1), np.full(len(last), pipeline.privacy.records_per_person)
    )
    return [
        Rows(
            counts, {name: np.take(_beyond(*each.ends), last) for name, each in (pipeline.sums or {}).items()}
        )
    ]


def _joined(pipeline: Pipeline, joined: Joined, geography: Geography, areas: Ints) -> Iterator[Rows]:
    """The person moves between two crowded households and changes all that their members share, or else a
    whole household moves. The records come through the real join."""
    values = {
        f"attribute {k}": (axis.values[0], axis.values[-1])
        for k, axis in enumerate(pipeline.cells.attributes)
    }
    headings = dict(zip(pipeline.attributes, values, strict=True))
    shared, sums = [headings[name] for name in joined.shared], {}
    for k, (name, each) in enumerate((pipeline.sums or {}).items()):
        sums[name] = each.model_copy(update={"column": f"amount {k}"})
        values[f"amount {k}"] = tuple(each.values(np.array(_beyond(*each.ends))))
        shared += [f"amount {k}"] * (name in joined.shared_sums)

    def columns(last: bool, of_household: bool) -> dict[str, object]:
        return {name: pair[last] for name, pair in values.items() if (name in shared) == of_household}

    households, persons, size = [], [], _CROWDING * (joined.max_persons or 1)
    for number, homes in enumerate(_homes(pipeline, areas) * pipeline.privacy.records_per_person):
        ids = geography.levels[-1].ids.take(homes.areas.ravel()).to_pandas()
        keys = f"home {number} in " + ids
        households.append(pd.DataFrame({"key": keys, "area": ids, **columns(homes.last, True)}))
        for members, last in (size, homes.last and not homes.newcomers), (homes.newcomers, True):
            persons.append(pd.DataFrame({"key": keys.repeat(members), **columns(last, False)}))
    source = _source(joined, pd.concat(households), pd.concat(persons), headings, shared)
    return read_joined(pipeline.model_copy(update={"input": source, "sums": sums or None}), geography)


def _homes(pipeline: Pipeline, areas: Ints) -> list[_Homes]:
    first, second = areas[::2], areas[1]
    if pipeline.privacy.protect == "household":
        at_target, at_origin = [_Homes(second[..., TARGET], True)], [_Homes(first[..., ORIGIN], False)]
    else:
        at_target = [_Homes(first[..., TARGET], False), _Homes(second[..., TARGET], True, newcomers=1)]
        at_origin = [_Homes(first[..., ORIGIN], True, newcomers=1), _Homes(second[..., ORIGIN], False)]
    return at_target + at_origin * (pipeline.privacy.neighbours == "replace")


def _source(
    joined: Joined,
    households: pd.DataFrame,
    persons: pd.DataFrame,
    headings: dict[str, str],
    shared: list[str],
) -> Input:
    settings = {"area": "area", "columns": headings}
    if joined.record == "household":
        return Input.model_validate(
            {**settings, "path": households, "members": {"path": persons, "key": "key"}}
        )
    other = {"path": households, "key": "key", "max_persons": joined.max_persons, "columns": shared}
    return Input.model_validate({**settings, "path": persons, "households": other})


def _beyond(low: int, high: int) -> tuple[int, int]:
    return 2 * low - high, 2 * high - low
