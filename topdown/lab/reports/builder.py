"""A report, built up chapter by chapter, and shown as text or as one HTML page with no script."""

import base64
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import pandas as pd
import pyarrow as pa
from jinja2 import StrictUndefined, Template

from topdown.common import terminal
from topdown.common.errors import UserError
from topdown.common.terminal import Displayed, listed
from topdown.lab.reports import plots
from topdown.publish.exports.files import write_rows
from topdown.release import outputs

CONFIDENTIAL = "CONFIDENTIAL"
_PAGE = "report.html"

Row = Mapping[str, str]
"""A row's cells, by their headings."""


@dataclass(frozen=True)
class TextTable:
    """Its first `labels` columns are words, and the others numbers. A `folded` one opens on a click.

    With `verdicts`, "met" is green and "missed" is red in the second column, and nowhere else.
    """

    caption: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1
    folded: bool = False
    verdicts: bool = False

    @staticmethod
    def of(caption: str, rows: Sequence[Row], labels: int = 1, folded: bool = False) -> "TextTable":
        """For headings of our own. Users' names may repeat, and so cannot be the keys of a row."""
        headings = list(rows[0]) if rows else []
        return TextTable(caption, headings, [list(row.values()) for row in rows], labels, folded)


@dataclass(frozen=True)
class Gallery:
    """Charts that stand side by side where the screen is wide enough."""

    caption: str
    charts: Sequence[plots.Chart]


@dataclass(frozen=True)
class Chapter:
    title: str
    text: str
    items: list[TextTable | Gallery] = field(default_factory=list)


@dataclass
class Report:
    """It opens with `summary`, a few plain sentences under each of its keys.

    A terminal shows the summary and the `overview`. The page shows the summary and the chapters.
    Empty tables and galleries are left out, and so is a chapter that has nothing else.
    """

    command: str
    title: str
    confidential: bool
    summary: Mapping[str, str]
    overview: TextTable
    warnings: Sequence[str] = ()
    _chapters: list[Chapter] = field(default_factory=list)
    _written: str = ""

    def chapter(self, title: str, text: str) -> None:
        """Begin a chapter, which gets the tables and charts that follow."""
        self._chapters.append(Chapter(title, text))

    def add(self, table: TextTable) -> None:
        if table.rows:
            self._chapters[-1].items.append(table)

    def table(self, caption: str, rows: Sequence[Row], labels: int = 1, folded: bool = False) -> None:
        self.add(TextTable.of(caption, rows, labels, folded))

    def charts(self, caption: str, charts: Iterable[plots.Chart]) -> None:
        if shown := [chart for chart in charts if not chart.empty]:
            self._chapters[-1].items.append(Gallery(caption, shown))

    def write(self, out: Path, tables: Mapping[str, pd.DataFrame]) -> None:
        """The tables as CSV files of those names, and the page, all at once."""
        with outputs.staged(out, replace=True, confidential=self.confidential) as scratch:
            for name, table in tables.items():
                write_rows(scratch / name, [pa.Table.from_pandas(table, preserve_index=False)], private=True)
            (scratch / _PAGE).write_text(self._html(), encoding="utf-8")
        self._written = f"Wrote {listed([*tables, _PAGE])} in {out}"

    def __str__(self) -> str:
        parts = [CONFIDENTIAL if self.confidential else "", *map(_wrapped, self.summary.values())]
        if (table := self.overview).rows:
            grid = terminal.table(table.rows, table.headings, right_from=table.labels)
            parts.append(f"{_wrapped(table.caption)}\n{grid}")
        return "\n\n".join(filter(None, [*parts, self._written]))

    def _html(self) -> str:
        text = Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8")
        page = Template(
            text, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        sections = [chapter for chapter in self._chapters if chapter.items]
        return str(
            page.render(page=self, sections=sections, image=self._image, version=version("topdown-dp"))
        )

    def _image(self, chart: plots.Chart) -> str:
        """As an image, an SVG shares no ids with the others, and can run nothing."""
        svg = plots.draw(chart, CONFIDENTIAL if self.confidential else "")
        return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()


class Reported(Displayed):
    """A result that prints as its report's text, and shows as its overview at a prompt or in a notebook."""

    _report: Report

    def __str__(self) -> str:
        return str(self._report)

    def _brief(self) -> tuple[str, pd.DataFrame]:
        table = self._report.overview
        heading = f"{CONFIDENTIAL}. {table.caption}" if self._report.confidential else table.caption
        return heading, pd.DataFrame(list(table.rows), columns=list(table.headings))


def check_folder(out: Path, command: str, tables: Mapping[str, str]) -> None:
    """Refuse a folder in a release, or one where a report would replace a file that is not its own.

    `tables` gives each CSV file's first heading.
    """
    outputs.check_folder(out)
    signs = {name: (f"{heading},", ",marking") for name, heading in tables.items()}
    signs[_PAGE] = "<!DOCTYPE html>", f"generator content=topdown {command}"
    for name, (start, sign) in signs.items():
        if _foreign(out / name, start, sign):
            raise UserError(f"{out / name} exists, and this command did not write it; choose another folder")


def _foreign(path: Path, start: str, sign: str) -> bool:
    """Whether a file is there that does not begin as ours do, quotes apart."""
    if not path.is_file():
        return path.exists()
    with path.open(encoding="utf-8", errors="replace") as file:
        head = file.read(10_000).replace('"', "")
    return not (head.startswith(start) and sign in head)


def _wrapped(text: str) -> str:
    return textwrap.fill(terminal.printable(text), 100)
