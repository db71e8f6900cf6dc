import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from topdown.common.errors import UserError
from topdown.pipeline.model import load_pipeline
from topdown.pipeline.products import load_products
from topdown.us.census import GEO_FIELDS, SEGMENTS, TABLES, segment_fields
from topdown.us.pl94 import import_pl94

PROVIDENCE = Path(__file__).parents[3] / "shared" / "data" / "providence-2018"


def write_state(folder, name="al", code="01", seed=0):
    """Summary files of a state and its three blocks. Returns the blocks' persons `(3, 252)`."""
    rng = np.random.default_rng(seed)
    persons = rng.integers(1, 9, (3, 252)) * (rng.random((3, 252)) < 0.3)
    persons[2] = 0
    margins = {"P5": np.zeros((3, 8), int), "H1": np.array([[1, 40], [0, 0], [0, 0]])}
    margins["P5"][1, [1, 5]] = 3
    rows = [{"SUMLEV": "040", "GEOCODE": code, "POP100": persons.sum(), "NAME": 'Doña "Ana'}]
    for block, place in enumerate(["00100", "99999", "00100"]):
        geoid = f"{code}001000100100{block}"
        rows.append({"SUMLEV": "750", "GEOCODE": geoid, "POP100": 0, "PLACE": place, "SLDL18": "ZZZ"})
    folder.mkdir(exist_ok=True)
    lines = [
        [(row | {"LOGRECNO": k + 1}).get(field, "") for field in GEO_FIELDS] for k, row in enumerate(rows)
    ]
    write_lines(folder / f"{name}geo2020.pl", lines)
    for segment, tables in SEGMENTS.items():
        cells = np.hstack([margins.get(table, persons) @ TABLES[table].members.T for table in tables])
        lines = [["PLST", name, "000", segment, k + 1, *row] for k, row in enumerate([cells.sum(0), *cells])]
        write_lines(folder / f"{name}0000{segment}2020.pl", lines)
    return persons


def write_lines(path, lines):
    path.write_text("".join("|".join(map(str, line)) + "\n" for line in lines), encoding="latin-1")


def read_lines(path):
    return [line.split("|") for line in path.read_text(encoding="latin-1").splitlines()]


def imported(out):
    """The areas, and their persons `(blocks, 252)`."""
    areas, counts = pd.read_parquet(out / "areas.parquet"), pd.read_parquet(out / "counts.parquet")
    table = np.zeros((len(areas), 2, 2, 63), int)
    blocks = pd.Index(areas.geoid).get_indexer(counts.geoid)
    table[blocks, counts.voting_age - 1, counts.hispanic - 1, counts.race - 1] = counts["count"]
    return areas, table.reshape(len(areas), -1)


@pytest.mark.parametrize("seed", range(3))
def test_several_states_give_back_the_cells_behind_their_tables(tmp_path, seed, caplog):
    persons = [
        write_state(tmp_path / "in", seed=seed),
        write_state(tmp_path / "in" / "ri", "RI", "44", seed + 9),
    ]
    pipeline = load_pipeline(import_pl94(tmp_path / "in", tmp_path / "out"))
    areas, table = imported(tmp_path / "out")
    assert np.array_equal(table, np.vstack(persons)) and pipeline.cells.size == 252
    assert areas.place.fillna("").tolist() == ["0100100", "", "0100100", "4400100", "", "4400100"]
    assert areas.house_district.isna().all()
    assert areas.living_quarters.tolist() == [41, 2, 0] * 2
    assert "state's row" not in caplog.text
    assert pipeline.input.path.stat().st_mode & 0o077 == 0


def test_housing_units_get_a_pipeline_of_their_own(tmp_path):
    write_state(tmp_path / "in")
    pipeline = load_pipeline(import_pl94(tmp_path / "in", tmp_path / "out").with_name("housing.yaml"))
    units = pd.read_parquet(pipeline.input.path)
    assert dict(zip(units.occupancy, units["count"], strict=True)) == {"vacant": 1, "occupied": 40}
    assert pipeline.invariants == {"block": ("total",)}
    products = load_products(tmp_path / "out" / "census.yaml", tmp_path)
    assert products.with_shares(products.shares)["housing"].privacy == pipeline.privacy


