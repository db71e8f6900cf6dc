"""How often margins of error from replicates cover the truth, by geography and by size of area.

python benchmarks/margins.py DATA/cook-2010/pipeline.yaml --tables race hispanic,voting_age

Each run is a seeded release with its own replicates, which serve every geography and table. `--tie race`
measures a second release instead, which is tied to a first that has those attributes alone. `--prefix` keeps
the areas whose ids begin so.
"""

import argparse
import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from tabulate import tabulate

import topdown
from topdown.common.arrays import Counts, Floats, Ints
from topdown.inputs.records import read_truth
from topdown.lab.evaluation.metrics import by_size
from topdown.pipeline.model import Pipeline, load_pipeline
from topdown.publish.breakdown import Breakdown
from topdown.publish.figures import Figures, GroupTables, Source, Spilled, into_groups
from topdown.publish.groups import Groups
from topdown.publish.replicates.folder import Replicates
from topdown.release.reader import Release

LEVEL = 0.9
FEWEST = 100
"""A band with fewer figures than this, over all runs, says too little to be named the worst."""
Scores = dict[tuple[str, str], list[tuple[Ints, Floats, Floats]]]
"""For a geography and a statistic: areas' true totals, their figures' errors, and the margins."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pipeline")
    parser.add_argument("--tables", nargs="+", required=True, help="each as attributes with commas between")
    parser.add_argument("--estimators", nargs="+", default=["full", "bayes"])
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--replicates", type=int, default=20)
    parser.add_argument("--prefix", nargs="+", default=[])
    parser.add_argument("--tie", nargs="+", metavar="ATTRIBUTE")
    parser.add_argument("--workers", type=int, default=1)
    args = parser.parse_args()
    logging.getLogger("topdown").setLevel(logging.ERROR)
    frames = read_frames(load_pipeline(args.pipeline), tuple(args.prefix))
    areas = len(frames["geography"])
    for estimator in args.estimators:
        scores: Scores = defaultdict(list)
        seconds = np.zeros(3)
        for seed in range(args.runs):
            with TemporaryDirectory() as folder:
                seconds += one_run(args, frames, estimator, seed, Path(folder), scores)
        run, replicate, score = seconds / args.runs
        print(f"\n{estimator}: {args.runs} runs, {args.replicates} replicates, {areas:,} areas")
        print(f"CPU seconds: a run {run:.1f}, its replicates {replicate:.1f}, margins {score:.1f}")
        headings = ["geography", "figures", "covered, %", "worst band of size", "mean margin"]
        print(
            tabulate(
                [row(key, own) for key, own in scores.items()], headings, "github", disable_numparse=True
            )
        )


def read_frames(pipeline: Pipeline, prefixes: tuple[str, ...]) -> dict[str, Any]:
    frames = {}
    for key, source in ("input", pipeline.input), ("geography", pipeline.geography):
        assert source and isinstance(source.path, Path)
        parquet = source.path.suffix == ".parquet"
        frame = (
            pd.read_parquet(source.path)
            if parquet
            else pd.read_csv(source.path, dtype=str, keep_default_na=False)
        )
        frames[key] = frame[frame[source.area].astype(str).str.startswith(prefixes)] if prefixes else frame
    return frames


def one_run(
    args: argparse.Namespace, frames: dict[str, Any], estimator: str, seed: int, folder: Path, scores: Scores
) -> Floats:
    """Add a release's scores, and return the time that each step took."""
    overrides: dict[str, Any] = {"postprocess.estimator": estimator}
    options, times = {**frames, "workers": args.workers}, [time.process_time()]
    if args.tie:
        earlier = {"queries": {"total": [], "tied": args.tie}, "privacy.split": None}
        topdown.run(
            args.pipeline, folder / "earlier", overrides=overrides | earlier, seed=1000 + seed, **options
        )
        overrides["ties"] = [{"release": folder / "earlier", "by": args.tie}]
    topdown.run(args.pipeline, folder / "release", overrides=overrides, seed=seed, **options)
    times.append(time.process_time())
    topdown.replicate(folder / "release", folder / "replicates", runs=args.replicates, workers=args.workers)
    times.append(time.process_time())
    release = Release.open(folder / "release")
    truth = read_truth(load_pipeline(args.pipeline, **frames), release.geography)
    tables = [Breakdown(release.pipeline.cells, tuple(by.split(","))) for by in args.tables]
    source = Source(release, Replicates.open(folder / "replicates", release), tables, folder)
    for name in release.pipeline.geographies:
        own = GroupTables(source, Groups.named(release.geography, name))
        for statistic, *score in errors_and_margins(own, tables, truth):
            scores[name, statistic].append(tuple(score))
    return np.diff([*times, time.process_time()])


def errors_and_margins(own: GroupTables, tables: list[Breakdown], truth: Counts) -> Iterator[tuple[Any, ...]]:
    true_tables = Spilled([into_groups(truth, own.groups.holders)], own.source.folder)
    for table in [Breakdown(tables[0].schema), *tables]:
        figures = Figures(own, [table])
        for rows in figures.slices():
            block = figures.read(rows)
            (counts,), (totals,) = figures.gather([true_tables], rows)
            yield (
                "counts" if table.by else "totals",
                totals,
                block.counts.published - counts,
                block.counts.margins(LEVEL),
            )
            if table.by:
                shares = counts / np.where(totals > 0, totals, np.nan)
                yield "shares", totals, block.shares.published - shares, block.shares.margins(LEVEL)


def row(key: tuple[str, str], scores: list[tuple[Ints, Floats, Floats]]) -> list[str]:
    """Figures with no margin, or with no true value, are left out."""
    sizes, errors, margins = (
        np.concatenate([np.broadcast_to(score[k], score[1].shape).ravel() for score in scores])
        for k in range(3)
    )
    kept = np.isfinite(errors + margins)
    if not kept.any():
        return [*key, "not measured", "", ""]
    covered = np.abs(errors[kept]) <= margins[kept] + 1e-12
    bands = {label: covered[own].mean() for label, own in by_size(sizes[kept]).items() if len(own) >= FEWEST}
    worst = min(bands, key=bands.__getitem__, default=None)
    band = f"{100 * bands[worst]:.1f} ({worst})" if worst else ""
    return [*key, f"{100 * covered.mean():.1f}", band, f"{margins[kept].mean():.3g}"]


if __name__ == "__main__":
    main()
