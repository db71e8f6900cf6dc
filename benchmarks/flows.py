"""Time, memory and error of a table of flows between tracts, from a tree of their blocks.

    python benchmarks/flows.py FOLDER [--tracts 250] [--rho 2]

Each tract has 100 blocks, and each block 20 people on average. Most work near home, and the rest in a centre.
"""

import argparse
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

PIPELINE = """\
input: {{path: persons.parquet, area: block, public: true}}
geography:
  path: blocks.csv
  area: block
  levels: {{state: {{prefix: 2}}, county: {{prefix: 5}}, tract: {{prefix: 11}}, block: {{prefix: 15}}}}
attributes:
  work: {{path: blocks.csv, code: block, levels: {{work_county: {{prefix: 5}}, work_tract: {{prefix: 11}}}}}}
tables:
  flows: {{by: [work_tract], geographies: [state, county, tract]}}
privacy: {{rho: {rho}}}
"""


def make_persons(folder: Path, tracts: int) -> pd.DataFrame:
    blocks = np.array([f"17{t // 50:03}{t:06}{1000 + b}" for t in range(tracts) for b in range(100)])
    pd.DataFrame({"block": blocks}).to_csv(folder / "blocks.csv", index=False)
    rng, count = np.random.default_rng(0), 20 * len(blocks)
    home = rng.integers(len(blocks), size=count)
    work = np.where(rng.random(count) < 0.3, 200 * rng.pareto(1, count), rng.normal(home, 1000))
    persons = pd.DataFrame({"block": blocks[home], "work": blocks[work.astype(int) % len(blocks)]})
    persons.to_parquet(folder / "persons.parquet")
    return persons


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tracts", type=int, default=250)
    parser.add_argument("--rho", default="2")
    options = parser.parse_args()
    folder = options.folder
    folder.mkdir(parents=True)
    persons = make_persons(folder, options.tracts)
    (folder / "pipeline.yaml").write_text(PIPELINE.format(rho=options.rho))
    start = time.perf_counter()
    for command in "run pipeline.yaml --out release", "export release --format sdmx --out sdmx":
        subprocess.run([sys.executable, "-m", "topdown", *command.split()], cwd=folder, check=True)
    seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    rows = pd.read_csv(folder / "sdmx" / "flows.csv", dtype={"GEO": str, "work": str})
    flows = rows[(rows.GEO.str.len() == 11) & (rows.work.str.len() == 11)].set_index(["GEO", "work"])
    truth = persons.groupby([persons.block.str[:11].rename("GEO"), persons.work.str[:11]]).size()
    errors = (flows.OBS_VALUE - truth.reindex(flows.index, fill_value=0)).abs()
    print(
        f"{seconds:.0f} s; the largest process had {usage.ru_maxrss / 2**20:.2f} GiB. A flow is off by "
        f"{errors.mean():.2f} on average, and by {errors.max()} at most"
    )


if __name__ == "__main__":
    main()
