import numpy as np
import pandas as pd
import pytest
from exported import counts, tally
from worlds import SHARED_DATA, needs_shared_data

import topdown
from topdown.common.errors import UserError
from topdown.pipeline.model import load_pipeline
from topdown.publish.export import export
from topdown.us import census as layouts

CELL = ["gq_type", "voting_age", "hispanic", "race"]
PERSON_TABLES = [field for name in ("P1", "P2", "P3", "P4") for field in layouts.TABLES[name].fields]
HUGE = {"privacy.rho": "1e9"}


def release(pipeline, out, overrides=None, seed=1):
    topdown.run(pipeline, out, overrides=overrides, workers=1, seed=seed)
    return out


def read_summary(folder):
    """Every state's records, with the four files side by side."""
    states = []
    for header in sorted(folder.glob("*geo*.pl")):
        files = {header: layouts.GEO_FIELDS}
        for segment in layouts.SEGMENTS:
            files[header.with_name(header.name.replace("geo", f"{segment:05}"))] = layouts.segment_fields(
                segment
            )
        options = {"sep": "|", "header": None, "dtype": str, "encoding": "latin-1", "na_filter": False}
        parts = [pd.read_csv(path, **options).set_axis(fields, axis=1) for path, fields in files.items()]
        state = pd.concat([part.set_index("LOGRECNO") for part in parts], axis=1)
        states.append(state.loc[:, ~state.columns.duplicated()])
    return pd.concat(states).set_index("GEOCODE").sort_index()


def blocks(summary, fields):
    return summary.loc[summary.SUMLEV == "750", fields]


def assert_adds_up(summary):
    """By the numbering of the Bureau's tables, and not by the matrices that wrote them."""
    cells = summary.filter(regex=r"^[PH]00\d{5}$").replace("", "0").astype(int)
    races = {1: [2, 9], 2: range(3, 9), 9: [10, 26, 47, 63, 70], 10: range(11, 26), 26: range(27, 47)}
    races |= {47: range(48, 63), 63: range(64, 70), 70: [71]}
    origins = {1: [2, 3]} | {total + 2: [k + 2 for k in parts] for total, parts in races.items()}
    subtotals = {"P001": races, "P002": origins, "P003": races, "P004": origins, "H001": {1: [2, 3]}}
    subtotals["P005"] = {1: [2, 7], 2: range(3, 7), 7: range(8, 11)}
    for table, sums in subtotals.items():
        for total, parts in sums.items():
            assert cells[f"{table}{total:04}"].equals(cells[[f"{table}{k:04}" for k in parts]].sum(axis=1))
    assert cells.P0010001.equals(cells.P0020001) and cells.P0010001.equals(summary.POP100.astype(int))
    smallest = cells[summary.SUMLEV == "750"]
    for level, digits in {"040": 2, "050": 5, "140": 11, "150": 12}.items():
        assert smallest.groupby(smallest.index.str[:digits]).sum().equals(cells[level == summary.SUMLEV])


@pytest.fixture(scope="module")
def country(tmp_path_factory):
    """A release of several made-up states, with blocks out of the order of their ids, and its housing."""
    folder = tmp_path_factory.mktemp("country")
    pipeline = topdown.synth(250, folder / "input")
    areas, people = (pd.read_parquet(pipeline.with_name(f"{name}.parquet")) for name in ("areas", "counts"))
    for table in areas, people:  # No real state has the code 03.
        table["geoid"] = table.geoid.str.replace("^01002", "03002", regex=True)
    areas["place"] = areas.geoid.str[:2] + areas.place.str[2:]
    aligned = {"geography.align": ["place"]}
    topdown.run(
        pipeline, folder / "persons", overrides=aligned, input=people, geography=areas, workers=1, seed=1
    )
    homes = {
        "input": {"area": "geoid", "wide": "occupancy"},
        "geography": {"area": "geoid", "levels": {"county": {"prefix": 5}, "block": {"prefix": 15}}},
        "attributes": {"occupancy": ["occupied", "vacant"]},
        "queries": {"detailed": ["occupancy"]},
        "privacy": {"rho": "1e9"},
    }
    vacant = areas.housing_units // 9
    units = pd.DataFrame({"geoid": areas.geoid, "vacant": vacant, "occupied": areas.housing_units - vacant})
    topdown.run(homes, folder / "housing", input=units, geography=areas, workers=1)
    export(folder / "persons", folder / "pl94", format="pl94", housing=folder / "housing")
    export(folder / "persons", folder / "ppmf", format="ppmf")
    return folder


