"""What `plan` returns, and how it reads in a terminal."""

import math
import sys
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from types import SimpleNamespace
from typing import Any

import pandas as pd

from topdown.common.terminal import Displayed, printable, table
from topdown.geography.overlays import Cut
from topdown.lab.planning.accuracy import DeclaredTable, LevelQuery, Overlay, percent
from topdown.lab.planning.losses import Loss, Losses
from topdown.lab.planning.needs import Needs
from topdown.lab.reports.words import counted
from topdown.pipeline.statistics import KINDS
from topdown.privacy.accounting import figure
from topdown.release import guarantee
from topdown.release.products import ByProduct
from topdown.release.summary import privacy_lines, titled
from topdown.statistics import StatisticKind

Grid = Mapping[str, Mapping[str, float | None]]
"""Figures by query or table, and then by level or overlay."""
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
_BRIEF = "Budget", "With ties", "Invariants", "Time"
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
        frames = {key: pd.json_normalize(content[key]) for key in ("levels", "queries", "overlays", *KINDS)}
        declared = {each.table: each.std_errors for each in self.tables}
        for name, axis, rows in ("std_errors", "query", _query_errors(self)), ("tables", "table", declared):
            frames[name] = pd.DataFrame(list(rows.values()), pd.Index(rows, name=axis), _places(self), float)
        return frames

    def text(self, details: bool = False) -> str:
        """What the command prints, with or without `--details`."""
        hint = "--details adds the noise, and the privacy loss at other deltas and for groups."
        rest = [*_noise(self), *_losses(self)] if details else [hint]
        return "\n\n".join(filter(None, [*_outlook(self), _statistics(self), *_spending(self), *rest]))

    def __str__(self) -> str:
        return self.text()

    def _brief(self) -> tuple[str, pd.DataFrame]:
        lines = [f"Needs attention (1 of {len(self.warnings)}): {first}." for first in self.warnings[:1]]
        lines += [f"{key}: {text}" for key, text in _facts(self).items() if key in _BRIEF]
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


def _places(plan: Plan) -> list[str]:
    return [*(each.level for each in plan.levels), *(each.overlay for each in plan.overlays)]


def _query_errors(plan: Plan) -> Grid:
    errors: dict[str, dict[str, float | None]] = defaultdict(dict)
    for each in plan.queries:
        errors[each.query][each.level] = each.std_error
    for overlay in plan.overlays:
        for query, error in overlay.std_errors.items():
            errors[query][overlay.overlay] = error
    return errors


def _measured(plan: Plan, figure_of: Callable[[LevelQuery], float]) -> Grid:
    figures: dict[str, dict[str, float]] = {each.query: {} for each in plan.queries}
    for each in plan.queries:
        if each.share:
            figures[each.query][each.level] = figure_of(each)
    return figures


def _outlook(plan: Plan) -> Iterator[str]:
    """The warnings, and the errors of the declared tables. With none, the queries say what is wanted."""
    warnings = [f"{each}." for each in plan.warnings]
    yield _bullets("Needs attention", warnings) if warnings else "Nothing needs attention."
    errors = {_title(each): each.std_errors for each in plan.tables} or _query_errors(plan)
    title = "Expected error of one count"
    if plan.respondents:
        title += f", for {plan.respondents:,} respondents"
    notes = [
        "These are standard errors of the unbiased estimate. A large count is within twice this of the truth "
        "about 19 times in 20. Counts near zero are usually nearer, but tend to be too high."
    ]
    if any(None in row.values() for row in errors.values()):
        notes.append("Where it is unknown, what this release measures gives no estimate of some count.")
    if plan.method == "dealt":
        notes.append(
            "Dealing adds an error of its own, which no budget removes. It shows where these are under 1."
        )
    yield _grid(plan, title, errors, _number, "table" if plan.tables else "query", notes)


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


def _title(declared: DeclaredTable) -> str:
    title = declared.title or ""
    shown = title if len(title) <= _TITLE_WIDTH else f"{title[:_TITLE_WIDTH]}..."
    return f"{declared.table}: {shown}" if shown else declared.table


def _facts(plan: Plan) -> dict[str, str]:
    privacy, costs = plan.privacy, plan.costs
    facts = {"Budget": guarantee.budget_text(privacy)}
    if combined := privacy.get("combined"):
        facts["With ties"] = f"{'' if combined['complete'] else 'at least '}{guarantee.budget_text(combined)}"
    change = _CHANGES[privacy["neighbours"]].format(privacy["protect"])
    facts["Guarantee"] = f"covers a change in which {change}"
    if privacy["records_per_person"] > 1:
        facts["Guarantee"] += f", with up to {privacy['records_per_person']} records"
    if "max_persons" in privacy:
        facts["Guarantee"] += f"; at most {privacy['max_persons']} persons of a household count"
        facts["Guarantee"] += " by its attributes" if privacy.get("counts_everybody") else ""
    invariants = guarantee.invariants(privacy)
    workers = counted(costs.workers, "worker")
    likely, least, most = map(_duration, [costs.seconds, *costs.seconds_range])
    memory = f"up to {_size(costs.memory_bytes)}"
    if costs.memory_bytes > costs.likely_memory_bytes:
        memory = f"about {_size(costs.likely_memory_bytes)}; {memory} for any input. --records narrows that"
    return facts | {
        "Invariants": f"{', '.join(invariants)} (exact, outside the guarantee)" if invariants else "none",
        "Time": f"about {likely} with {workers}; from {least} to {most}, depending on the input",
        "Memory": memory,
        "Disk": f"about {_size(costs.disk_bytes)}, of which the release keeps {_size(costs.release_bytes)}",
    }


