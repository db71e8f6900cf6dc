"""`plan`'s estimates beside real runs: `python benchmarks/plan_time.py PIPELINE...`, on a quiet machine.

Each pipeline is planned from public facts alone, then run, and then planned with its number of records.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from processes import GIB, measure
from tabulate import tabulate

import topdown


def compare(pipeline: Path, workers: int) -> list[str]:
    blind = topdown.plan(pipeline, workers=workers)
    with TemporaryDirectory() as folder:
        out = Path(folder) / "release"
        usage = measure(
            "run", pipeline, "--out", out, "--draw-again", "--workers", workers, disk=Path(folder)
        )
        records = int(pd.read_parquet(out / "counts" / f"{blind.levels[0].level}.parquet")["count"].sum())
    told = topdown.plan(pipeline, workers=workers, records=max(records, 1)).costs
    return [
        pipeline.parent.name,
        blind.method,
        f"{usage.seconds:.1f}",
        "{:.1f} ({:.1f} to {:.1f})".format(blind.costs.seconds, *blind.costs.seconds_range),
        "{:.1f} ({:.1f} to {:.1f})".format(told.seconds, *told.seconds_range),
        f"{usage.memory / GIB:.2f}",
        f"{blind.costs.memory_bytes / GIB:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pipelines", type=Path, nargs="+")
    parser.add_argument("--workers", type=int, default=1)
    args = parser.parse_args()
    headings = ["job", "method", "seconds", "planned", "with --records", "GiB", "planned"]
    rows = [compare(pipeline, args.workers) for pipeline in args.pipelines]
    print(tabulate(rows, headings, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