@pytest.fixture(params=["synthetic", pytest.param("providence", marks=[needs_shared_data, pytest.mark.slow])])
def summary_files(request):
    real = request.param == "providence"
    return SHARED_DATA / "providence-2018" if real else request.getfixturevalue("country") / "pl94"


@pytest.mark.slow
def test_at_a_huge_budget_summary_files_come_back_cell_for_cell(summary_files, tmp_path):
    pipeline = topdown.import_pl94(summary_files, tmp_path / "input")
    persons = release(pipeline, tmp_path / "persons", HUGE)
    housing = release(pipeline.with_name("housing.yaml"), tmp_path / "housing", HUGE)
    export(persons, tmp_path / "out", format="pl94", housing=housing)
    ours, theirs = read_summary(tmp_path / "out"), read_summary(summary_files)
    fields = [*PERSON_TABLES, *layouts.TABLES["H1"].fields, "GEOID", "STUSAB", "STATE", "COUNTY", "TRACT"]
    fields += ["BLKGRP", "BLOCK", "PLACE", "POP100"]
    pd.testing.assert_frame_equal(blocks(ours, fields), blocks(theirs, fields))
    assert set(ours.P0050001) == {""} and set(ours.NAME) == {"NOT PRIVATE (seeded)"}


@pytest.mark.slow
def test_at_the_2020_budget_every_subtotal_and_level_adds_up(summary_files, tmp_path):
    persons = release(topdown.import_pl94(summary_files, tmp_path / "input"), tmp_path / "persons", seed=None)
    summary = read_summary(export(persons, tmp_path / "out", format="pl94"))
    assert_adds_up(summary)
    assert set(summary.NAME) == set(summary.H0010001) == {""}
    again = topdown.import_pl94(tmp_path / "out", tmp_path / "again")
    found = pd.read_parquet(again.with_name("counts.parquet")).rename(columns={"geoid": "area"})
    assert tally(found, ["area", *CELL[1:]]) == tally(counts(persons, "block"), ["area", *CELL[1:]])
    assert not again.with_name("housing.yaml").exists() and not load_pipeline(again).constraints


def test_group_quarters_and_homes_are_those_of_their_releases(country):
    summary = read_summary(country / "pl94")
    assert "|0000001|" in min((country / "pl94").glob("*geo*.pl")).read_text("latin-1")
    assert_adds_up(summary)
    assert set(summary.STUSAB) == {"AL", "03"} and summary.HU100.equals(summary.H0010001)
    people, homes = counts(country / "persons", "block"), counts(country / "housing", "block")
    parts = {
        f"P005{k:04}": people[people.gq_type == kind] for kind, k in enumerate([3, 4, 5, 6, 8, 9, 10], 1)
    }
    parts |= {
        "H0010002": homes[homes.occupancy == "occupied"],
        "H0010003": homes[homes.occupancy == "vacant"],
    }
    for field, rows in parts.items():
        found = blocks(summary, field).astype(int)
        assert found[found > 0].to_dict() == tally(rows, "area")
    assert blocks(summary, "P0050001").astype(int).sum() > 0


