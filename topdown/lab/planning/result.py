"""What `plan` returns, and how it reads in a terminal."""

import math
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from types import SimpleNamespace
from typing import Any

import pandas as pd

from topdown.common.terminal import Displayed, printable, table
from topdown.geography.overlays import Cut
from topdown.geography.tree import FURTHER
from topdown.lab.planning.accuracy import DeclaredTable, LevelQuery, Overlay, percent
from topdown.lab.planning.losses import Loss, Losses
from topdown.lab.planning.needs import Needs
from topdown.pipeline.statistics import KINDS
from topdown.privacy.accounting import figure
from topdown.release import wording
from topdown.release.products import ByProduct
from topdown.release.summary import privacy_lines, titled
from topdown.statistics import StatisticKind

_WIDTH = 100
_LABEL_WIDTH = 12
_TITLE_WIDTH = 45
"""A longer title is cut, to leave room for the figures."""
_CHANGES = {
    "local": "one {} is replaced in the same area",
    "replace": "one {} is replaced",
    "add-remove": "one {} is added or removed",
    "add-remove-without-invariants": "the same, if there were no invariants",
}
_METHODS = {"dense": "the whole table is fitted", "dealt": "the core is fitted and records are dealt"}


@dataclass(frozen=True)
class PlannedLevel:
    """`measured_areas` are more than the official `areas` where they are cut. `share` is the tables'."""

    level: str
    areas: int
    measured_areas: int
    share: float


@dataclass(frozen=True, repr=False)
class Plan(Displayed):
    """The manual describes each field. Printed, it opens with the warnings and the expected errors."""

    privacy: dict[str, Any]
    cells: int
    levels: list[PlannedLevel]
    tables: list[DeclaredTable]
    queries: list[LevelQuery]
    overlays: list[Overlay]
    cuts: list[Cut]
    statistics: "dict[StatisticKind[Any], list[SimpleNamespace]]"
    """Each kind's entries are also an attribute and a key of the JSON, such as `sums`."""
    losses: Losses
    respondents: int | None
    costs: Needs
    warnings: list[str]
    method: str
    """`dense` or `dealt`."""
    method_reason: str
    sensitivities: dict[str, float]
    """Of each query: its L1 sensitivity if the budget is pure, and otherwise its L2 sensitivity."""

    def __getattr__(self, key: str) -> list[SimpleNamespace]:
        if key not in KINDS:
            raise AttributeError(f"a plan has no {key!r}")
        return next((own for kind, own in self.statistics.items() if kind.draw == key), [])

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        content = asdict(replace(self, statistics={}))
        del content["statistics"]
        return content | {key: [dict(vars(each)) for each in getattr(self, key)] for key in KINDS}

    @property
    def frames(self) -> dict[str, pd.DataFrame]:
        """The lists as DataFrames, and the standard errors: `std_errors` by query, `tables` by table."""
        content = self.as_dict()
        frames = {
            name: pd.json_normalize(content[name]) for name in ("levels", "queries", "overlays", *KINDS)
        }
        errors: dict[str, dict[str, float | None]] = {}
        for each in self.queries:
            errors.setdefault(each.level, {})[each.query] = each.std_error
        errors |= {each.overlay: each.std_errors for each in self.overlays}
        frames["std_errors"] = pd.DataFrame(errors, dtype=float).rename_axis("query")
        rows, index = [each.std_errors for each in self.tables], [each.table for each in self.tables]
        frames["tables"] = pd.DataFrame(rows, index, list(errors), dtype=float).rename_axis("table")
        return frames

    def text(self, details: bool = False) -> str:
        """What the command prints, with or without `--details`."""
        sections = [_attention, _expected_errors, _statistics, _summary, _cuts, _levels, _shares]
        if details:
            sections += [_method, _sensitivities, _noise, _query_errors, _overlays, _losses, _curve]
        parts = [section(self) for section in sections]
        if not details:
            parts.append("--details adds the noise, and the privacy loss at other deltas and for groups.")
        return "\n\n".join(filter(None, parts))

    def __str__(self) -> str:
        return self.text()

    def _brief(self) -> tuple[str, pd.DataFrame]:
        lines, facts = [], _facts(self)
        if self.warnings:
            lines.append(f"Needs attention (1 of {len(self.warnings)}): {self.warnings[0]}.")
        lines += [
            f"{key}: {facts[key]}" for key in ("Budget", "With ties", "Invariants", "Time") if key in facts
        ]
        lines.append("Standard errors follow. print() shows more.")
        errors = self.frames["tables" if self.tables else "std_errors"]
        return "\n".join(lines), errors.reset_index(allow_duplicates=True)


