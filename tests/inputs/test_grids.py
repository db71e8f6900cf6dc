"""Cells come from a public file, and each record is placed in the piece of its area that holds it."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyogrio.raw
import pyproj
import pytest
import shapely
from reports import Report

from topdown import UserError, evaluate, run
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_truth
from topdown.pipeline.model import load_pipeline
from topdown.release.manifest import public_pipeline, restore_pipeline

EAST, NORTH = 4_321_000, 3_210_000


def box(west, south, east, north):
    return shapely.box(EAST + west, NORTH + south, EAST + east, NORTH + north)


def cell(east, north, size=1000):
    return f"CRS3035RES{size}mN{NORTH + north}E{EAST + east}"


# The second town has an island in a row of its own, and a lake that covers a whole cell.
SHAPES = [
    box(0, 0, 1500, 1000),
    box(1500, 0, 4500, 3000) - box(2000, 1000, 3000, 2000),
    box(9100, 100, 9200, 200),
]
TOWNS = ["Øst", "Vest", "Vest"]
PIECES = {("Øst", cell(0, 0)), ("Øst", cell(1000, 0)), ("Vest", cell(9000, 0))} | {
    ("Vest", cell(east, north)) for east in range(1000, 5000, 1000) for north in (0, 1000, 2000)
} - {("Vest", cell(2000, 1000))}


def save(path, shapes=SHAPES, crs="EPSG:3035", towns=TOWNS, **options):
    fields = [np.array(towns, object), np.arange(len(towns))]
    outlines = shapely.to_wkb(shapes)
    pyogrio.raw.write(path, outlines, fields, ["town", "number"], crs=crs, geometry_type="Unknown", **options)
    return path


def pipeline(path, records=None, source=None, **geography):
    levels = {"country": {}, "town": {"column": "town"}}
    settings = {
        "input": {"area": "town", **(source or {"coordinates": ["x", "y"]})},
        "geography": {"path": path, "area": "town", "levels": levels, "grids": {"km5": 5000, "km1": 1000}},
        "tables": {"total": {"by": []}},
        "privacy": {"rho": 1},
    }
    settings["geography"] |= geography
    return load_pipeline(settings, {"input.path": records} if records is not None else None)


def pieces(loaded):
    table = read_geography(loaded).table.to_pandas()
    return set(zip(table.town, table.km1, strict=True))


def placed(loaded):
    geography = read_geography(loaded)
    return geography.levels[-1].ids.take(read_truth(loaded, geography).areas).to_pylist()


def person(town, east, north):
    return pd.DataFrame({"town": [town], "x": [EAST + east], "y": [NORTH + north]})


@pytest.mark.parametrize("name", ["towns.gpkg", "towns.geojson", "towns.shp", "towns.shp.zip", "towns.fgb"])
def test_every_format_gives_the_cells_that_each_area_reaches_into(tmp_path, name):
    assert pieces(pipeline(save(tmp_path / name))) == PIECES


def test_codes_that_look_like_times_or_numbers_stay_as_they_are_written(tmp_path):
    for towns in ["T0101", "T0102", "T0103"], ["01", "02", "03"]:
        path = save(tmp_path / f"{towns[0]}.geojson", towns=towns)
        assert {town for town, _ in pieces(pipeline(path))} == set(towns)


def test_larger_cells_hold_the_smaller_and_a_stored_pipeline_comes_back_the_same(tmp_path):
    loaded = pipeline(save(tmp_path / "towns.gpkg"))
    table = read_geography(loaded).table.to_pandas()
    assert set(table.km5[table.km1 == cell(3000, 0)]) == {cell(-1000, 0, 5000)}
    assert set(table.km5[table.km1 == cell(4000, 0)]) == {cell(4000, 0, 5000)}
    assert restore_pipeline(public_pipeline(loaded)).geographies == [
        "country",
        "town",
        "town_km1",
        "km5",
        "km1",
    ]


@pytest.mark.parametrize("seed", range(3))
def test_random_areas_have_the_cells_that_share_land_with_them(tmp_path, seed):
    rng = np.random.default_rng(seed)
    centres = shapely.multipoints(rng.uniform(-3000, 3000, (5, 2)))
    shapes = shapely.get_parts(shapely.voronoi_polygons(centres)) & shapely.Point(0, 0).buffer(4000)
    towns = [f"T{number}" for number in range(5)]
    expected = {
        (town, f"CRS3035RES1000mN{y}E{x}")
        for town, shape in zip(towns, shapes, strict=True)
        for x in range(-5000, 5000, 1000)
        for y in range(-5000, 5000, 1000)
        if (shape & shapely.box(x, y, x + 1000, y + 1000)).area > 0
    }
    assert pieces(pipeline(save(tmp_path / "towns.gpkg", shapes, towns=towns))) == expected


def test_degrees_are_refused_until_a_system_in_metres_is_named(tmp_path):
    move = pyproj.Transformer.from_crs(3035, 4326, always_xy=True).transform
    shape = shapely.transform(box(100, 100, 1900, 900), lambda points: np.column_stack(move(*points.T)))
    path = save(tmp_path / "towns.geojson", [shape], "EPSG:4326", ["Øst"])
    with pytest.raises(UserError, match=r"in degrees.*geography\.crs"):
        pieces(pipeline(path))
    assert pieces(pipeline(path, crs="EPSG:3035")) == {("Øst", cell(0, 0)), ("Øst", cell(1000, 0))}


def test_a_shapefile_without_its_system_needs_it_named(tmp_path):
    path = save(tmp_path / "towns.shp")
    path.with_suffix(".prj").unlink()
    with pytest.raises(UserError, match="names no reference system"):
        pieces(pipeline(path))
    assert pieces(pipeline(path, crs=3035)) == PIECES


def test_one_of_several_layers_and_some_of_its_features_are_chosen(tmp_path):
    path = save(save(tmp_path / "towns.gpkg", layer="old"), layer="new")
    with pytest.raises(UserError, match=r"geography\.layer"):
        pieces(pipeline(path))
    assert pieces(pipeline(path, layer="new", where={"number": 2})) == {("Vest", cell(9000, 0))}


@pytest.mark.parametrize(
    ("saved", "keys", "message"),
    [
        ({"crs": "EPSG:2263"}, {}, "US survey foot"),
        (
            {"shapes": [*SHAPES[:2], shapely.Point(0, 0)], "towns": ["A", "B", "C"]},
            {},
            "feature 3: town 'C' has no",
        ),
        ({}, {"crs": "metres"}, "geography.crs"),
        ({}, {"size": "number"}, "for each piece"),
        ({}, {"area": "name"}, "column"),
        ({}, {"grids": {"a": 1000, "b": 2500}}, "multiple"),
        ({"shapes": [box(0, 0, 10**6, 10**6)] * 3}, {"grids": {"a": 1}}, "limit"),
    ],
)
def test_unfit_boundaries_are_refused(tmp_path, saved, keys, message):
    with pytest.raises(UserError, match=message):
        pieces(pipeline(save(tmp_path / "towns.gpkg", **saved), **keys))


def test_a_damaged_file_is_refused(tmp_path):
    (tmp_path / "towns.gpkg").write_text("town\nVest\n")
    with pytest.raises(UserError, match="cannot be read as boundaries"):
        pieces(pipeline(tmp_path / "towns.gpkg"))


def test_a_cell_holds_its_western_and_southern_edges_however_the_numbers_are_saved(tmp_path):
    path = save(tmp_path / "towns.gpkg")
    records = pd.concat([person("Vest", 2000, 0), person("Øst", 999.99, 999.99)], ignore_index=True)
    records.to_csv(tmp_path / "persons.csv", sep=";", decimal=",", index=False)
    for source in records, tmp_path / "persons.csv":
        assert placed(pipeline(path, source)) == [f"Vest/{cell(2000, 0)}", f"Øst/{cell(0, 0)}"]


def test_a_point_outside_its_areas_cells_is_refused_and_a_buffer_takes_it_in(tmp_path):
    path = save(tmp_path / "towns.gpkg")
    with pytest.raises(UserError, match=r"'Øst' has no cell at x '4323010'.*geography\.buffer"):
        placed(pipeline(path, person("Øst", 2010, 10)))
    assert placed(pipeline(path, person("Øst", 2010, 10), buffer=600)) == [f"Øst/{cell(2000, 0)}"]
    with pytest.raises(UserError, match="x is missing"):
        placed(pipeline(path, person("Øst", np.nan, 10)))


def test_a_list_of_cells_stands_for_boundaries_and_cell_ids_for_coordinates():
    listed = pd.DataFrame(sorted(PIECES), columns=["town", "id"])
    assert pieces(pipeline(listed, cell="id")) == PIECES
    records = pd.DataFrame({"town": ["Vest"], "home": [f"NO_{cell(1900, 2100, 100)}"]})
    assert placed(pipeline(listed, records, {"cell": "home"}, cell="id")) == [f"Vest/{cell(1000, 2000)}"]
    for wrong, message in [("1kmN3210E4321", "not the INSPIRE id"), (cell(-1000, 0, 5000), "no one cell")]:
        with pytest.raises(UserError, match=message):
            placed(pipeline(listed, records.assign(home=wrong), {"cell": "home"}, cell="id"))
    with pytest.raises(UserError, match="confidential input"):
        pieces(pipeline(listed, listed, {"cell": "id"}, cell="id"))


EXAMPLE = Path(__file__).parents[2] / "examples" / "grid"


def test_the_script_makes_the_examples_files(tmp_path):
    runpy.run_path(EXAMPLE / "make_data.py")["make_data"](tmp_path)
    made = {path.name for path in tmp_path.iterdir()}
    assert made == {"towns.geojson", "age.hrc", "industry.csv", "persons.csv"}
    shutil.copy(EXAMPLE / "pipeline.yaml", tmp_path)
    assert len(placed(load_pipeline(tmp_path / "pipeline.yaml"))) > 1000


@pytest.mark.slow
def test_the_report_maps_each_grid_and_level_of_the_example(tmp_path):
    run(EXAMPLE / "pipeline.yaml", tmp_path / "release", seed=1, workers=1)
    evaluate(EXAMPLE / "pipeline.yaml", tmp_path / "release", out=tmp_path / "errors")
    plots = Report(tmp_path / "errors" / "report.html").plots
    maps = [texts for texts in plots if any("too few" in text for text in texts)]
    assert [sum(name in texts for texts in maps) for name in ("town", "km5", "km1")] == [1, 1, 1]
