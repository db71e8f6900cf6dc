"""Time and memory to release and export a European census: 40 cubes with subtotals, and a 1 km grid.

    python benchmarks/european.py FOLDER [--scale 1]

At scale 1 the made-up country has 9 million people, 2,000 municipalities and about 85,000 cells. It is made
in FOLDER once, and that is not timed. The release and its SDMX files are deleted afterwards.
"""

import argparse
import multiprocessing
import runpy
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import yaml
from processes import GIB, measure

EXAMPLE = Path(__file__).parents[1] / "examples" / "grid" / "make_data.py"
PLAIN = {"sex": 2, "marital": 5, "activity": 5, "education": 10, "occupation": 11, "family": 6, "moved": 3}
TREES = {"industry": (22, "sector", 10), "birth": (60, "continent", 6), "citizenship": (60, "bloc", 4)}
"""For each, the number of codes, and the name and size of the level above them."""
CUBES = {
    "country": "age marital; age family; age activity; age education; age continent; age_group birth; "
    "age_group citizenship; age_group occupation industry; age_group occupation education; stage birth bloc",
    "region": "age; age_group marital family; age_group activity education; age_group occupation sector; "
    "age_group industry; age_group activity continent; age_group activity bloc; "
    "age_group education continent; stage birth; stage citizenship; stage occupation education; "
    "stage moved activity; stage family activity",
    "district": "age_group marital; age_group family; age_group continent; age_group bloc; age_group moved; "
    "stage activity education; stage occupation; stage industry",
    "town": "age_group; marital; family; activity; education; sector; continent; bloc; stage moved",
}
"""By their lowest level. Each is also by sex."""
GRID = ["sex", "stage", "employed", "born", "moved"]


def make_country(folder: Path, scale: float) -> None:
    example, rng, people = runpy.run_path(str(EXAMPLE)), np.random.default_rng(0), round(9_000_000 * scale)
    folder.mkdir(parents=True)
    towns = example["make_boundaries"](
        rng, round(2000 * scale), round(82_000 * scale), max(round(35 * scale), 2)
    )
    example["save_boundaries"](towns, folder / "towns.geojson")
    regions = [f"N{int(district[1:]) // 4}" for district in towns.region]
    towns[["town"]].assign(region=regions).to_csv(folder / "regions.csv", index=False)
    example["save_ages"](folder / "age.hrc")
    persons = example["make_homes"](rng, towns, people)
    persons["age"] = age = (100 * rng.beta(1.3, 1.8, people)).astype(np.int8)
    for name, (codes, level, groups) in TREES.items():
        tree = {"code": range(codes), level: [f"G{code * groups // codes}" for code in range(codes)]}
        pd.DataFrame(tree).to_csv(folder / f"{name}.csv", index=False)
    for name, codes in (PLAIN | {name: each[0] for name, each in TREES.items()}).items():
        persons[name] = np.zeros(people, np.int8)
        for decade in range(10):  # Every answer goes with age, and a few codes hold most people.
            own = np.flatnonzero(age // 10 == decade)
            shares = rng.dirichlet(np.full(codes, 100 if name == "sex" else 2 / codes) + 0.1)
            persons.loc[own, name] = rng.choice(codes, len(own), p=shares).astype(np.int8)
    persons.to_parquet(folder / "persons.parquet")
    (folder / "pipeline.yaml").write_text(yaml.safe_dump(pipeline(), sort_keys=False))


def pipeline() -> dict[str, object]:
    levels = list(CUBES)
    cubes = [(by.split(), level) for level, listed in CUBES.items() for by in listed.split(";")]
    tables = {
        f"C{number}": {"by": ["sex", *by], "geographies": levels[: levels.index(level) + 1]}
        for number, (by, level) in enumerate(cubes, 1)
    }
    tables |= {f"grid_{name}": {"by": [name], "geographies": ["km10", "km1"]} for name in GRID}
    attributes: dict[str, object] = {name: {"from": 0, "to": codes - 1} for name, codes in PLAIN.items()}
    attributes["age"] = {"path": "age.hrc", "levels": ["stage", "age_group"]}
    for name, (_, level, _) in TREES.items():
        attributes[name] = {"path": f"{name}.csv", "code": "code", "levels": {level: {"column": level}}}
    columns = {"region": {"column": "nuts2"}, "district": {"column": "region"}, "town": {"column": "town"}}
    return {
        "input": {"path": "persons.parquet", "area": "town", "coordinates": ["x", "y"], "public": True},
        "geography": {
            "path": "towns.geojson",
            "area": "town",
            "levels": {"country": {}, **columns},
            "lookups": [{"path": "regions.csv", "area": "town", "columns": {"nuts2": "region"}}],
            "grids": {"km10": 10_000, "km1": 1000},
        },
        "attributes": attributes,
        "recodes": {
            "employed": {"of": "activity", "groups": {"yes": [0], "no": [1, 2, 3, 4]}},
            "born": {
                "of": "continent",
                "groups": {"here": ["G0"], "EU": ["G1"], "other": ["G2", "G3", "G4", "G5"]},
            },
        },
        "tables": tables,
        "privacy": {"rho": 2.5},
        "invariants": {"country": ["total"], "km1": ["populated"]},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--scale", type=float, default=1)
    options = parser.parse_args()
    country = options.folder / f"european-{options.scale:g}"
    if not (country / "pipeline.yaml").exists():
        with multiprocessing.Pool(1) as pool:  # Its memory is then free again.
            pool.apply(make_country, (country, options.scale))
    with TemporaryDirectory(dir=options.folder) as scratch:
        release = Path(scratch, "release")
        commands = {
            "run": [country / "pipeline.yaml", "--out", release],
            "export": [release, "--format", "sdmx", "--out", Path(scratch, "sdmx")],
        }
        for command, arguments in commands.items():
            usage = measure(command, *arguments)
            print(f"{command}: {usage.seconds:.0f} s, {usage.memory / GIB:.2f} GiB")
            print("".join(f"  {stage}: {seconds:.0f} s\n" for stage, seconds in usage.stages.items()), end="")
        counts = pd.read_parquet(release / "geography.parquet", columns=["town", "km1"]).nunique()
        print(f"{counts.town:,} municipalities and {counts.km1:,} cells")


if __name__ == "__main__":
    main()
