"""Make up an island's boundaries, code trees and people: `make_data.py FOLDER`.

The sizes are arguments, so that benchmarks/european.py can make a whole country of the same kind.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import shapely

CENTRE = np.array([3_000_000, 3_000_000])
"""In the Atlantic, in metres of EPSG:3035."""
SECTORS = {"Farming and fishing": ["A"], "Industry": ["B-E", "F"], "Services": ["G-I", "J-N", "O-Q", "R-U"]}


def make_boundaries(rng: np.random.Generator, towns: int, cells: int, regions: int) -> pd.DataFrame:
    """Each town is the land that is nearest to its seat. The island covers about `cells` square km."""
    angles = np.linspace(0, 2 * np.pi, 60, endpoint=False)
    radii = 1000 * np.sqrt(cells / np.pi) * (1 + 0.2 * np.sin(3 * angles) + 0.1 * np.cos(7 * angles))
    island = shapely.Polygon(CENTRE + radii[:, None] * np.c_[np.cos(angles), np.sin(angles)])
    seats = shapely.points(CENTRE + rng.uniform(-1, 1, (20 * towns, 2)) * radii.max())
    seats = seats[shapely.contains(island, seats)][:towns]
    nearest = shapely.get_parts(shapely.voronoi_polygons(shapely.multipoints(seats), extend_to=island))
    shapes = shapely.set_precision(nearest & island, 1)
    shapes = shapes[np.argsort(shapely.get_x(shapely.centroid(shapes)))]
    return pd.DataFrame(
        {
            "town": [f"T{number + 1:04}" for number in range(towns)],
            "region": [f"R{number * regions // towns + 1}" for number in range(towns)],
            "shape": shapes,
        }
    )


def make_homes(rng: np.random.Generator, boundaries: pd.DataFrame, people: int) -> pd.DataFrame:
    """People crowd around a few villages in each town, and leave most of its land empty."""
    sizes = rng.lognormal(0, 1, len(boundaries))
    towns = []
    for town, count in zip(
        boundaries.itertuples(), rng.multinomial(people, sizes / sizes.sum()), strict=True
    ):
        west, south, east, north = town.shape.bounds
        villages = rng.uniform([west, south], [east, north], (200, 2))
        villages = villages[shapely.contains_xy(town.shape, *villages.T)][:6]
        own = villages[rng.choice(len(villages), count, p=rng.dirichlet(np.full(len(villages), 0.4)))]
        points = (own + rng.normal(0, 350, own.shape)).round()
        x, y = np.where(shapely.contains_xy(town.shape, *points.T)[:, None], points, own.round()).T
        towns.append(pd.DataFrame({"town": town.town, "x": x.astype(int), "y": y.astype(int)}))
    return pd.concat(towns, ignore_index=True)


def save_boundaries(boundaries: pd.DataFrame, path: Path) -> None:
    features = [
        {
            "type": "Feature",
            "properties": {"town": town.town, "region": town.region},
            "geometry": shapely.geometry.mapping(town.shape),
        }
        for town in boundaries.itertuples()
    ]
    system = {"type": "name", "properties": {"name": "urn:ogc:def:crs:EPSG::3035"}}
    with path.open("x") as file:
        print(json.dumps({"type": "FeatureCollection", "crs": system, "features": features}), file=file)


def save_ages(path: Path) -> None:
    """Three stages of life, then groups of five years, then single years."""
    with path.open("x") as file:
        for stage, first, stop in ("Y_LT15", 0, 15), ("Y15T64", 15, 65), ("Y_GE65", 65, 100):
            print(stage, file=file)
            for start in range(first, stop, 5):
                print(
                    f"@Y{start}T{start + 4}", *(f"@@{start + year}" for year in range(5)), sep="\n", file=file
                )


def make_data(folder: Path, people: int = 4000) -> None:
    rng = np.random.default_rng(0)
    boundaries = make_boundaries(rng, towns=8, cells=400, regions=2)
    save_boundaries(boundaries, folder / "towns.geojson")
    save_ages(folder / "age.hrc")
    rows = [(code, sector) for sector, codes in SECTORS.items() for code in codes]
    industries = pd.DataFrame([*rows, ("NAP", "")], columns=["code", "sector"])
    industries.to_csv(folder / "industry.csv", index=False, mode="x")
    persons = make_homes(rng, boundaries, people)
    persons["sex"], persons["age"] = (
        rng.choice(["F", "M"], people),
        (100 * rng.beta(1.3, 1.8, people)).astype(int),
    )
    works = persons.age.between(18, 66) & (rng.random(people) < 0.8)
    persons["industry"] = np.where(works, rng.choice([code for code, _ in rows], people), "NAP")
    persons.to_csv(folder / "persons.csv", index=False, mode="x")


if __name__ == "__main__":
    make_data(Path(sys.argv[1]))
