"""An evaluation's metrics, indexed for its report."""

import math
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from topdown.lab.evaluation.metrics import ALL, Queries
from topdown.lab.evaluation.targets import is_met, target_key
from topdown.pipeline.model import Pipeline


@dataclass(frozen=True, eq=False)
class Findings:
    """`metrics` and `areas` are the two CSV files, and `groups` is the query that defines diversity."""

    pipeline: Pipeline
    queries: Queries
    groups: str
    metrics: pd.DataFrame
    areas: pd.DataFrame

    @cached_property
    def geographies(self) -> dict[str, int]:
        """The number of areas in each level and overlay that has any."""
        counts = self.areas.groupby("geography", sort=False).size()
        return dict(zip(counts.index, counts.tolist(), strict=True))

    @cached_property
    def targets(self) -> pd.DataFrame:
        """A row for each target: its words, its score's value, and whether it is met."""
        rows = []
        for number, target in enumerate(self.pipeline.targets):
            geography, query, breakdown, group, metric = target_key(number, target)
            value = self.banded(geography, query, breakdown, metric).get(group, math.nan)
            rows.append((str(target), metric, value, is_met(target, value)))
        return pd.DataFrame(rows, columns=["target", "metric", "value", "met"]).astype({"met": "boolean"})

    @cached_property
    def _index(self) -> dict[tuple[str, ...], dict[str, float]]:
        index: dict[tuple[str, ...], dict[str, float]] = {}
        columns = ["geography", "query", "breakdown", "metric", "group", "value"]
        for *key, group, value in self.metrics[columns].itertuples(index=False):
            index.setdefault(tuple(key), {})[group] = value
        return index

    def banded(self, geography: str, query: str, breakdown: str, metric: str) -> dict[str, float]:
        return self._index.get((geography, query, breakdown, metric), {})

    def totals(self, breakdown: str, metric: str) -> pd.DataFrame:
        """The rows of one metric of the total."""
        keys = self.metrics[["query", "breakdown", "metric"]]
        return self.metrics[(keys == [self.queries.total, breakdown, metric]).all(axis="columns")]

    def value(self, geography: str, query: str, metric: str) -> float:
        return self.banded(geography, query, ALL, metric).get(ALL, math.nan)