def _spending(plan: Plan) -> Iterator[str]:
    yield _labelled(_facts(plan))
    cuts = [
        f"{each.level} is cut along {' and '.join(each.along)}, and its pieces are measured "
        + (f"too, as the further level {each.name}." if each.further else "in its place.")
        for each in plan.cuts
    ]
    if plan.overlays:
        yield _bullets("Layout", cuts or ["No level is cut."])
    others = {kind.draw: own for kind, own in plan.statistics.items()}
    rows = []
    for each in plan.levels:
        pieces = f" in {each.measured_areas:,} pieces" if each.measured_areas > each.areas else ""
        shares = [_share(sum(q.share for q in own if q.level == each.level)) for own in others.values()]
        loss = _loss(plan.losses.levels[each.level])
        rows.append([each.level, f"{each.areas:,}{pieces}", _share(each.share), *shares, *loss])
    yield _table("Budget by level", ["level", "areas", "tables", *others, "rho", "epsilon"], rows)
    measured = _measured(plan, lambda each: each.share)
    yield _grid(plan, "What is measured, and its share of the budget", measured, percent)


def _noise(plan: Plan) -> Iterator[str]:
    mechanism = next(str(each.mechanism) for each in plan.queries if each.share)
    noise = mechanism.replace("_", " ").replace("gaussian", "Gaussian")
    noise += f"; {plan.costs.noisy_values:,} values, for {plan.cells:,} cells an area"
    method = f"{plan.method}: {_METHODS[plan.method]}, because {plan.method_reason}"
    yield _labelled({"Method": method, "Noise": noise})
    if len(set(plan.sensitivities.values())) > 1:
        unit = plan.privacy["protect"]
        title = f"Sensitivity (how far one {unit} can move a query; the noise grows with it)"
        rows = [[name, _number(sensitivity)] for name, sensitivity in plan.sensitivities.items()]
        yield _table(title, ["query", "L2" if plan.privacy["delta"] else "L1"], rows)
    # A variance of 0 is one that is too small for a float.
    deviations = _measured(plan, lambda each: math.sqrt(each.variance or sys.float_info.min))
    title = "Standard deviation of the noise" + (", for one respondent" if plan.respondents else "")
    yield _grid(plan, title, deviations, _number)
    if plan.tables:  # Otherwise these have been shown as the expected errors.
        title = "Standard error of the unbiased estimate (root mean square over areas and entries)"
        yield _grid(plan, title, _query_errors(plan), _number)
    rows = []
    for each in plan.overlays:
        name = f"{each.overlay} (aligned)" if each.aligned else each.overlay
        distances = [f"{steps:,.1f}".removesuffix(".0") for steps in each.distance.values()]
        rows.append([name, f"{each.areas:,}", *(distances or ["-", "-", "-"])])
    title = "Distance from the hierarchy (the fewest measured areas to add or subtract to form an area)"
    yield _table(title, ["overlay", "areas", "mean", "median", "max"], rows)


def _losses(plan: Plan) -> Iterator[str]:
    losses, unit, tied = plan.losses, plan.privacy["protect"], "combined" in plan.privacy
    units = "people" if unit == "person" else "households"
    changes = {
        _CHANGES[name].format(unit) + (" (declared)" if name == plan.privacy["neighbours"] else ""): loss
        for name, loss in losses.neighbours.items()
    }
    changes |= {f"one person's {name} changes": loss for name, loss in losses.attributes.items()}
    changes |= {f"one {unit} moves within one {name}": loss for name, loss in losses.within.items()}
    changes |= {f"{size:,} {units} change at once": loss for size, loss in losses.groups.items()}
    title = "Privacy loss, apart from the exact disclosures" + (" and the ties" if tied else "")
    notes = ["There is no bound on a change that an exact count shows."] if None in changes.values() else []
    rows = [[change, *_loss(loss)] for change, loss in changes.items()]
    yield _table(title, ["if", "rho", "epsilon"], rows, notes)
    title = "The same guarantee at other deltas" + (", apart from the ties" if tied else "")
    epsilons = [figure(point["epsilon"]) for point in losses.curve]
    deltas = [f"{point['delta']:g}" for point in losses.curve]
    yield _table(title, ["delta", *deltas], [["epsilon", *epsilons]])


def _table(title: str, headings: list[str], rows: list[list[str]], notes: Iterable[str] = ()) -> str:
    """Nothing, if there are no rows."""
    return "\n".join([title, table(rows, headings, right_from=1), *map(_wrapped, notes)]) if rows else ""


def _grid(
    plan: Plan, title: str, grid: Grid, show: Callable[..., str], of: str = "query", notes: Iterable[str] = ()
) -> str:
    """Rows and places that have no figure are left out."""
    places = [place for place in _places(plan) if any(place in row for row in grid.values())]
    filled = {name: row for name, row in grid.items() if row}
    rows = [[name, *(show(row[at]) if at in row else "-" for at in places)] for name, row in filled.items()]
    return _table(title, [of, *places], rows, notes)


def _bullets(title: str, lines: Iterable[str]) -> str:
    return "\n".join([title, *(_wrapped(f"- {line}", indent=2) for line in lines)])


def _labelled(facts: Mapping[str, str]) -> str:
    return "\n".join(_wrapped(titled([fact]), _LABEL_WIDTH) for fact in facts.items())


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
