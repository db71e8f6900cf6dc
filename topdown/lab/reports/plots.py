"""Small multiples as SVG. Every label is drawn as it is written: none is read as mathtext or TeX."""

import io
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, FuncFormatter, Locator, MaxNLocator, NullLocator

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")
_MARKERS = "osD^v"
_WIDTH = 10.0
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "svg.fonttype": "none",  # The browser draws the text, so any script is legible.
    "svg.hashsalt": "topdown",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.size": 8.5,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.titley": 1.0,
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
    """`errors` are the half-widths of the error bars, and `notes` are written at the ends of bars."""

    label: str
    x: Sequence[float]
    y: Sequence[float]
    errors: Sequence[float] | None = None
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Panel:
    """`ticks` labels the x axis, and a dashed line is drawn at the height `rule`."""

    title: str
    series: Sequence[Series]
    ticks: Mapping[float, str]
    rule: float | None = None


@dataclass(frozen=True)
class Chart:
    """Panels that share a `legend`, which lists the series' labels in the order of their colours."""

    panels: Sequence[Panel]
    x_label: str
    y_label: str
    kind: Literal["lines", "bars", "stacks"] = "lines"
    log: Literal["", "x", "y", "xy"] = ""
    legend: Sequence[str] = ()
    y_range: tuple[float, float] | None = None


def draw(chart: Chart, stamp: str = "") -> str:
    """The chart as an SVG document. `stamp` goes in a corner, and so stays with a copied plot."""
    with _plain_style():
        figure, grid = _lay_out(chart)
        for axes, panel in zip(grid, chart.panels, strict=True):
            _plot(axes, panel, chart)
            _label(axes, panel, chart)
        _legend(figure, chart)
        figure.text(0.995, 0.01, stamp, ha="right", va="bottom", color="#b3261e", weight="bold")
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()


@contextmanager
def _plain_style() -> Iterator[None]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def _lay_out(chart: Chart) -> tuple[Figure, list[Axes]]:
    """Margins are in inches. Matplotlib's own layout engines take longer than the drawing does."""
    count = len(chart.panels)
    columns = count if count <= 3 else 2 if count == 4 else 3
    rows, slant = math.ceil(count / columns), max(_slant(panel, columns) for panel in chart.panels)
    top = 0.4 + 0.22 * math.ceil(len(chart.legend) / _legend_columns(chart))
    high, gap, bottom = 1.9 if rows > 1 else 2.4, 0.65 + slant, 0.35 + 0.25 * bool(chart.x_label) + slant
    height = top + rows * high + (rows - 1) * gap + bottom
    figure = Figure((_WIDTH, height))
    figure.subplots_adjust(0.085, bottom / height, 0.98, 1 - top / height, 0.25, gap / high)
    figure.text(0.53, 0.1 / height, _short(chart.x_label, 110), ha="center", size=9.5)
    figure.text(0.008, (1 + (bottom - top) / height) / 2, chart.y_label, va="center", rotation=90, size=9.5)
    return figure, [figure.add_subplot(rows, columns, k + 1) for k in range(count)]


def _slant(panel: Panel, columns: int) -> float:
    """The further height that the ticks' labels need, if they do not fit side by side."""
    longest = 0.072 * max((len(_short(label)) for label in panel.ticks.values()), default=0)
    places = max(len(panel.ticks), 3)
    return 0.46 * longest if longest * places > 0.75 * _WIDTH / columns else 0.0


