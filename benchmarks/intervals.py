"""Whether tabulate's 90% intervals cover the truth, without bias, under both kinds of noise.

python benchmarks/intervals.py DATA/cook-2010/pipeline.yaml
"""

import argparse
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from statistics import NormalDist
from tempfile import TemporaryDirectory

import numpy as np
from tabulate import tabulate

from topdown.common.arrays import Floats
from topdown.engine.driver import Measured
from topdown.engine.simulation import Simulator
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_truth
from topdown.pipeline.design import Design
from topdown.pipeline.model import load_pipeline
from topdown.publish.groups import Groups
from topdown.publish.inference.unbiased import Unbiased

REACH = NormalDist().inv_cdf(0.95)
HEADINGS = [
    "noise",
    "areas",
    "query",
    "covered, %",
    "mean error",
    "in the smallest fifth",
    "RMS error",
    "stated",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pipeline", help="a pipeline with a rho")
    parser.add_argument("--geographies", nargs="+", default=["tract", "place"])
    parser.add_argument("--queries", nargs="+", default=["total", "detailed"])
    parser.add_argument("--epsilon", default="10", help="the pure budget for geometric noise")
    parser.add_argument("--runs", type=int, default=20)
    args = parser.parse_args()
    pure = {"privacy.rho": None, "privacy.delta": None, "privacy.epsilon": args.epsilon}
    rows = []
    for noise, overrides in ("discrete Gaussian", {}), ("geometric", pure):
        pipeline = load_pipeline(args.pipeline, overrides)
        geography = read_geography(pipeline)
        simulator = Simulator.of(Design.of(pipeline), geography, read_truth(pipeline, geography))
        draws = [simulator.measured(seed) for seed in range(args.runs)]
        for name in args.geographies:
            for query in args.queries:
                rows.append([noise, name, query, *figures(simulator, draws, name, query)])
    print(tabulate(rows, HEADINGS, "github", disable_numparse=True))


def figures(simulator: Simulator, draws: list[Measured], name: str, query: str) -> Iterator[str]:
    design, batched = simulator.design, simulator.batched
    groups, margin = (
        Groups.named(batched.geography, name),
        design.pipeline.cells.margin(design.pipeline.queries[query]),
    )
    truth = groups.members @ simulator.levels[-1].margin(
        len(batched.geography.table), margin.index, margin.size
    )
    results = []
    for draw in draws:
        with TemporaryDirectory() as folder:
            measured = Measured(cache(draw.answers), draw.facts)
            results.append(
                Unbiased.of(design, batched, measured, groups, margin, Path(folder)).read(slice(None))
            )
    estimates, stated = np.array(results).swapaxes(0, 1)
    errors, sizes = estimates - truth, truth.sum(axis=1)
    yield mean_of(100 * (abs(errors) <= REACH * stated), 1)
    yield mean_of(errors, 3)
    yield mean_of(errors[:, sizes <= np.quantile(sizes, 0.2)], 3)
    yield from (f"{np.sqrt(np.square(each).mean()):.2f}" for each in (errors, stated))


def mean_of(values: Floats, digits: int) -> str:
    """The mean of `(runs, areas, entries)`, and its Monte Carlo standard error."""
    runs = values.mean(axis=(1, 2))
    return f"{runs.mean():.{digits}f} ± {runs.std(ddof=1) / len(runs) ** 0.5:.{digits}f}"


if __name__ == "__main__":
    main()
