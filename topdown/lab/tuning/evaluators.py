"""Two ways to find the targets' errors under a design: from public facts, and by simulated runs."""

import math
from dataclasses import replace
from itertools import count
from typing import NamedTuple, Protocol

import numpy as np

from topdown.common.arrays import Floats
from topdown.engine.costs import estimate_costs
from topdown.engine.simulation import Simulator
from topdown.geography.tree import Geography
from topdown.inputs.records import read_truth
from topdown.lab.evaluation.comparison import Comparison
from topdown.pipeline.design import Design
from topdown.publish.inference.variances import Variances, noise_variances

FIRST_SEED = 10**9
"""Every simulated run takes a new seed from here on, so the seeds that people type stay unused."""
_ROUND_SECONDS, _ROUND_AREAS, _ROUND_RUNS = 2, 1000, 16
"""A round repeats a run until each target has this many areas, unless that takes more time or more runs."""


class Evaluation(NamedTuple):
    """Each target's mean L1 error per area and its Monte Carlo standard error, `(targets,)`."""

    errors: Floats
    std_errors: Floats
    seeds: tuple[int, ...] = ()


class Evaluator(Protocol):
    @property
    def noisy(self) -> bool: ...

    def __call__(self, design: Design, rounds: int) -> Evaluation: ...


class ClosedForm:
    """The errors of the unbiased estimate, taken as normal with the variances that `plan` shows."""

    noisy = False

    def __init__(self, design: Design, geography: Geography) -> None:
        pipeline = design.pipeline
        self._queries = list(dict.fromkeys(target.query for target in pipeline.targets))
        names = list(dict.fromkeys(target.geography for target in pipeline.targets))
        margins = [pipeline.cells.margin(pipeline.queries[name]) for name in self._queries]
        self._variances = Variances(design, geography, names, margins)

    def __call__(self, design: Design, rounds: int) -> Evaluation:
        means = self._variances.mean(noise_variances(design))
        variances = [means[t.geography][self._queries.index(t.query)] for t in design.pipeline.targets]
        errors = np.array([np.sqrt(2 / np.pi * each).sum() for each in variances])
        return Evaluation(errors, np.zeros(len(errors)))


class Simulation:
    """The errors of the published tables. It is the only part of tuning that reads the input."""

    noisy = True

    def __init__(self, design: Design, geography: Geography) -> None:
        pipeline = design.pipeline
        self._simulator = Simulator.of(design, geography, read_truth(pipeline, geography))
        self._entries = [pipeline.cells.margin(pipeline.queries[t.query]).size for t in pipeline.targets]
        self._seeds = count(FIRST_SEED)
        fewest = min(len(geography.areas_of(name)[0]) for name in {t.geography for t in pipeline.targets})
        # An estimate and not a clock, so that a search repeats exactly.
        affordable = _ROUND_SECONDS / estimate_costs(design, self._simulator.batched).core_seconds
        self._runs = math.ceil(min(_ROUND_AREAS / fewest, affordable, _ROUND_RUNS))

    def __call__(self, design: Design, rounds: int) -> Evaluation:
        simulator = replace(self._simulator, design=design)
        seeds = tuple(next(self._seeds) for _ in range(rounds * self._runs))
        by_target = zip(*(_errors(simulator, seed) for seed in seeds), strict=True)
        errors, std_errors = np.array(list(map(_mean, map(np.array, by_target), self._entries))).T
        return Evaluation(errors, std_errors, seeds)


def _errors(simulator: Simulator, seed: int) -> list[Floats]:
    """For each target, the L1 error of each area in one run."""
    pipeline, geography = simulator.design.pipeline, simulator.batched.geography
    smallest = Comparison.of(geography, pipeline.cells.size, simulator.levels[-1], simulator.run(seed))
    tables = {name: smallest.within(geography, name) for name in {t.geography for t in pipeline.targets}}
    return [
        tables[target.geography].by(pipeline.cells.margin(pipeline.queries[target.query])).absolute * 1.0
        for target in pipeline.targets
    ]


def _mean(errors: Floats, entries: int) -> tuple[float, float]:
    """The mean of `(runs, areas)` and its standard error, as if the areas were independent.

    One run cannot tell chance from the differences between areas, and counts both. The spread of a few
    values says little, so it is pooled with a generous guess at one more.
    """
    mean, (runs, areas) = float(errors.mean()), errors.shape
    centres, freedom = (errors.mean(axis=0), (runs - 1) * areas) if runs > 1 else (mean, areas - 1)
    variance = (np.sum((errors - centres) ** 2) + max(mean**2 / entries, mean, 1)) / (freedom + 1)
    return mean, math.sqrt(variance / errors.size)
