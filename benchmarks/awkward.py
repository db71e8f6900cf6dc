"""Random jobs of awkward shapes, each timed against `plan`. None may fail after the draw, or take 3 times
as long.

    python benchmarks/awkward.py [--jobs 200] [--first SEED]

The jobs share one process, so the time that a command takes to start is measured once and added to each.
"""

import argparse
import itertools
import json
import logging
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

import topdown

MOST_RATIO = 3
MOST_COUNTS = 400_000
"""Smallest areas times cells, so that 200 jobs take a few minutes."""
FAN_OUTS = ([2000], [400], [3, 300], [300, 2], [8, 8, 8], [2, 1, 3, 2, 4], [3], [1, 1, 30])
SCHEMAS = ([2, 5], [2, 2, 7], [8, 6, 6], [3, 4, 5, 4], [8, 2, 2, 63], [40, 30, 10], [2, 2, 2, 2, 2, 2])


@dataclass(frozen=True)
class Job:
    settings: dict[str, Any]
    areas: pd.DataFrame
    records: pd.DataFrame
    traits: list[str]


def make_job(seed: int) -> Job:
    rng = np.random.default_rng(seed)
    shapes = [
        each for each in itertools.product(FAN_OUTS, SCHEMAS) if np.prod(np.hstack(each)) <= MOST_COUNTS
    ]
    fan_outs, shape = shapes[rng.integers(len(shapes))]
    ids = ["n" + "".join(f"{k:04}" for k in path) for path in itertools.product(*map(range, fan_outs))]
    names, people = [f"a{k}" for k in range(len(shape))], rng.choice([0.3, 5, 100, 100_000])
    mix = rng.gamma(rng.choice([0.1, 1]), size=shape)
    truth = rng.poisson(np.multiply.outer(rng.gamma(0.5, 2 * people, len(ids)), mix / mix.sum()))
    settings = {
        "input": {"area": "id", "count": "n"},
        "geography": {
            "area": "id",
            "levels": {f"l{k}": {"prefix": 1 + 4 * k} for k in range(len(fan_outs) + 1)},
        },
        "attributes": {name: list(range(size)) for name, size in zip(names, shape, strict=True)},
        "postprocess": {"estimator": str(rng.choice(["full", "full", "bayes", "classic"]))},
    }
    areas = pd.DataFrame({"id": ids})
    traits = [
        f"fan-out {fan_outs}",
        f"cells {shape}",
        f"{people:g} people",
        settings["postprocess"]["estimator"],
    ]
    traits += add_queries(settings, rng) + add_rules(settings, areas, truth, rng)
    area, *values = np.nonzero(truth)
    records = {"id": np.array(ids)[area], **dict(zip(names, values, strict=True)), "n": truth[area, *values]}
    return Job(settings, areas, pd.DataFrame(records), traits)


def add_queries(settings: dict[str, Any], rng: np.random.Generator) -> list[str]:
    """All margins of up to two attributes, with or without the detailed query, evenly split or not."""
    names = list(settings["attributes"])
    margins = [list(each) for size in range(3) for each in itertools.combinations(names[:4], size)]
    detailed, lopsided, rho = (
        rng.random() < 0.7,
        rng.random() < 0.3,
        str(rng.choice(["1e-5", "0.01", "1", "50"])),
    )
    settings["queries"] = {"_".join(each) or "total": each for each in margins + [names] * detailed}
    settings["privacy"] = {"rho": rho}
    if lopsided:
        settings["privacy"]["split"] = {
            level: {
                "weight": int(10 ** rng.uniform(0, 2)),
                "queries": {name: int(10 ** rng.uniform(0, 4)) for name in settings["queries"]},
            }
            for level in settings["geography"]["levels"]
        }
    return [f"rho {rho}", *["no detailed query"] * (not detailed), *["lopsided"] * lopsided]


def add_rules(
    settings: dict[str, Any], areas: pd.DataFrame, truth: Any, rng: np.random.Generator
) -> list[str]:
    """Rules of several kinds at once. `truth` and `areas` are changed to fit them."""
    traits, invariants, constraints = [], {}, []
    levels = list(settings["geography"]["levels"])
    if rng.random() < 0.3:
        traits.append("if_any")
        constraints.append({"if_any": {"a1": [0]}, "then_some": {"a1": [1]}})
    if rng.random() < 0.4:
        traits.append("bounds")
        for value in range(min(truth.shape[1], 5)):
            truth[rng.random(len(truth)) < 0.5, value] = 0
            counts = truth[:, value].reshape(len(truth), -1).sum(axis=1)
            areas[f"low{value}"], areas[f"high{value}"] = counts // 2, counts * 2
            sides = {"min": {"column": f"low{value}"}, "max": {"column": f"high{value}"}}
            constraints.append({"where": {"a0": [value]}, **sides})
    if rng.random() < 0.3:
        traits.append("crossing invariants")
        size = rng.integers(1, 3)
        invariants["l0"] = [name for name, axes in settings["queries"].items() if len(axes) == size]
    if rng.random() < 0.4:
        level = str(rng.choice(levels[1:]))
        invariants[level] = [str(rng.choice(["total", "a0"]))]
        traits.append(f"{invariants[level][0]} invariant in {level}")
    settings |= {"invariants": invariants, "constraints": constraints}
    return traits


def run_job(job: Job, seed: int) -> tuple[str, float, float, dict[str, int]]:
    """How it ended, the seconds that it took and that `plan` said, and its fallbacks."""
    with TemporaryDirectory() as folder:
        out = Path(folder, "release")
        try:
            planned = topdown.plan(job.settings, geography=job.areas, workers=1).costs.seconds
            start = time.perf_counter()
            topdown.run(job.settings, out, input=job.records, geography=job.areas, workers=1, seed=seed)
        except Exception as error:
            refused = isinstance(error, topdown.UserError) and not (out / "measurements").exists()
            return f"{'refused' if refused else 'FAILED'}: {error}", 0.0, 1.0, {}
        seconds = time.perf_counter() - start
        return "released", seconds, planned, json.loads((out / "manifest.json").read_text())["fallbacks"]


def start_seconds() -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", "from topdown import run"], check=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first job")
    args = parser.parse_args()
    logging.getLogger("topdown").setLevel(logging.ERROR)
    starting, endings, ratios = start_seconds(), Counter[str](), []
    for seed in range(args.first, args.first + args.jobs):
        job = make_job(seed)
        ending, seconds, planned, fallbacks = run_job(job, seed)
        if seconds > planned:  # The job may have been the first to need some compiled loop.
            ending, seconds, planned, fallbacks = run_job(job, seed)
        endings.update([ending.partition(":")[0], *fallbacks])
        ratios += [(starting + seconds) / planned] * (ending == "released")
        print(
            f"{seed}: {ending}, {seconds:.1f} s of {planned:.1f} {fallbacks or ''} ({', '.join(job.traits)})",
            flush=True,
        )
    print(f"jobs by ending and by fallback: {dict(endings)}")
    print(f"time / plan's: least {min(ratios):.2f}, median {np.median(ratios):.2f}, most {max(ratios):.2f}")
    sys.exit(endings["FAILED"] > 0 or max(ratios) > MOST_RATIO)


if __name__ == "__main__":
    main()
