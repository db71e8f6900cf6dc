"""Time `topdown experiment` on 5 budgets x 3 splits x 10 replicates of Perry County.

python benchmarks/experiment.py DATA [--workers N] [--replicates N]
"""

import argparse
import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import yaml

SPLITS = {
    "2020": {},
    "even": {"privacy.split": None},
    "blocks first": {"privacy.split": {"county": 1, "tract": 1, "block_group": 1, "block": 6}},
}
EPSILONS = [1, 2, 4, 8, 16]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds perry-ppmf")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--replicates", type=int, default=10)
    args = parser.parse_args()
    settings = {
        "pipeline": str(args.data.resolve() / "perry-ppmf" / "pipeline.yaml"),
        "variants": SPLITS,
        "grid": {"privacy.epsilon": EPSILONS},
        "replicates": args.replicates,
    }
    with TemporaryDirectory() as folder:
        file, out = Path(folder) / "experiment.yaml", Path(folder) / "out"
        file.write_text(yaml.safe_dump(settings, sort_keys=False))
        command = [sys.executable, "-m", "topdown", "experiment", file, "--out", out]
        start = time.monotonic()
        subprocess.run([*command, "--workers", str(args.workers)], check=True, stdout=subprocess.DEVNULL)
        seconds, used = time.monotonic() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
        runs = pd.read_csv(out / "results.csv").groupby("variant")["replicates"].max().sum()
    cpu = used.ru_utime + used.ru_stime
    print(f"{runs} runs on {args.workers} workers: {seconds:.1f} s, and {cpu:.1f} s of CPU time")


if __name__ == "__main__":
    main()
