"""A report: its parts, the page and the text that show it, and the folder that it goes in."""

import base64
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import pandas as pd
import pyarrow as pa
from jinja2 import Environment, PackageLoader, StrictUndefined

from topdown.common import terminal
from topdown.common.errors import UserError
from topdown.lab.reports import plots
from topdown.lab.reports.words import MET, MISSED
from topdown.publish.exports.files import write_rows
from topdown.release import outputs

CONFIDENTIAL = "CONFIDENTIAL"


@dataclass(frozen=True)
class TextTable:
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
class Chapter:
    """It is left out if all its items are empty."""

    title: str
    text: str
    items: Sequence[TextTable | Plots]


@dataclass(frozen=True)
class Page:
    """It opens with `summary`: a few plain sentences under each of its keys."""

    command: str
    title: str
    confidential: bool
    warnings: Sequence[str]
    summary: Mapping[str, str]
    sections: Sequence[Chapter]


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


def as_text(summary: Mapping[str, str], *grids: TextTable) -> str:
    """The opening of a report, for a terminal."""
    return "\n\n".join(
        [*map(_wrapped, summary.values()), *(f"{_wrapped(grid.caption)}\n{grid}" for grid in grids if grid)]
    )


def _wrapped(text: str) -> str:
    return textwrap.fill(terminal.printable(text), 100)


REPORT = "report.html"


def check_folder(out: Path, command: str, tables: Mapping[str, str]) -> None:
    """Refuse a folder that a report may not go in. `tables` gives each CSV file's first heading.

    An earlier report of the same command may be replaced.
    """
    outputs.check_folder(out)
    others = [name for name, heading in tables.items() if _foreign(out / name, f"{heading},", ",marking")]
    others += [REPORT] * _foreign(out / REPORT, "<!DOCTYPE html>", f"generator content=topdown {command}")
    if others:
        raise UserError(f"{out / others[0]} exists, and this command did not write it; choose another folder")


def write(out: Path, tables: Mapping[str, pd.DataFrame], page: Page) -> None:
    """The tables as CSV files of those names, and the page."""
    with outputs.staged(out, replace=True, confidential=page.confidential) as scratch:
        for name, table in tables.items():
            write_rows(scratch / name, [pa.Table.from_pandas(table, preserve_index=False)], private=True)
        (scratch / REPORT).write_text(render(page), encoding="utf-8")


def _foreign(path: Path, start: str, sign: str) -> bool:
    """Whether a file is there that does not begin as ours do, quotes apart."""
    if not path.is_file():
        return path.exists()
    with path.open(encoding="utf-8", errors="replace") as file:
        head = file.read(10_000).replace('"', "")
    return not (head.startswith(start) and sign in head)
