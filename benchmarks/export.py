"""Time and memory to export 30 million microdata rows.

    python benchmarks/export.py FOLDER [--blocks 550000] [--format microdata] [--ending csv]

A synthetic country and its release are made in FOLDER once, and are not timed. The export is the whole
`topdown export` command, in a process of its own, and is deleted afterwards.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

TOPDOWN = [sys.executable, "-m", "topdown"]


def make_release(folder: Path, blocks: int) -> Path:
    country, release = folder / f"country-{blocks}", folder / f"release-{blocks}"
    if not (country / "pipeline.yaml").exists():
        subprocess.run([*TOPDOWN, "synth", "--blocks", str(blocks), "--out", country], check=True)
    if not (release / "manifest.json").exists():
        subprocess.run([*TOPDOWN, "run", country / "pipeline.yaml", "--out", release], check=True)
    return release


def measure(release: Path, format: str, out: Path) -> None:
    start = time.perf_counter()
    process = subprocess.Popen([*TOPDOWN, "export", release, "--format", format, "--out", out])
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit("the export failed")
    size = sum(path.stat().st_size for path in out.parent.rglob("*") if path.is_file())
    print(
        f"{format}: {people(release):,} people, {size / 2**20:,.0f} MiB written; {seconds:.1f} s, "
        f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU, peak {usage.ru_maxrss / 2**20:.2f} GiB"
    )


def people(release: Path) -> int:
    import pandas as pd  # Late, as a child's peak memory starts from its parent's.

    return int(pd.read_parquet(release / "counts" / "nation.parquet")["count"].sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--blocks", type=int, default=550_000)
    parser.add_argument(
        "--format", choices=["microdata", "ppmf", "pl94", "csv", "xlsx", "sdmx"], default="microdata"
    )
    parser.add_argument("--ending", choices=["csv", "csv.gz", "parquet"], help="of a file of records")
    options = parser.parse_args()
    release = make_release(options.folder, options.blocks)
    with TemporaryDirectory(dir=options.folder) as scratch:
        measure(release, options.format, Path(scratch, f"out.{options.ending}" if options.ending else "out"))


if __name__ == "__main__":
    main()
