"""The report of an evaluation."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from topdown.common.terminal import listed
from topdown.inputs.grids import Cells
from topdown.lab.evaluation import metrics
from topdown.lab.evaluation.areas import IMPLAUSIBLE, IMPOSSIBLE
from topdown.lab.evaluation.attack import Resolution
from topdown.lab.evaluation.comparison import ProtectedTables, membership
from topdown.lab.evaluation.metrics import ALL, BIAS, ERROR, RELIABLE_SIZE, Queries, Scores, key_of
from topdown.lab.evaluation.risk import attack_sentence
from topdown.lab.evaluation.sums import CAP, LEFT_OUT, LEFT_OUT_SHARE, SUM
from topdown.lab.evaluation.targets import REACHED, TargetResult, target_results
from topdown.lab.reports import words
from topdown.lab.reports.builder import Report, TextTable
from topdown.lab.reports.plots import Bars, Lines, Map, Series
from topdown.lab.reports.words import counted, number, percent, spaced
from topdown.pipeline.households import is_marked
from topdown.pipeline.model import Pipeline
from topdown.release.guarantee import disclosures, guarantee, statement_of
from topdown.release.reader import Release

_FEWEST_AREAS = 10
"""A level with fewer areas than this is not plotted by band."""
_WORST_AREAS, _MOST_GROUPS = 5, 10
"""So many rows are listed, of each geography's areas and of groups or patterns. The files have them all."""
_LAND_POINTS = 10_000
"""So many points show a country's shape, and are quick to draw."""


@dataclass(frozen=True, eq=False)
class Findings:
    """`name` is that of the release, or of the file that another system protected.

    `groups` is the query that defines diversity, `areas` is areas.csv, and `checks` has each check's label.
    """

    name: str
    release: Release | None
    pipeline: Pipeline
    queries: Queries
    groups: str
    scores: Scores
    areas: pd.DataFrame
    checks: Mapping[str, str]

    @property
    def level(self) -> str:
        """That of the smallest areas."""
        return self.pipeline.levels[-1]

    @cached_property
    def geographies(self) -> dict[str, int]:
        """The number of areas in each level and overlay that has any."""
        counts = self.areas.groupby("geography", sort=False).size()
        return dict(zip(counts.index, counts.tolist(), strict=True))

    @property
    def plotted(self) -> list[str]:
        fewest = min(_FEWEST_AREAS, max(self.geographies.values()))
        return [name for name, areas in self.geographies.items() if areas >= fewest]

    @cached_property
    def targets(self) -> list[tuple[str, TargetResult]]:
        return target_results(self.pipeline, self.scores)

    def title(self, query: str) -> str:
        return words.table_title(self.pipeline, self.queries.axes[query])


def opening(found: Findings, warnings: Sequence[str]) -> Report:
    """The report without its chapters, which is all that a terminal shows."""
    attributes = Resolution.published(found.pipeline, found.queries).attributes
    summary = {
        "What was protected": _subject(found),
        "How accurate it is": _accuracy(found),
        "Targets": _verdict(found),
        "What is promised": _promise(found.release),
        "What an attack found": attack_sentence(found.scores, found.level, attributes),
    }
    return Report("evaluate", f"How accurate is “{found.name}”?", True, summary, _overview(found), warnings)


def add_chapters(report: Report, found: Findings, records: ProtectedTables) -> None:
    report.chapter("Targets", "What the pipeline asks for, and what was reached.")
    rows = [[name, words.verdict(each.met), str(each)] for name, each in found.targets]
    report.add(TextTable(REACHED, ["target", "result", "reached"], rows, labels=2, verdicts=True))
    report.chapter("Errors", f"{words.TABLE_ERROR} metrics.csv has every measure.")
    report.add(report.overview)
    report.add(_by_table(found, "Mean error per area, by table.", ERROR, number))
    _areas(report, found, records)
    for chapter in _cap, _sums, _size, _diversity, _reliability, _impossible, _zeros:
        chapter(report, found)
    if found.release:
        terms = statement_of(found.release)
        report.chapter("Privacy statement", "The release's own terms, in full.")
        report.table("", [{"": sentence} for sentence in (*guarantee(terms), *disclosures(terms))])


def _subject(found: Findings) -> str:
    records = counted(int(found.areas.loc[found.areas["geography"] == found.level, "true"].sum()), "record")
    areas = counted(found.geographies[found.level], f"{spaced(found.level)} area")
    attributes = listed([spaced(name) for name in found.pipeline.attributes])
    by = f", by {attributes}" if attributes else ""
    made = "topdown added noise and made the release" if found.release else "Another system made"
    return (
        f"The input has {records} in {areas}{by}. {made} “{found.name}” from it. {_left_out(found)}".strip()
    )


