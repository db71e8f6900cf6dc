"""Variants made ready to run: their data read once, and every check of a run passed."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any
from uuid import uuid4

import pandas as pd
from dask.base import tokenize

from topdown.common.errors import UserError
from topdown.engine.costs import estimate_costs
from topdown.engine.simulation import Simulator
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_truth
from topdown.lab.evaluation.attack import Resolution
from topdown.lab.evaluation.comparison import rows_in
from topdown.lab.evaluation.metrics import Queries, require_truth
from topdown.lab.evaluation.targets import named_areas
from topdown.lab.experiments.file import Reconstruction, Variant
from topdown.lab.experiments.methods import MOST_RECORDS, CellKey, Swapping
from topdown.lab.experiments.trials import Data, Published, Recipe
from topdown.pipeline.budget import allocate
from topdown.pipeline.design import Design
from topdown.pipeline.model import Pipeline
from topdown.pipeline.tables import Table
from topdown.privacy.proposal import POPULATED
from topdown.privacy.statement import Statement
from topdown.reading.fields import Section
from topdown.reading.sources import TableSource
from topdown.release.guarantee import statement_for
from topdown.release.manifest import public_pipeline, versions
from topdown.release.reader import Release

_ATTACK_SECONDS = 0.004
"""About what rebuilding one smallest area takes."""


@dataclass(frozen=True, eq=False)
class Arm:
    """A variant with its data. Arms of one `digest` give the same scores for the same seed."""

    variant: Variant
    recipe: Recipe
    data: Data
    digest: str
    seconds: float
    """A run's estimated CPU time."""
    memory_bytes: int = 0
    statement: Statement | None = None
    """That of the release that it would make. The other methods have none, and their budgets are NaN."""
    epsilon: float = math.nan
    delta: float = math.nan
    rho: float = math.nan
    kind: str = ""
    """Budgets are comparable only where this is equal: the input, the neighbours and the invariants."""


def prepare(variants: Sequence[Variant], attack: Reconstruction | None) -> list[Arm]:
    """Raises a `UserError` that names the first variant that `topdown run` would refuse."""
    compared = any(variant.method for variant in variants)
    inputs: dict[str, dict[str, Data]] = {}
    arms = []
    for variant in variants:
        try:
            recipe = _recipe(variant, variants[0].pipeline, attack, compared)
            data = _data(variant.pipeline, inputs.setdefault(_input_key(variant.pipeline), {}))
            arms.append(_arm(variant, recipe, data))
        except UserError as error:
            raise UserError(f"{variant.place}: {error}") from None
    return arms


def _recipe(variant: Variant, first: Pipeline, attack: Reconstruction | None, compared: bool) -> Recipe:
    """All variants of one schema are scored on the first one's queries, whichever they measure."""
    pipeline, method = variant.pipeline, variant.method
    require_truth(pipeline)
    Resolution.of(pipeline, attack.margins if attack else ())  # Refuses margins that cannot be attacked.
    scored = first if first.cells == pipeline.cells else pipeline
    queries = Queries.of(scored)
    public = pipeline.replacing(input=None, geography=pipeline.geography.replacing(path=None, lookups=()))
    published = _published(scored, queries, pipeline.geographies) if compared else {}
    if isinstance(method, Swapping):
        method = method.prepared(pipeline)
    return Recipe(public, queries, attack, published, method)


def _published(pipeline: Pipeline, queries: Queries, geographies: Sequence[str]) -> Published:
    """The declared tables. With none, the queries stand for them, and the total only where it is alone."""
    published = {}
    for name in geographies:
        tables = [table for table in pipeline.tables.values() if name in (table.geographies or geographies)]
        if not pipeline.tables:
            tables = [Table(by=axes) for axes in queries.published(name).values() if axes] or [Table()]
        if tables:
            published[name] = tables
    return published


