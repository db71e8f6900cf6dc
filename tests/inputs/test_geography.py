import pyarrow as pa
import pytest
from user_files import AREAS, frame

from topdown.common import limits
from topdown.common.errors import UserError
from topdown.reading.sources import GeographySource

BOUND = [{"where": {"sex": "male"}, "max": {"column": "homes"}}]
DISTRICTS = "BLOCKID|DISTRICT\n11001|B\n01001|A\n02001|A\n"


def with_districts(country, text, **options):
    lookup = {"path": country.save("baf.txt", text), "area": "BLOCKID", "columns": {"seat": "DISTRICT"}}
    return {"geography__overlays": ["place", "seat"], "geography__lookups": [lookup | options]}


def test_the_table_holds_the_named_columns_and_no_others(country):
    table = country.geography(frame(AREAS, dtype=str).assign(secret=1), constraints=BOUND).table
    assert table.to_pydict() == {
        "region": ["north", "north", "south", "south"],
        "county": ["01", "01", "02", "11"],
        "block": ["01001", "01002", "02001", "11001"],
        "place": ["Alton", None, "Bath", "Bath"],
        "homes": [12, 5, 0, 7],
    }
    assert table["homes"].type == pa.int64()


def test_a_level_without_a_source_is_one_area_named_after_it(country):
    levels = country.geography(geography__levels={"nation": {}, "block": {"column": "id"}}).levels
    assert levels[0].ids.to_pylist() == ["nation"]


@pytest.mark.parametrize(
    "areas",
    [AREAS.replace("\n0", "\n"), frame(AREAS), frame(AREAS, dtype={"id": float}).to_csv(index=False)],
    ids=["text", "integers", "floats"],
)
def test_lost_zeros_are_restored(country, areas):
    assert country.geography(areas).table.equals(country.geography().table)


