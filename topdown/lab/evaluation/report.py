"""What the report of an evaluation shows."""

from collections.abc import Callable

from topdown.lab.evaluation.findings import Findings
from topdown.lab.evaluation.metrics import RELIABLE_SIZE
from topdown.lab.reports.page import Grid, Plot, Section, number, percent
from topdown.lab.reports.plots import Chart, Panel, Series

_FEWEST_AREAS = 10
"""A level with fewer areas than this is not plotted by band."""
_MOST_CHECKS = 10


def sections(found: Findings) -> list[Section]:
    text = (
        "An area's error in a query is the sum of its entries' absolute errors. metrics.csv has every figure."
    )
    by_query = _by_query(found, "Mean error per area, by query.", "mean_absolute_error", number)
    return [
        Section("Overview", text, [overview(found), _targets(found), _tails(found), by_query]),
        _size(found),
        _diversity(found),
        _reliability(found),
        _impossible(found),
        _zeros(found),
    ]


def overview(found: Findings) -> Grid:
    total, cells = found.queries[0], found.queries[-1]
    columns: dict[str, tuple[str, str, Callable[[float], str]]] = {
        "total: mean error": (total, "mean_absolute_error", number),
        "total: mean signed": (total, "mean_signed_error", lambda value: number(value, signed=True)),
        "total: mean %": (total, "mean_absolute_percentage_error", lambda value: percent(value / 100)),
        "total: 99th pct": (total, "p99_error", number),
        "total: worst": (total, "max_error", number),
        "cells: mean error": (cells, "mean_absolute_error", number),
    }
    rows = [
        [name, number(areas), *(show(found.value(name, *key)) for *key, show in columns.values())]
        for name, areas in found.areas.items()
    ]
    return Grid("Errors per area, in the total and over all cells.", ["geography", "areas", *columns], rows)


def _targets(found: Findings) -> Grid:
    rows = []
    for each in found.targets:
        error = found.value(each.geography, each.query, "mean_absolute_error")
        verdict = "missed" if error > each.error else "met"
        rows.append([each.geography, each.query, number(float(each.error)), number(error), verdict])
    return Grid("The pipeline's targets.", ["geography", "query", "target", "mean error", ""], rows, labels=2)


def _tails(found: Findings) -> Plot:
    metrics = {"mean": "mean_absolute_error", "90th percentile": "p90_error"}
    metrics |= {"99th percentile": "p99_error", "worst area": "max_error"}
    panels, places = [], range(len(found.areas))
    for query in found.queries[0], found.queries[-1]:
        series = [
            Series(label, places, [found.value(name, query, metric) for name in found.areas])
            for label, metric in metrics.items()
        ]
        if any(series[-1].y):
            panels.append(Panel(query, series, dict(enumerate(found.areas))))
    chart = Chart(panels, "", "error per area (log scale)", "bars", "y", list(metrics))
    return Plot("Typical and extreme errors.", chart)


def _size(found: Findings) -> Section:
    text = (
        "Counts cannot be negative, so noise tends to move people from large areas into small ones. "
        "Bars above zero are areas that gained."
    )
    label = "true total of the area"
    signed = _bands(found, "size", "mean_signed_error", label, "published less true")
    absolute = _bands(found, "size", "mean_absolute_error", label, "mean error")
    plots = [
        Plot("Mean signed error of the total.", signed),
        Plot("Mean absolute error of the total.", absolute),
    ]
    return Section("By size", text, [*plots, _band_table(found, "size")])


def _diversity(found: Findings) -> Section:
    text = (
        f"An area's diversity is one minus the sum of its squared shares in the query {found.groups}. "
        "Inhabited areas are put in fifths by their true diversity."
    )
    chart = _bands(
        found, "diversity", "mean_signed_error", "true diversity of the area", "published less true"
    )
    rows = [
        [
            name,
            *(number(found.value(name, found.groups, f"{side}_diversity")) for side in ("true", "published")),
        ]
        for name in found.areas
    ]
    means = Grid("Mean diversity, weighted by population.", ["geography", "true", "published"], rows)
    plot = Plot("Mean signed error of the total.", chart)
    return Section("By diversity", text, [plot, means, _band_table(found, "diversity")])