def _left_out(found: Findings) -> str:
    if not (found.pipeline.joined and found.pipeline.joined.max_persons):
        return ""
    persons = counted(int(found.scores.value(found.level, LEFT_OUT, breakdown=CAP)), "more person")
    share = percent(found.scores.value(found.level, LEFT_OUT_SHARE, breakdown=CAP))
    if found.pipeline.joined.everybody:
        sentence = f"Tables by a household's attributes leave out {persons} ({share}), who are past the cap."
        return sentence if is_marked(found.pipeline) else ""
    return (
        f"At most {found.pipeline.joined.max_persons} persons of a household are counted, which leaves out "
        f"{persons} ({share}). No error here includes them."
    )


def accuracy_sentences(scores: Scores, pipeline: Pipeline, total: str) -> str:
    """The mean error of the query `total` in each geography. A level of one area is the whole population."""
    exact, off = [], []
    for name in pipeline.geographies:
        key = key_of(name, ERROR, total)
        whole = name in pipeline.levels and scores.areas.get(key) == 1
        if scores.at(key) == 0:
            exact.append("overall" if whole else f"in every {spaced(name)}")
        elif key in scores.areas:
            off.append(f"{number(scores.at(key), figures=2)} {'overall' if whole else f'per {spaced(name)}'}")
    sentences = []
    for start, places in ("The total is exact", exact), ("On average, the total is off by", off):
        if places:
            sentences.append(f"{start} {listed(list(dict.fromkeys(places)))}.")
    return " ".join(sentences)


def _accuracy(found: Findings) -> str:
    text = accuracy_sentences(found.scores, found.pipeline, found.queries.total)
    if not found.areas["error"].any():
        return text
    worst = _worst_areas(found.areas, 1).sort_values("error", key=abs).iloc[-1]
    alone = worst["geography"] == worst["label"]  # A lone top area is named for its level.
    area = "the overall total" if alone else f"{spaced(worst['geography'])} {worst['label']}"
    return f"{text} Furthest off is {area}, published as {worst['published']:,} for a true {worst['true']:,}."


def _verdict(found: Findings) -> str:
    if not found.targets:
        return "The pipeline sets no targets."
    met = sum(each.met is True for _, each in found.targets)
    sentences = [f"Targets met: {met} of {len(found.targets)}."]
    for heading, outcome in ("Missed", False), ("Covering no area", None):
        if names := [name for name, each in found.targets if each.met is outcome]:
            sentences.append(f"{heading}: {'; '.join(names)}.")
    return " ".join(sentences)


def _promise(release: Release | None) -> str:
    if release is None:
        return (
            "topdown knows of no ε for this file, and so of no limit on what an attacker can learn from it."
        )
    terms = statement_of(release)
    if "void" in terms:
        return str(terms["void"])
    if release.private:
        return words.odds(terms)
    seeded = "This release was seeded, so it protects nobody. Without the seed, this would hold."
    return f"{seeded} {words.odds(terms)}"


def _overview(found: Findings) -> TextTable:
    value, total = found.scores.value, found.queries.total
    rows = [
        {
            "geography": spaced(name),
            "areas": number(areas),
            "total: mean": number(value(name, ERROR, total)),
            "bias": number(value(name, BIAS, total), signed=True),
            "mean %": percent(value(name, "mean_absolute_percentage_error", total) / 100),
            "99% within": number(value(name, "p99_error", total)),
            "worst": number(value(name, "max_error", total)),
            "tables: mean": number(value(name, metrics.QUERY_ERROR)),
            "worst figure": number(value(name, metrics.WORST_ENTRY)),
        }
        for name, areas in found.geographies.items()
    ]
    return TextTable.of("Errors per area: of its total, and of the tables that are measured there.", rows)


def _areas(report: Report, found: Findings, records: ProtectedTables) -> None:
    report.chapter("Which areas are off", "A plus means too many.")
    caption = "An area's colour is its published total less the true one."
    maps = _grid_maps if found.pipeline.geography.grids else _maps
    report.charts(caption, maps(found.pipeline, records))
    rows = [
        {
            "geography": spaced(area["geography"]),
            "area": area["label"],
            "error": number(area["error"], signed=True),
            "of its total": percent(abs(area["error"]) / (area["true"] or math.nan)),
            "true": number(area["true"]),
            "published": number(area["published"]),
        }
        for area in _worst_areas(found.areas, _WORST_AREAS).to_dict("records")
    ]
    report.table("The areas whose totals are furthest off. areas.csv has them all.", rows, labels=2)


