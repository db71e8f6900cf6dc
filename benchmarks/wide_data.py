"""A synthetic country in a wide schema: sex x 116 ages x Hispanic origin x 63 races, or 29,232 cells.

Usage: python benchmarks/wide_data.py --out DIR [--blocks N] [--seed N]
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import yaml

from topdown.publish.exports.files import row_writer
from topdown.release.outputs import new_folder
from topdown.us.census import PREFIXES
from topdown.us.pipelines import PIPELINE
from topdown.us.synth import batches

OLDEST = 115
ATTRIBUTES = {
    "sex": ["male", "female"],
    "age": {"from": 0, "to": OLDEST},
    "hispanic": [1, 2],
    "race": {"from": 1, "to": 63},
}
AGE_RECODES = {
    "voting_age": [0, 18],
    "age_band": [0, 18, 65],
    "age_group": [0, 5, 10, 15, 18, *range(20, 90, 5)],
}
"""The youngest age of each group."""
QUERIES = {
    "total": [],
    "band_sex": ["age_band", "sex"],
    "group_sex": ["age_group", "sex"],
    "age_sex": ["age", "sex"],
    "hispanic_race": ["hispanic", "race"],
    "voting_age_hispanic_race": ["voting_age", "hispanic", "race"],
    "detailed": list(ATTRIBUTES),
}


def wide_data(out: Path, blocks: int = 10_000, seed: int = 0) -> Path:
    """Give the people of `topdown synth` a sex and an age. Returns the pipeline's path."""
    rng = np.random.default_rng([seed, 1])
    with (
        new_folder(out) as folder,
        row_writer(folder / "areas.parquet") as append_areas,
        row_writer(folder / "counts.parquet") as append_counts,
    ):
        for areas, counts in batches(blocks, seed):
            append_areas(areas.select(["geoid", "place", "district", "housing_units"]))
            append_counts(widen(counts, rng))
        text = yaml.safe_dump(pipeline(), sort_keys=False, default_flow_style=None)
        (folder / PIPELINE).write_text(text, encoding="utf-8")
    return out / PIPELINE


def widen(counts: pa.Table, rng: np.random.Generator) -> pa.Table:
    people = counts.take(np.repeat(np.arange(len(counts)), counts["count"].to_numpy()))
    adult_ages = np.arange(18, OLDEST + 1)
    survival = 1 / (1 + np.exp((adult_ages - 77) / 5.5))
    ages = np.where(
        people["voting_age"].to_numpy() == 2,
        rng.choice(adult_ages, len(people), p=survival / survival.sum()),
        rng.integers(0, 18, len(people)),
    )
    sexes = pa.array(ATTRIBUTES["sex"]).take(rng.integers(0, 2, len(people)))
    people = people.append_column("sex", sexes).append_column("age", pa.array(ages))
    cells = people.group_by(["geoid", *ATTRIBUTES], use_threads=False).aggregate([([], "count_all")])
    return cells.rename_columns({"count_all": "count"})


def pipeline() -> dict[str, object]:
    return {
        "version": 1,
        "input": {"path": "counts.parquet", "area": "geoid", "count": "count", "public": True},
        "geography": {
            "path": "areas.parquet",
            "area": "geoid",
            "levels": {"nation": {}} | {level: {"prefix": prefix} for level, prefix in PREFIXES.items()},
            "overlays": ["place", "district"],
            "size": "housing_units",
        },
        "attributes": ATTRIBUTES,
        "recodes": {
            name: {"of": "age", "groups": age_groups(firsts)} for name, firsts in AGE_RECODES.items()
        },
        "queries": QUERIES,
        "privacy": {"rho": 5, "delta": "1e-10"},
        "invariants": {"state": ["total"]},
    }


def age_groups(firsts: list[int]) -> dict[str, dict[str, int]]:
    lasts = [first - 1 for first in firsts[1:]] + [OLDEST]
    return {f"{first}-{last}": {"from": first, "to": last} for first, last in zip(firsts, lasts, strict=True)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--blocks", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    print(wide_data(**vars(parser.parse_args())))
