"""One seeded run of one variant, as a worker does it."""

import math
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from uuid import UUID, uuid4

import numpy as np

from topdown.common.arrays import Counts, Ints
from topdown.common.errors import CheckError, UserError
from topdown.engine.simulation import Simulator
from topdown.geography.tree import Geography
from topdown.lab.evaluation import risk
from topdown.lab.evaluation.attack import Attack, Resolution
from topdown.lab.evaluation.comparison import Comparison, Records, by_row, membership
from topdown.lab.evaluation.metrics import ALL, Queries, Score, key_of, score
from topdown.lab.evaluation.targets import target_rows
from topdown.lab.experiments.file import Reconstruction
from topdown.lab.experiments.methods import Method, Swapping
from topdown.pipeline.design import Design
from topdown.pipeline.model import Pipeline
from topdown.pipeline.tables import Table
from topdown.postprocess.estimators import ESTIMATORS

WITHHELD, NOT_ADDING_UP, MOVED = "withheld_share", "not_adding_up_share", "moved_share"
RECONSTRUCTION, TABLE_ERROR = "reconstruction", "mean_table_error"
OVERALL_ERROR = key_of("", TABLE_ERROR)
"""That of all geographies together, in which each table of each area counts once."""
Published = Mapping[str, list[Table]]
"""The tables that an office publishes in each level and overlay that has any."""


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
    method: Method | None = field(compare=False)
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
    attack = Attack(recipe.resolution, data.geography, seed, asked.areas)
    publication, rows = (_other_method if recipe.method else _topdown)(data, recipe, attack, seed)
    yield from score(publication, pipeline.geographies, recipe.queries)
    yield from target_rows(pipeline, publication)
    yield from rows
    if recipe.compared:
        yield from _table_errors(publication, recipe.compared)
        yield from flaw_rows(pipeline, publication, recipe.queries)
        yield from risk.differencing_rows(attack, publication, recipe.queries)


def _topdown(data: Data, recipe: Recipe, attack: Attack, seed: int) -> tuple[Records, list[Score]]:
    """A release holds its noisy measurements too, so a thorough attacker also fits them with a prior."""

    def simulate(estimator: str) -> Counts:
        return Simulator.of(_design(recipe, estimator), data.geography, data.truth).run(seed)

    pipeline, rows = recipe.pipeline, []
    published = simulate(pipeline.postprocess.estimator)
    guesses = [attack.as_published(published)]
    if asked := recipe.reconstruction:
        # These are the rates that `topdown audit reconstruction` gives.
        audit = Attack(Resolution.of(pipeline, asked.margins), data.geography, seed, asked.areas)
        rebuilt = audit.rebuilt(published)
        for name, rate in audit.match_rates(data.truth, published, rebuilt).items():
            rows.append(Score(pipeline.levels[-1], "", RECONSTRUCTION, ALL, name, len(audit.areas), rate))
        # Where the kinds differ, `attack` has one margin, from which it would rebuild what was published.
        if audit.resolution.kinds.axes == attack.resolution.kinds.axes:
            guesses.append(rebuilt)
        for name, estimator in ESTIMATORS.items():
            if estimator.has_prior and name != pipeline.postprocess.estimator:
                guesses.append(attack.as_published(simulate(name)))
    rows += risk.attack_rows(attack, data.truth, guesses, attack.baseline(published))
    return Records.of(pipeline.cells, data.geography, data.truth, published), rows


@lru_cache(maxsize=4)
def _design(recipe: Recipe, estimator: str) -> Design:
    return Design.of(recipe.pipeline.with_estimator(estimator))


def _other_method(data: Data, recipe: Recipe, attack: Attack, seed: int) -> tuple[Records, list[Score]]:
    """The attacker has the tables of the smallest areas, as that method shows them."""
    schema, level, rows = recipe.pipeline.cells, recipe.pipeline.levels[-1], []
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
        rows += risk.attack_rows(attack, data.truth, [rebuilt], baseline)
    return publication, rows


def _table_errors(publication: Records, published: Published) -> Iterator[Score]:
    everywhere = []
    for name, tables in published.items():
        errors = [publication.table(name, table.by, table.where).absolute for table in tables]
        yield Score(*key_of(name, TABLE_ERROR), len(errors[0]), float(np.mean(errors)))
        everywhere += errors
    yield Score(*OVERALL_ERROR, sum(map(len, everywhere)), float(np.concatenate(everywhere).mean()))


def flaw_rows(pipeline: Pipeline, publication: Records, queries: Queries) -> Iterator[Score]:
    """For each level and overlay: the share of its non-zero counts that are withheld, and the share of its
    inhabited areas' tables that do not add up, to their own total or from the tables of their parts.

    A sum with a gap in it contradicts nothing.
    """
    below, geography = dict(pairwise([*pipeline.geography.levels, ""])), publication.geography
    for name in pipeline.geographies:
        tables = {axes: publication.table(name, axes) for axes in queries.published(name).values()}
        inhabited, total = tables[()].sizes > 0, tables[()].published_sizes
        if not inhabited.any():
            continue
        gaps = {axes: _withheld(publication, table) for axes, table in tables.items()}
        wrong = {
            axes: (gaps[axes] + gaps[()] == 0) & (tables[axes].published_sizes != total) for axes in tables
        }
        if parts := below.get(name, pipeline.levels[-1]):
            sums = (membership(geography, name) @ membership(geography, parts).T).sign()
            for axes in tables.keys() & queries.published(parts).values():
                theirs = publication.table(parts, axes)
                differs = np.diff((sums @ theirs.published - tables[axes].published).indptr) > 0
                wrong[axes] |= differs & (gaps[axes] + sums @ _withheld(publication, theirs) == 0)
        withheld = np.sum(list(gaps.values())) / sum(table.true.nnz for table in tables.values())
        failing = np.mean([marks[inhabited] for marks in wrong.values()])
        yield Score(*key_of(name, WITHHELD), int(inhabited.sum()), float(withheld))
        yield Score(*key_of(name, NOT_ADDING_UP), int(inhabited.sum()), float(failing))


def _withheld(publication: Records, table: Comparison) -> Ints:
    """How many of each area's non-zero counts are withheld."""
    if not publication.withheld:
        return np.zeros_like(table.sizes)
    shown = np.isin(table.published.data, publication.withheld, invert=True).astype(np.int64)
    return np.asarray(np.diff(table.true.indptr) - by_row(np.add, table.published, shown))