def _worst_areas(areas: pd.DataFrame, most: int) -> pd.DataFrame:
    """The rows with the largest errors in each level and overlay, and a `label` for each."""
    sizes = areas["error"].abs()[lambda each: each > 0].groupby(areas["geography"], sort=False)
    worst = areas.loc[[row for _, own in sizes for row in own.nlargest(most).index]]
    names = worst["name"].fillna("") if "name" in worst else [""] * len(worst)
    labels = [f"{name} ({area})" if name else area for name, area in zip(names, worst["area"], strict=True)]
    return worst.assign(label=labels)


def _maps(pipeline: Pipeline, records: ProtectedTables) -> Iterator[Map]:
    """One for each level and overlay. An area stands at the mean of its smallest areas."""
    if not pipeline.geography.coordinates:
        return
    points = np.array([records.geography.table[name] for name in pipeline.geography.coordinates], float).T
    known = np.isfinite(points).all(axis=1)
    land = points[known][:: 1 + len(points) // _LAND_POINTS]
    for name in pipeline.geographies:
        members = membership(records.geography, name)[:, np.flatnonzero(known)]
        counts = np.diff(members.indptr)
        placed = counts > 0
        x, y = (members @ points[known])[placed].T / counts[placed]
        note = "" if placed.all() else f" ({np.count_nonzero(~placed):,} without coordinates are left off)"
        yield Map(spaced(name) + note, x, y, records.table(name, ()).signed[placed], land)


def _grid_maps(pipeline: Pipeline, records: ProtectedTables) -> Iterator[Map]:
    """Each level and overlay is drawn with the cells of the finest grid, so the pieces need no map."""
    source = pipeline.geography
    side = source.grids[source.finest_grid]
    cells = Cells.of(records.geography, source.finest_grid, side)
    for name in [*list(source.levels)[:-1], *source.overlays]:
        ids, areas = records.geography.areas_of(name)
        if len(ids) > 1:
            x, y = cells.x[areas >= 0].astype(float), cells.y[areas >= 0].astype(float)
            errors = records.table(name, ()).signed[areas[areas >= 0]]
            yield Map(spaced(name), x, y, errors, np.c_[x, y], side)


def _cap(report: Report, found: Findings) -> None:
    report.chapter("Left out by the cap", _left_out(found))
    counts = found.scores.groups(found.level, LEFT_OUT, breakdown=CAP)
    shares = found.scores.groups(found.level, LEFT_OUT_SHARE, breakdown=CAP)
    groups = sorted((group for group in shares if group != ALL), key=lambda group: -shares[group])
    rows = [
        {"group": spaced(group), "left out": number(counts[group]), "share": percent(shares[group])}
        for group in groups[:_MOST_GROUPS]
    ]
    report.table("The groups that lose most. metrics.csv has them all.", rows)


def _sums(report: Report, found: Findings) -> None:
    report.chapter(
        "Sums and means",
        "Amounts are clipped to their declared ends before any noise. Errors are measured from the clipped "
        "amounts. What clipping itself does comes on top of them, and no budget makes it smaller.",
    )
    value = found.scores.value
    rows = [
        {
            "sum": spaced(name),
            "geography": spaced(level),
            "mean error of a sum": number(value(level, "sum_error", name, SUM)),
            "mean error of a mean": number(value(level, "mean_error", name, SUM)),
            "worst error of a mean": number(value(level, "max_mean_error", name, SUM)),
            "relative error of a mean": percent(value(level, "mean_error_share", name, SUM)),
            "clipping moves a mean by": number(value(level, "clipping_bias", name, SUM)),
            "clipping moves all sums by": percent(value(level, "clipping_bias_share", name, SUM)),
        }
        for name in found.pipeline.sums
        for level in found.geographies
        if found.scores.groups(level, "sum_error", name, SUM)
    ]
    report.table("Per figure, in the amounts' own unit.", rows, labels=2)


def _size(report: Report, found: Findings) -> None:
    report.chapter("By size", f"{words.SIZE_BIAS} Bars to the right are areas that gained.")
    _bands(report, found, "size", "true total")


def _diversity(report: Report, found: Findings) -> None:
    if not found.queries.axes[found.groups]:
        return
    report.chapter(
        "By diversity",
        f"An area's diversity is one minus the sum of its squared shares in “{found.title(found.groups)}”. "
        "Inhabited areas are put in fifths by their true diversity.",
    )
    _bands(report, found, "diversity", "true diversity")
    value, sides = found.scores.value, ("true", "published")
    rows = [
        [spaced(name), *(number(value(name, f"{side}_diversity", found.groups)) for side in sides)]
        for name in found.geographies
    ]
    report.add(TextTable("Mean diversity, weighted by population.", ["geography", *sides], rows))


def _bands(report: Report, found: Findings, breakdown: str, label: str) -> None:
    """The bias in each band of areas as charts, and its errors as a table."""
    scores, total, detailed = found.scores, found.queries.total, found.queries.detailed
    bias = {name: scores.groups(name, BIAS, total, breakdown) for name in found.geographies}
    banded = [name for name in found.plotted if len(bias[name]) > 1]
    charts = [Bars(spaced(name), bias[name], "published less true", label) for name in banded]
    report.charts("The total's mean error, with its sign.", charts)
    heading = f"mean error of “{found.title(detailed)}”"
    rows = [
        {
            "geography": spaced(name),
            label: band,
            "areas": number(scores.areas[name, total, breakdown, band, BIAS]),
            "bias": number(signed, signed=True),
            "mean error of the total": number(scores.value(name, ERROR, total, breakdown, band)),
            heading: number(scores.value(name, ERROR, detailed, breakdown, band)),
        }
        for name, bands in bias.items()
        for band, signed in bands.items()
    ]
    report.table(f"The figures by {breakdown}", rows, labels=2, folded=True)


def _reliability(report: Report, found: Findings) -> None:
    report.chapter(
        "Reliability",
        "The US Census Bureau's test: an area passes if the share of its largest published group is within "
        "five percentage points of that group's true share. "
        f"The Bureau's aim is that 95% of areas of {RELIABLE_SIZE} or more pass.",
    )
    ticks = {0.0: "0", 250: "250", 500: "500", 750: "750", 1000: "1,000+"}
    labels = "true total, in steps of 50", "% of areas that pass"
    charts = []
    for name in found.plotted:
        shares = found.scores.groups(name, "reliable_share", found.groups, "fifties")
        if len(shares) > 2:
            starts = [int(band.split()[0].replace(",", "")) for band in shares]
            series = Series("", starts, [100 * share for share in shares.values()])
            charts.append(Lines(spaced(name), [series], *labels, ticks, {"95%": 95}, percent=True))
    report.charts(f"The groups are those of “{found.title(found.groups)}”.", charts)
    caption = f"Areas of {RELIABLE_SIZE} or more that pass, with each table's entries as the groups."
    report.add(_by_table(found, caption, "reliable_share", percent))


def _impossible(report: Report, found: Findings) -> None:
    report.chapter("Impossible areas", f"Counts among the {found.geographies[found.level]:,} smallest areas.")
    captions = {
        IMPOSSIBLE: "Areas that break a constraint of the pipeline.",
        IMPLAUSIBLE: "Patterns whose frequency changes most, such as areas of children alone.",
    }
    for breakdown, caption in captions.items():
        true = found.scores.groups(found.level, "true_areas", breakdown=breakdown)
        published = found.scores.groups(found.level, "published_areas", breakdown=breakdown)
        checks = list(true)
        if breakdown == IMPLAUSIBLE:
            checks = [check for check in checks if true[check] or published[check]] or checks
            checks = sorted(checks, key=lambda check: -abs(published[check] - true[check]))[:_MOST_GROUPS]
        rows = [[found.checks[check], number(true[check]), number(published[check])] for check in checks]
        report.add(TextTable(caption, ["what the area is like", "in the truth", "as published"], rows))


def _zeros(report: Report, found: Findings) -> None:
    report.chapter(
        "False zeros", "A false zero hides a group that is there. A false non-zero shows one that is not."
    )
    caption = "False zeros: the share of truly non-zero entries that are published as zero."
    report.add(_by_table(found, caption, "false_zero_share", percent))
    caption = "False non-zeros: the share of published non-zeros that are truly zero."
    report.add(_by_table(found, caption, "false_nonzero_share", percent))


def _by_table(found: Findings, caption: str, metric: str, show: Callable[[float], str]) -> TextTable:
    """One metric in each geography, of each query that has it anywhere."""
    rows = []
    for query in found.queries.axes:
        values = [found.scores.value(name, metric, query) for name in found.geographies]
        if not np.isnan(values).all():
            rows.append([found.title(query), *map(show, values)])
    return TextTable(caption, ["table", *map(spaced, found.geographies)], rows)
