"""Whole runs, each verified: time, memory and disk. Run it with nothing else running.

    python benchmarks/performance.py CASE... --scratch DIR [--data DATA] [--old CHECKOUT]

Synthetic countries are written to DIR once. DATA holds a folder with a pipeline.yaml for each real data set.
With --old, the cases `blocks` and `margins` run on that checkout of an earlier version too.
"""

import argparse
import json
import shutil
import signal
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from processes import GIB, Usage, measure, start
from wide_data import wide_data

import topdown

HERE = Path(__file__).resolve().parents[1]
REPLICATES = 20
PREFIXES = {"county": 5, "tract": 11, "block_group": 12, "block": 15}


@dataclass(frozen=True)
class Bench:
    scratch: Path
    data: Path
    old: Path | None

    @property
    def out(self) -> Path:
        return self.scratch / "release"

    def country(self, blocks: int) -> Path:
        folder = self.scratch / f"country-{blocks}"
        if not folder.exists():
            topdown.synth(blocks, folder)
        return folder / "pipeline.yaml"

    def clear(self) -> None:
        for folder in self.out, self.scratch / ".release.topdown":
            shutil.rmtree(folder, ignore_errors=True)

    def warm_up(self) -> None:
        """Compile the inner loops, which a checkout does once."""
        for checkout in filter(None, [HERE, self.old]):
            self.clear()
            measure("run", self.country(10_000), "--out", self.out, "--workers", 1, checkout=checkout)

    def run(
        self, name: str, pipeline: Path, *settings: str, workers: int = 2, checkout: Path = HERE
    ) -> Usage:
        self.clear()
        options = ["--out", self.out, "--workers", workers, *(f"--set={each}" for each in settings)]
        usage = measure("run", pipeline, *options, disk=self.scratch, checkout=checkout)
        size = sum(path.stat().st_size for path in self.out.rglob("*"))
        fallbacks = json.loads((self.out / "manifest.json").read_text())["fallbacks"]
        print(
            f"{name}, {workers} workers: {usage.seconds:.1f} s, {usage.memory / GIB:.2f} GiB, "
            f"disk {usage.disk / GIB:.2f} GiB, release {size / GIB:.2f} GiB, fallbacks {fallbacks}\n"
            f"    {usage.stages}",
            flush=True,
        )
        return usage

    def command(self, *arguments: object, checkout: Path = HERE) -> Usage:
        usage = measure(*arguments, disk=self.scratch, checkout=checkout)
        sizes = f"{usage.memory / GIB:.2f} GiB, disk {usage.disk / GIB:.2f} GiB"
        print(f"    {arguments[0]}: {usage.seconds:.1f} s, {sizes}", flush=True)
        return usage

    def replicate(self, runs: int, checkout: Path = HERE) -> Usage:
        shutil.rmtree(folder := self.scratch / "replicates", ignore_errors=True)
        options = "--out", folder, "--runs", runs, "--workers", 2
        return self.command("replicate", self.out, *options, checkout=checkout)

    def export(self, checkout: Path = HERE) -> Usage:
        shutil.rmtree(folder := self.scratch / "tables", ignore_errors=True)
        options = "--format", "csv", "--out", folder, "--replicates", self.scratch / "replicates"
        return self.command("export", self.out, *options, checkout=checkout)

    def real(self, name: str, *settings: str, workers: int = 2) -> Usage:
        pipeline = self.data / name / "pipeline.yaml"
        return self.run(
            " ".join([name, *settings]), pipeline, "input.public=true", *settings, workers=workers
        )

    def side_by_side(self, blocks: int, scored: bool) -> None:
        pipeline, usages = self.country(blocks), []
        for name, checkout in ("this", HERE), ("old", self.old):
            if checkout:
                usages.append(self.run(f"{blocks:,} blocks, {name} version", pipeline, checkout=checkout))
                if scored:
                    print("    mean error of the total / L1 error:", errors(pipeline.parent, self.out))
        if self.old:
            new, old = usages
            print(f"{old.seconds / new.seconds:.2f} times as fast, in {new.disk / old.disk:.2f} of the disk")


def errors(country: Path, release: Path) -> str:
    """For each area of each level of a synthetic country."""
    truth, geography = (
        pq.read_table(each) for each in (country / "counts.parquet", release / "geography.parquet")
    )
    published = pq.read_table(release / "counts" / "block.parquet")
    attributes = published.column_names[1:-1]
    truth = truth.select(["geoid", *attributes, "count"]).rename_columns(published.column_names)
    negated = truth.cast(published.schema).set_column(
        len(attributes) + 1, "count", pc.negate(truth["count"].cast(pa.int64()))
    )
    gaps, found = pa.concat_tables([published, negated]), []
    for level, digits in reversed(PREFIXES.items()):
        gaps = _summed(
            gaps.set_column(0, "area", pc.utf8_slice_codeunits(gaps["area"], 0, digits)), attributes
        )
        areas = pc.count_distinct(geography[level].cast(pa.string())).as_py()
        total, cells = (pc.sum(pc.abs(each["count"])).as_py() / areas for each in (_summed(gaps, []), gaps))
        found.append(f"{level} {total:.2f} / {cells:.1f}")
    return ", ".join(found)


