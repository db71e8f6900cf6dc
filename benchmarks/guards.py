"""Whether `bayes` does any harm beside `full`, on every data set and over a range of budgets.

Usage: python benchmarks/guards.py DATA [--runs N] [--only NAME...] [--budgets KEY=VALUE...] [--whole]

Both estimators are given the same measurements. Each figure is a ratio to `full`'s, in the geography where
that is highest: of the error in the tables, of the error in *unusual* entries, whose share of their area is
at least three times what it is in the parent, and of the number of empty areas that are shown as inhabited.
Without `--whole`, the large data sets are thinned. `margins.py` tests the margins of error.
"""

import argparse
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from topdown.common.arrays import Floats, Ints
from topdown.engine.simulation import Simulator
from topdown.geography.tree import Geography
from topdown.inputs.layout import read_and_choose
from topdown.inputs.records import read_truth
from topdown.lab.evaluation.comparison import Comparison
from topdown.pipeline.design import Design
from topdown.pipeline.model import Pipeline, load_pipeline
from topdown.postprocess.groups import tally

PIPELINES = {
    "perry-ppmf/pipeline.yaml": 1,
    "acs-2019/tables.yaml": 1,
    "semcog-households/households.yaml": 1,
    "cook-2010/pipeline.yaml": 30,
    "cook-2010/tables.yaml": 30,
    "cook-pl94/pipeline.yaml": 100,
    "cook-wide/tables.yaml": 10,
    "illinois-2020/pipeline.yaml": 5,
    "england-wales-2021/pipeline.yaml": 50,
    "grid-census/pipeline.yaml": 1,
}
"""Thinning keeps one in so many of the tracts, or of the areas that stand for them."""
LIMITS = {"tables": 1.02, "unusual": 1.1, "empty": 1.0}
FEWEST = 30
"""A geography with fewer unusual entries or empty areas than this, over all runs, is too small to judge."""


def thinned(pipeline: Pipeline, step: int) -> dict[str, Any]:
    if step == 1:
        return {}
    assert pipeline.input
    areas, records = (pd.read_parquet(str(each.path)) for each in (pipeline.geography, pipeline.input))
    column = str(pipeline.geography.area)
    tracts = areas["msoa"] if "msoa" in areas else areas[column].str[:11]
    areas = areas[tracts.isin(np.unique(tracts)[::step])]
    return {"geography": areas, "input": records[records[column].isin(areas[column])]}


def unusual_errors(table: Comparison, parents: Ints) -> Floats:
    true = table.true.tocoo()
    above = (tally(parents, np.arange(len(parents)), parents.max() + 1, len(parents)) @ table.true).toarray()
    usual = (above / np.maximum(above.sum(axis=1, keepdims=True), 1))[parents[true.row], true.col]
    errors = np.abs(table.published.toarray()[true.row, true.col] - true.data)
    return np.asarray(errors[true.data >= 3 * usual * table.sizes[true.row]], float)


def figures(
    pipeline: Pipeline, geography: Geography, whole: Comparison
) -> Iterator[tuple[str, str, float, int]]:
    """The guard, the geography, the sum of the errors, and the number of things summed."""
    for name in pipeline.geographies:
        within = whole.within(geography, name)
        declared = [each.by for each in pipeline.tables.values() if name in (each.geographies or [name])]
        empty = within.sizes == 0
        yield "empty", name, (within.published_sizes[empty] > 0).sum(), empty.sum()
        for axes in declared if pipeline.tables else pipeline.queries.values():
            table = within.by(pipeline.cells.margin(axes))
            yield "tables", name, table.absolute.sum(), FEWEST
            if name in pipeline.levels[1:]:
                parents = np.zeros(len(within.sizes), np.int64)
                above = pipeline.levels[pipeline.levels.index(name) - 1]
                parents[geography.areas_of(name)[1]] = geography.areas_of(above)[1]
                errors = unusual_errors(table, parents)
                yield "unusual", name, errors.sum(), len(errors)


def study(path: Path, budget: str, step: int, runs: int) -> dict[str, str]:
    key, _, value = budget.partition("=")
    overrides = {"privacy.rho": None, "privacy.epsilon": None, "privacy.delta": None, f"privacy.{key}": value}
    frames = thinned(load_pipeline(path), step)
    pipeline, geography = read_and_choose(load_pipeline(path, overrides, **frames))
    truth, sums, seconds = read_truth(pipeline, geography), {}, {}
    for name in "full", "bayes":
        simulator = Simulator.of(Design.of(pipeline.with_estimator(name)), geography, truth)
        start = time.process_time()
        releases = [simulator.run(seed) for seed in range(1, runs + 1)]
        seconds[name] = time.process_time() - start
        compared = (Comparison.of(geography, pipeline.cells.size, truth, each) for each in releases)
        rows = [row for each in compared for row in figures(pipeline, geography, each)]
        frame = pd.DataFrame(rows, columns=["guard", "geography", "errors", "number"])
        sums[name] = frame.groupby(["guard", "geography"]).sum()
    ratios = ((sums["bayes"]["errors"] + 1) / (sums["full"]["errors"] + 1))[sums["full"]["number"] >= FEWEST]
    row = {"budget": budget, **dict.fromkeys(LIMITS, ""), "time": f"{seconds['bayes'] / seconds['full']:.1f}"}
    for guard, own in ratios.groupby("guard"):
        verdict = " FAILS" if own.max() > LIMITS[str(guard)] else ""
        row[str(guard)] = f"{own.max():.2f} {own.droplevel('guard').idxmax()}{verdict}"
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds the data sets")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=PIPELINES, default=list(PIPELINES))
    parser.add_argument("--budgets", nargs="+", default=["rho=0.1", "rho=2.5", "rho=50", "epsilon=4"])
    parser.add_argument("--whole", action="store_true")
    args = parser.parse_args()
    logging.getLogger("topdown").setLevel(logging.ERROR)
    for name in args.only:
        step = 1 if args.whole else PIPELINES[name]
        rows = [study(args.data / name, budget, step, args.runs) for budget in args.budgets]
        print(f"\n{name}, {args.runs} runs\n\n{pd.DataFrame(rows).to_markdown(index=False)}", flush=True)


if __name__ == "__main__":
    main()
