"""The split and layout that the engine chooses, against the even split, on pipelines that declare tables.

    python benchmarks/split.py PIPELINE... [--runs 3] [--set KEY=VALUE]

For each geography it prints the mean absolute error of an area's total, and the L1 error of one of its tables
without subtotals, as means over the declared tables and over seeded runs.
"""

import argparse
from collections import defaultdict

import numpy as np
import pandas as pd

from topdown.common.arrays import Counts
from topdown.engine.simulation import Simulator
from topdown.inputs.geography import read_geography
from topdown.inputs.layout import read_and_choose
from topdown.inputs.records import read_truth
from topdown.pipeline.design import Design
from topdown.pipeline.model import Pipeline, load_pipeline


def errors_of(pipeline: Pipeline, runs: int) -> dict[str, str]:
    geography, schema = read_geography(pipeline), pipeline.cells
    truth = read_truth(pipeline, geography)
    simulator = Simulator.of(Design.of(pipeline), geography, truth)
    totals, tables = defaultdict(list), defaultdict(list)
    for seed in range(runs):
        gaps = Counts.join([simulator.run(seed), truth._replace(counts=-truth.counts)])
        for table in pipeline.tables.values():
            for place in table.geographies or pipeline.geographies:
                ids, positions = geography.areas_of(place)
                counted = (positions[gaps.areas] >= 0) & schema.matches(table.where, gaps.cells)
                own = Counts(*(column[counted] for column in gaps))
                for found, by in (totals, ()), (tables, table.by):
                    summed = own._replace(cells=schema.margin(by).entries(own.cells)).into(positions)
                    found[place].append(np.abs(summed.counts).sum() / len(ids))
    return {place: f"{np.mean(totals[place]):.2f} / {np.mean(tables[place]):.2f}" for place in tables}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pipelines", nargs="+")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--set", action="append", default=[])
    args = parser.parse_args()
    for path in args.pipelines:
        even = load_pipeline(path, {key: value or None for key, value in (s.split("=") for s in args.set)})
        chosen = read_and_choose(even)[0]
        rows = {"even": errors_of(even, args.runs), "chosen": errors_of(chosen, args.runs)}
        print(path, pd.DataFrame(rows).T.to_string(), sep="\n", flush=True)
