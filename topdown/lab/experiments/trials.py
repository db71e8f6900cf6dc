"""One seeded run of one variant, as a worker does it."""

import math
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from uuid import UUID, uuid4

import numpy as np

from topdown.common.arrays import Bools, Counts, Ints
from topdown.common.errors import CheckError, UserError
from topdown.engine.simulation import Simulator
from topdown.geography.tree import Geography
from topdown.lab.evaluation.attack import Attack, Resolution, match_rates
from topdown.lab.evaluation.comparison import (
    Comparison,
    ProtectedTables,
    Records,
    by_row,
    membership,
)
from topdown.lab.evaluation.metrics import ALL, Axes, Queries, Score, key_of, score
from topdown.lab.evaluation.risk import (
    attack_key,
    attack_rows,
    between_overlays,
    between_siblings,
    certainty,
    differences,
)
from topdown.lab.evaluation.targets import target_rows
from topdown.lab.experiments.file import Reconstruction
from topdown.lab.experiments.methods import Swapping
from topdown.lab.experiments.perturbing import Perturbation
from topdown.pipeline.design import Design
from topdown.pipeline.model import Pipeline
from topdown.pipeline.tables import Table
from topdown.postprocess.estimators import ESTIMATORS

WITHHELD, NOT_ADDING_UP = "withheld_share", "not_adding_up_share"
TABLE_ERROR = "mean_table_error"
OVERALL_ERROR = key_of("", TABLE_ERROR)
"""That of all geographies together, in which each table of each area counts once."""
Published = Mapping[str, list[Table]]
"""The tables that an office publishes in each level and overlay that has any."""


def _table_errors(publication: ProtectedTables, published: Published) -> Iterator[Score]:
    everywhere = []
    for name, tables in published.items():
        errors = [publication.table(name, table.by, table.where).absolute for table in tables]
        yield Score(*key_of(name, TABLE_ERROR), len(errors[0]), float(np.mean(errors)))
        everywhere += errors
    yield Score(*OVERALL_ERROR, sum(map(len, everywhere)), float(np.concatenate(everywhere).mean()))


def flaw_rows(pipeline: Pipeline, publication: ProtectedTables, queries: Queries) -> Iterator[Score]:
    """For each level and overlay: the share of its non-zero counts that are withheld, and the share of its
    inhabited areas' tables that do not add up."""
    levels = list(pipeline.geography.levels)
    below = dict(zip(levels, [*levels[1:], None], strict=True))
    for name in pipeline.geographies:
        parts = below.get(name, pipeline.levels[-1])
        published = queries.published(name).values()
        tables = [publication.table(name, axes) for axes in published]
        if inhabited := int(np.count_nonzero(tables[0].sizes)):
            withheld = sum(int(_withheld(publication, table).sum()) for table in tables)
            counts = sum(table.true.nnz for table in tables)
            yield Score(name, "", ALL, ALL, WITHHELD, inhabited, withheld / counts)
            wrong = [_off_total(publication, table, tables[0]) for table in tables]
            for marks, axes in zip(wrong, published, strict=True):
                if parts and axes in queries.published(parts).values():
                    marks |= _off_parts(publication, name, parts, axes)
            share = np.mean([marks[tables[0].sizes > 0] for marks in wrong])
            yield Score(name, "", ALL, ALL, NOT_ADDING_UP, inhabited, float(share))


def _off_total(publication: ProtectedTables, table: Comparison, total: Comparison) -> Bools:
    """Whether an area's figures miss its published total. A sum with a gap in it contradicts nothing."""
    whole = _withheld(publication, table) + _withheld(publication, total) == 0
    return np.asarray(whole & (table.published_sizes != total.published_sizes))


def _off_parts(publication: ProtectedTables, name: str, parts: str, axes: Axes) -> Bools:
    """Whether an area's table differs from the sum of those of its parts, again with no gap."""
    geography = publication.geography
    sums = (membership(geography, name) @ membership(geography, parts).T).sign()
    own, others = publication.table(name, axes), publication.table(parts, axes)
    whole = _withheld(publication, own) + sums @ _withheld(publication, others) == 0
    return np.asarray(whole & (np.diff((sums @ others.published - own.published).indptr) > 0))


def _withheld(publication: ProtectedTables, table: Comparison) -> Ints:
    """How many of each area's non-zero counts are withheld."""
    if not publication.withheld:
        return np.zeros_like(table.sizes)
    shown = np.isin(table.published.data, publication.withheld, invert=True).astype(np.int64)
    return np.asarray(np.diff(table.true.indptr) - by_row(np.add, table.published, shown))


RECONSTRUCTION, DIFFERENCING, MOVED = "reconstruction", "differencing_certainty", "moved_share"


@dataclass(frozen=True, eq=False, repr=False)
class Data:
    """A geography and its true tables. It has no repr, because Dask logs the arguments of failed tasks."""

    geography: Geography
    truth: Counts
    fingerprint: str = ""
    """Of both. It is as confidential as they are."""


@dataclass(frozen=True)
class Recipe:
    """What to run and to score. It holds nothing confidential: its pipeline has no input.

    With no `method` it runs topdown. If tables are `compared`, it also scores what sets the methods apart.
    """

    pipeline: Pipeline = field(compare=False)
    queries: Queries = field(compare=False)
    reconstruction: Reconstruction | None = field(compare=False)
    compared: Published = field(compare=False)
    method: Perturbation | Swapping | None = field(compare=False)
    identity: UUID = field(default_factory=uuid4)
    """Lets a worker know the recipe again, and keep its design from one seed to the next."""

    @property
    def resolution(self) -> Resolution:
        """That at which risk is measured."""
        if self.reconstruction and self.reconstruction.margins:
            return Resolution.of(self.pipeline, self.reconstruction.margins)
        return Resolution.published(self.pipeline, self.queries)


