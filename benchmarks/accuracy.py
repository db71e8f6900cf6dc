"""Errors of the estimators and of `align` on real data, averaged over seeded runs.

Usage: python benchmarks/accuracy.py DATA [--runs N] [--only NAME...] [--variants NAME...] [--set KEY=VALUE]
"""

import argparse
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from topdown.engine.simulation import Simulator
from topdown.geography.tree import Geography
from topdown.inputs.layout import read_and_choose
from topdown.inputs.records import read_truth
from topdown.lab.evaluation import metrics
from topdown.lab.evaluation.comparison import Comparison
from topdown.pipeline.design import Design
from topdown.pipeline.model import Pipeline, load_pipeline
from topdown.us.pl94 import import_pl94

ALIGN = {"geography.align": ["place", "house_district"]}
VARIANTS: dict[str, dict[str, Any]] = {
    "classic": {"postprocess.estimator": "classic"},
    "full": {"postprocess.estimator": "full"},
    "bayes": {"postprocess.estimator": "bayes"},
    "full+align": {"postprocess.estimator": "full", **ALIGN},
    "bayes+align": {"postprocess.estimator": "bayes", **ALIGN},
    "full+if_any": {"constraints": [{"if_any": {"voting_age": [1]}, "then_some": {"voting_age": [2]}}]},
}
STUDIES = {
    "cook-2010": tuple(VARIANTS),
    "cook-pl94": ("classic", "full", "bayes"),
    "perry-ppmf": ("full", "bayes"),
    "providence-2018": ("full", "bayes"),
    "illinois-2020": ("classic", "full", "bayes"),
    "england-wales-2021": ("full", "bayes"),
}


def figures(pipeline: Pipeline, geography: Geography, tables: Comparison) -> Iterator[tuple[str, float]]:
    """One run's mean absolute errors, and the bias and diversity of its smallest areas."""
    schema = pipeline.cells
    queries = {"total": [], "cells": list(pipeline.attributes)}
    if "gq_type" in pipeline.attributes:
        queries["gq_type"] = ["gq_type"]
    for name in pipeline.geographies:
        within = tables.within(geography, name)
        for query, axes in queries.items() if len(within.sizes) > 1 else ():
            yield f"{name} {query}", within.by(schema.margin(axes)).absolute.mean()
    for label, areas in metrics.by_size(tables.sizes, (0, 1, 10, 50, 200)).items():
        yield f"signed error, {label}", tables.signed[areas].mean()
    if {"hispanic", "race"} <= set(pipeline.attributes):
        true, published = tables.by(schema.margin(["hispanic", "race"])).diversities
        yield "true diversity", true @ tables.sizes / tables.sizes.sum()
        yield "published diversity", published @ tables.published_sizes / tables.published_sizes.sum()
    if "voting_age" in pipeline.attributes:
        children, adults = tables.by(schema.margin(["voting_age"])).published.toarray().T
        yield "areas with children and no adult", ((children > 0) & (adults == 0)).sum()


def study(path: Path, overrides: Mapping[str, Any], runs: int) -> pd.DataFrame:
    """A row of figures for each of the seeds 1 to `runs`."""
    pipeline, geography = read_and_choose(load_pipeline(path, overrides))
    truth = read_truth(pipeline, geography)
    simulator, rows = Simulator.of(Design.of(pipeline), geography, truth), []
    for seed in range(1, runs + 1):
        start = time.process_time()
        published = simulator.run(seed)
        seconds = time.process_time() - start
        tables = Comparison.of(geography, pipeline.cells.size, truth, published)
        rows.append({**dict(figures(pipeline, geography, tables)), "CPU seconds": seconds})
    return pd.DataFrame(rows)


def summary(runs: pd.DataFrame) -> "pd.Series[str]":
    """Each figure's mean and standard error."""
    return runs.mean().map("{:.4f}".format) + runs.sem().map(" ± {:.4f}".format)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the data sets")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="null removes a key")
    args = parser.parse_args()
    pairs = (each.partition("=") for each in args.set)
    changes = {key: None if value == "null" else value for key, _, value in pairs}
    for name in args.only:
        with TemporaryDirectory() as scratch:
            path = args.data / name / "pipeline.yaml"
            if name == "providence-2018":
                path = import_pl94(args.data / name, Path(scratch, name))
            variants = args.variants or STUDIES[name]
            columns = {each: summary(study(path, VARIANTS[each] | changes, args.runs)) for each in variants}
        print(f"\n{name}, {args.runs} runs\n\n{pd.DataFrame(columns).to_markdown()}", flush=True)


if __name__ == "__main__":
    main()