class Plans(ByProduct[Plan]):
    """The plan of each product, and the one statement of `privacy` for them all."""

    privacy: dict[str, Any]

    def as_dict(self) -> dict[str, Any]:
        return {"privacy": self.privacy, "products": {name: each.as_dict() for name, each in self.items()}}

    def text(self, details: bool = False) -> str:
        parts = [f"== {name} ==\n{each.text(details)}" for name, each in self.items()]
        return "\n\n".join([*parts, f"== All products ==\n{titled(privacy_lines(self.privacy))}"])

    def __str__(self) -> str:
        return self.text()


def _attention(plan: Plan) -> str:
    if not plan.warnings:
        return "Nothing needs attention."
    return "\n".join(["Needs attention", *(_wrapped(f"- {each}.", indent=2) for each in plan.warnings)])


def _expected_errors(plan: Plan) -> str:
    """Of the declared tables. With none, the queries say what is wanted."""
    if plan.tables:
        levels = [each.level for each in plan.levels if FURTHER not in each.level]
        places = [*levels, *(each.overlay for each in plan.overlays)]
        cells = {
            (_title(each), place): _number(each.std_errors[place]) if place in each.std_errors else "-"
            for each in plan.tables
            for place in places
        }
    else:
        cells = _query_error_cells(plan)
    title = "Expected error of one count"
    if plan.respondents:
        title += f", for {plan.respondents:,} respondents"
    notes = [
        "These are standard errors of the unbiased estimate. A large count is within twice this of the truth "
        "about 19 times in 20. Counts near zero are usually nearer, but tend to be too high."
    ]
    if "unknown" in cells.values():
        notes.append("Where it is unknown, what this release measures gives no estimate of some count.")
    if plan.method == "dealt":
        notes.append(
            "Dealing adds an error of its own, which no budget removes. It shows where these are under 1."
        )
    return _grid(title, "table" if plan.tables else "query", cells, notes)


def _title(declared: DeclaredTable) -> str:
    if not declared.title:
        return declared.table
    title = declared.title if len(declared.title) <= _TITLE_WIDTH else f"{declared.title[:_TITLE_WIDTH]}..."
    return f"{declared.table}: {title}"


def _query_error_cells(plan: Plan) -> dict[tuple[str, str], str]:
    cells = _by_level(plan, lambda each: _number(each.std_error))
    for each in plan.overlays:
        cells |= {(query, each.overlay): _number(error) for query, error in each.std_errors.items()}
    return cells


def _by_level(plan: Plan, show: Callable[[LevelQuery], str]) -> dict[tuple[str, str], str]:
    return {(each.query, each.level): show(each) for each in plan.queries}


def _statistics(plan: Plan) -> str:
    rows = []
    for kind, entries in plan.statistics.items():
        for each in entries:
            name = f"{kind.singular} {getattr(each, kind.subject)}"
            by = f" by {', '.join(each.by)}" if each.by else ""
            noise = _number(each.noise) if hasattr(each, "noise") else "-"
            rows.append([name + by, each.level, _share(each.share), noise])
    title = " and ".join(sorted(kind.draw for kind in plan.statistics)).capitalize()
    notes = [kind.advice for kind in plan.statistics if kind.advice]
    return _table(title, ["of", "level", "share", "standard deviation of the noise"], rows, notes)


