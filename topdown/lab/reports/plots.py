"""Charts as SVG, each narrow enough for a phone. Labels are drawn as written, never as mathtext or TeX."""

import io
import math
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import Collection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from topdown.common.arrays import Floats, Ints
from topdown.lab.reports.words import number

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")
_MARKERS = "osD^v"
_WIDTH = 3.7
"""In inches. On a phone of 360 pixels the text then keeps its size."""
_LINE = 0.17
"""The height of a line of text, in inches."""
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "svg.fonttype": "none",  # The browser draws the text, so any script is legible.
    "svg.hashsalt": "topdown",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.size": 8,
    "axes.edgecolor": "#9aa3ad",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e9ed",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}


@dataclass(frozen=True)
class Series:
    """`errors` are the half-widths of error bars. A series keeps its `colour`, a number, in every chart."""

    label: str
    x: Sequence[float]
    y: Sequence[float]
    errors: Sequence[float] | None = None
    colour: int = 0


@dataclass(frozen=True)
class Lines:
    """`rules` are dashed lines across the chart, by their labels. `log` names the logarithmic axes."""

    title: str
    series: Sequence[Series]
    x_label: str
    y_label: str
    ticks: Mapping[float, str] = field(default_factory=dict)
    rules: Mapping[str, float] = field(default_factory=dict)
    log: str = ""
    percent: bool = False
    """Whether the y axis runs from 0 to 100, with room for a marker at either end."""
    height: float = 2.5

    @property
    def empty(self) -> bool:
        return not self.series

    def plot(self, axes: Axes) -> None:
        for each in self.series:
            colour, marker = _COLOURS[each.colour % len(_COLOURS)], _MARKERS[each.colour % len(_MARKERS)]
            line = "-" if len(each.x) > 1 else ""
            axes.plot(each.x, each.y, color=colour, marker=marker, ms=4.5, ls=line, label=_key(each.label))
            if each.errors is not None:
                low, high = np.subtract(each.y, each.errors), np.add(each.y, each.errors)
                # A logarithmic axis cannot show a bar that reaches zero.
                low = np.maximum(low, np.divide(each.y, 3)) if "y" in self.log else low
                axes.vlines(each.x, low, high, colour, linewidth=0.9)
        for label, height in self.rules.items():
            axes.axhline(height, color="#444", linewidth=0.9, linestyle="--", label=_key(label))
        axes.set(**{f"{axis}scale": "log" for axis in self.log}, ylim=(-4, 104) if self.percent else None)
        _number(axes.xaxis, self.x_label)
        _number(axes.yaxis, self.y_label)
        if self.ticks:
            axes.set_xticks(list(self.ticks), list(self.ticks.values()))
        axes.grid(axis="y")


@dataclass(frozen=True)
class Bars:
    """A level bar for each category, from zero, with its own length written at its end."""

    title: str
    values: Mapping[str, float]
    x_label: str
    y_label: str = ""

    @property
    def empty(self) -> bool:
        return not any(self.values.values())

    @property
    def height(self) -> float:
        return 0.9 + 0.24 * max(len(self.values), 3)

    def plot(self, axes: Axes) -> None:
        lengths, places = list(self.values.values()), range(len(self.values))
        bars = axes.barh(places, lengths, 0.65, color=_COLOURS[0])
        axes.bar_label(bars, [number(each, signed=min(lengths) < 0) for each in lengths], padding=2)
        low, high = min(0, *lengths), max(0, *lengths)
        room = 0.4 * (high - low or 1)  # For the figures at the ends.
        axes.set(xlim=(low - room if low < 0 else 0, high + room), xticks=[])
        axes.set(xlabel=_wrapped(self.x_label, 30), ylabel=self.y_label)
        axes.set_yticks(places, [_wrapped(label, 20, 1) for label in self.values])
        axes.invert_yaxis()
        axes.axvline(0, color="#444", linewidth=0.8)
        axes.spines[["left", "bottom"]].set_visible(False)


