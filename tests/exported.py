"""A small release to export, and ways to read exports back without our own code."""

import numpy as np
import pandas as pd

import topdown

AREAS = pd.DataFrame(
    {
        "id": ["001", "002", "003", "010", "011"],
        "region": ["Süd", "Süd", "Süd", "=north", "=north"],
        "ward": ["07", "", "08", "07", ""],
    }
)
SETTINGS = {
    "input": {"area": "id", "count": "n"},
    "geography": {
        "area": "id",
        "levels": {"nation": {}, "region": {"column": "region"}, "village": {"column": "id"}},
        "overlays": ["ward"],
    },
    "attributes": {"sex": ["f", "m"], "age": {"from": 0, "to": 3}, "job": ["=1+1", "Total", 'a, "b"']},
    "recodes": {"band": {"of": "age", "groups": {"young": [0, 1], "old": [2, 3]}}},
    "queries": {"total": [], "sex_band": ["sex", "band"], "detailed": ["sex", "age", "job"]},
    "privacy": {"epsilon": 30, "delta": "1e-9"},
    "invariants": {"nation": ["total"]},
}


def make_release(folder, seed=None, mean=4, **overrides):
    """Village 003 has nobody in it. In a setting's name, `__` stands for a dot."""
    values = [["001", "002", "010", "011"], ["f", "m"], range(4), SETTINGS["attributes"]["job"]]
    people = pd.MultiIndex.from_product(values, names=["id", "sex", "age", "job"]).to_frame(index=False)
    people["n"] = np.random.default_rng(0).poisson(mean, len(people))
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    topdown.run(SETTINGS, folder, overrides=overrides, input=people, geography=AREAS, workers=1, seed=seed)
    return folder


def counts(release, level):
    return pd.read_parquet(release / "counts" / f"{level}.parquet")


def read_csv(path):
    return pd.read_csv(path, dtype={"area": str, "within": str, "value": str}, keep_default_na=False)


def tally(frame, by):
    """A table of counts, or of records, as a dictionary without zeros."""
    sums = frame.assign(count=frame.get("count", 1)).groupby(by)["count"].sum()
    return sums[sums > 0].to_dict()
