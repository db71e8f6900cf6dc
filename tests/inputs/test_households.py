import numpy as np
import pandas as pd
import pytest

from topdown.common.errors import UserError
from topdown.inputs import household_files
from topdown.inputs.cells import with_headings, with_household_columns
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_input, read_left_out
from topdown.pipeline.budget import allocate
from topdown.pipeline.model import load_pipeline
from topdown.release.manifest import public_pipeline, restore_pipeline

ZONES = pd.DataFrame({"zone": ["a", "b", "c"]})
HEAD = {"role": ["head"]}
DERIVE = {
    "size": {"members": {}},
    "kids": {"members": {"age": {"from": 0, "to": 4}}},
    "elder": {"head": "age"},
}
SHARED = {
    "size": {"from": 1, "to": 5, "top_code": True},
    "kids": {"from": 0, "to": 2, "top_code": True},
    "elder": {"breaks": [5, 8]},
    "tenure": ["own", "rent"],
}
OWN = {"role": ["other", "head"], "age": {"from": 0, "to": 9}}
PART = {"from": 0, "to": 99, "levels": ["zone"], "share": "1/10"}


def country(seed, count=40):
    rng = np.random.default_rng(seed)
    homes = pd.DataFrame({"id": rng.permutation(count) + 1, "zone": rng.choice(ZONES.zone, count)})
    homes = homes.assign(tenure=rng.choice(["own", "rent"], count), rent=rng.integers(0, 200, count))
    people = pd.DataFrame({"id": np.repeat(homes.id, rng.integers(1, 8, count))}).reset_index(drop=True)
    people["role"] = np.where(people.id.duplicated(), "other", "head")
    people["age"] = rng.integers(5 * (people.role == "head"), 10)
    people["pay"] = rng.integers(0, 99, len(people))
    return homes, people.sample(frac=1, random_state=seed).reset_index(drop=True)


def settings(homes, people, cap=None):
    other = {"key": "id", "head": HEAD}
    source = {"path": homes, "members": other | {"path": people}}
    if cap:
        source = {"path": people, "households": other | {"path": homes, "max_persons": cap}}
    return {
        "input": source | {"area": "zone", "derive": DERIVE},
        "geography": {"path": ZONES, "area": "zone", "levels": {"zone": {"column": "zone"}}},
        "attributes": SHARED | (OWN if cap else {}),
        "queries": {"total": [], "tenure": ["tenure"]} | ({"age": ["age"]} if cap else {}),
        "sums": {"rent": PART, "size": PART, "elder": PART} | ({"pay": PART} if cap else {}),
        "privacy": {"rho": 1},
    }


def records(content, overrides=None, scratch=None):
    pipeline = with_household_columns(load_pipeline(content, overrides), warn=True)
    schema, frames = pipeline.cells, []
    for (areas, cells, _), amounts in read_input(pipeline, read_geography(pipeline), scratch):
        columns = {
            axis.name: np.array(axis.values)[schema.positions(axis, cells)] for axis in schema.attributes
        }
        sums = {f"sum_{name}": values for name, values in amounts.items()}
        frames.append(pd.DataFrame({"zone": ZONES.zone.to_numpy()[areas], **columns, **sums}))
    return ordered(pd.concat(frames))


def ordered(frame):
    return sorted(map(tuple, frame[sorted(frame)].to_numpy().tolist()))


def plain_join(homes, people):
    members, heads = people.groupby("id"), people[people.role == "head"].set_index("id").age
    homes = homes.set_index("id").rename(columns={"rent": "sum_rent"})
    homes = homes.assign(sum_size=members.size(), sum_elder=heads, size=members.size().clip(upper=5))
    homes["kids"] = (people.age < 5).groupby(people.id).sum().clip(upper=2)
    return homes.assign(elder=np.where(homes.sum_elder < 8, "5-7", "8+"))


@pytest.mark.parametrize("seed", range(3))
def test_both_kinds_of_record_equal_a_plain_join(seed):
    homes, people = country(seed)
    joined = plain_join(homes, people)
    assert records(settings(homes, people)) == ordered(joined)
    members = people.join(joined, on="id").rename(columns={"pay": "sum_pay"}).drop(columns="id")
    assert records(settings(homes, people, cap=7)) == ordered(members)


def test_a_join_in_many_rounds_on_disk_gives_the_same_and_leaves_no_file(tmp_path, monkeypatch):
    content = settings(*country(0), cap=3)
    expected = records(content)
    monkeypatch.setattr(household_files, "_ROWS_AT_ONCE", 20)
    assert records(content, scratch=tmp_path) == expected and not list(tmp_path.iterdir())


def test_the_cap_keeps_every_head_whatever_the_order_of_the_rows():
    homes, people = country(1)
    kept = records(settings(homes, people, cap=2))
    assert len(kept) == people.groupby("id").size().clip(upper=2).sum()
    assert sum("head" in row for row in kept) == len(homes)
    assert records(settings(homes[::-1], people[::-1], cap=2)) == kept
    pipeline = load_pipeline(settings(homes, people, cap=2))
    left_out = read_left_out(pipeline, read_geography(pipeline)).counts
    assert left_out.sum() == len(people) - len(kept) and (left_out > 0).all()


def test_a_person_who_leaves_lets_in_at_most_one_other():
    homes, people = country(2, count=4)
    own = {"attributes": OWN, "queries": {"age": ["age"]}, "sums": {"pay": PART}}
    before = pd.Series(records(settings(homes, people, cap=3), own)).value_counts()
    swaps = 0
    for row in people.index[people.role == "other"]:
        after = pd.Series(records(settings(homes, people.drop(row), cap=3), own)).value_counts()
        change = after.sub(before, fill_value=0)
        assert change.clip(lower=0).sum() <= 1 and change.clip(upper=0).sum() >= -1
        swaps += change.max() == 1
    assert swaps


