"""Whole runs, each verified: time, memory and disk. Run it with nothing else running.

    python benchmarks/performance.py CASE... --scratch DIR [--data DATA]

Synthetic countries are written to DIR once. DATA holds a folder with a pipeline.yaml for each real data set.
"""

import argparse
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from processes import GIB, Usage, measure
from wide_data import wide_data

import topdown


@dataclass(frozen=True)
class Bench:
    scratch: Path
    data: Path

    def country(self, blocks: int) -> Path:
        folder = self.scratch / f"country-{blocks}"
        if not folder.exists():
            topdown.synth(blocks, folder)
        return folder / "pipeline.yaml"

    def run(self, name: str, pipeline: Path, *settings: str, workers: int = 2) -> Usage:
        out = self.scratch / "release"
        shutil.rmtree(out, ignore_errors=True)
        options = [f"--set={each}" for each in settings]
        usage = measure("run", pipeline, "--out", out, "--workers", workers, *options, disk=self.scratch)
        size = sum(path.stat().st_size for path in out.rglob("*"))
        fallbacks = json.loads((out / "manifest.json").read_text())["fallbacks"]
        print(
            f"{name}, {workers} workers: {usage.seconds:.1f} s, {usage.memory / GIB:.2f} GiB, "
            f"disk {usage.disk / 1e9:.2f} GB, release {size / 1e9:.2f} GB, fallbacks {fallbacks}\n"
            f"    {usage.stages}",
            flush=True,
        )
        return usage

    def real(self, name: str, *settings: str, workers: int = 2) -> Usage:
        pipeline = self.data / name / "pipeline.yaml"
        return self.run(" ".join([name, *settings]), pipeline, *settings, workers=workers)


def real(bench: Bench) -> None:
    for pipeline in sorted(bench.data.glob("*/pipeline.yaml")):
        bench.real(pipeline.parent.name)
    bench.real("cook-pl94", "invariants.block=[total]")
    bench.real("cook-2010", "invariants.tract=[voting_age]")


def options(bench: Bench) -> None:
    """What `align` with `bayes`, and an if_any rule, add to a plain run."""
    aligned = "geography.align=[place, house_district]", "postprocess.estimator=bayes"
    rule = "constraints=[{if_any: {voting_age: [1]}, then_some: {voting_age: [2]}}]"
    for settings in (), aligned, (rule,):
        bench.real("cook-2010", *settings)


def reference(bench: Bench) -> None:
    ours, plain = bench.real("cook-pl94"), bench.real("cook-pl94", "postprocess.solver=cvxpy", workers=1)
    print(f"native is {plain.seconds / ours.seconds:.1f} times as fast")


def scaling(bench: Bench) -> None:
    small, large = (bench.run(f"{blocks:,} blocks", bench.country(blocks)) for blocks in (60_000, 600_000))
    alone = bench.run("600,000 blocks", bench.country(600_000), workers=1)
    print(f"ten times the blocks: {large.seconds / small.seconds:.2f} times the time, ", end="")
    print(f"{large.memory / small.memory:.2f} times the memory")
    print(f"two workers are {alone.seconds / large.seconds:.2f} times as fast as one")


def nation(bench: Bench) -> None:
    bench.run("5,900,000 blocks", bench.country(5_900_000))


def wide(bench: Bench) -> None:
    folder = bench.scratch / "wide"
    bench.run("29,232 cells", folder / "pipeline.yaml" if folder.exists() else wide_data(folder))


def fan_out(bench: Bench) -> None:
    """All blocks as children of one parent."""
    flat = "geography.levels={nation: {}, block: {prefix: 15}}", "invariants={nation: [total]}"
    bench.run("10,000 children", bench.country(10_000), *flat, "privacy.split=null")


CASES: dict[str, Callable[[Bench], None]] = {
    case.__name__: case for case in (real, options, reference, scaling, nation, wide, fan_out)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--scratch", type=Path, required=True)
    parser.add_argument("--data", type=Path, default=Path("DATA"))
    args = parser.parse_args()
    args.scratch.mkdir(exist_ok=True)
    for name in args.cases:
        CASES[name](Bench(args.scratch, args.data))
