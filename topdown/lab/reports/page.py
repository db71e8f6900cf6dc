"""A report as one HTML page, with no script and nothing to fetch."""

import base64
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from topdown.common import terminal
from topdown.lab.reports import plots
from topdown.lab.reports.words import MET, MISSED

CONFIDENTIAL = "CONFIDENTIAL"


@dataclass(frozen=True)
class Grid:
    """A table of text. Its first `labels` columns are words, and the others numbers.

    In the column numbered `verdicts`, and nowhere else, "met" is green and "missed" is red.
    """

    caption: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1
    folded: bool = False
    verdicts: int | None = None

    def __bool__(self) -> bool:
        return bool(self.rows)

    def __str__(self) -> str:
        return terminal.table(self.rows, self.headings, right_from=self.labels)

    @property
    def frame(self) -> pd.DataFrame:
        return pd.DataFrame(list(self.rows), columns=list(self.headings))


@dataclass(frozen=True)
class Plots:
    """Charts that stand side by side where the screen is wide enough."""

    caption: str
    charts: Sequence[plots.Chart]

    def __bool__(self) -> bool:
        return bool(self.charts)


@dataclass(frozen=True)
class Section:
    """It is left out if all its items are empty."""

    title: str
    text: str
    items: Sequence[Grid | Plots]


@dataclass(frozen=True)
class Page:
    """It opens with `summary`: a few plain sentences under each of its keys."""

    command: str
    title: str
    confidential: bool
    warnings: Sequence[str]
    summary: Mapping[str, str]
    sections: Sequence[Section]


def render(page: Page) -> str:
    def image(chart: plots.Chart) -> str:
        # As an image, an SVG shares no ids with the others, and can run nothing.
        svg = plots.draw(chart, CONFIDENTIAL * page.confidential)
        return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()

    environment = Environment(
        loader=PackageLoader("topdown.lab.reports", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html.jinja").render(
        page=page,
        sections=[section for section in page.sections if any(section.items)],
        image=image,
        verdicts=(MET, MISSED),
        version=version("topdown-dp"),
    )


def as_text(summary: Mapping[str, str], *grids: Grid) -> str:
    """The opening of a report, for a terminal."""
    return "\n\n".join(
        [*map(_wrapped, summary.values()), *(f"{_wrapped(grid.caption)}\n{grid}" for grid in grids if grid)]
    )


def _wrapped(text: str) -> str:
    return textwrap.fill(terminal.printable(text), 100)
