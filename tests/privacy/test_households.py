"""Every neighbour of some small towns, through the real join: no query moves by more than its sensitivity.

The towns' households stand below, at and past the cap, so a person who moves pushes another past it.
"""

import itertools

import numpy as np
import pandas as pd
import pytest

from topdown.common.arrays import Counts
from topdown.inputs.cells import with_headings
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_input
from topdown.pipeline.budget import allocate
from topdown.pipeline.model import load_pipeline
from topdown.privacy.measure import answer

CAP = 2
HOMES = [(), (0,), (1,), (0, 0), (0, 1), (1, 1), (0, 0, 0), (0, 0, 1), (0, 1, 1), (1, 1, 1)]
"""Each member is a child (1) or not (0)."""
KEYS = range(4)
"""Each kind of household stands under several keys, since the key decides whom the cap leaves out."""


def answers_of_each_household(record, privacy):
    """The budget, and for each of its queries what a household adds: `{(key, members): entries}`."""
    homes = list(itertools.product(KEYS, HOMES))

    amounts = {"from": 0, "to": 10, "levels": ["zone"], "share": "1/9"}
    found = {}
    for members in HOMES[1:]:
        households = pd.DataFrame(
            {"key": KEYS, "zone": [f"z{key}" for key in KEYS], "rent": 99 * (len(members) % 2)}
        )
        persons = pd.DataFrame(
            [(key, each, 99 * each) for key in KEYS for each in members], columns=["key", "child", "pay"]
        )
        settings = {
            "input": {"area": "zone", "derive": {"children": {"members": {"child": [1]}}}},
            "geography": {"area": "zone", "levels": {"zone": {"column": "zone"}}},
            "attributes": {"children": {"from": 0, "to": 1, "top_code": True}},
            "queries": {"total": [], "shared": ["children"]},
            "sums": {"rent": amounts},
            "privacy": {"rho": 1, **privacy},
        }
        if record == "household":
            settings["input"] |= {"path": households, "members": {"path": persons, "key": "key"}}
        else:
            settings["input"] |= {
                "path": persons,
                "households": {"path": households, "key": "key", "max_persons": CAP},
            }
            settings["attributes"]["child"] = [0, 1]
            settings["queries"] |= {"own": ["child"], "both": ["child", "children"]}
            settings["sums"]["pay"] = amounts
        pipeline = with_headings(load_pipeline(settings, geography=households[["zone"]]))
        budget, rows = allocate(pipeline), list(read_input(pipeline, read_geography(pipeline)))
        for query in budget.every_query:
            table = Counts.join(
                [each.weighted(query.amount) if query.amount else each.counts for each in rows]
            )
            added = found.setdefault(query.name, dict.fromkeys(homes, np.zeros(query.margin.size, int)))
            added |= {(key, members): row for key, row in enumerate(answer([table], len(KEYS), query.margin))}
    return budget, found


def additions(protect):
    """Pairs of a household before and after one unit is added."""
    for key, before, after in itertools.product(KEYS, HOMES, HOMES):
        one_more = any(after[:k] + after[k + 1 :] == before for k in range(len(after)))
        if (not before) if protect == "household" else one_more:
            yield (key, before), (key, after)


@pytest.mark.parametrize("neighbours", ["add-remove", "replace"])
@pytest.mark.parametrize("protect", ["person", "household"])
@pytest.mark.parametrize("record", ["household", "member"])
def test_no_neighbour_moves_a_query_by_more_than_its_sensitivity(record, protect, neighbours):
    budget, found = answers_of_each_household(record, {"protect": protect, "neighbours": neighbours})
    for query in budget.every_query:
        added = found[query.name]
        gains = np.unique([added[after] - added[before] for before, after in additions(protect)], axis=0)
        shifts = list(gains)
        if neighbours == "replace":  # One unit goes and one comes, in the same area or in another.
            shifts = [each for a, b in itertools.product(gains, gains) for each in (a - b, np.append(a, -b))]
        claimed = budget.contribution.sensitivity(query.margin, query.amount)
        assert claimed.l1 / 4 <= max(np.abs(each).sum() for each in shifts) <= claimed.l1, query.name
        assert max(each @ each for each in shifts) <= claimed.l2_squared, query.name
        if query.name in ("total", "own"):
            assert max(np.abs(each).sum() for each in shifts) == claimed.l1


