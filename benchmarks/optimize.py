"""What `optimize` finds on real data, checked on other seeds: `python benchmarks/optimize.py DATA`.

Each case tunes a data set's pipeline, which has a split made by hand. On cook-2010 the targets are the errors
of the 2020 algorithm under that split. Elsewhere they are our own errors under it.
"""

import argparse
import logging
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from tabulate import tabulate

from topdown.engine.simulation import Simulator
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_truth
from topdown.lab.evaluation.metrics import mean_error
from topdown.lab.evaluation.targets import score_targets
from topdown.lab.tuning.optimize import TRIALS, optimize
from topdown.pipeline.design import Design
from topdown.pipeline.model import load_pipeline

QUERIES = "total", "detailed"
BASELINE = {"tract": (1.83, 44.7), "block_group": (1.26, 23.4), "block": (5.69, 14.4)}


class Case(NamedTuple):
    folder: str
    smallest_budget: bool
    seeds: int
    targets: dict[str, tuple[float, float] | None]
    """The errors of the total and of the cells. `None` stands for those of the pipeline as it is."""


CASES = {
    "cook-smallest": Case("cook-2010", True, 5, BASELINE),
    "cook-blocks": Case("cook-2010", False, 5, BASELINE | {"block": (1.5, 14.4)}),
    "perry": Case("perry-ppmf", True, 50, dict.fromkeys(["block_group", "block"])),
    "illinois": Case("illinois-2020", True, 5, dict.fromkeys(["county", "tract"])),
}
TOLERANCE = {
    "geography": "block_group",
    "query": "hispanic_race",
    "within": "2%",
    "share": 0.95,
    "min_total": 500,
}
NAMES = ["cook-tolerance", *CASES]


def simulate(file: Path, names: list[str], seeds: range) -> np.ndarray:
    """The mean errors `(names, queries)`."""
    pipeline = load_pipeline(file)
    geography = read_geography(pipeline)
    truth = read_truth(pipeline, geography)
    simulator = Simulator.of(Design.of(pipeline), geography, truth)
    margins = [pipeline.cells.margin(pipeline.queries[query]) for query in QUERIES]
    errors = [
        [[mean_error(geography, name, margin, truth, published) for margin in margins] for name in names]
        for published in map(simulator.run, seeds)
    ]
    return np.mean(errors, axis=0)


def show(case: Case, data: Path, trials: int, out: Path) -> None:
    source, names = data / case.folder / "pipeline.yaml", list(case.targets)
    given = list(case.targets.values())
    limits = np.array(given) if all(given) else simulate(source, names, range(100, 100 + case.seeds))
    targets = [
        {"geography": name, "query": query, "error": f"{error:.4g}"}
        for name, errors in zip(names, limits, strict=True)
        for query, error in zip(QUERIES, errors, strict=True)
    ]
    start, used = time.perf_counter(), time.process_time()
    overrides = {"targets": targets, "input.public": True}
    print(optimize(source, out, smallest_budget=case.smallest_budget, trials=trials, overrides=overrides))
    print(f"Found in {time.perf_counter() - start:.0f} s ({time.process_time() - used:.0f} s of CPU)\n")
    errors = simulate(out, names, range(1, case.seeds + 1)).ravel()
    rows = [
        [*target.values(), error, "missed" if error > float(target["error"]) else "met"]
        for target, error in zip(targets, errors, strict=True)
    ]
    headers = ["geography", "query", "target", f"seeds 1 to {case.seeds}", ""]
    print(tabulate(rows, headers, floatfmt=".4g"), flush=True)


def show_tolerance(data: Path, trials: int, out: Path) -> None:
    """The least budget for a target in an office's terms, and the share of areas in fresh runs."""
    start, used = time.perf_counter(), time.process_time()
    source, overrides = data / "cook-2010" / "pipeline.yaml", {"targets": [TOLERANCE], "input.public": True}
    print(optimize(source, out, smallest_budget=True, trials=trials, overrides=overrides))
    print(f"Found in {time.perf_counter() - start:.0f} s ({time.process_time() - used:.0f} s of CPU)")
    pipeline = load_pipeline(out)
    geography = read_geography(pipeline)
    truth = read_truth(pipeline, geography)
    runs = map(Simulator.of(Design.of(pipeline), geography, truth).run, range(1, 6))
    shares = [score_targets(pipeline, geography, truth, published)[0].value for published in runs]
    print("Within the tolerance on seeds 1 to 5:", *(f"{share:.2%}" for share in shares), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the data sets")
    parser.add_argument("--cases", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--trials", type=int, default=TRIALS)
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    with TemporaryDirectory() as folder:
        for name in args.cases:
            print(f"\n## {name}\n", flush=True)
            chosen = partial(show, CASES[name]) if name in CASES else show_tolerance
            chosen(args.data, args.trials, Path(folder) / f"{name}.yaml")


if __name__ == "__main__":
    main()