def at_epsilon(arm: Arm, epsilon: Fraction, attacked: bool) -> Arm:
    """The arm with another ε, at the same δ."""
    recipe, pipeline = arm.recipe, arm.recipe.pipeline
    delta = allocate(pipeline).delta or None
    pipeline = pipeline.replacing(privacy=pipeline.privacy.replacing(epsilon=epsilon, rho=None, delta=delta))
    attack = recipe.reconstruction if attacked else None
    recipe = replace(recipe, pipeline=pipeline, reconstruction=attack, identity=uuid4())
    return _arm(replace(arm.variant, name=f"{arm.variant.series}, ε = {float(epsilon):g}"), recipe, arm.data)


def _arm(variant: Variant, recipe: Recipe, data: Data) -> Arm:
    pipeline, asked = variant.pipeline, recipe.reconstruction
    for target in pipeline.targets:
        named_areas(target, data.geography)
    facts = _key(_settings(recipe), data.fingerprint, versions())
    attacking = _ATTACK_SECONDS * min(asked.areas, len(data.geography.levels[-1])) if asked else 0
    if isinstance(recipe.method, Swapping) and data.truth.counts.sum() > MOST_RECORDS:
        raise UserError(f"swapping is limited to {MOST_RECORDS:,} records; try a part of the country")
    if recipe.method:
        return Arm(variant, recipe, data, tokenize(facts), attacking)
    design = Design.of(recipe.pipeline)
    simulator = Simulator.of(design, data.geography, data.truth)
    budget, costs = design.budget, estimate_costs(design, simulator.batched)
    return Arm(
        variant,
        recipe,
        data,
        digest=tokenize(facts, *simulator.borrowed),
        seconds=costs.core_seconds + attacking,
        memory_bytes=costs.memory_bytes(1),
        statement=statement_for(design, [Release.open(each.release) for each in design.rules.borrowed]),
        epsilon=float(budget.epsilon),
        delta=float(budget.delta),
        rho=float(budget.rho),
        kind=_kind(pipeline),
    )


def _kind(pipeline: Pipeline) -> str:
    privacy = pipeline.privacy
    invariants = sorted((level, sorted(queries)) for level, queries in pipeline.invariants.items() if queries)
    invariants += [(name, [POPULATED]) for name in pipeline.populated]
    protected = privacy.neighbours, privacy.protect, privacy.records_per_person
    return _key(_input_key(pipeline), protected, invariants)


def _settings(recipe: Recipe) -> list[Any]:
    """All of a recipe that can change a score."""
    settings = public_pipeline(recipe.pipeline)
    settings["privacy"].pop("ledger", None)
    if not recipe.pipeline.targets:
        settings["tables"] = None
    changes = recipe.method.changes.tolist() if isinstance(recipe.method, CellKey) else None
    return [settings, vars(recipe.queries), recipe.reconstruction, recipe.compared, recipe.method, changes]


def _data(pipeline: Pipeline, trees: dict[str, Data]) -> Data:
    """`trees` keeps one input in each geography that it has had, so that it is read only once."""
    tree = _key(pipeline.geography, pipeline.bound_columns)
    if tree not in trees:
        geography = read_geography(pipeline)
        if other := next(iter(trees.values()), None):
            truth = other.truth.into(rows_in(geography, other.geography))  # Aligning reorders the areas.
        else:
            truth = read_truth(pipeline, geography)
        trees[tree] = Data(geography, truth, tokenize(geography.table.to_pandas(), *truth))
    return trees[tree]


def _input_key(pipeline: Pipeline) -> str:
    """All that decides the true tables of the smallest areas."""
    areas, lowest = pipeline.geography, pipeline.geography.levels[pipeline.levels[-1]]
    source = {key: value for key, value in pipeline.input or () if key != "public"}
    listing = {key: value for key, value in areas if key in TableSource.model_fields}
    return _key(source, pipeline.attributes, listing, lowest)


def _key(*settings: Any) -> str:
    """Equal for equal settings."""
    return json.dumps(settings, default=_plain)


def _plain(value: Any) -> Any:
    """What JSON cannot hold. A DataFrame stands for itself."""
    if isinstance(value, pd.DataFrame):
        return id(value)
    if isinstance(value, Section):
        return {name: getattr(value, name) for name in type(value).model_fields}
    return str(value)
