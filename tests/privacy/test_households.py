"""Every neighbour of some small towns, through the real join: no query moves by more than its sensitivity.

The towns' households stand below, at and past the cap, so a person who moves pushes another past it.
"""

import itertools
from functools import partial

import numpy as np
import pandas as pd
import pytest

from topdown.common.arrays import Counts
from topdown.inputs.cells import with_headings, with_household_columns
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_input
from topdown.pipeline.budget import allocate
from topdown.pipeline.model import load_pipeline
from topdown.privacy.measure import answer
from topdown.privacy.sensitivity import Sensitivity

CAP = 2
HOMES = [each for size in range(5) for each in itertools.combinations_with_replacement((0, 1), size)]
"""Each member is a child (1) or not (0)."""
KEYS = range(4)
"""Each kind of household stands under several keys, since the key decides whom the cap leaves out."""


def answers_of_each_household(record, privacy, complete=with_headings):
    """The budget, and for each of its queries what a household adds: `{(key, members): entries}`."""
    homes = list(itertools.product(KEYS, HOMES))

    amounts = {"from": 0, "to": 10, "levels": ["zone"], "share": "1/9"}
    found = {}
    for members in HOMES[1:]:
        households = pd.DataFrame(
            {"key": KEYS, "zone": [f"z{key}" for key in KEYS], "rent": 10 * (len(members) % 2)}
        )
        persons = pd.DataFrame(
            [(key, each, 10 * each) for key in KEYS for each in members], columns=["key", "child", "pay"]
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
            settings["input"]["derive"]["size"] = {"members": {}}
            settings["attributes"]["size"] = {"from": 1, "to": 2, "top_code": True}
            counted = {
                "share": "1/9",
                "head": ["role"],
                "cap": CAP if privacy["protect"] == "household" else None,
            }
            settings["member_counts"] = {"size": counted, "children": counted}
        else:
            settings["input"] |= {
                "path": persons,
                "households": {"path": households, "key": "key", "max_persons": CAP},
            }
            settings["attributes"]["child"] = [0, 1]
            settings["queries"] |= {"own": ["child"], "both": ["child", "children"]}
            settings["sums"]["pay"] = amounts
        pipeline = complete(load_pipeline(settings, geography=households[["zone"]]))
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
@pytest.mark.parametrize("record", ["household", "member", "member within the cap"])
def test_no_neighbour_moves_a_query_by_more_than_its_sensitivity(record, protect, neighbours):
    complete = partial(with_household_columns, warn=True) if "cap" in record else with_headings
    budget, found = answers_of_each_household(
        record, {"protect": protect, "neighbours": neighbours}, complete
    )
    for query in budget.every_query:
        added = found[query.name]
        gains = np.unique([added[after] - added[before] for before, after in additions(protect)], axis=0)
        shifts = list(gains)
        if neighbours == "replace":  # One unit goes and one comes, in the same area or in another.
            shifts = [each for a, b in itertools.product(gains, gains) for each in (a - b, np.append(a, -b))]
        claimed = budget.contribution.sensitivity(query.margin, query.amount)
        assert claimed.l1 / 4 <= max(np.abs(each).sum() for each in shifts) <= claimed.l1, query.name
        assert max(each @ each for each in shifts) <= claimed.l2_squared, query.name
        if query.name in ("total", "own", "members counted in size", "members counted in children"):
            assert max(np.abs(each).sum() for each in shifts) == claimed.l1


def test_a_count_of_members_costs_a_household_what_the_total_of_persons_does():
    budget, found = answers_of_each_household("household", {"protect": "person"})
    for query in budget.queries("members", 0):
        assert budget.contribution.sensitivity(query.margin, query.amount) == Sensitivity(2, 2)
    assert found["members counted in size"][0, (0, 0, 1, 1)] == 4  # Past the top code too.


def test_a_persons_own_attributes_cost_less_than_shared_ones():
    budget, _ = answers_of_each_household("member", {"neighbours": "add-remove"})
    l1 = {
        query.name: budget.contribution.sensitivity(query.margin, query.amount).l1
        for query in budget.every_query
    }
    assert l1 == {"total": 1, "own": 1, "shared": 5, "both": 5, "pay": 5, "rent": 5 * 5}


HEAD = {"role": ["head"]}
WAYS_TO_NAME_A_HEAD = {
    "key": ({"head": HEAD}, []),
    "tie": ({}, [{"release": "homes", "by": [], "head": HEAD}]),
    "heads' rows": ({"where": HEAD, "columns": []}, []),
}


def heads_who_leave():
    """Households of up to five, each with what is left if its head goes and another member is promoted."""
    for size in range(1, 6):
        for sexes in itertools.product("fm", repeat=size):
            yield sexes, sexes[1:]


@pytest.mark.parametrize("cap", [1, 2, 3])
@pytest.mark.parametrize("way", WAYS_TO_NAME_A_HEAD)
def test_a_head_who_leaves_moves_no_query_by_more_than_its_sensitivity(way, cap):
    keys, ties = WAYS_TO_NAME_A_HEAD[way]
    pairs = list(heads_who_leave()) * 6  # Under several keys, which decide whom the cap leaves out.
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
            "input": {
                "path": persons,
                "area": "zone",
                "households": other,
                "derive": {"size": {"members": {}}},
            },
            "geography": {"area": "zone", "levels": {"zone": {"column": "zone"}}},
            "attributes": {"role": ["head", "other"], "sex": ["f", "m"], "size": {"from": 1, "to": 5}},
            "queries": {"total": [], "sex": ["sex"], "role": ["role"], "both": ["role", "sex"]}
            | {"shared": ["size", "sex"], "all": ["size", "role", "sex"]},
            "sums": {
                "pay": amounts,
                "pay_of_heads": amounts | {"where": HEAD},
                "size": amounts | {"column": "size", "to": 5},
                "by_size": amounts | {"by": ["size"]},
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
        if query.name == "both":
            assert np.abs(shifts).sum(axis=1).max() == claimed.l1 == 3
        if query.name == "sex" and way != "heads' rows":
            assert claimed.l1 == 1


@pytest.mark.parametrize("head", [["role"], []])
def test_a_count_that_reads_the_heads_mark_allows_for_the_member_who_is_promoted(head):
    """The head of a couple leaves, and the partner becomes one who lives alone: both leave the count."""
    zones, found = pd.DataFrame({"key": [1], "zone": ["z"]}), []
    for roles in ["head", "partner"], ["alone"]:
        members = {
            "path": pd.DataFrame({"key": 1, "role": roles}),
            "key": "key",
            "intended": ["absent_values"],
        }
        derive = {"coupled": {"members": {"role": {"not": ["alone"]}}}}
        settings = {
            "input": {"path": zones, "area": "zone", "members": members, "derive": derive},
            "geography": {"area": "zone", "levels": {"zone": {"column": "zone"}}},
            "attributes": {"coupled": {"from": 0, "to": 2}},
            "queries": {"coupled": ["coupled"]},
            "member_counts": {"coupled": {"share": "1/2", "head": head, "per_person": 1}},
            "privacy": {"rho": 1, "neighbours": "add-remove"},
        }
        pipeline = load_pipeline(settings, geography=pd.DataFrame({"zone": ["y", "z"]}))
        budget, (rows,) = allocate(pipeline), read_input(pipeline, read_geography(pipeline))
        (query,) = budget.queries("members", 0)
        found.append(answer([rows.weighted(query.amount)], 2, query.margin).sum())
    assert found == [2, 0]
    assert budget.contribution.sensitivity(query.margin, query.amount) == Sensitivity(2, 4)
