"""The detail in the report of an evaluation."""

from collections.abc import Callable, Sequence

from topdown.lab.evaluation.areas import worst_grid
from topdown.lab.evaluation.cap import cap_section
from topdown.lab.evaluation.findings import Findings
from topdown.lab.evaluation.metrics import ERROR, QUERY_ERROR, RELIABLE_SIZE, WORST_ENTRY
from topdown.lab.evaluation.sums import sums_section
from topdown.lab.evaluation.targets import is_met, shown
from topdown.lab.reports.page import Chapter, Plots, TextTable
from topdown.lab.reports.plots import Bars, Lines, Map, Series
from topdown.lab.reports.words import number, percent, verdict
from topdown.release.ancestry import statement_of
from topdown.release.reader import Release
from topdown.release.wording import disclosures, guarantee

_FEWEST_AREAS = 10
"""A level with fewer areas than this is not plotted by band."""
_MOST_CHECKS = 10
_SIGNED = "mean_signed_error"


def sections(found: Findings, maps: Sequence[Map]) -> list[Chapter]:
    text = (
        "An area's error in a table is the sum of its figures' errors, whatever their signs. "
        "metrics.csv has every measure."
    )
    errors = [overview(found), _by_query(found, "Mean error per area, by query.", ERROR, number)]
    places = [Plots("Each dot is an area. Its colour is its published total less the true one.", maps)]
    return [
        Chapter("Targets", "What the pipeline asks for, and what was reached.", [_targets(found)]),
        Chapter("Errors", text, errors),
        Chapter("Which areas are off", "A plus means too many.", [*places, worst_grid(found.areas)]),
        cap_section(found),
        sums_section(found),
        _size(found),
        _diversity(found),
        _reliability(found),
        _impossible(found),
        _zeros(found),
    ]


def privacy_statement(release: Release) -> Chapter:
    terms = statement_of(release)
    rows = [[sentence] for sentence in (*guarantee(terms), *disclosures(terms))]
    return Chapter("Privacy statement", "The release's own terms, in full.", [TextTable("", [""], rows)])


def overview(found: Findings) -> TextTable:
    total = found.queries.total
    columns: dict[str, tuple[str, str, Callable[[float], str]]] = {
        "total: mean": (total, ERROR, number),
        "bias": (total, _SIGNED, lambda value: number(value, signed=True)),
        "mean %": (total, "mean_absolute_percentage_error", lambda value: percent(value / 100)),
        "99% within": (total, "p99_error", number),
        "worst": (total, "max_error", number),
        "tables: mean": ("", QUERY_ERROR, number),
        "worst figure": ("", WORST_ENTRY, number),
    }
    rows = [
        [name, number(areas), *(show(found.value(name, *key)) for *key, show in columns.values())]
        for name, areas in found.geographies.items()
    ]
    caption = "Errors per area: of its total, and of the tables that are measured there."
    return TextTable(caption, ["geography", "areas", *columns], rows)


def _targets(found: Findings) -> TextTable:
    rows = [
        [str(target), verdict(is_met(target, value)), shown(target, value)]
        for target, value in zip(found.pipeline.targets, found.targets["value"], strict=True)
    ]
    caption = "The share of areas that are within the tolerance, or the mean error."
    return TextTable(caption, ["target", "result", "reached"], rows, labels=2, verdicts=1)


def _size(found: Findings) -> Chapter:
    text = (
        "Counts cannot be negative, so noise tends to move people from large areas into small ones. "
        "Bars to the right are areas that gained."
    )
    return Chapter("By size", text, [_bias(found, "size", "true total"), _band_table(found, "size")])


def _diversity(found: Findings) -> Chapter:
    text = (
        f"An area's diversity is one minus the sum of its squared shares in the query {found.groups}. "
        "Inhabited areas are put in fifths by their true diversity."
    )
    sides = "true_diversity", "published_diversity"
    rows = [
        [name, *(number(found.value(name, found.groups, side)) for side in sides)]
        for name in found.geographies
    ]
    means = TextTable("Mean diversity, weighted by population.", ["geography", "true", "published"], rows)
    items: list[TextTable | Plots] = [
        _bias(found, "diversity", "true diversity"),
        means,
        _band_table(found, "diversity"),
    ]
    return Chapter("By diversity", text, items if found.queries.axes[found.groups] else [])


