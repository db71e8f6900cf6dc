"""Households and sums: accuracy on real data, and what the join costs.

Usage: python benchmarks/households.py census|sizes|income [--runs N] [--data FOLDER]
       python benchmarks/households.py speed [--persons N] [--workers N]
"""

import argparse
import logging
import resource
import runpy
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import yaml
from tabulate import tabulate

import topdown
from topdown.common.arrays import Counts, Floats
from topdown.engine.simulation import Simulator
from topdown.inputs.layout import read_and_choose
from topdown.inputs.records import read_truth
from topdown.pipeline.design import Design
from topdown.pipeline.model import load_pipeline

EXAMPLE = Path(__file__).parents[1] / "examples" / "households"
CAP = 7
"""That of semcog-households."""
TOP_INCOME = 250_000
MARGINS = [
    ("households", []),
    ("households", ["size", "type"]),
    ("households", ["children"]),
    ("persons", []),
    ("persons", ["sex", "stage"]),
]


def census(args: argparse.Namespace, scratch: Path) -> None:
    """census.yaml: whether its products agree, their errors in a zone, and what their margins cover."""
    folder, rows = args.data / "semcog-households", []
    truth, zones = plain_join(folder), pd.read_csv(folder / "areas.csv", dtype=str).zone

    def by_zone(table: pd.DataFrame, weights: Any = 1) -> pd.Series:
        return (table["count"] * weights).groupby(table.area).sum().reindex(zones, fill_value=0)

    for seed in range(args.runs):
        out, replicates = scratch / f"release-{seed}", scratch / f"replicates-{seed}"
        topdown.run(folder / "census.yaml", out, workers=1, seed=seed)
        homes, people = (pd.read_parquet(out / name / "counts" / "zone.parquet") for name in truth)
        children, agree = (
            by_zone(people, people.age < 18),
            by_zone(people, people.relationship == 0) == by_zone(homes),
        )
        for ours, name, top in (by_zone(people), "size", CAP), (children, "children", 3):
            surplus = ours - by_zone(homes, homes[name])
            agree &= (surplus == 0) | ((surplus > 0) & (by_zone(homes, homes[name] == top) > 0))
        row = {
            "persons in the region": people["count"].sum(),
            "zones that agree": agree.sum(),
            "error of a zone's households": (by_zone(homes) - by_zone(truth["households"])).abs().mean(),
            "of its persons": (by_zone(people) - by_zone(truth["persons"])).abs().mean(),
            "of its children": (children - by_zone(truth["persons"], truth["persons"].age < 18)).abs().mean(),
        }
        if seed < args.replicated:
            topdown.replicate(out, replicates, workers=1)
            for name, by in MARGINS:
                table = compared(out / name, "zone", by, truth[name], replicates=replicates / name)
                covered = table.error <= table.margin
                row[f"covered, {name} by {by}"] = covered.mean()
                row[f"covered, {name} by {by}, where not 0"] = covered[
                    table["count"] + table.error > 0
                ].mean()
        rows.append(row)
    print(pd.DataFrame(rows).agg(["mean", "min", "max"]).T.round(3).to_string())
    topdown.run(folder / "census.yaml", scratch / "huge", overrides={"privacy.rho": 1e9}, workers=1, seed=0)
    for level, by in (
        ("zone", ["sex", "stage"]),
        ("district", ["sex", "age"]),
        ("district", ["relationship", "stage"]),
    ):
        error = compared(scratch / "huge" / "persons", level, by, truth["persons"]).error.sum()
        print(f"At a huge budget, the L1 error of persons by {by} over every {level}: {error}")


def compared(release: Path, level: str, by: list[str], truth: pd.DataFrame, **options: Any) -> pd.DataFrame:
    """A table of the release, with each figure's absolute `error`."""
    table = topdown.tabulate(release, level, by, zeros=True, **options)
    assert table is not None
    true = truth.astype(dict.fromkeys(by, str)).groupby([level, *by]).size().reset_index(name="true")
    table = table.astype(dict.fromkeys(by, str)).merge(true.rename(columns={level: "area"}), "left")
    return table.assign(error=(table["count"] - table["true"].fillna(0)).abs())