def _facts(plan: Plan) -> dict[str, str]:
    privacy, costs = plan.privacy, plan.costs
    facts = {"Budget": wording.budget_text(privacy)}
    if combined := privacy.get("combined"):
        facts["With ties"] = f"{'' if combined['complete'] else 'at least '}{wording.budget_text(combined)}"
    change = _CHANGES[privacy["neighbours"]].format(privacy["protect"])
    facts["Guarantee"] = f"covers a change in which {change}"
    if privacy["records_per_person"] > 1:
        facts["Guarantee"] += f", with up to {privacy['records_per_person']} records"
    if "max_persons" in privacy:
        facts["Guarantee"] += f"; at most {privacy['max_persons']} persons of a household count"
        facts["Guarantee"] += " by its attributes" if privacy.get("counts_everybody") else ""
    invariants = wording.invariants(privacy)
    workers = "1 worker" if costs.workers == 1 else f"{costs.workers} workers"
    likely = _duration(costs.seconds)
    least, most = map(_duration, costs.seconds_range)
    return facts | {
        "Invariants": f"{', '.join(invariants)} (exact, outside the guarantee)" if invariants else "none",
        "Time": f"about {likely} with {workers}; from {least} to {most}, depending on the input",
        "Memory": f"up to {_size(costs.memory_bytes)}",
        "Disk": f"about {_size(costs.disk_bytes)}, of which the release keeps {_size(costs.release_bytes)}",
    }


def _summary(plan: Plan) -> str:
    return _labelled(_facts(plan))


def _method(plan: Plan) -> str:
    mechanism = next(each.mechanism for each in plan.queries if each.share)
    noise = str(mechanism).replace("_", " ").replace("gaussian", "Gaussian")
    return _labelled(
        {
            "Method": f"{plan.method}: {_METHODS[plan.method]}, because {plan.method_reason}",
            "Noise": f"{noise}; {plan.costs.noisy_values:,} values, for {plan.cells:,} cells an area",
        }
    )


def _labelled(facts: Mapping[str, str]) -> str:
    lines = (f"{label:<{_LABEL_WIDTH}}{printable(text)}" for label, text in facts.items())
    return "\n".join(_wrapped(line, _LABEL_WIDTH) for line in lines)


def _levels(plan: Plan) -> str:
    others = {kind.draw: own for kind, own in plan.statistics.items()}
    rows = []
    for each in plan.levels:
        areas = f"{each.areas:,}"
        if each.measured_areas > each.areas:
            areas += f" in {each.measured_areas:,} pieces"
        shares = [
            each.share,
            *(sum(q.share for q in own if q.level == each.level) for own in others.values()),
        ]
        rows.append([each.level, areas, *map(_share, shares), *_loss(plan.losses.levels[each.level])])
    return _table("Budget by level", ["level", "areas", "tables", *others, "rho", "epsilon"], rows)


def _cuts(plan: Plan) -> str:
    if not plan.overlays:
        return ""
    lines = [
        f"- {each.level} is cut along {' and '.join(each.along)}, and its pieces are measured "
        + (f"too, as the further level {each.name}." if each.further else "in its place.")
        for each in plan.cuts
    ]
    return "\n".join(["Layout", *(_wrapped(printable(line), 2) for line in lines or ["- No level is cut."])])


def _shares(plan: Plan) -> str:
    cells = _by_level(plan, lambda each: _share(each.share))
    return _grid("What is measured, and its share of the budget", "query", cells)


def _sensitivities(plan: Plan) -> str:
    if len(set(plan.sensitivities.values())) < 2:
        return ""
    rows = [[name, _number(sensitivity)] for name, sensitivity in plan.sensitivities.items()]
    title = f"Sensitivity (how far one {plan.privacy['protect']} can move a query; the noise grows with it)"
    return _table(title, ["query", "L2" if plan.privacy["delta"] else "L1"], rows)


def _noise(plan: Plan) -> str:
    def deviation(each: LevelQuery) -> str:
        if not each.share:
            return "-"
        return _number(math.sqrt(each.variance)) if each.variance else "<0.01"  # Too small for a float.

    title = "Standard deviation of the noise"
    if plan.respondents:
        title += ", for one respondent"
    return _grid(title, "query", _by_level(plan, deviation))