def test_a_size_may_be_fractional(country):
    areas = AREAS.replace(",12", ",1.234").replace(",5", ",2.5")
    assert country.geography(areas).table["homes"].to_pylist() == [1.234, 2.5, 0, 7]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("01002,north,,1", r"id '01002' is repeated from .*line 3"),
        ("01003,south,,1", r"county '01' has two parents: region 'south' here, and 'north' at .*line 2"),
        (",north,,1", "id is missing"),
        ("01003,,,1", "region is missing"),
        ("1003,north,,1", "id '1003' is shorter than the 5"),
        ("010031,north,,1", "id '010031' is longer than the lowest level's prefix"),
        ("01,north,,17", "id '01' .* is a larger area"),
        ("Total,north,,24", "id 'Total' is a total"),
        ("1.70311E+14,north,,1", "id '1.70311E.14' has lost digits"),
        ("03001,North,,1", "region 'North' differs only in case, spacing or zeros from 'north'"),
        ("01003,north,BATH,1", "place 'BATH' differs only in case, spacing or zeros from 'Bath'"),
        ("01003,north,NA,1", "place 'NA' looks like a mark for a missing value"),
        ("01003,north,,-1", "homes '-1' is negative"),
        ("01003,north,,1.5", "homes '1.5' is not a whole number"),
        ("01003,north,,", "homes is missing"),
        ("01003,north,,NaN", "homes 'NaN' is not a number"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(country, row, problem):
    with pytest.raises(UserError, match=f"areas.csv, line 6: {problem}"):
        country.geography(AREAS + row, constraints=BOUND)


@pytest.mark.parametrize("short", ["1100", "11", "997"])
def test_a_short_id_that_may_not_have_lost_zeros_is_refused(country, short):
    with pytest.raises(UserError, match=f"line 3: id '{short}' is shorter"):
        country.geography(f"id,region,place,homes\n11001,north,,1\n{short},north,,1\n")


@pytest.mark.parametrize(
    ("areas", "settings", "problem"),
    [
        ("id,region,place,homes\n", {}, "lists no areas"),
        (AREAS.replace("Alton", "7").replace("Bath", "07"), {}, "differs only in case, spacing or zeros"),
        (AREAS.replace("01001", "e1").replace("01002", "E1"), {}, "'E1' differs only in letter case"),
        (frame(AREAS), {"geography__levels": {"a": {"prefix": 2}, "b": {"column": "id"}}}, "may have lost"),
        (frame(AREAS), {"geography__levels": {"a": {"prefix": 5}, "b": {"prefix": 7}}}, "shorter than the 7"),
        (AREAS, {"geography__path": None}, "geography.path: this key is required"),
        (AREAS, {"geography__levels": {"r": {"column": "region"}}}, "must be the areas themselves"),
        (AREAS, {"geography__levels": {"all": {}}}, "the lowest level is the areas themselves"),
        (
            AREAS,
            {"geography__levels": {"a": {"prefix": 6}, "b": {"column": "id"}}},
            "shorter than the prefix 6",
        ),
        (AREAS, {"geography__levels": {"a": {"prefix": 5}, "b": {"prefix": 2}}}, "top to bottom"),
        (AREAS, {"geography__overlays": ["County"]}, "already used in levels"),
        (AREAS, {"geography__overlays": ["piece"]}, "kept for the pieces"),
        (AREAS, {"geography__overlays": ["plaec"]}, "line 1: unknown column 'plaec'; did you mean 'place'"),
        (AREAS, {"geography__align": ["ward"]}, "unknown overlay 'ward'"),
        (AREAS, {"constraints": [{"max": {"column": "place"}}]}, "cannot be a bound"),
    ],
)
def test_a_geography_that_makes_no_sense_is_refused(country, areas, settings, problem):
    with pytest.raises(UserError, match=problem):
        country.geography(areas, **settings)


@pytest.mark.parametrize("areas", [AREAS, frame(AREAS)], ids=["text", "frame"])
def test_too_many_areas_are_refused(country, monkeypatch, areas):
    monkeypatch.setattr(limits, "AREAS", 3)
    with pytest.raises(UserError, match="over the limit of 3 areas"):
        country.geography(areas)


def test_a_lookup_supplies_an_overlay(country):
    settings = with_districts(country, DISTRICTS + "99999|C\n1001|A\n", wider=True)
    assert country.geography(**settings).table["seat"].to_pylist() == ["A", None, "A", "B"]


@pytest.mark.parametrize(
    ("text", "options", "problem"),
    [
        (DISTRICTS + "99999|C\n", {}, "line 5: BLOCKID '99999' is not one .* geography.lookups.0.wider"),
        ("BLOCKID|DISTRICT\n99999|C\n", {"wider": True}, "nor is any other"),
        (DISTRICTS + "01001|B\n", {}, "line 5: BLOCKID '01001' is repeated from .*line 3"),
        (DISTRICTS, {"columns": {"seat": "DISTRICT", "region": "DISTRICT"}}, "no row for '01002'"),
        (DISTRICTS, {"columns": {"saet": "DISTRICT"}}, "did you mean 'seat'"),
    ],
)
def test_a_bad_lookup_is_refused(country, text, options, problem):
    with pytest.raises(UserError, match=problem):
        country.geography(**with_districts(country, text, **options))


def test_the_section_is_stored_without_paths_and_validates_again(country):
    section = country.pipeline(**with_districts(country, DISTRICTS)).geography
    stored = section.model_dump(mode="json", exclude_none=True)
    assert str(country.folder) not in str(stored)
    assert GeographySource.model_validate(stored).lookups[0].columns == {"seat": "DISTRICT"}


@pytest.mark.parametrize("mark", ["NA", "ZZZ", "99999", ".", "None", "-1", "NULL"])
def test_a_mark_for_none_becomes_an_area_only_if_it_is_said_to_be_one(country, mark):
    areas = AREAS.replace("Alton", mark).replace("Bath", "BATH")
    with pytest.raises(UserError, match=r"line 2: place .* geography\.none"):
        country.geography(areas, geography__none=["other"])
    assert country.geography(areas, geography__none=mark).table["place"][0].as_py() is None
    assert country.geography(areas, geography__none={"place": []}).table["place"][0].as_py() == mark


def test_codes_that_only_look_like_marks_are_kept(country):
    areas = AREAS.replace("north", "NA").replace("Alton", "999").replace("Bath", "998")
    with pytest.raises(UserError, match=r"set geography.none to \{region: \[\]\}"):
        country.geography(areas)
    table = country.geography(areas, geography__none={"region": []}).table
    assert (table["region"][0].as_py(), table["place"][0].as_py()) == ("NA", "999")


LOCAL = "id,region,district\n01001,N,1\n01002,N,2\n02001,S,1\n11001,S,\n"
BY_DISTRICT = {"geography__overlays": ["district"], "geography__size": None}


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (["region", "district"], ["N-1", "N-2", "S-1", None]),
        ({"region": 1, "district": 2}, ["N01", "N02", "S01", None]),
        (["county", "district"], ["01-1", "01-2", "02-1", None]),
        ("district", ["1", "2", "1", None]),
    ],
)
def test_an_overlay_is_put_together_from_parts(country, caplog, parts, expected):
    table = country.geography(LOCAL, **BY_DISTRICT, geography__columns={"district": parts}).table
    assert table["district"].to_pylist() == expected and not caplog.text


