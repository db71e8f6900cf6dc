"""What can be measured beside the counts. Each kind of statistic is one file here, and one line of `KINDS`.

The other rooms loop over `pipeline.kinds`. `StatisticKind` is all that they ask of one, in the order in which
they ask it. A kind only proposes its noise: the kernel checks the proposal, and has all the mechanisms.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, Generic, TypeVar

from topdown.engine.driver import Driver
from topdown.geography.tree import Geography
from topdown.pipeline.budget import amounts_of, noisy_query
from topdown.pipeline.design import Design
from topdown.pipeline.determined import Determined
from topdown.pipeline.draft import Draft
from topdown.pipeline.model import Pipeline
from topdown.pipeline.moments import variance_of
from topdown.pipeline.statistics import Statistic, Sum, WithStatistics
from topdown.pipeline.tables import Table
from topdown.privacy.proposal import Budget, Query
from topdown.publish.figures import Figures
from topdown.publish.questions import Publication
from topdown.publish.statistics import StatisticFigures
from topdown.reading.fields import at
from topdown.release.reader import Release
from topdown.release.statistics import Stored

Declared = TypeVar("Declared", bound=Statistic)
CountsOf = Callable[[Table, str], Figures]
"""The published counts of a table, in a geography."""
Exported = tuple[str, Table, dict[str, StatisticFigures]]
"""A table's name, its title and entries, and its figures in each geography."""


class StatisticKind(Stored, ABC, Generic[Declared]):
    """Its `draw` is its key in `KINDS`, in a pipeline and in a manifest. `Stored` has its files and checks.

    It holds nothing else, so its methods are cheap to send to workers as steps.
    """

    section: ClassVar[Any]
    """The type of its section of a pipeline file. By default, that holds its statistics by name."""
    advice: ClassVar[str] = ""
    """What a plan says under their noise."""

    @property
    def singular(self) -> str:
        return self.draw.removesuffix("s")

    def declared(self, pipeline: WithStatistics) -> list[tuple[str, Declared]]:
        return list(pipeline.section(self.draw).items())

    def check_declared(self, pipeline: Draft) -> None:
        """Raise a `KeyProblem` if its section does not suit the rest of the pipeline."""
        for name, each in self.declared(pipeline):
            with at(name):
                each.check(pipeline.cells, pipeline.levels)

    def propose(self, pipeline: Pipeline, budget: Budget, level: str, name: str, each: Declared) -> Query:
        """What the kernel is to draw of one statistic at one level: by default, noisy counts or sums."""
        amount = amounts_of(pipeline)[name] if isinstance(each, Sum) else None
        return noisy_query(budget, level, name, pipeline.cells.margin(each.axes), each.level_share, amount)

    def planned(self, name: str, each: Declared, query: Query) -> dict[str, Any]:
        """What a plan says of a query, beside its level, groups and budget. Its `noise` is a σ."""
        unit = float(each.unit) if isinstance(each, Sum) else 1
        return {self.subject: name, "noise": unit * variance_of(query.noise) ** 0.5}

    def proposal(self, pipeline: Pipeline, budget: Budget) -> tuple[tuple[Query, ...], ...]:
        return tuple(
            tuple(self.propose(pipeline, budget, level, *each) for each in self._measured(pipeline, level))
            for level in pipeline.levels
        )

    def plan(self, design: Design) -> list[SimpleNamespace]:
        entries, pipeline = [], design.pipeline
        for level, queries in zip(pipeline.levels, design.budget.statistics[self.draw], strict=True):
            for (name, each), query in zip(self._measured(pipeline, level), queries, strict=True):
                terms = {"level": level, "by": list(each.by), "share": float(query.share)}
                terms |= {"mechanism": query.noise.name, "parameter": str(query.noise.parameter)}
                entries.append(SimpleNamespace(**terms, **self.planned(name, each, query)))
        return entries

    def _measured(self, pipeline: Pipeline, level: str) -> list[tuple[str, Declared]]:
        return [(name, each) for name, each in self.declared(pipeline) if level in each.levels]

    def refuse_unfit(self, design: Design, geography: Geography, known: Determined | None) -> None:
        """Raise a `UserError`, before the draw, for what could not be post-processed in these areas."""

    def fit(self, driver: Driver, release: Release) -> None:
        """Take any passes that `write` needs. The counts are fitted, and `release` has no tables yet."""

    def replicate(self, driver: Driver, release: Release, folder: Path) -> None:
        """If its figures are to have margins of error, make them anew in the `folder` of a replicate."""

    @abstractmethod
    def exported(self, publication: Publication, counts: CountsOf) -> Iterator[Exported]:
        """Its tables, for every format that has tables."""

    @abstractmethod
    def methods(self, pipeline: Pipeline) -> Iterator[str]:
        """Its paragraphs of the methods note."""