def test_the_dictionary_names_every_field_in_order(country):
    dictionary = pd.read_csv(country / "pl94" / "dictionary.csv")
    assert dictionary.groupby("file").size().tolist() == [149, 152, 15, 97]
    meanings = dictionary.set_index("column").meaning
    assert meanings["P0010011"] == "Race: White; Black or African American"
    assert meanings["P0020008"].endswith("Not Hispanic or Latino: Asian alone")


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=[needs_shared_data, pytest.mark.slow])])
def test_an_exported_ppmf_imports_as_the_releases_own_counts(request, real, tmp_path):
    source = (
        SHARED_DATA / "perry-ppmf" / "persons.csv" if real else request.getfixturevalue("country") / "ppmf"
    )
    listed = (source.parent if real else source) / "areas.csv"
    made = release(topdown.import_ppmf(source, tmp_path / "input", blocks=listed), tmp_path / "release")
    topdown.import_ppmf(export(made, tmp_path / "out.csv", format="ppmf"), tmp_path / "again", public=True)
    found = pd.read_parquet(tmp_path / "again" / "counts.parquet").rename(columns={"geoid": "area"})
    assert tally(found, ["area", *CELL]) == tally(counts(made, "block"), ["area", *CELL])
    assert not real or found["count"].sum() == 10_588


def test_a_ppmf_has_the_2020_columns_and_widths(country):
    rows = pd.read_csv(country / "ppmf" / "ppmf.csv", dtype=str)
    widths = {"TABBLKST": 2, "TABBLKCOU": 3, "TABTRACTCE": 6, "TABBLKGRPCE": 1, "TABBLK": 4, "RTYPE": 1}
    widths |= {"GQTYPE_PL": 1, "VOTING_AGE": 1, "CENHISP": 1, "CENRACE": 2, "NOT_PRIVATE": 6}
    assert [(name, set(rows[name].str.len())) for name in rows] == [(name, {n}) for name, n in widths.items()]
    assert np.array_equal(rows.RTYPE, np.where(rows.GQTYPE_PL == "0", "3", "5"))
    assert rows.TABBLKGRPCE.equals(rows.TABBLK.str[0])


@pytest.mark.parametrize(
    ("ids", "problem"),
    [(["E01", "E02"], "'E01' is not a US census id"), (["01", "02"], "the same smallest areas")],
)
def test_housing_of_other_areas_is_refused(country, tmp_path, ids, problem):
    homes = {
        "input": {"area": "id"},
        "geography": {"area": "id", "levels": {"zone": {"column": "id"}}},
        "attributes": {"occupancy": ["vacant", "occupied"]},
        "queries": {"detailed": ["occupancy"]},
        "privacy": {"rho": 1},
    }
    units = pd.DataFrame({"id": ids, "occupancy": "vacant"})
    topdown.run(homes, tmp_path / "homes", input=units, geography=pd.DataFrame({"id": ids}), workers=1)
    with pytest.raises(UserError, match=problem):
        export(country / "persons", tmp_path / "out", format="pl94", housing=tmp_path / "homes")


@pytest.mark.slow
def test_a_dealt_release_is_exported_and_what_nothing_measured_is_empty(tmp_path, caplog):
    folder = topdown.synth(40, tmp_path / "input", schema="dhc").parent
    queries = {"origin": ["voting_age", "hispanic"], "race": ["race"], "quarters": ["gq_type"]}
    split = dict.fromkeys(["nation", "state", "county", "tract"], 1)
    split |= {level: {"weight": 1, "queries": {"origin": 1}} for level in ("block_group", "block")}
    changes = {"ties": None, "tables": None, "queries": queries, "privacy.split": split}
    made = release(folder / "detailed.yaml", tmp_path / "release", changes)
    summary = read_summary(export(made, tmp_path / "out", format="pl94"))
    people, tract = counts(made, "block"), summary[summary.SUMLEV == "140"].iloc[0]
    hispanic_adults = blocks(summary, "P0040002").astype(int)
    assert hispanic_adults[hispanic_adults > 0].to_dict() == tally(
        people.query("age >= 18 and hispanic == 2"), "area"
    )
    assert set(blocks(summary, "P0010003")) == set(blocks(summary, "P0050001")) == {""}
    assert int(tract.P0010003) == people.query("race == 1")["count"].sum() and tract.P0030003 == ""
    assert "did not measure all of P1 in every block_group and block," in caplog.text
    assert "did not measure all of P1" in " ".join((tmp_path / "out" / "methods.txt").read_text().split())
    rows = pd.read_csv(export(made, tmp_path / "ppmf.csv", format="ppmf", modelled=True))
    assert (rows.VOTING_AGE == 2).sum() == people.query("age >= 18")["count"].sum()
