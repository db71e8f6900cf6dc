"""Small random countries: a tree, a schema, rules that the people obey, and a pipeline for them."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from topdown.engine.simulation import Simulator
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_truth
from topdown.pipeline.design import Design
from topdown.pipeline.model import load_pipeline

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
needs_shared_data = pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="the real census data is not here")


@dataclass
class World:
    settings: dict
    areas: pd.DataFrame
    truth: np.ndarray  # (smallest areas, *attributes)

    @property
    def levels(self):
        return list(self.settings["geography"]["levels"])

    @property
    def names(self):
        return list(self.settings["attributes"])

    @property
    def records(self):
        area, *values = np.nonzero(self.truth)
        columns = dict(zip(self.names, values, strict=True))
        return pd.DataFrame(
            {"id": self.areas["id"].to_numpy()[area], **columns, "n": self.truth[area, *values]}
        )

    @property
    def frames(self):
        return {"input": self.records, "geography": self.areas}

    def simulator(self, **overrides):
        pipeline = load_pipeline(self.settings, overrides, **self.frames)
        geography = read_geography(pipeline)
        return Simulator.of(Design.of(pipeline), geography, read_truth(pipeline, geography))

    def dense(self, counts):
        cells = self.truth[0].size
        return counts.margin(len(self.truth), np.arange(cells), cells).reshape(self.truth.shape)

    def published(self, folder, level):
        """A level's released table, read with pandas alone, in the order of `sums`."""
        frame = pd.read_parquet(Path(folder) / "counts" / f"{level}.parquet")
        ids = pd.Index(sorted(set(self.areas[level])))
        table = np.zeros((len(ids), *self.truth.shape[1:]), np.int64)
        table[ids.get_indexer(frame["area"]), *(frame[name] for name in self.names)] = frame["count"]
        return table

    def sums(self, table, level):
        ids = self.areas[level].to_numpy()
        return np.array([table[ids == area].sum(axis=0) for area in sorted(set(ids))])

    def count(self, table, where):
        for axis, name in enumerate(self.names, 1):
            table = table.take(where[name], axis) if name in where else table
        return table.reshape(len(table), -1).sum(axis=1)

    def margin(self, table, query):
        kept = self.settings["queries"][query]
        if "band" in kept:
            table = np.add.reduceat(table, [0, 2], axis=1)
        summed = [axis for axis, name in enumerate(self.names, 1) if name not in kept]
        return table.sum(axis=tuple(axis for axis in summed if axis != 1 or "band" not in kept))

    def bound(self, where, rng, empty=0.3):
        """Add a constraint that the people obey: they leave some areas, and the rest get tight bounds."""
        cells = np.ix_(rng.random(len(self.truth)) < empty, *(where.get(n, range(s)) for n, s in self._sizes))
        self.truth[cells] = 0
        k = len(self.settings["constraints"])
        self.settings["constraints"].append(
            {"where": where, "min": {"column": f"low{k}"}, "max": {"column": f"high{k}"}}
        )
        for number, each in enumerate(self.settings["constraints"]):
            if "min" in each:
                count = self.count(self.truth, each["where"])
                self.areas[f"low{number}"] = np.maximum(count - rng.choice([0, 1, 99], len(count)), 0)
                self.areas[f"high{number}"] = count + rng.choice([0, 2, 999], len(count)) * (count > 0)

    def forbid(self, where):
        """Add a structural zero. Call it before `bound`."""
        self.truth[np.ix_(range(len(self.truth)), *(where.get(n, range(s)) for n, s in self._sizes))] = 0
        self.settings["constraints"].append({"where": where, "max": 0})

    @property
    def _sizes(self):
        return zip(self.names, self.truth.shape[1:], strict=True)