def test_codes_that_restart_in_each_parent_are_not_merged_in_silence(country):
    with pytest.raises(UserError, match=r"same code.*\{district: \[region, district\]\}"):
        country.geography(LOCAL, **BY_DISTRICT)
    levels = {name: {"column": name} for name in ("region", "district", "id")}
    areas, settings = LOCAL.replace("S,\n", "S,1\n"), {"geography": {"area": "id", "levels": levels}}
    settings["geography"]["path"] = country.save("local.csv", areas)
    with pytest.raises(UserError, match=r"two parents.*\{district: \[region, district\]\}"):
        country.geography(**settings)
    tree = country.geography(**settings, geography__columns={"district": ["region", "district"]})
    assert tree.levels[1].ids.to_pylist() == ["N-1", "N-2", "S-1"]


def test_ids_that_all_lost_a_zero_are_refused_and_mended_by_a_width(country, caplog):
    areas = "id,place,homes\n1001,,1\n6037,,1\n"
    levels = {"geography__levels": {"state": {"prefix": 2}, "id": {"column": "id"}}}
    assert country.geography(areas, **levels, geography__area={"id": 5}).levels[0].ids.to_pylist() == [
        "01",
        "06",
    ]
    assert not caplog.text
    with pytest.raises(UserError, match="may have lost leading zeros"):
        country.geography(areas, **levels)


def test_a_part_with_decimals_is_not_taken_for_another_code(country):
    with pytest.raises(UserError, match=r"line 2: tract '101\.00' has decimals"):
        country.geography(
            "state,tract,region,place,homes\n91.00,101.00,N,,1", geography__area={"state": 2, "tract": 6}
        )


def test_areas_have_names_beside_their_ids(country):
    areas = frame(AREAS, dtype=str).assign(shire=["Aa", None, "Bb", "Bb"], town=["A", "x", "B", "B"])
    names = {"county": "shire", "place": "town", "block": "town"}
    tree = country.geography(areas[::-1], geography__names=names, geography__align=["place"])
    assert [tree.names_of(name).to_pylist() for name in names] == [
        ["Aa", "Bb", "Bb"],
        ["A", "B"],
        list("xABB"),
    ]
    assert tree.names_of("region") is None
    with pytest.raises(UserError, match=r"iloc\[1\]: town 'x' is a second name for county '01', after 'A'"):
        country.geography(areas, geography__names={"county": "town"})


def test_coordinates_may_be_negative_or_missing(country):
    areas = frame(AREAS).assign(x=["-87.625", "-87.5", "", "1"], y="+41.9")
    table = country.geography(areas, geography__coordinates=["x", "y"]).table.to_pandas()
    assert table.x.fillna(0).tolist() == [-87.625, -87.5, 0, 1] and set(table.y) == {41.9}


@pytest.mark.parametrize(
    "districts",
    ["11 11 22", "11 12 11 12 12 11 12", "01 01 01", "34 34 34"],
    ids=["whole regions", "a border through some", "flags", "no first"],
)
def test_an_overlay_that_spans_areas_is_not_taken_for_codes_that_restart(country, districts):
    rows = [
        f"0{region}00{k},R{region},{code}"
        for region, codes in enumerate(districts.split())
        for k, code in enumerate(codes)
    ]
    table = country.geography("\n".join(["id,region,district", *rows]), **BY_DISTRICT).table
    assert table["district"].to_pylist() == list(districts.replace(" ", ""))