@dataclass(frozen=True, eq=False)
class Map:
    """A dot for each area, in the colour of its total's error. White is zero, and each sign has its hue.

    `land` has points `(points, 2)` that are drawn in grey behind the dots, to show the country's shape.
    With a `side`, `x` and `y` are the corners of a grid's squares, which take the place of the dots.
    """

    title: str
    x: Floats
    y: Floats
    values: Ints
    land: Floats
    side: int | None = None
    height: float = 3.7

    @property
    def empty(self) -> bool:
        return len(self.values) < 2 or not self.values.any()

    def plot(self, axes: Axes) -> None:
        sizes = np.abs(self.values)
        order = np.argsort(sizes)  # The largest errors are drawn last, and so stay in sight.
        # A few extreme areas would wash out all the others.
        most = max(float(np.quantile(sizes, 0.99, method="higher")), 1.0)
        dots = self._squares(axes, order, self.side) if self.side else self._dots(axes, order)
        dots.set(cmap="PuOr_r", clim=(-most, most))
        degrees = np.abs(self.land) < [180, 90]
        axes.set_aspect(1 / math.cos(math.radians(self.y.mean())) if degrees.all() else 1, "datalim")
        axes.set(xticks=[], yticks=[])
        axes.spines[:].set_visible(False)
        ends = "both" if sizes.max() > most else "neither"
        ticks = MaxNLocator(6, integer=True, symmetric=True)
        key = "too few  ←  error of the total  →  too many"
        axes.figure.colorbar(dots, location="bottom", label=key, extend=ends, ticks=ticks, pad=0.02)

    def _squares(self, axes: Axes, order: Ints, side: int) -> Collection:
        corners = np.c_[self.x, self.y][order, None] + side * np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
        squares = PolyCollection(corners, array=self.values[order], lw=0, antialiased=False, rasterized=True)
        axes.add_collection(squares)
        axes.autoscale_view()
        axes.set_facecolor("#c4d0cb")  # Like no error's colour. White cells then show the country's shape.
        return squares

    def _dots(self, axes: Axes, order: Ints) -> Collection:
        many = len(order) > 1000  # As shapes, so many dots would make the page large and slow.
        axes.scatter(self.land[:, 0], self.land[:, 1], 14, "#dde2e8", linewidths=0, rasterized=True)
        return axes.scatter(
            self.x[order],
            self.y[order],
            float(np.clip(7000 / len(order), 1, 60)),  # The dots share a fixed area of ink.
            self.values[order],
            edgecolors="#9aa3ad",
            linewidths=0 if many else 0.3,
            rasterized=many,
        )


Chart = Lines | Bars | Map


def draw(chart: Chart, stamp: str = "") -> str:
    """The chart as an SVG document. `stamp` goes in a corner, and so stays with a copied plot."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(layout="constrained")
        axes = figure.add_subplot()
        chart.plot(axes)
        title = _wrapped(chart.title, 42, 3)
        figure.suptitle(title, x=0.01, ha="left", weight="bold", size=8.5)
        axes.set_title(stamp, loc="right", color="#b3261e", weight="bold", size=7)
        lines = title.count("\n") + _legend(figure, axes)
        figure.set_size_inches(_WIDTH, chart.height + _LINE * lines)
        text = io.StringIO()
        figure.savefig(text, format="svg", dpi=200, metadata={"Date": None, "Creator": None})
    return text.getvalue()


def _legend(figure: Figure, axes: Axes) -> int:
    """Add one under the chart, if anything has a label. Returns its number of lines."""
    labels = axes.get_legend_handles_labels()[1]
    if not labels:
        return 0
    columns = 2 if max(map(len, labels)) <= 20 else 1
    figure.legend(loc="outside lower left", ncols=columns, frameon=False)
    return math.ceil(len(labels) / columns)


def _number(axis: Axis, label: str) -> None:
    """Round ticks, written in full."""
    low, high = axis.get_view_interval()
    axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    if axis.get_scale() == "log":
        label += " (log scale)"
        if high > 5 * low:  # A narrower range has too few powers of ten to read it by.
            axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 150 * low else (1,), numticks=20))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{round(value, 9) + 0:,.7g}"))
    axis.set_label_text(_wrapped(label, 46 if axis is axis.axes.xaxis else 34))


def _key(label: str) -> str:
    """A legend's entry. The space keeps one that starts with an underscore, which would be hidden."""
    return f" {_wrapped(label, 48, 1)}" if label else ""


def _wrapped(label: str, width: int, lines: int = 2) -> str:
    """XML cannot hold control characters, even escaped."""
    parts = textwrap.wrap("".join(each if each.isprintable() else " " for each in label), width)
    if len(parts) > lines:
        parts[lines - 1 :] = [" ".join(parts[lines - 1 :])[: width - 1] + "…"]
    return "\n".join(parts)