def test_a_persons_own_attributes_cost_less_than_shared_ones():
    budget, _ = answers_of_each_household("member", {"neighbours": "add-remove"})
    l1 = {
        query.name: budget.contribution.sensitivity(query.margin, query.amount).l1
        for query in budget.every_query
    }
    assert l1 == {"total": 1, "own": 2, "shared": 2 * CAP, "both": 2 * CAP, "pay": 2 * 5, "rent": 2 * CAP * 5}


HEAD = {"role": ["head"]}
WAYS_TO_NAME_A_HEAD = {
    "key": ({"head": HEAD}, []),
    "tie": ({}, [{"release": "homes", "by": [], "head": HEAD}]),
    "heads' rows": ({"where": HEAD, "columns": []}, []),
}


def heads_who_leave():
    """Households of up to four, each with what is left if its head goes and another member is promoted."""
    for size in range(1, 5):
        for sexes in itertools.product("fm", repeat=size):
            yield sexes, sexes[1:]


@pytest.mark.parametrize("cap", [1, 2, 3])
@pytest.mark.parametrize("way", WAYS_TO_NAME_A_HEAD)
def test_a_head_who_leaves_moves_no_query_by_more_than_its_sensitivity(way, cap):
    keys, ties = WAYS_TO_NAME_A_HEAD[way]
    pairs = list(heads_who_leave()) * 8  # Under several keys, which decide whom the cap leaves out.
    zones = pd.DataFrame({"zone": [f"z{key:03}" for key in range(len(pairs))]})
    amounts = {"column": "pay", "from": 0, "to": 10, "levels": ["zone"], "share": "1/9"}
    answers = []
    for homes in zip(*pairs, strict=True):
        rows = [
            (key, zones.zone[key], "other" if place else "head", sex, 10 * (sex == "f"))
            for key, sexes in enumerate(homes)
            for place, sex in enumerate(sexes)
        ]
        persons = pd.DataFrame(rows, columns=["key", "zone", "role", "sex", "pay"])
        households = persons if "where" in keys else persons[["key"]].drop_duplicates()
        other = {"path": households, "key": "key", "max_persons": cap, **keys}
        settings = {
            "input": {"path": persons, "area": "zone", "households": other},
            "geography": {"area": "zone", "levels": {"zone": {"column": "zone"}}},
            "attributes": {"role": ["head", "other"], "sex": ["f", "m"]},
            "queries": {"total": [], "sex": ["sex"], "role": ["role"], "both": ["role", "sex"]},
            "sums": {
                "pay": amounts,
                "pay_of_heads": amounts | {"where": HEAD},
                "by": amounts | {"by": ["role"]},
            },
            "ties": ties,
            "privacy": {"rho": 1, "neighbours": "add-remove"},
        }
        pipeline = with_headings(load_pipeline(settings, geography=zones))
        budget, chunks = allocate(pipeline), list(read_input(pipeline, read_geography(pipeline)))
        answers.append(
            [
                answer([c.weighted(q.amount) if q.amount else c.counts for c in chunks], len(zones), q.margin)
                for q in budget.every_query
            ]
        )
    for query, before, after in zip(budget.every_query, *answers, strict=True):
        shifts = before - after
        claimed = budget.contribution.sensitivity(query.margin, query.amount)
        assert np.abs(shifts).sum(axis=1).max() <= claimed.l1, query.name
        assert (shifts**2).sum(axis=1).max() <= claimed.l2_squared, query.name
        if query.name == "both" and cap > 1:
            assert np.abs(shifts).sum(axis=1).max() == claimed.l1 == 4
        if query.name == "sex" and way != "heads' rows":
            assert claimed.l1 == 2