def plain_join(folder: Path) -> dict[str, pd.DataFrame]:
    """Each product's true records."""
    homes = pd.read_csv(folder / "households.csv", dtype={"zone": str}, index_col="household")
    people = pd.read_csv(folder / "persons.csv")
    homes = homes.assign(
        count=1,
        area=homes.zone,
        district=homes.zone.map(pd.read_csv(folder / "areas.csv", dtype=str).set_index("zone").district),
        size=people.groupby("household").size().clip(upper=CAP),
        children=(people.age < 18).groupby(people.household).sum().clip(upper=3),
    )
    stages = pd.cut(
        people.age, [0, 18, 35, 65, np.inf], right=False, labels=["0-17", "18-34", "35-64", "65+"]
    )
    people = people.assign(age=people.age.clip(upper=85), stage=stages)
    return {"households": homes, "persons": people.join(homes, on="household")}


def sizes(args: argparse.Namespace, _: Path) -> None:
    """Persons by household type, and the mean household size, beside independent noise on a join."""
    rows, rng = [], np.random.default_rng(0)
    aimed = {"queries": {"size_type": ["size", "type"]}, "sums": None}
    for title, changes, share in ("as written", {}, 1 / 4), ("these tables alone", aimed, 1):
        pipeline = load_pipeline(args.data / "semcog-households" / "households.yaml", changes)
        pipeline, geography = read_and_choose(pipeline)
        margin = pipeline.cells.margin(["size", "type"])
        truth = read_truth(pipeline, geography)
        simulator = Simulator.of(Design.of(pipeline), geography, truth)
        runs = [simulator.run(seed) for seed in range(args.runs)]
        for depth, level in enumerate(geography.levels):

            def figures(counts: Counts) -> tuple[Floats, Floats]:
                table = counts._replace(cells=margin.entries(counts.cells)).into(geography.ancestors(depth))  # noqa: B023
                homes = table.dense(len(level), margin.size).reshape(-1, *margin.shape)  # noqa: B023
                return np.arange(1, CAP + 1) @ homes, homes.sum(axis=(1, 2))

            true, rho = figures(truth), float(pipeline.privacy.rho or 0) * share / len(geography.levels)
            theirs = [independent_noise(*true, rho, rng) for _ in range(200)]
            ours, bureau = (size_errors(true, each) for each in (list(map(figures, runs)), theirs))
            rows.append([title, level.name, ours[0], bureau[0], ours[1], bureau[1]])
    headers = ["pipeline", "level", "persons by type", "Bureau's way", "mean size", "Bureau's way"]
    print(tabulate(rows, headers, "github", floatfmt=["", "", ".1f", ".1f", ".4f", ".4f"]))


