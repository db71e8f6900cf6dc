"""A report as one HTML page, with no script and nothing to fetch."""

import base64
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version

from jinja2 import Environment, PackageLoader, StrictUndefined
from tabulate import tabulate

from topdown.lab.reports import plots

CONFIDENTIAL = "CONFIDENTIAL"


@dataclass(frozen=True)
class Grid:
    """A table of text. Its first `labels` columns are words, and the others numbers."""

    caption: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1
    folded: bool = False
    highlighted: Container[int] = ()


@dataclass(frozen=True)
class Plot:
    caption: str
    chart: plots.Chart


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    items: Sequence[Grid | Plot]

    @property
    def shown(self) -> list[Grid | Plot]:
        return [item for item in self.items if (item.rows if isinstance(item, Grid) else item.chart.panels)]


@dataclass(frozen=True)
class Page:
    command: str
    title: str
    confidential: bool
    warnings: Sequence[str]
    facts: Mapping[str, str]
    sections: Sequence[Section]


def render(page: Page) -> str:
    def image(plot: Plot) -> str:
        # As an image, an SVG shares no ids with the others, and can run nothing.
        svg = plots.draw(plot.chart, CONFIDENTIAL * page.confidential)
        return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()

    environment = Environment(
        loader=PackageLoader("topdown.lab.reports", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    sections = [section for section in page.sections if section.shown]
    template = environment.get_template("page.html.jinja")
    return template.render(page=page, sections=sections, image=image, version=version("topdown-dp"))


def as_text(grid: Grid) -> str:
    """The table for a terminal."""
    headings = [heading.replace(": ", ":\n") for heading in grid.headings]
    alignment = ["left"] * grid.labels + ["right"] * (len(headings) - grid.labels)
    return tabulate(grid.rows, headings, disable_numparse=True, colalign=alignment)


def number(value: float, signed: bool = False, figures: int = 3) -> str:
    """So many significant figures, or a whole number, and never an exponent."""
    if math.isnan(value):
        return "n/a"
    if abs(value) < 0.0005:
        return "0"
    decimals = (
        0 if value == round(value) else min(3, max(0, figures - 1 - math.floor(math.log10(abs(value)))))
    )
    return f"{value:{'+' * signed},.{decimals}f}".replace("-", "−")


def percent(share: float) -> str:
    if math.isnan(share):
        return "n/a"
    return f"{number(100 * share, figures=2)}%" if share < 0.01 else f"{share:.1%}"
