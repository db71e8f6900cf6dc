"""One seeded run of one variant, as a worker does it."""

import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from math import isnan
from pathlib import Path
from uuid import UUID, uuid4

from topdown.common.arrays import Counts
from topdown.common.errors import CheckError, UserError
from topdown.engine.simulation import Simulator
from topdown.geography.tree import Geography
from topdown.lab.audits.reconstruction import match_rates
from topdown.lab.evaluation.comparison import Comparison
from topdown.lab.evaluation.metrics import ALL, Score, score
from topdown.lab.experiments.file import Reconstruction
from topdown.pipeline.design import Design
from topdown.pipeline.model import Pipeline

RECONSTRUCTION = "reconstruction"


@dataclass(frozen=True, eq=False, repr=False)
class Data:
    """A geography and its true tables. It has no repr, because Dask logs the arguments of failed tasks."""

    geography: Geography
    truth: Counts


@dataclass(frozen=True)
class Recipe:
    """What to run and to score. It holds nothing confidential: its pipeline has no input."""

    pipeline: Pipeline = field(compare=False)
    queries: Mapping[str, tuple[str, ...]] = field(compare=False)
    reconstruction: Reconstruction | None = field(compare=False)
    identity: UUID = field(default_factory=uuid4)
    """Lets a worker know the recipe again, and keep its design from one seed to the next."""


@dataclass(frozen=True, repr=False)
class Outcome:
    """A run's scores, or why it has none."""

    scores: tuple[Score, ...] = ()
    failure: str = ""


def attempt(recipe: Recipe, data: Data, seed: int) -> Outcome:
    """Never raises: an exception's text might hold a count, and a worker would write it to its log."""
    try:
        return Outcome(_scores(recipe, data, seed))
    except (UserError, CheckError) as error:
        return Outcome(failure=f"seed {seed}: {error}")
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}, line {frame.lineno}"
        return Outcome(failure=f"seed {seed}: {type(error).__name__} in {place}: {error}")


@lru_cache(maxsize=2)
def _design(recipe: Recipe) -> Design:
    return Design.of(recipe.pipeline)


def _scores(recipe: Recipe, data: Data, seed: int) -> tuple[Score, ...]:
    pipeline, geography, asked = recipe.pipeline, data.geography, recipe.reconstruction
    design = _design(recipe)
    published = Simulator.of(design, geography, data.truth).run(seed)
    tables = Comparison.of(geography, pipeline.cells.size, data.truth, published)
    queries = {name: pipeline.cells.margin(axes) for name, axes in recipe.queries.items()}
    scores = list(score(tables, geography, pipeline.geographies, queries))
    if asked:
        rates = match_rates(
            design, geography, data.truth, published, seed, margins=asked.margins, areas=asked.areas
        )
        level, areas = pipeline.levels[-1], min(asked.areas, len(tables.sizes))
        scores += [
            Score(level, "", RECONSTRUCTION, ALL, name, areas, rate)
            for name, rate in rates.items()
            if not isnan(rate)
        ]
    return tuple(scores)