@dataclass(frozen=True, repr=False)
class TrialOutcome:
    """A run's scores, or why it has none."""

    scores: tuple[Score, ...] = ()
    failure: str = ""


def attempt(data: Data, recipe: Recipe, seed: int) -> TrialOutcome:
    """Never raises: an exception's text might hold a count, and a worker would write it to its log."""
    try:
        return TrialOutcome(tuple(each for each in _scores(data, recipe, seed) if not math.isnan(each.value)))
    except (UserError, CheckError) as error:
        return TrialOutcome(failure=f"seed {seed}: {error}")
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}, line {frame.lineno}"
        return TrialOutcome(failure=f"seed {seed}: {type(error).__name__} in {place}: {error}")


def _scores(data: Data, recipe: Recipe, seed: int) -> Iterator[Score]:
    pipeline, asked = recipe.pipeline, recipe.reconstruction or Reconstruction()
    attack = Attack.of(recipe.resolution, data.geography, seed, asked.areas)
    publication, rows = (_other_method if recipe.method else _topdown)(data, recipe, attack, seed)
    yield from score(publication, pipeline.geographies, recipe.queries)
    yield from target_rows(pipeline, publication)
    yield from rows
    if recipe.compared:
        yield from _table_errors(publication, recipe.compared)
        yield from flaw_rows(pipeline, publication, recipe.queries)
        yield from _differencing(recipe, publication, attack)


def _topdown(data: Data, recipe: Recipe, attack: Attack, seed: int) -> tuple[ProtectedTables, list[Score]]:
    """A release holds its noisy measurements too, so a thorough attacker also fits them with a prior."""
    pipeline = recipe.pipeline
    rows = []
    published = _simulate(data, recipe, pipeline.postprocess.estimator, seed)
    guesses = [attack.as_published(published)]
    if recipe.reconstruction:
        rows = list(_audited(data, recipe, recipe.reconstruction, published, seed))
        guesses.append(attack.rebuilt(published))
        for name, estimator in ESTIMATORS.items():
            if estimator.has_prior and name != pipeline.postprocess.estimator:
                guesses.append(attack.as_published(_simulate(data, recipe, name, seed)))
    rows += attack_rows(attack, data.truth, guesses, attack.baseline(published))
    return Records.of(pipeline.cells, data.geography, data.truth, published), rows


def _audited(
    data: Data, recipe: Recipe, asked: Reconstruction, published: Counts, seed: int
) -> Iterator[Score]:
    """The rates that `topdown audit reconstruction` gives."""
    attack = Attack.of(Resolution.of(recipe.pipeline, asked.margins), data.geography, seed, asked.areas)
    for name, rate in match_rates(attack, data.truth, published).items():
        yield Score(recipe.pipeline.levels[-1], "", RECONSTRUCTION, ALL, name, len(attack.areas), rate)


def _simulate(data: Data, recipe: Recipe, estimator: str, seed: int) -> Counts:
    return Simulator.of(_design(recipe, estimator), data.geography, data.truth).run(seed)


@lru_cache(maxsize=4)
def _design(recipe: Recipe, estimator: str) -> Design:
    return Design.of(recipe.pipeline.with_estimator(estimator))


def _other_method(
    data: Data, recipe: Recipe, attack: Attack, seed: int
) -> tuple[ProtectedTables, list[Score]]:
    """The attacker has the tables of the smallest areas, as that method shows them."""
    schema, level = recipe.pipeline.cells, recipe.pipeline.levels[-1]
    rows = []
    publication: ProtectedTables
    if isinstance(recipe.method, Swapping):
        swapped, moved = recipe.method.swap(schema, data.geography, data.truth, seed)
        publication = Records.of(schema, data.geography, data.truth, swapped)
        rows.append(Score(level, "", ALL, ALL, MOVED, len(data.geography.levels[-1]), moved))
    elif recipe.method:
        publication = recipe.method.publish(schema, data.geography, data.truth, seed)
    if recipe.reconstruction:
        declared = recipe.compared.get(level, [])
        margins = [(), *(table.by for table in declared)]
        if not declared or any(table.where for table in declared):  # It reads whole margins only.
            margins = list(recipe.queries.published(level).values())
        tables = dict.fromkeys([*margins, *recipe.reconstruction.margins])
        rebuilt, baseline = attack.from_figures(publication, list(filter(attack.resolution.shows, tables)))
        rows += attack_rows(attack, data.truth, [rebuilt], baseline)
    return publication, rows


def _differencing(recipe: Recipe, publication: ProtectedTables, attack: Attack) -> Iterator[Score]:
    geography, level = publication.geography, recipe.pipeline.levels[-1]
    kinds = {
        "overlays": list(between_overlays(geography, recipe.pipeline.geography.overlays)),
        "siblings": list(between_siblings(geography, attack.areas)),
    }
    for group, slivers in kinds.items():
        count = sum(each.wholes.shape[0] for each in slivers)
        clues = differences(publication, recipe.queries, slivers)
        yield Score(*attack_key(level, DIFFERENCING, group), count, certainty(clues))