def make_world(rng, depth=3, shape=(4, 2, 3), fan_out=4, mean=3.0, rho="1/2"):
    """An uneven tree with only children and empty areas, and every margin as a query."""
    paths = [str(k) for k in range(rng.integers(1, 3))]
    for _ in range(depth - 1):
        paths = [f"{path}{k}" for path in paths for k in range(rng.integers(1, fan_out + 1))]
    levels = {f"level{k}": {"prefix": k + 2} for k in range(depth)}
    areas = pd.DataFrame({"id": [f"x{path}" for path in paths]})
    for name, level in levels.items():
        areas[name] = areas["id"].str[: level["prefix"]]
    names = "abcd"[: len(shape)]
    subsets = [list(each) for size in range(len(names) + 1) for each in itertools.combinations(names, size)]
    queries = {"".join(each) or "total": each for each in subsets}
    settings = {
        "input": {"area": "id", "count": "n"},
        "geography": {"area": "id", "levels": levels},
        "attributes": {name: list(range(size)) for name, size in zip(names, shape, strict=True)},
        "queries": queries,
        "privacy": {"rho": rho},
        "invariants": {},
        "constraints": [],
    }
    if shape[0] > 2:
        settings["recodes"] = {
            "band": {"of": "a", "groups": {"low": [0, 1], "high": list(range(2, shape[0]))}}
        }
        queries["band"] = ["band", *names[1:2]]
    sizes = rng.gamma(0.7, mean, (len(paths), *[1] * len(shape))) * rng.gamma(0.7, 1, shape)
    return World(settings, areas, rng.poisson(sizes))


def random_split(world, rng, unmeasured=0.0):
    """Uneven weights, with some queries and upper levels left out."""
    split = {}
    for level in world.levels:
        weights = {
            name: int(rng.integers(1, 30)) * (rng.random() >= unmeasured)
            for name in world.settings["queries"]
        }
        weights["total"] += not any(weights.values())
        skipped = level != world.levels[-1] and rng.random() < unmeasured
        split[level] = {"weight": 0 if skipped else int(rng.integers(1, 9)), "queries": weights}
    world.settings["privacy"]["split"] = split


def random_where(world, rng):
    names = rng.choice(world.names, rng.choice([1, 1, 1, min(2, len(world.names))]), replace=False).tolist()
    sizes = dict(zip(world.names, world.truth.shape[1:], strict=True))
    return {
        n: sorted(rng.choice(sizes[n], rng.integers(1, max(2, sizes[n])), replace=False).tolist())
        for n in names
    }


def random_world(rng):
    """Any small tree, schema, budget and estimator, with no rules."""
    shape = tuple(rng.integers(1, 5, rng.integers(1, 4)).tolist())
    world = make_world(rng, rng.integers(1, 5), shape, mean=rng.choice([0.3, 3, 300, 3e6]))
    random_split(world, rng, unmeasured=rng.choice([0, 0.4]))
    world.settings["privacy"] |= {
        "rho": None,
        rng.choice(["rho", "epsilon"]): rng.choice(["0.01", "1", "30"]),
    }
    world.settings["postprocess"] = {"estimator": rng.choice(["full", "classic", "bayes"])}
    return world


def random_rules(world, rng):
    """The world with rules of every kind, which its people obey but which may cross."""
    if rng.random() < 0.4:
        world.forbid(random_where(world, rng))
    for _ in range(rng.integers(0, 4)):
        world.bound(random_where(world, rng), rng)
    for level in rng.choice(world.levels, rng.integers(0, 3)).tolist():
        world.settings["invariants"][level] = [rng.choice(["total", *world.settings["queries"]])]
    if rng.random() < 0.3:
        world.settings["constraints"].append(
            {"if_any": random_where(world, rng), "then_some": random_where(world, rng)}
        )
    return world


def check_tables(world, smallest):
    """The smallest areas' tables meet every rule, by NumPy's sums alone."""
    assert smallest.min() >= 0
    for level, queries in world.settings["invariants"].items():
        ours, true = (world.sums(table, level) for table in (smallest, world.truth))
        for query in queries:
            assert (world.margin(ours, query) == world.margin(true, query)).all()
    for rule in world.settings["constraints"]:
        if "if_any" in rule:
            lacking = world.count(smallest, rule["then_some"]) == 0
            assert not world.count(smallest, rule["if_any"])[lacking].any()
        elif "min" in rule:
            count = world.count(smallest, rule["where"])
            assert (world.areas[rule["min"]["column"]] <= count).all()
            assert (count <= world.areas[rule["max"]["column"]]).all()
        else:
            assert not world.count(smallest, rule["where"]).any()