def _reliability(found: Findings) -> Section:
    text = (
        "The US Census Bureau's test: an area passes if the share of its largest published group is within "
        "five percentage points of that group's true share. "
        f"The aim is that 95% of areas of {RELIABLE_SIZE} or more pass."
    )
    panels = []
    for name in _plotted(found):
        shares = found.banded(name, found.groups, "fifties", "reliable_share")
        starts = [int(label.split()[0].replace(",", "")) for label in shares]
        if len(shares) > 2:
            series = Series("", starts, [100 * share for share in shares.values()])
            panels.append(
                Panel(name, [series], {0: "0", 250: "250", 500: "500", 750: "750", 1000: "1,000+"}, 95)
            )
    chart = Chart(panels, "true total of the area, in steps of 50", "% of areas that pass", y_range=(-4, 104))
    caption = f"Areas of {RELIABLE_SIZE} or more that pass, with each query's entries as the groups."
    grid = _by_query(found, caption, "reliable_share", percent, first=1)
    return Section("Reliability", text, [Plot(f"Groups of the query {found.groups}, by size.", chart), grid])


def _impossible(found: Findings) -> Section:
    level, grids = found.metrics["geography"].iloc[-1], []
    captions = {
        "impossible": "Areas that break a constraint of the pipeline.",
        "implausible": "Patterns whose frequency the release changes most, such as areas of children alone.",
    }
    for breakdown, caption in captions.items():
        true, ours = (found.banded(level, "", breakdown, f"{side}_areas") for side in ("true", "published"))
        checks = list(true)
        if breakdown == "implausible":
            checks = [check for check in checks if true[check] or ours[check]] or checks
            checks = sorted(checks, key=lambda check: -abs(ours[check] - true[check]))[:_MOST_CHECKS]
        rows = [[check, number(true[check]), number(ours[check])] for check in checks]
        grids.append(Grid(caption, [level, "in the truth", "in the release"], rows))
    return Section("Impossible areas", f"Counts among the {found.areas[level]:,} smallest areas.", grids)


def _zeros(found: Findings) -> Section:
    text = "A false zero hides a group that is there. A false non-zero shows one that is not."
    captions = {
        "false_zero_share": "False zeros: the share of truly non-zero entries that are published as zero.",
        "false_nonzero_share": "False non-zeros: the share of published non-zeros that are truly zero.",
    }
    return Section(
        "False zeros", text, [_by_query(found, each, key, percent) for key, each in captions.items()]
    )


def _by_query(
    found: Findings, caption: str, metric: str, show: Callable[[float], str], first: int = 0
) -> Grid:
    rows = [
        [query, *(show(found.value(name, query, metric)) for name in found.areas)]
        for query in found.queries[first:]
    ]
    return Grid(caption, ["query", *found.areas], rows)


def _plotted(found: Findings) -> list[str]:
    return [
        name for name, areas in found.areas.items() if areas >= min(_FEWEST_AREAS, max(found.areas.values()))
    ]


def _bands(found: Findings, breakdown: str, metric: str, x_label: str, y_label: str) -> Chart:
    rows, panels = found.totals(breakdown, metric), []
    for name, bands in rows[rows["geography"].isin(_plotted(found))].groupby("geography", sort=False):
        series = Series("", range(len(bands)), list(bands["value"]), notes=list(map(number, bands["areas"])))
        if len(bands) > 1:
            panels.append(Panel(str(name), [series], dict(enumerate(bands["group"])), 0))
    return Chart(panels, f"{x_label} (the figure on a bar is its number of areas)", y_label, "bars")


def _band_table(found: Findings, breakdown: str) -> Grid:
    total, cells = found.queries[0], found.queries[-1]
    bands = found.totals(breakdown, "mean_signed_error")
    rows = []
    for name, band, areas, signed in bands[["geography", "group", "areas", "value"]].to_numpy():
        errors = (
            found.banded(name, query, breakdown, "mean_absolute_error")[band] for query in (total, cells)
        )
        rows.append([name, band, number(areas), number(signed, signed=True), *map(number, errors)])
    headings = [
        "geography",
        breakdown,
        "areas",
        "total: mean signed",
        "total: mean error",
        "cells: mean error",
    ]
    return Grid(f"The figures by {breakdown}", headings, rows, labels=2, folded=True)