def _plot(axes: Axes, panel: Panel, chart: Chart) -> None:
    stacked = np.zeros(1)
    for place, series in enumerate(panel.series):
        look = _look(chart, series.label)
        if chart.kind == "lines":
            axes.plot(series.x, series.y, linewidth=1.5, **look)
            x = np.array(series.x)
        elif chart.kind == "bars":
            width = 0.8 / len(panel.series)
            x = np.array(series.x) + width * (place + 0.5) - 0.4
            bars = axes.bar(x, series.y, width, color=look["color"])
            if series.notes:
                axes.bar_label(bars, series.notes, padding=2, size=7, color="#55606d")
                axes.margins(y=0.12)
        else:
            axes.bar(series.x, series.y, 0.6, stacked, color=look["color"], edgecolor="white")
            stacked = stacked + series.y
        if series.errors is not None:
            low, high = np.subtract(series.y, series.errors), np.add(series.y, series.errors)
            low = np.maximum(low, np.divide(series.y, 3)) if "y" in chart.log else low
            axes.vlines(x, low, high, look["color"] if chart.kind == "lines" else "#222", linewidth=0.9)
    if panel.rule is not None:
        axes.axhline(panel.rule, color="#444", linewidth=0.9, linestyle="--" if panel.rule else "-")


def _label(axes: Axes, panel: Panel, chart: Chart) -> None:
    axes.set_title(_short(panel.title))
    if "x" in chart.log:
        axes.set_xscale("log")
    if chart.y_range:
        axes.set_ylim(chart.y_range)
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    if "y" in chart.log:
        axes.set_yscale("log")
        if chart.kind == "bars":  # They start at a round number, and the shortest is still seen.
            axes.set_ylim(bottom=10.0 ** math.floor(math.log10(axes.get_ylim()[0])))
        axes.yaxis.set_major_locator(_log_ticks(*axes.get_ylim()))
    for axis in axes.xaxis, axes.yaxis:
        axis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{round(value, 9) + 0:,.7g}"))
    spec = axes.get_subplotspec()
    slanted = spec is not None and _slant(panel, spec.get_geometry()[1]) > 0
    turn: dict[str, Any] = {"rotation": 33, "ha": "right", "rotation_mode": "anchor"} if slanted else {}
    axes.set_xticks(list(panel.ticks), [_short(label) for label in panel.ticks.values()], **turn)
    if chart.kind != "lines":
        spare = max(0, 3 - len(panel.ticks)) / 2
        axes.set_xlim(min(panel.ticks) - 0.6 - spare, max(panel.ticks) + 0.6 + spare)
    axes.grid(axis="y")


def _log_ticks(low: float, high: float) -> Locator:
    if high < 5 * low:
        return MaxNLocator(5, steps=[1, 2, 5, 10])
    steps = (1, 2, 5) if high < 300 * low else (1,)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
    return FixedLocator([step * 10.0**power for power in powers for step in steps])


def _legend(figure: Figure, chart: Chart) -> None:
    if not chart.legend:
        return
    square: dict[str, Any] = {"marker": "s", "markersize": 8, "linestyle": ""}
    block = {} if chart.kind == "lines" else square
    drawn = {series.label for panel in chart.panels for series in panel.series if len(series.y)}
    shown = [label for label in chart.legend if label in drawn]
    handles = [Line2D([], [], **_look(chart, label) | block) for label in shown]
    # The space keeps a label that starts with an underscore, which would otherwise be hidden.
    labels = [f" {_short(label, 60)}" for label in shown]
    figure.legend(handles, labels, loc="upper center", ncols=_legend_columns(chart), frameon=False)


def _legend_columns(chart: Chart) -> int:
    return max(2, 135 // (9 + max(map(len, chart.legend), default=0)))


def _look(chart: Chart, label: str) -> dict[str, Any]:
    """The parts of a stack have an order, and so have their colours."""
    number = chart.legend.index(label) if chart.legend else 0
    if chart.kind == "stacks":
        return {"color": matplotlib.colormaps["YlGnBu"](0.2 + 0.75 * number / max(len(chart.legend) - 1, 1))}
    return {
        "color": _COLOURS[number % len(_COLOURS)],
        "marker": _MARKERS[number % len(_MARKERS)],
        "markersize": 4,
    }


def _short(label: str, most: int = 32) -> str:
    """XML cannot hold control characters, even escaped."""
    text = "".join(each if each.isprintable() else " " for each in label)
    return text if len(text) <= most else text[: most - 1] + "…"