def test_keys_may_have_parts_other_headings_and_a_spreadsheets_spelling():
    homes, people = country(0)
    expected = records(settings(homes, people))
    homes = homes.assign(block=(homes.id // 7).map("{:03}".format), id=homes.id % 7)
    people = people.assign(block=people.id // 7, id=(people.id % 7).map("{}.0".format)).rename(
        columns={"id": "hh"}
    )
    assert records(settings(homes, people), {"input.members.key": {"block": "block", "id": "hh"}}) == expected


def test_the_area_may_be_in_either_file():
    homes, people = country(0)
    expected, placed = records(settings(homes, people, cap=3)), people.merge(homes[["id", "zone"]])
    assert records(settings(homes, placed, cap=3)) == expected
    assert records(settings(homes.drop(columns="zone"), placed, cap=3)) == expected


HOMES, PEOPLE = "id,zone,tenure,rent\n1,a,own,0\n", "id,role,age,pay,zone\n1,head,9,1,a\n"


@pytest.mark.parametrize("cap", [None, 3])
@pytest.mark.parametrize(
    ("home", "person", "message"),
    [
        ("", "2,head,9,1,a\n", "people.csv, line 3: id '2' is not a household of .*homes.csv"),
        ("01,b,own,0\n", "", "homes.csv, line 3: id '01' is repeated from .*homes.csv, line 2"),
        ("2,b,own,0\n", "2,other,9,1,b\n", "homes.csv, line 3: id '2' has no head"),
        ("", "1,head,8,1,a\n", "people.csv, line 3: id '1' has a second head here; .* line 2"),
        ("", "1,other,8,1,b\n", "people.csv, line 3: id '1' is in another area"),
        ("", ",other,8,1,a\n", "people.csv, line 3: id is missing"),
        ("2,b,own,\n", "2,head,9,1,b\n", "homes.csv, line 3: rent '' is not an amount"),
        ("2,b,own,0\n", "2,head,3,1,b\n", "people.csv, line 3: age '3' is below the first break of elder"),
    ],
)
def test_files_that_do_not_match_are_refused_with_the_line(tmp_path, cap, home, person, message):
    (tmp_path / "homes.csv").write_text(HOMES + home)
    (tmp_path / "people.csv").write_text(PEOPLE + person)
    with pytest.raises(UserError, match=message):
        records(settings(tmp_path / "homes.csv", tmp_path / "people.csv", cap))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attributes.size.top_code": False}, r"has size [67], which is not a value .* top_code"),
        ({"input.households.head": None}, "input.derive.elder: needs input.households.head"),
        ({"input.households.max_persons": None}, "max_persons"),
        ({"input.area": "ward"}, "neither .* has 'ward'"),
        ({"input.count": "pay", "sums": None}, "input.count: cannot go with households"),
        ({"privacy": {"epsilon": 1, "neighbours": "local"}, "sums": None}, "neighbours: local"),
        ({"input.households": None}, "input.derive: needs input.members or input.households"),
    ],
)
def test_settings_that_cannot_hold_are_refused(changes, message):
    with pytest.raises(UserError, match=message):
        records(settings(*country(0), cap=3), changes)


def test_a_column_of_both_files_must_be_placed():
    homes, people = country(0)
    both = settings(homes, people.assign(rent=1), cap=3)
    with pytest.raises(UserError, match="both the persons and the households have a column 'rent'"):
        records(both)
    assert records(both, {"input.households.columns": ["tenure", "rent"]}) == records(
        settings(homes, people, 3)
    )


def test_a_count_that_matches_nobody_is_refused():
    with pytest.raises(UserError, match=r"chlid.*absent_values"):
        records(settings(*country(0)), {"input.derive.kids.members": {"role": ["chlid"]}})


def variances(pipeline):
    return {query.name: query.noise.parameter for query in allocate(pipeline).every_query}


def test_a_persons_own_columns_are_cheap_only_where_the_headings_show_it(tmp_path):
    content = settings(*country(0), cap=3)
    known = with_headings(load_pipeline(content))
    assert (known.joined.shared, known.joined.shared_sums) == (tuple(SHARED), ("rent", "size", "elder"))
    assert variances(known)["tenure"] == 49 * variances(known)["age"]
    assert variances(restore_pipeline(public_pipeline(known))) == variances(known)
    lie = {"joined": {"record": "member", "max_persons": 1}, "input.households.path": tmp_path / "gone.csv"}
    unknown = variances(with_headings(load_pipeline(content, lie)))
    assert unknown["age"] == unknown["tenure"] == variances(known)["tenure"]


def test_a_sum_of_ones_own_is_shared_if_the_household_decides_who_counts():
    pipeline = load_pipeline(settings(*country(0), cap=3), {"sums.pay.where": {"tenure": ["own"]}})
    assert "pay" in with_headings(pipeline).joined.shared_sums


@pytest.mark.parametrize("faulty", [{}, {"tenure": "", "zone": "", "rent": None}])
def test_a_vacant_home_is_passed_over_where_a_record_is_a_person(faulty):
    homes, people = country(0)
    wider = pd.concat([homes[:1].assign(id=10_000, **faulty), homes], ignore_index=True)
    assert records(settings(wider, people, cap=3)) == records(settings(homes, people, cap=3))
    with pytest.raises(UserError, match=r"is missing|is empty" if faulty else "has no member"):
        records(settings(wider, people))
    if faulty:
        with pytest.raises(UserError, match=r"is missing|is empty"):
            records(settings(wider, pd.concat([people, people[:1].assign(id=10_000)]), cap=3))