def _reliability(found: Findings) -> Chapter:
    text = (
        "The US Census Bureau's test: an area passes if the share of its largest published group is within "
        "five percentage points of that group's true share. "
        f"The Bureau's aim is that 95% of areas of {RELIABLE_SIZE} or more pass."
    )
    charts, ticks = [], {0.0: "0", 250: "250", 500: "500", 750: "750", 1000: "1,000+"}
    for name in _plotted(found):
        shares = found.banded(name, found.groups, "fifties", "reliable_share")
        starts = [int(label.split()[0].replace(",", "")) for label in shares]
        if len(shares) > 2:
            series = [Series("", starts, [100 * share for share in shares.values()])]
            labels = "true total, in steps of 50", "% of areas that pass"
            charts.append(Lines(name, series, *labels, ticks, {"95%": 95}, y_range=(-4, 104)))
    caption = f"Areas of {RELIABLE_SIZE} or more that pass, with each query's entries as the groups."
    grid = _by_query(found, caption, "reliable_share", percent, first=1)
    return Chapter("Reliability", text, [Plots(f"Groups of the query {found.groups}.", charts), grid])


def _impossible(found: Findings) -> Chapter:
    level, grids = found.pipeline.levels[-1], []
    captions = {
        "impossible": "Areas that break a constraint of the pipeline.",
        "implausible": "Patterns whose frequency changes most, such as areas of children alone.",
    }
    for breakdown, caption in captions.items():
        true, ours = (found.banded(level, "", breakdown, f"{side}_areas") for side in ("true", "published"))
        checks = list(true)
        if breakdown == "implausible":
            checks = [check for check in checks if true[check] or ours[check]] or checks
            checks = sorted(checks, key=lambda check: -abs(ours[check] - true[check]))[:_MOST_CHECKS]
        rows = [[check, number(true[check]), number(ours[check])] for check in checks]
        grids.append(TextTable(caption, [level, "in the truth", "as published"], rows))
    return Chapter(
        "Impossible areas", f"Counts among the {found.geographies[level]:,} smallest areas.", grids
    )


def _zeros(found: Findings) -> Chapter:
    text = "A false zero hides a group that is there. A false non-zero shows one that is not."
    captions = {
        "false_zero_share": "False zeros: the share of truly non-zero entries that are published as zero.",
        "false_nonzero_share": "False non-zeros: the share of published non-zeros that are truly zero.",
    }
    return Chapter(
        "False zeros", text, [_by_query(found, each, key, percent) for key, each in captions.items()]
    )


def _by_query(
    found: Findings, caption: str, metric: str, show: Callable[[float], str], first: int = 0
) -> TextTable:
    rows = [
        [query, *(show(found.value(name, query, metric)) for name in found.geographies)]
        for query in list(found.queries.axes)[first:]
    ]
    return TextTable(caption, ["query", *found.geographies], rows)


def _plotted(found: Findings) -> list[str]:
    fewest = min(_FEWEST_AREAS, max(found.geographies.values()))
    return [name for name, areas in found.geographies.items() if areas >= fewest]


def _bias(found: Findings, breakdown: str, label: str) -> Plots:
    bands = {name: found.banded(name, found.queries.total, breakdown, _SIGNED) for name in _plotted(found)}
    charts = [
        Bars(name, values, "published less true", label)
        for name, values in bands.items()
        if len(values) > 1 and any(values.values())
    ]
    return Plots("The total's mean error, with its sign.", charts)


def _band_table(found: Findings, breakdown: str) -> TextTable:
    queries = list(dict.fromkeys([found.queries.total, found.queries.detailed]))
    bands, rows = found.totals(breakdown, _SIGNED), []
    for name, band, areas, signed in bands[["geography", "group", "areas", "value"]].to_numpy():
        errors = (found.banded(name, query, breakdown, ERROR)[band] for query in queries)
        rows.append([name, band, number(areas), number(signed, signed=True), *map(number, errors)])
    headings = ["geography", breakdown, "areas", "bias", *(f"{query}: mean error" for query in queries)]
    return TextTable(f"The figures by {breakdown}", headings, rows, labels=2, folded=True)
