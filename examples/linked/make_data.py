"""Make up the example's three files: `python make_data.py FOLDER [--blocks 60]`."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import topdown


def make_data(folder: Path, blocks: int) -> None:
    with TemporaryDirectory() as scratch:
        topdown.synth(blocks, scratch)
        areas, counts = (pd.read_parquet(Path(scratch, f"{name}.parquet")) for name in ("areas", "counts"))
    rng = np.random.default_rng(0)
    people = counts.loc[counts.index.repeat(counts.pop("count"))]
    adult_ages = rng.triangular(18, 25, 100, len(people)).astype(int)
    people["age"] = np.where(people.voting_age == 1, rng.integers(18, size=len(people)), adult_ages)
    people["sex"] = rng.choice(["male", "female"], len(people))
    residents = people[people.gq_type == 0].geoid.value_counts().reindex(areas.geoid, fill_value=0).to_numpy()
    units = areas.housing_units.to_numpy()
    occupied = np.minimum(np.maximum(rng.binomial(units, 0.9), 1), residents)
    homes = pd.DataFrame({"geoid": areas.geoid, "occupied": occupied, "vacant": units - occupied})
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in {"blocks": areas, "homes": homes, "people": people}.items():
        table.to_csv(folder / f"{name}.csv", index=False, mode="x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--blocks", type=int, default=60)
    make_data(**vars(parser.parse_args()))
