"""Variants made ready to run: their data read once, and every check of a run passed."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from topdown.common.arrays import Counts
from topdown.common.errors import UserError
from topdown.engine.costs import estimate_costs
from topdown.engine.simulation import Simulator
from topdown.geography.tree import Geography
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_truth
from topdown.lab.evaluation.comparison import reordered
from topdown.lab.evaluation.metrics import evaluated_queries, require_truth
from topdown.lab.experiments.file import Reconstruction, Variant
from topdown.lab.experiments.trials import Data, Recipe
from topdown.pipeline.design import Design
from topdown.pipeline.fields import Section
from topdown.pipeline.model import Pipeline
from topdown.release.manifest import public_pipeline, versions


@dataclass(frozen=True, eq=False)
class Arm:
    """A variant with its data. Arms of one `digest` give the same scores for the same seed."""

    variant: Variant
    recipe: Recipe
    data: Data
    digest: str
    epsilon: float
    delta: float
    rho: float
    shares: Mapping[str, float]
    """Each level's share of the budget."""
    kind: str
    """Budgets are comparable only where this is equal: the input, the neighbours and the invariants."""
    seconds: float
    """A run's estimated CPU time."""


def prepare(variants: Sequence[Variant], reconstruction: Reconstruction | None) -> list[Arm]:
    """Raises a `UserError` that names the first variant that `topdown run` would refuse."""
    reader, arms = _Reader(), []
    for variant in variants:
        try:
            arms.append(
                _arm(variant, _recipe(variant.pipeline, variants[0].pipeline, reconstruction), reader)
            )
        except UserError as error:
            raise UserError(f"{variant.place}: {error}") from None
    return arms


def _recipe(pipeline: Pipeline, first: Pipeline, reconstruction: Reconstruction | None) -> Recipe:
    """All variants of one schema are scored on the first one's queries, whichever they measure."""
    require_truth(pipeline)
    for axes in reconstruction.margins if reconstruction else ():
        pipeline.cells.margin(axes)
    margins = evaluated_queries(first if first.cells == pipeline.cells else pipeline)
    queries = {name: tuple(axis.name for axis in margin.axes) for name, margin in margins.items()}
    areas = pipeline.geography.model_copy(update={"path": None, "lookups": ()})
    return Recipe(pipeline.model_copy(update={"input": None, "geography": areas}), queries, reconstruction)


def _arm(variant: Variant, recipe: Recipe, reader: "_Reader") -> Arm:
    pipeline, design = variant.pipeline, Design.of(recipe.pipeline)
    data, fingerprint = reader.read(pipeline)
    simulator, budget, privacy = (
        Simulator.of(design, data.geography, data.truth),
        design.budget,
        pipeline.privacy,
    )
    settings = public_pipeline(recipe.pipeline)
    settings.update(targets=None, tables=None)  # These and the ledger change no score.
    settings["privacy"].pop("ledger", None)
    asked = recipe.reconstruction and recipe.reconstruction.model_dump()
    facts = json.dumps([settings, recipe.queries, asked, fingerprint, versions()])
    shares = [float(sum(query.share for query in queries)) for queries in budget.levels]
    invariants = sorted((level, sorted(queries)) for level, queries in pipeline.invariants.items() if queries)
    return Arm(
        variant,
        recipe,
        data,
        _hash(facts, simulator.borrowed),
        float(budget.epsilon),
        float(budget.delta),
        float(budget.rho),
        dict(zip(pipeline.levels, shares, strict=True)),
        repr([_input_key(pipeline), privacy.neighbours, privacy.records_per_person, invariants]),
        estimate_costs(design, simulator.batched).core_seconds,
    )


@dataclass
class _Reader:
    """Reads each input once. Aligning a geography reorders its areas, and the truth then follows."""

    inputs: dict[str, Data] = field(default_factory=dict)
    geographies: dict[str, Geography] = field(default_factory=dict)
    pairs: dict[tuple[str, str], tuple[Data, str]] = field(default_factory=dict)

    def read(self, pipeline: Pipeline) -> tuple[Data, str]:
        """The pipeline's data, and its confidential fingerprint."""
        source, tree = _input_key(pipeline), _key(pipeline.geography, pipeline.bound_columns)
        if tree not in self.geographies:
            self.geographies[tree] = read_geography(pipeline)
        geography = self.geographies[tree]
        if source not in self.inputs:
            self.inputs[source] = Data(geography, read_truth(pipeline, geography))
        if (source, tree) not in self.pairs:
            truth = reordered(self.inputs[source].truth, self.inputs[source].geography, geography)
            self.pairs[source, tree] = Data(geography, truth), _hash(_columns(geography), truth)
        return self.pairs[source, tree]


def _input_key(pipeline: Pipeline) -> str:
    """All that decides the true tables of the smallest areas."""
    areas, lowest = pipeline.geography, pipeline.geography.levels[pipeline.levels[-1]]
    source = {key: value for key, value in pipeline.input or () if key != "public"}
    return _key(source, pipeline.attributes, areas.path, areas.area, areas.sheet, areas.encoding, lowest)


def _key(*settings: Any) -> str:
    """Equal for equal settings. A DataFrame stands for itself."""

    def plain(value: Any) -> Any:
        if isinstance(value, pd.DataFrame):
            return id(value)
        return dict(value) if isinstance(value, Section) else str(value)

    return json.dumps(settings, default=plain)


def _columns(geography: Geography) -> str:
    digest = hashlib.sha256()
    for batch in geography.table.to_batches(100_000):
        digest.update(pd.util.hash_pandas_object(batch.to_pandas(), index=False).to_numpy().tobytes())
    return digest.hexdigest()


def _hash(text: str, counts: Counts) -> str:
    digest = hashlib.sha256(text.encode())
    for column in counts:
        digest.update(np.ascontiguousarray(column, np.int64).data)
    return digest.hexdigest()[:32]