def independent_noise(
    persons: Floats, households: Floats, rho: float, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """Sensitivities of 2 tau + 2 and of 2, whose squares double where a person is replaced.

    Nine tenths of rho go to the persons. Negative counts are set to 0, which only helps.
    """
    scales = (2 * CAP + 2) / np.sqrt(0.9 * rho), 2 / np.sqrt(0.1 * rho)
    return np.rint(rng.normal(persons, scales[0])).clip(0), np.rint(rng.normal(households, scales[1])).clip(0)


def size_errors(true: tuple[Floats, Floats], runs: list[tuple[Floats, Floats]]) -> tuple[float, float]:
    """The mean absolute error of a count of persons, and of an inhabited area's mean household size."""

    def mean_size(persons: Floats, households: Floats) -> Floats:
        return (persons.sum(axis=1) / np.maximum(households, 1)).clip(1, CAP)[true[1] > 0]

    counts = np.mean([np.abs(persons - true[0]) for persons, _ in runs])
    return float(counts), float(np.mean([np.abs(mean_size(*each) - mean_size(*true)) for each in runs]))


def income(args: argparse.Namespace, scratch: Path) -> None:
    """Mean income by area at rho 1 in all, and how often its 90% margin covers the clipped truth."""
    folder = args.data / "acs-2019"
    declared = {"column": "PINCP", "from": 0, "to": TOP_INCOME, "levels": args.levels, "share": args.share}
    changes = {"privacy.rho": 1, "sums": {"income": declared | {"where": {"age": {"from": 15, "to": 99}}}}}
    if not args.whole:
        changes |= {"attributes": {"age": {"from": 0, "to": 99}, "sex": [1, 2]}, "constraints": None}
        changes |= {"input.columns": {"age": "AGEP", "sex": "SEX"}}
        changes |= {"queries": {"total": [], "stage_sex": ["stage", "sex"]}}
    adults = pd.read_csv(folder / "persons.csv.gz", na_values="N").query("AGEP >= 15")
    truth, rows = adults.PINCP.clip(0, TOP_INCOME).groupby(adults.PUMA).mean(), []
    for seed in range(args.runs):
        release, replicates = scratch / f"release-{seed}", scratch / f"replicates-{seed}"
        topdown.run(folder / "pipeline.yaml", release, overrides=changes, workers=1, seed=seed)
        topdown.replicate(release, replicates, workers=1)
        rows.append(
            topdown.tabulate(release, geography="puma", mean="income", interval=0.9, replicates=replicates)
        )
    means = pd.concat(rows).set_index("area")
    true = truth.reindex(means.index)
    error = (means["mean"] - true).abs()
    print(
        f"error: mean {(error / true).mean():.2%}, worst {(error / true).max():.2%}, over {len(error)} means"
    )
    print(
        f"margins: mean {means.mean_margin.mean():,.0f}, covering {(error <= means.mean_margin).mean():.1%}"
    )
    bias = truth / adults.groupby("PUMA").PINCP.mean() - 1
    print(f"clipping moves an area's mean by {bias.mean():.1%} on average, and by {bias.min():.1%} at most")


def speed(args: argparse.Namespace, scratch: Path) -> None:
    """Persons joined to their households, beside the same persons with the same columns in one file."""
    tables = runpy.run_path(str(EXAMPLE / "make_data.py"))["make_up"](int(args.persons / 2.53))
    persons = tables["persons"].merge(tables["households"]).drop(columns=["income", "weight"])
    persons["size"] = persons.groupby("household").age.transform("size")
    for name, table in (tables | {"alone": persons.drop(columns="household")}).items():
        table.to_parquet(scratch / f"{name}.parquet", index=False)
    print(
        f"{len(persons):,} persons, {len(tables['households']):,} households, {len(tables['areas']):,} wards"
    )
    del tables, persons
    joined: dict[str, Any] = yaml.safe_load(
        (EXAMPLE / "persons.yaml").read_text().replace(".csv", ".parquet")
    )
    # One small table is quick to fit, so that the join counts for as much of the time as it can.
    joined = {key: value for key, value in joined.items() if key not in ("ties", "sums", "tables")}
    del joined["attributes"]["relationship"]
    joined["queries"] = {"detailed": list(joined["attributes"])}
    joined["input"]["households"]["head"] = {"relationship": ["head"]}
    alone = joined | {"input": {"path": "alone.parquet", "area": "ward"}}
    # The same noise, which is 2 x 6 times a person's own, so that both runs have the same fit to make.
    alone["privacy"] = {"rho": f"{joined['privacy']['rho']}/{(2 * 6) ** 2}"}
    # The first run may have to compile the solver, which would flatter the join.
    for name, content in ("warm-up", alone), ("alone", alone), ("joined", joined):
        (scratch / f"{name}.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
        command = [
            "run",
            scratch / f"{name}.yaml",
            "--out",
            scratch / name,
            "--workers",
            str(args.workers),
            "--draw-again",
        ]
        start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([sys.executable, "-m", "topdown", *command], check=True, stdout=subprocess.DEVNULL)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        print(f"{name}: {time.perf_counter() - start:.1f} s, {cpu:.1f} CPU seconds")


if __name__ == "__main__":
    benchmarks = {each.__name__: each for each in (census, sizes, income, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--replicated", type=int, default=2, help="census: the runs that get margins")
    parser.add_argument("--whole", action="store_true", help="income: with all nine attributes of acs-2019")
    parser.add_argument("--share", default="1/2", help="income: the sum's share of the budget")
    parser.add_argument("--levels", nargs="+", default=["puma"], help="income: where the sum is measured")
    parser.add_argument("--persons", type=int, default=10_000_000)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared" / "data")
    arguments = parser.parse_args()
    logging.getLogger("topdown").setLevel(logging.ERROR)
    with TemporaryDirectory() as temporary:
        benchmarks[arguments.benchmark](arguments, Path(temporary))
