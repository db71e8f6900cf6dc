"""How results show themselves in a terminal, at Python's prompt and in a notebook."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from html import escape

import pandas as pd
from tabulate import tabulate


def listed(names: Iterable[object], word: str = "and") -> str:
    """Such as "sex, age and race"."""
    texts = list(map(str, names))
    return f"{', '.join(texts[:-1])} {word} {texts[-1]}" if len(texts) > 1 else "".join(texts)


def table(
    rows: Iterable[Sequence[object]], headings: Sequence[str] = (), right_from: int | None = None
) -> str:
    """Cells stand as they are written. Columns from number `right_from` on are aligned to the right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    columns = range(len(cells[0]) if cells else 0)
    sides = ["left" if right_from is None or k < right_from else "right" for k in columns]
    style = "simple" if headings else "plain"
    return tabulate(cells, [*map(printable, headings)], style, disable_numparse=True, colalign=sides)


def printable(text: str) -> str:
    """The text, with no control character left for the terminal to obey."""
    return text if text.isprintable() else repr(text)


_MOST_ROWS = 15
"""With a heading, so many rows fit a terminal of 24 lines."""


class Displayed(ABC):
    """A result that shows as a heading and a short table. A dataclass must be declared with `repr=False`."""

    @abstractmethod
    def _brief(self) -> tuple[str, pd.DataFrame]:
        """The heading, with any warning, and the table. Give budgets as text, since floats are rounded."""

    def __repr__(self) -> str:
        heading, frame, rest = self._shortened()
        grid = table(frame.to_numpy(), list(frame.columns), right_from=1) if len(frame) else ""
        return "\n".join(filter(None, [*map(printable, heading.splitlines()), grid, rest]))

    def _repr_html_(self) -> str:
        heading, frame, rest = self._shortened()
        lines = "<br>".join(map(escape, heading.splitlines()))
        grid = frame.to_html(index=False, border=0) if len(frame) else ""
        # The classes stop a notebook from reading a label such as "$5 to $10" as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{lines}</p>{grid}<p>{rest}</p></div>'

    def _shortened(self) -> tuple[str, pd.DataFrame, str]:
        heading, frame = self._brief()
        rest = f"... and {len(frame) - _MOST_ROWS:,} more rows" if len(frame) > _MOST_ROWS else ""
        return heading, frame.head(_MOST_ROWS).astype(object).map(_text).rename(columns=str), rest


def _text(value: object) -> str:
    if value is None or value is pd.NA or value != value:
        return ""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return str(value)