@pytest.mark.skipif(not PROVIDENCE.exists(), reason="needs ../shared/data")
def test_the_bureaus_tables_follow_from_the_imported_cells(tmp_path, caplog):
    import_pl94(PROVIDENCE, tmp_path)
    areas, table = imported(tmp_path)
    header = pd.DataFrame(read_lines(PROVIDENCE / "rigeo2018_2020Style.pl"), columns=GEO_FIELDS)
    records = header.set_index("GEOCODE").LOGRECNO[areas.geoid]
    for segment in 1, 2:
        lines = read_lines(PROVIDENCE / f"ri0000{segment}2018_2020Style.pl")
        cells = pd.DataFrame(lines, columns=segment_fields(segment)).set_index("LOGRECNO").loc[records]
        for name in SEGMENTS[segment][:2]:
            assert np.array_equal(cells[TABLES[name].fields].astype(int), table @ TABLES[name].members.T)
    assert table.sum() == 29_225 and "614,053 people and its blocks 29,225" in caplog.text


@pytest.mark.parametrize(
    ("part", "field", "value", "message"),
    [
        (1, "P0010002", "9999", "LOGRECNO 2: P0010002 is 9999, but its parts add up to"),
        (1, "P0020002", "9999", "P0020002 is 9999"),
        (2, "H0010003", "-1", "H0010003 is -1, below 0"),
        (3, "P0050001", "many", "Row #2.*many"),
        (3, "P0050001", "", "Row #2"),
        (3, "P0050001", "0|0", "has 15 fields"),
        (3, "LOGRECNO", "77", "has 0 rows for LOGRECNO 2"),
        (3, "LOGRECNO", "3", "has 0 rows for LOGRECNO 2"),
        ("geo", "GEOCODE", "1.001E+13", "15 digits, not '1.001E"),
        ("geo", "GEOCODE", "010010001001001", "block 010010001001001 is repeated"),
        ("geo", "LOGRECNO", "1", "LOGRECNO 1 is repeated"),
        ("geo", "PLACE", "=A1", "PLACE is '=A1', not a code"),
        ("geo", "SUMLEV", "", "SUMLEV is ''"),
    ],
)
def test_a_damaged_file_is_refused_and_nothing_is_left(tmp_path, part, field, value, message):
    write_state(tmp_path / "in")
    path = tmp_path / "in" / ("algeo2020.pl" if part == "geo" else f"al0000{part}2020.pl")
    lines = read_lines(path)
    lines[1][(GEO_FIELDS if part == "geo" else segment_fields(part)).index(field)] = value
    write_lines(path, lines)
    with pytest.raises(UserError, match=f"(?s){path.name}.*{message}"):
        import_pl94(tmp_path / "in", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_segments_of_different_data_are_refused(tmp_path):
    write_state(tmp_path / "a")
    write_state(tmp_path / "b", seed=1)
    (tmp_path / "b" / "al000022020.pl").replace(tmp_path / "a" / "al000022020.pl")
    with pytest.raises(UserError, match="P1 to P4 disagree"):
        import_pl94(tmp_path / "a", tmp_path / "out")
    with pytest.raises(UserError, match=r"lacks al000022020\.pl"):
        import_pl94(tmp_path / "b", tmp_path / "out")


def test_a_state_given_twice_is_refused(tmp_path):
    write_state(tmp_path / "in")
    write_state(tmp_path / "in" / "copy")
    with pytest.raises(UserError, match="state 01 is also in"):
        import_pl94(tmp_path / "in", tmp_path / "out")


def test_a_table_that_is_empty_in_only_some_records_is_refused(tmp_path):
    write_state(tmp_path / "in")
    path = tmp_path / "in" / "al000032020.pl"
    first, *others = read_lines(path)
    write_lines(path, [first[:5] + [""] * 10, *others])
    with pytest.raises(UserError, match="is empty in some records but not in all"):
        import_pl94(tmp_path / "in", tmp_path / "out")


def test_the_2010_layout_is_named_for_what_it_is(tmp_path):
    for part in "geo", "00001", "00002":
        (tmp_path / f"al{part}2010.pl").write_text("PLST,AL,000,01,0000001,0\n")
    with pytest.raises(UserError, match=r"summary file of 2010.* Only the 2020 layout is read"):
        import_pl94(tmp_path, tmp_path / "out")


def test_an_import_may_not_write_inside_a_release(tmp_path):
    write_state(tmp_path)
    release = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "release-1", tmp_path / "release")
    with pytest.raises(UserError, match="inside the release"):
        import_pl94(tmp_path, release / "imported")
    assert not (release / "imported").exists()