def _query_errors(plan: Plan) -> str:
    """With no declared tables, these have been shown as the expected errors."""
    title = "Standard error of the unbiased estimate (root mean square over areas and entries)"
    return _grid(title, "query", _query_error_cells(plan)) if plan.tables else ""


def _overlays(plan: Plan) -> str:
    keys, rows = ["mean", "median", "max"], []
    for each in plan.overlays:
        distances = [f"{each.distance[key]:,.1f}".removesuffix(".0") if each.areas else "-" for key in keys]
        rows.append(
            [f"{each.overlay} (aligned)" if each.aligned else each.overlay, f"{each.areas:,}", *distances]
        )
    title = "Distance from the hierarchy (the fewest measured areas to add or subtract to form an area)"
    return _table(title, ["overlay", "areas", *keys], rows)


def _losses(plan: Plan) -> str:
    losses, unit = plan.losses, plan.privacy["protect"]
    units = "people" if unit == "person" else "households"
    changes = {}
    for name, loss in losses.neighbours.items():
        change = _CHANGES[name].format(unit)
        changes[f"{change} (declared)" if name == plan.privacy["neighbours"] else change] = loss
    changes |= {f"one person's {name} changes": loss for name, loss in losses.attributes.items()}
    changes |= {f"one {unit} moves within one {name}": loss for name, loss in losses.within.items()}
    changes |= {f"{size:,} {units} change at once": loss for size, loss in losses.groups.items()}
    title = "Privacy loss, apart from the exact disclosures"
    if "combined" in plan.privacy:
        title += " and the ties"
    notes = ["There is no bound on a change that an exact count shows."] if None in changes.values() else []
    rows = [[change, *_loss(loss)] for change, loss in changes.items()]
    return _table(title, ["if", "rho", "epsilon"], rows, notes)


def _curve(plan: Plan) -> str:
    title = "The same guarantee at other deltas"
    if "combined" in plan.privacy:
        title += ", apart from the ties"
    deltas = [f"{point['delta']:g}" for point in plan.losses.curve]
    epsilons = [figure(point["epsilon"]) for point in plan.losses.curve]
    return _table(title, ["delta", *deltas], [["epsilon", *epsilons]])


def _table(title: str, headings: list[str], rows: list[list[str]], notes: Iterable[str] = ()) -> str:
    """Nothing, if there are no rows."""
    return "\n".join([title, table(rows, headings, right_from=1), *map(_wrapped, notes)]) if rows else ""


def _grid(title: str, corner: str, cells: Mapping[tuple[str, str], str], notes: Iterable[str] = ()) -> str:
    """From the text for each row and column. Those that hold nothing but dashes are left out."""
    filled = [key for key, text in cells.items() if text != "-"]
    filled_rows, filled_columns = {row for row, _ in filled}, {column for _, column in filled}
    names = dict.fromkeys(row for row, _ in cells if row in filled_rows)
    columns = dict.fromkeys(column for _, column in cells if column in filled_columns)
    rows = [[name, *(cells.get((name, column), "-") for column in columns)] for name in names]
    return _table(title, [corner, *columns], rows, notes)


def _wrapped(text: str, indent: int = 0) -> str:
    return textwrap.fill(printable(text), _WIDTH, subsequent_indent=" " * indent)


def _loss(loss: Loss | None) -> list[str]:
    return [figure(loss.rho), figure(loss.epsilon)] if loss else ["no bound"] * 2


def _share(share: float) -> str:
    return percent(share) if share else "-"


def _number(number: float | None) -> str:
    if not number:
        return "unknown" if number is None else "exact"
    if number < 0.01:
        return "<0.01"
    decimals = max(0, 2 - math.floor(math.log10(number)))  # For three significant digits.
    return f"{number:,.{decimals}f}"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.0f} h"


def _size(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{math.ceil(size / 2**20)} MiB"
