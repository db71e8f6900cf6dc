"""topdown beside inf-tda on cook-2010, as whole processes, at equal ρ under replacement.

    python -m venv PEER && PEER/bin/pip install inf-tda==0.1 opendp==0.12.1 pandas==2.2.3 pyarrow
    python benchmarks/inf_tda.py DATA PEER/bin/python

Both tools draw fresh noise and keep the county's total exact. inf-tda takes one hierarchy, so it runs twice:
with a block's cells below the areas, and with the cells above them. topdown runs with the pipeline's own
split, and with the split that `optimize` finds when the errors of each of those two runs are its targets.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from tabulate import tabulate

from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_truth
from topdown.lab.evaluation.metrics import mean_error
from topdown.lab.tuning.optimize import optimize
from topdown.pipeline.budget import allocate
from topdown.pipeline.model import load_pipeline

ORDERS = "areas-first", "cells-first"
QUERIES = "total", "detailed"
Errors = dict[tuple[str, str], float]


class Result(NamedTuple):
    seconds: float
    cpu_seconds: float
    errors: Errors


def measure(command: Sequence[object], pipeline_file: Path, table: Path, area: str) -> Result:
    """Run a command that writes the blocks' counts to `table`, and compare those with the truth."""
    print("Running", *command, file=sys.stderr)
    start, used = time.perf_counter(), os.times()
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    seconds, cpu_seconds = time.perf_counter() - start, sum(os.times()[2:4]) - sum(used[2:4])
    pipeline = load_pipeline(pipeline_file)
    geography = read_geography(pipeline)
    truth = read_truth(pipeline, geography)
    published = read_truth(load_pipeline(pipeline_file, {"input.path": table, "input.area": area}), geography)
    margins = {query: pipeline.cells.margin(pipeline.queries[query]) for query in QUERIES}
    errors = {
        (name, query): mean_error(geography, name, margin, truth, published)
        for name in pipeline.geographies
        for query, margin in margins.items()
    }
    return Result(seconds, cpu_seconds, errors)


def run_peer(python: Path, pipeline: Path, order: str, table: Path) -> Result:
    rho = float(allocate(load_pipeline(pipeline)).rho)
    script = Path(__file__).with_name("inf_tda_peer.py")
    return measure([python, script, pipeline.parent, order, rho, table], pipeline, table, "geoid")


def run_ours(pipeline: Path, out: Path) -> Result:
    command = [sys.executable, "-m", "topdown", "run", pipeline, "--out", out, "--draw-again"]
    return measure(command, pipeline, out / "counts" / "block.parquet", "area")


def tune(pipeline: Path, errors: Errors, out: Path) -> Path:
    """Tune on the errors at every level, but not on the overlays'. The county's total has none."""
    levels = load_pipeline(pipeline).levels
    targets = [
        {"geography": name, "query": query, "error": f"{error:.4g}"}
        for (name, query), error in errors.items()
        if name in levels and error
    ]
    print(optimize(pipeline, out, overrides={"targets": targets, "input.public": True}), file=sys.stderr)
    return out


def report(results: dict[str, Result]) -> str:
    names = list(dict.fromkeys(name for name, _ in next(iter(results.values())).errors))
    rows = [
        [tool, *times, *(" / ".join(f"{errors[name, query]:.4g}" for query in QUERIES) for name in names)]
        for tool, (*times, errors) in results.items()
    ]
    lines = [tabulate(rows, ["error of total / cells", "seconds", "CPU", *names], "github", floatfmt=".1f")]
    for peer in (tool for tool in results if tool.startswith("inf-tda")):
        for ours in (tool for tool in results if tool.startswith("topdown")):
            theirs, own = results[peer], results[ours]
            wins = [" ".join(key) for key, error in theirs.errors.items() if error < own.errors[key]]
            lines.append(
                f"{peer} takes {theirs.seconds / own.seconds:.1f} times as long as {ours}, "
                f"and wins on: {', '.join(wins) or 'nothing'}"
            )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds cook-2010")
    parser.add_argument("python", type=Path, help="the Python of inf-tda's environment")
    parser.add_argument("--orders", nargs="+", choices=ORDERS, default=ORDERS)
    parser.add_argument("--no-optimize", action="store_true", help="only the pipeline's own split")
    args = parser.parse_args()
    pipeline = args.data.resolve() / "cook-2010" / "pipeline.yaml"
    with TemporaryDirectory() as folder:
        scratch = Path(folder)
        results = {"topdown, 2020 split": run_ours(pipeline, scratch / "own")}
        for order in args.orders:
            peer = run_peer(args.python, pipeline, order, scratch / f"{order}.parquet")
            results[f"inf-tda, {order}"] = peer
            if not args.no_optimize:
                tuned = tune(pipeline, peer.errors, scratch / f"{order}.yaml")
                results[f"topdown, tuned on {order}"] = run_ours(tuned, scratch / order)
    print(report(results))


if __name__ == "__main__":
    main()
