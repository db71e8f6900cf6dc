"""Generalised least squares on every cell of every smallest area at once: the oracle for inference."""

import numpy as np
import pandas as pd
import scipy.linalg
from worlds import make_world, random_split, random_where

from topdown.common.errors import UserError
from topdown.pipeline.moments import variance_of


class Dense:
    """Built from a world's settings and a design's noise. Unknowns are in the order of `world.truth`."""

    def __init__(self, world, simulator, noise=None):
        self.world, self.design, self.geography = world, simulator.design, simulator.batched.geography
        self.order = pd.Index(self.geography.levels[-1].ids.to_pylist()).get_indexer(world.areas["id"])
        rows, weights, exact = [], [], [np.eye(world.truth.size)[self._known_zeros().ravel()]]
        for depth, level in enumerate(world.levels):
            members = self.geography.ancestors(depth)
            for query in self.design.budget.levels[depth]:
                rows.append(self.sums(members, query.margin))
                variance = variance_of(query.noise) if noise is None else noise(depth, query.name)
                weights.append(np.full(len(rows[-1]), variance**-0.5))
            for name in world.settings["invariants"].get(level, ()):
                exact.append(self.sums(members, self.margin(name)))
        self.free = scipy.linalg.null_space(np.vstack(exact))
        self.rows, self.weights = np.vstack(rows), np.concatenate(weights)
        weighted = self.weights[:, None] * self.rows @ self.free
        left, values, right = np.linalg.svd(weighted, full_matrices=len(weighted) < weighted.shape[1])
        rank = np.count_nonzero(values > 1e-9)
        self.root, self.left = self.free @ right[:rank].T / values[:rank], left[:, :rank]
        self.unseen = self.free @ right[rank:].T

    def margin(self, query):
        return self.design.pipeline.cells.margin(self.world.settings["queries"][query])

    def sums(self, groups, margin):
        """The matrix `(groups × entries, unknowns)`. A group of -1 is none."""
        members = np.arange(groups.max() + 1)[:, None] == groups[self.order]
        return np.kron(members, np.arange(margin.size)[:, None] == margin.index) * 1.0

    def variances(self, groups, margin):
        sums = self.sums(groups, margin)
        undetermined = np.square(sums @ self.unseen).sum(axis=1) > 1e-9
        return np.where(undetermined, np.inf, np.square(sums @ self.root).sum(axis=1)).reshape(
            -1, margin.size
        )

    def estimates(self, groups, margin, answers):
        """From all the answers, level by level and query by query. The truth stands for the exact facts."""
        truth = self.world.truth.ravel()
        table = truth + self.root @ (self.left.T @ (self.weights * (answers - self.rows @ truth)))
        return (self.sums(groups, margin) @ table).reshape(-1, margin.size)

    def _known_zeros(self):
        zeros = np.zeros((len(self.world.truth), self.world.truth[0].size), bool)
        for rule in self.world.settings["constraints"]:
            empty = (
                np.ones(len(zeros), bool)
                if rule["max"] == 0
                else self.world.areas[rule["max"]["column"]] == 0
            )
            zeros |= np.outer(empty, self.design.pipeline.cells.select(rule["where"]))
        return zeros


def varied_world(seed, shape=(4, 3)):
    """A world and its simulator, with some of: zeros, invariants, alignment, gaps in the measurements."""
    rng = np.random.default_rng(seed)
    while True:
        world = make_world(rng, depth=int(rng.integers(2, 5)), shape=shape, fan_out=3)
        random_split(world, rng, unmeasured=rng.choice([0, 0.3, 0.6]))
        add_places(world, rng, align=rng.random() < 0.3)
        if rng.random() < 0.3:
            world.forbid({"a": [0], "b": [1]})
        for _ in range(rng.integers(3)):
            world.bound(random_where(world, rng), rng)
        for level in rng.choice(world.levels, rng.integers(3)):
            world.settings["invariants"][str(level)] = [str(rng.choice(["total", "total", "b", "band"]))]
        if rng.random() < 0.3:
            world.settings["privacy"]["epsilon"] = 6
            del world.settings["privacy"]["rho"]
        try:
            return world, world.simulator()
        except UserError:
            continue


def add_places(world, rng, align=False):
    """An overlay of runs of areas, with some areas in none."""
    runs = np.cumsum(rng.random(len(world.areas)) < 0.3) % 4
    world.areas["place"] = [f"p{run}" if run < 3 else None for run in runs]
    world.settings["geography"] |= {"overlays": ["place"], "align": ["place"] * int(align)}
