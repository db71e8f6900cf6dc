"""Releases of many tables, whose records are dealt: their errors, and their time and memory.

    python benchmarks/many_tables.py accuracy PIPELINE [--runs 3]
    python benchmarks/many_tables.py time PIPELINE --scratch DIR
    python benchmarks/many_tables.py dhc BLOCKS... --scratch DIR

An error is the L1 distance from the truth in one area, averaged over a level's areas and over the queries
that are measured there, leaving out the total. Run `time` and `dhc` with nothing else running.
"""

import argparse
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from processes import GIB, measure

import topdown
from topdown.common.arrays import Counts
from topdown.common.margins import Margin
from topdown.engine.simulation import Simulator
from topdown.inputs.layout import read_and_choose
from topdown.inputs.records import read_truth
from topdown.pipeline.design import Design
from topdown.pipeline.model import Pipeline, load_pipeline

NATION = 5_900_000
"""Blocks with a dwelling in the United States."""
Errors = dict[int, list[float]]
"""For the depth of each level, an error for each query and run."""


def simulator_of(pipeline: Pipeline) -> Simulator:
    pipeline, geography = read_and_choose(pipeline)
    return Simulator.of(Design.of(pipeline), geography, read_truth(pipeline, geography))


def errors_of(simulator: Simulator, runs: int) -> Errors:
    geography, errors = simulator.batched.geography, {}
    for seed in range(runs):
        published, truth = simulator.run(seed), simulator.levels[-1]
        gaps = Counts.join([published, truth._replace(counts=-truth.counts)])
        for depth, queries in enumerate(simulator.design.budget.levels):
            for margin in (query.margin for query in queries if query.margin.size > 1):
                table = gaps._replace(cells=margin.entries(gaps.cells)).into(geography.ancestors(depth))
                errors.setdefault(depth, []).append(np.abs(table.counts).sum() / len(geography.levels[depth]))
    return errors


def alone(simulator: Simulator, name: str, margin: Margin) -> Simulator:
    """A release of one query, with its own shares of the budget, down to its lowest level."""
    budget, geography = simulator.design.budget, simulator.batched.geography
    shares = [sum(query.share for query in queries if query.name == name) for queries in budget.levels]
    lowest = max(depth for depth, share in enumerate(shares) if share)
    levels = [level.name for level in geography.levels[: lowest + 1]]
    areas = geography.table.select(levels).to_pandas().astype(str).drop_duplicates()
    truth = simulator.levels[lowest]
    records = pd.DataFrame(
        {levels[-1]: areas[levels[-1]].to_numpy()[truth.areas], "entry": margin.entries(truth.cells)}
    )
    summed = records.assign(count=truth.counts).groupby(list(records), as_index=False).sum()
    settings = {
        "input": {"area": levels[-1], "count": "count"},
        "geography": {"area": levels[-1], "levels": {level: {"column": level} for level in levels}},
        "attributes": {"entry": {"from": 0, "to": margin.size - 1}},
        "queries": {name: ["entry"]},
        "privacy": {
            "rho": str(budget.rho * sum(shares)),
            "split": {level: str(share) for level, share in zip(levels, shares, strict=False)},
        },
    }
    return simulator_of(load_pipeline(settings, None, summed, areas))


def accuracy(path: Path, runs: int) -> None:
    simulator, separate = simulator_of(load_pipeline(path)), {}
    for name, margin in simulator.design.informed(0).items():
        for depth, errors in errors_of(alone(simulator, name, margin), runs).items():
            separate.setdefault(depth, []).extend(errors)
    rows = {"separate releases": separate, "dealt": errors_of(simulator, runs)}
    for change, times in ({"postprocess.estimator": "bayes"}, runs), ({"privacy.rho": 10_000}, 1):
        rows[f"dealt, {change}"] = errors_of(simulator_of(load_pipeline(path, change)), times)
    levels = simulator.design.pipeline.levels
    means = {
        title: {levels[depth]: np.mean(row[depth]) for depth in sorted(row)} for title, row in rows.items()
    }
    print(pd.DataFrame(means).T.round(1).to_string())


def timed(pipeline: Path, out: Path) -> float:
    """The seconds of a run on two workers, which is verified as any run is."""
    shutil.rmtree(out, ignore_errors=True)
    usage = measure("run", pipeline, "--out", out, "--draw-again", "--workers", 2, disk=out.parent)
    print(f"{pipeline}: {usage.seconds:.1f} s, {usage.memory / GIB:.2f} GiB, disk {usage.disk / GIB:.2f} GiB")
    print(f"    {usage.stages}", flush=True)
    return usage.seconds


def dhc(sizes: Sequence[int], scratch: Path) -> None:
    """The detailed tables of synthetic countries, each tied to its redistricting release."""
    for blocks in sizes:
        folder = scratch / f"dhc-{blocks}"
        if not folder.exists():
            print(topdown.synth(blocks, folder, schema="dhc"))
            timed(folder / "pipeline.yaml", folder / "redistricting")
        seconds = timed(folder / "detailed.yaml", folder / "detailed")
        print(f"    extrapolated to {NATION:,} blocks: {seconds * NATION / blocks / 3600:.1f} hours")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["accuracy", "time", "dhc"])
    parser.add_argument("subjects", nargs="+", metavar="PIPELINE or BLOCKS")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--scratch", type=Path, default=Path("out"))
    args = parser.parse_args()
    if args.case == "accuracy":
        for subject in args.subjects:
            accuracy(Path(subject), args.runs)
    else:
        args.scratch.mkdir(exist_ok=True)
        if args.case == "dhc":
            dhc([int(each) for each in args.subjects], args.scratch)
        for subject in args.subjects * (args.case == "time"):
            timed(Path(subject), args.scratch / "release")
