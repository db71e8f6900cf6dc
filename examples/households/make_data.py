"""Make up the example's areas, households and persons.

Usage: python examples/households/make_data.py [--households N] [--out FOLDER] [--format parquet]
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

HOUSEHOLDS_PER_WARD, WARDS_PER_DISTRICT = 250, 6
SIZES = np.array([28, 34, 15, 12, 6, 2.5, 1.2, 0.7, 0.4, 0.2]) / 100
"""The share of households with 1 member, 2 members, and so on."""


def make_up(count: int, seed: int = 0) -> dict[str, pd.DataFrame]:
    rng = np.random.default_rng(seed)
    wards = np.arange(max(1, count // HOUSEHOLDS_PER_WARD))
    areas = pd.DataFrame({"ward": [f"W{k + 1:03}" for k in wards]})
    areas["district"] = [f"D{k // WARDS_PER_DISTRICT + 1}" for k in wards]
    ward, size = np.sort(rng.choice(wards, count)), 1 + rng.choice(len(SIZES), count, p=SIZES)
    persons = members(size, rng)
    wealth = rng.normal(0, 0.3, len(wards))[ward] + rng.normal(0, 0.6, count)
    workers = np.bincount(persons.household[persons.hours.notna()] - 1, minlength=count)
    households = pd.DataFrame({"household": np.arange(count) + 1, "ward": areas.ward.to_numpy()[ward]})
    households["tenure"] = np.where(rng.normal(wealth + 0.3, 0.8) > 0, "owned", "rented")
    households["income"] = np.round(np.exp(wealth) * (18_000 + 20_000 * workers), -2).astype(int)
    households["weight"] = np.rint(rng.lognormal(3, 0.4, count)).astype(int)  # As if they were a sample.
    return {"areas": areas, "households": households, "persons": persons}


def members(sizes: np.ndarray, rng: np.random.Generator) -> pd.DataFrame:
    """The first of each household is its head, and the second is often a partner."""
    home = np.repeat(np.arange(len(sizes)), sizes)
    rank, chance = np.arange(len(home)) - (np.cumsum(sizes) - sizes)[home], rng.random(len(home))
    relationship = np.select([rank == 0, (rank == 1) & (chance < 0.75), chance < 0.9], [0, 1, 2], 3)
    head = np.where(sizes > 2, rng.integers(26, 58, len(sizes)), rng.integers(19, 91, len(sizes)))[home]
    partner, child = head + rng.integers(-5, 6, len(home)), head - rng.integers(20, 40, len(home))
    age = np.choose(relationship, [head, partner.clip(18), child.clip(0), rng.integers(0, 90, len(home))])
    works = (age >= 18) & (age < 67) & (rng.random(len(home)) < 0.78)
    return pd.DataFrame(
        {
            "household": home + 1,
            "relationship": pd.Categorical.from_codes(relationship, ["head", "partner", "child", "other"]),
            "sex": pd.Categorical.from_codes(rng.integers(0, 2, len(home)), ["female", "male"]),
            "age": age,
            "hours": np.where(works, np.round(rng.normal(36, 9, len(home)).clip(2) * 2) / 2, np.nan),
        }
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--households", type=int, default=4500)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent)
    parser.add_argument("--format", choices=["csv", "parquet"], default="csv")
    args = parser.parse_args()
    for name, table in make_up(args.households).items():
        getattr(table, f"to_{args.format}")(args.out / f"{name}.{args.format}", index=False)
