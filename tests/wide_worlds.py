"""Small random countries with too many cells to list, held as records and checked with pandas alone."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

import topdown
from topdown.engine.simulation import Simulator
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_truth
from topdown.pipeline.design import Design
from topdown.pipeline.model import load_pipeline

SIZES = {"age": 20, "sex": 2, "home": 4, "job": 6, "school": 5, "origin": 7, "faith": 30}
"""They make 1,008,000 cells."""
BANDS = {"young": list(range(6)), "middle": list(range(6, 14)), "old": list(range(14, 20))}
QUERIES = {
    "total": [],
    "age_sex": ["age", "sex"],
    "home_band": ["home", "band"],
    "job_school": ["job", "school"],
    "job_band": ["job", "band", "sex"],
    "origin_home": ["origin", "home"],
    "faith": ["faith"],
}


@dataclass
class WideWorld:
    settings: dict
    areas: pd.DataFrame
    records: pd.DataFrame  # id, the attributes, n

    @property
    def levels(self):
        return list(self.settings["geography"]["levels"])

    def run(self, out, seed=1, workers=1, **settings):
        frames = {"input": self.records, "geography": self.areas}
        topdown.run(self.settings | settings, out, **frames, seed=seed, workers=workers)
        return out

    def simulator(self, dealt=None, **settings):
        pipeline = load_pipeline(self.settings | settings, None, self.records, self.areas)
        geography = read_geography(pipeline)
        return Simulator.of(Design.of(pipeline, dealt), geography, read_truth(pipeline, geography))

    def simulate(self, seed=1, dealt=None, **settings):
        """A simulated release's smallest areas, as `records` are laid out."""
        simulator = self.simulator(dealt, **settings)
        counts, schema = simulator.run(seed), simulator.design.pipeline.cells
        ids = np.array(simulator.batched.geography.levels[-1].ids.to_pylist())
        columns = {axis.name: schema.positions(axis, counts.cells) for axis in schema.attributes}
        return pd.DataFrame({"id": ids[counts.areas], **columns, "n": counts.counts})

    def published(self, folder):
        frame = pd.read_parquet(Path(folder) / "counts" / f"{self.levels[-1]}.parquet")
        return frame.rename(columns={"area": "id", "count": "n"})

    def table(self, records, level, by):
        """The non-zero counts by area and `by`."""
        bands = {age: band for band, ages in BANDS.items() for age in ages}
        prefix = self.settings["geography"]["levels"][level]["prefix"]
        rows = records.assign(area=records["id"].str[:prefix], band=records["age"].map(bands))
        return rows.groupby(["area", *by])["n"].sum().to_dict()

    def error(self, records, level, by):
        """The sum of the absolute errors of a table, over all areas."""
        true, found = (self.table(each, level, by) for each in (self.records, records))
        return sum(abs(true.get(key, 0) - found.get(key, 0)) for key in true | found)

    def count(self, records, where):
        """How many match in each smallest area, in the order of `areas`."""
        sums = records[matching(records, where)].groupby("id")["n"].sum()
        return sums.reindex(self.areas["id"], fill_value=0).to_numpy()

    def forbid(self, where):
        """Add a structural zero. Call it before `bound`."""
        self.records = self.records[~matching(self.records, where)]
        self.settings["constraints"].append({"where": where, "max": 0})

    def bound(self, where, rng):
        """Add tight bounds that the people obey."""
        count, k = self.count(self.records, where), len(self.settings["constraints"])
        self.areas[f"low{k}"] = np.maximum(count - rng.choice([0, 1, 99], len(count)), 0)
        self.areas[f"high{k}"] = count + rng.choice([0, 2, 999], len(count)) * (count > 0)
        bounds = {"min": {"column": f"low{k}"}, "max": {"column": f"high{k}"}}
        self.settings["constraints"].append({"where": where, **bounds})

    def check_rules(self, records):
        for level, queries in self.settings["invariants"].items():
            assert not any(self.error(records, level, self.settings["queries"][name]) for name in queries)
        for rule in self.settings["constraints"]:
            if "if_any" in rule:
                assert self.count(records, rule["then_some"])[self.count(records, rule["if_any"]) > 0].all()
            elif "min" in rule:
                low, high = (self.areas[rule[side]["column"]] for side in ("min", "max"))
                assert pd.Series(self.count(records, rule["where"])).between(low, high).all()
            else:
                assert not self.count(records, rule["where"]).any()


def matching(records, where):
    return np.all([np.ones(len(records), bool), *(records[k].isin(v) for k, v in where.items())], axis=0)


def make_wide_world(rng, depth=3, fan_out=3, people=60, copies=1, rho="2", sizes=SIZES):
    """Areas that differ in their mix of people, whose job and school go with their age."""
    paths = [str(k) for k in range(rng.integers(1, 3))]
    for _ in range(depth - 1):
        paths = [f"{path}{k}" for path in paths for k in range(rng.integers(1, fan_out + 1))]
    areas = pd.DataFrame({"id": [f"x{path}" for path in paths]})
    home = np.repeat(
        np.arange(len(areas)), rng.poisson(rng.gamma(1, people, len(areas))) + (areas.index == 0)
    )
    columns = {}
    for name, size in sizes.items():
        ends = rng.dirichlet(np.full(size, 0.8), len(areas)).cumsum(axis=1)[home, :-1]
        columns[name] = (ends < rng.random((len(home), 1))).sum(axis=1)
    for name in sizes.keys() & {"job", "school"}:
        columns[name] = np.where(columns["age"] < 4, 0, columns[name])
    records = pd.DataFrame({"id": areas["id"].to_numpy()[home], **columns, "n": copies})
    settings = {
        "input": {"area": "id", "count": "n"},
        "geography": {"area": "id", "levels": {f"level{k}": {"prefix": k + 2} for k in range(depth)}},
        "attributes": {name: list(range(size)) for name, size in sizes.items()},
        "recodes": {"band": {"of": "age", "groups": BANDS}},
        "queries": {name: by for name, by in QUERIES.items() if set(by) <= {*sizes, "band"}},
        "privacy": {"rho": rho},
        "invariants": {},
        "constraints": [],
    }
    return WideWorld(settings, areas, records)


def random_set(rng, attributes):
    """A `where` that leaves some values of so many attributes, but not all."""
    names = rng.choice(list(SIZES), attributes, replace=False).tolist()
    return {n: sorted(rng.choice(SIZES[n], rng.integers(1, SIZES[n]), replace=False).tolist()) for n in names}