def _summed(table: pa.Table, by: list[str]) -> pa.Table:
    return table.group_by(["area", *by]).aggregate([("count", "sum")]).rename_columns({"count_sum": "count"})


def blocks(bench: Bench) -> None:
    bench.side_by_side(600_000, scored=True)


def nation(bench: Bench) -> None:
    """A run, two replicates and an export, and what those would take with twenty replicates."""
    run = bench.run("5,900,000 blocks", bench.country(5_900_000))
    replicated, exported = bench.replicate(2), bench.export()
    further = (REPLICATES - 2) * replicated.stages["Replicating"] / 2
    seconds = run.seconds + replicated.seconds + further + exported.seconds
    print(f"extrapolated to {REPLICATES} replicates: {seconds / 60:.0f} minutes in all")


def margins(bench: Bench) -> None:
    """Two replicates and their export in each version, and then twenty."""
    usages = []
    for checkout in filter(None, [bench.old, HERE]):
        run = bench.run(f"600,000 blocks, {checkout}", bench.country(600_000), checkout=checkout)
        bench.replicate(2, checkout)
        usages.append((run.seconds, bench.export(checkout).seconds))
    twenty = bench.replicate(REPLICATES)
    bench.export()
    if bench.old:
        (old_run, old_export), (_, export) = usages
        print(f"one replicate takes {twenty.seconds / REPLICATES / old_run:.2f} of the old run")
        print(f"the export is {old_export / export:.2f} times as fast")


def growth(bench: Bench) -> None:
    """The memory of the commands that read a release, for ten times the blocks."""
    peaks = []
    for blocks in 60_000, 600_000:
        pipeline = bench.country(blocks)
        bench.run(f"{blocks:,} blocks", pipeline)
        shutil.rmtree(results := bench.scratch / "results", ignore_errors=True)
        usages = {
            "replicate": bench.replicate(2),
            "evaluate": bench.command("evaluate", pipeline, bench.out, "--out", results),
            "replay": bench.command("verify", bench.out, "--replay", "--workers", 2),
        }
        peaks.append({name: usage.memory for name, usage in usages.items()})
    for name, small in peaks[0].items():
        print(f"{name}: {peaks[1][name] / small:.2f} times the memory")


def workers(bench: Bench) -> None:
    """The middle of three runs on each."""
    runs = [[bench.real("cook-pl94", workers=count).seconds for count in (1, 2)] for _ in range(3)]
    one, two = (sorted(each)[1] for each in zip(*runs, strict=True))
    print(f"two workers are {one / two:.2f} times as fast as one: {two:.1f} s and {one:.1f} s")


def signals(bench: Bench) -> None:
    """How long a run takes to stop, at moments spread over all its stages."""
    pipeline, waits = bench.country(60_000), []
    seconds = bench.run("60,000 blocks", pipeline).seconds
    for tenth in range(1, 10):
        bench.clear()
        with tempfile.TemporaryFile("w+") as log:
            process = start(["run", pipeline, "--out", bench.out, "--workers", 1 + tenth % 2], log, HERE)
            time.sleep(seconds * tenth / 10)
            process.send_signal(signal.SIGTERM)
            sent, status = time.monotonic(), process.wait()
            waits.append(time.monotonic() - sent)
            log.seek(0)
            print(f"{waits[-1]:.2f} s, status {status}: {log.read().splitlines()[-2:]}")
    print(f"the longest wait was {max(waits):.2f} s")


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


def wide(bench: Bench) -> None:
    folder = bench.scratch / "wide"
    bench.run("29,232 cells", folder / "pipeline.yaml" if folder.exists() else wide_data(folder))


def fan_out(bench: Bench) -> None:
    """All blocks as children of one parent."""
    flat = "geography.levels={nation: {}, block: {prefix: 15}}", "invariants={nation: [total]}"
    bench.run("10,000 children", bench.country(10_000), *flat, "privacy.split=null")


CASES: dict[str, Callable[[Bench], None]] = {
    case.__name__: case
    for case in (
        blocks,
        nation,
        margins,
        growth,
        workers,
        signals,
        real,
        options,
        reference,
        scaling,
        wide,
        fan_out,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--scratch", type=Path, required=True)
    parser.add_argument("--data", type=Path, default=Path("DATA"))
    parser.add_argument("--old", type=Path)
    args = parser.parse_args()
    args.scratch.mkdir(exist_ok=True)
    bench = Bench(args.scratch, args.data, args.old)
    bench.warm_up()
    for name in args.cases:
        CASES[name](bench)
