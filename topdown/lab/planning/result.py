"""What `plan` returns, and how it reads in a terminal."""

import math
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd

from topdown.common.terminal import Displayed, printable, table
from topdown.lab.planning.accuracy import LevelQuery, Overlay, percent
from topdown.lab.planning.losses import Loss, Losses
from topdown.lab.planning.needs import Needs
from topdown.privacy.accounting import figure
from topdown.release import wording

_WIDTH, _MARGIN = 100, 12
_RELATIONS = {
    "local": "one {} is replaced in the same area",
    "replace": "one {} is replaced",
    "add-remove": "one {} is added or removed",
    "add-remove-without-invariants": "the same, if there were no invariants",
}
_METHODS = {"dense": "the whole table is fitted", "dealt": "the core is fitted and records are dealt"}


def text(plan: "Plan") -> str:
    sections = _summary, _levels, _shares, _noise, _errors, _overlays, _others, _losses, _curve, _warnings
    return "\n\n".join(filter(None, (section(plan) for section in sections)))


def heading(plan: "Plan") -> str:
    """A few lines to stand above the standard errors."""
    lines, count = _facts(plan), len(plan.warnings)
    shown = [f"{key}: {lines[key]}" for key in ("Budget", "With ties", "Invariants", "Time") if key in lines]
    if count:
        shown.append(f"Warning{f' (1 of {count})' * (count > 1)}: {plan.warnings[0]}.")
    return "\n".join([*shown, "Standard errors follow. print() shows the whole plan."])


def _facts(plan: "Plan") -> dict[str, str]:
    privacy, costs = plan.privacy, plan.costs
    invariants, records = wording.invariants(privacy), privacy["records_per_person"]
    mechanism = next(each.mechanism for each in plan.queries if each.share)
    lines = {"Budget": wording.budget_text(privacy)}
    if combined := privacy.get("combined"):
        lines["With ties"] = f"{'' if combined['complete'] else 'at least '}{wording.budget_text(combined)}"
    unit = f", of one {privacy['protect']}" + f" with up to {records} records" * (records > 1)
    unit += (
        f"; at most {privacy['max_persons']} persons of a household count" if "max_persons" in privacy else ""
    )
    least, most = costs.seconds_range
    time = f"about {_duration(costs.seconds)} with {costs.workers} worker{'s' * (costs.workers > 1)}"
    return lines | {
        "Neighbours": privacy["neighbours"] + unit,
        "Invariants": f"{', '.join(invariants)} (exact, outside the guarantee)" if invariants else "none",
        "Method": f"{plan.method}: {_METHODS[plan.method]}, because {plan.method_reason}",
        "Noise": f"{mechanism}; {costs.noisy_values:,} values, for {plan.cells:,} cells an area",
        "Time": f"{time}; from {_duration(least)} to {_duration(most)}, depending on the input",
        "Memory": f"about {_size(costs.memory_bytes)}",
        "Disk": f"about {_size(costs.disk_bytes)}, of which the release keeps {_size(costs.release_bytes)}",
    }


def _summary(plan: "Plan") -> str:
    lines = (f"{title:<{_MARGIN}}{printable(text)}" for title, text in _facts(plan).items())
    return "\n".join(textwrap.fill(line, _WIDTH, subsequent_indent=" " * _MARGIN) for line in lines)


def _levels(plan: "Plan") -> str:
    others = {name: own for name, own in (("medians", plan.medians), ("sums", plan.sums)) if own}
    rows = [
        [
            each.level,
            f"{each.areas:,}" + f" in {each.measured_areas:,} pieces" * (each.measured_areas > each.areas),
            _share(each.share),
            *(_share(sum(q.share for q in own if q.level == each.level)) for own in others.values()),
            *_loss(plan.losses.levels[each.level]),
        ]
        for each in plan.levels
    ]
    return _table("Budget by level", ["level", "areas", "tables", *others, "rho", "epsilon"], rows)


def _others(plan: "Plan") -> str:
    def by(axes: list[str]) -> str:
        return f" by {', '.join(axes)}" if axes else ""

    rows = [[f"median {q.attribute}{by(q.by)}", q.level, _share(q.share), "-"] for q in plan.medians]
    rows += [[f"sum {q.sum}{by(q.by)}", q.level, _share(q.share), _number(q.noise)] for q in plan.sums]
    title = "Medians and sums"
    note = "\nA mean's noise is about its sum's, divided by the number of records in it." * bool(plan.sums)
    return (
        _table(title, ["of", "level", "share", "standard deviation of the noise"], rows) + note
        if rows
        else ""
    )


def _shares(plan: "Plan") -> str:
    return _by_query(plan, "Share of the budget", lambda each: _share(each.share))


def _noise(plan: "Plan") -> str:
    title = "Standard deviation of the noise" + ", for one respondent" * bool(plan.respondents)
    noise = _by_query(
        plan, title, lambda each: _number(max(each.variance or 0, 1e-300) ** 0.5) if each.share else "-"
    )
    if len(set(plan.sensitivities.values())) < 2:
        return noise
    rows = [[name, _number(sensitivity)] for name, sensitivity in plan.sensitivities.items()]
    title = f"Sensitivity (how far one {plan.privacy['protect']} can move a query; the noise grows with it)"
    return f"{_table(title, ['query', 'L2' if plan.privacy['delta'] else 'L1'], rows)}\n\n{noise}"


def _errors(plan: "Plan") -> str:
    title = "Standard error of the unbiased estimate (root mean square over areas and entries)"
    title += f", for {plan.respondents:,} respondents" if plan.respondents else ""
    errors = _by_query(plan, title, lambda each: _number(each.std_error), plan.overlays)
    return (
        errors
        + "\nDealing adds an error of its own, which no budget removes. It shows where these are under 1."
        * (plan.method == "dealt")
    )


def _by_query(
    plan: "Plan", title: str, show: Callable[[LevelQuery], str], overlays: Sequence[Overlay] = ()
) -> str:
    """A row for each query, and a column for each level and overlay. Empty ones are left out."""
    cells = {(each.query, each.level): show(each) for each in plan.queries}
    for each in overlays:
        cells |= {(query, each.overlay): _number(error) for query, error in each.std_errors.items()}
    filled = [key for key, text in cells.items() if text != "-"]
    queries = [query for query in dict(cells.keys()) if query in dict(filled)]
    names = list(dict.fromkeys(name for _, name in filled))
    rows = [[query, *(cells.get((query, name), "-") for name in names)] for query in queries]
    return _table(title, ["query", *names], rows)


def _overlays(plan: "Plan") -> str:
    keys = ["mean", "median", "max"]
    rows = [
        [
            each.overlay + " (aligned)" * each.aligned,
            f"{each.areas:,}",
            *(f"{each.distance[key]:,.1f}".removesuffix(".0") if each.areas else "-" for key in keys),
        ]
        for each in plan.overlays
    ]
    title = "Distance from the hierarchy (the fewest measured areas to add or subtract to form an area)"
    return _table(title, ["overlay", "areas", *keys], rows) if rows else ""


def _losses(plan: "Plan") -> str:
    losses, declared = plan.losses, plan.privacy["neighbours"]
    unit = plan.privacy["protect"]
    units = "people" if unit == "person" else "households"
    changes = {
        _RELATIONS[name].format(unit) + " (declared)" * (name == declared): loss
        for name, loss in losses.neighbours.items()
    }
    changes |= {f"one person's {name} changes": loss for name, loss in losses.attributes.items()}
    changes |= {f"one {unit} moves within one {name}": loss for name, loss in losses.within.items()}
    changes |= {f"{size:,} {units} change at once": loss for size, loss in losses.groups.items()}
    rows = [[change, *_loss(loss)] for change, loss in changes.items()]
    title = "Privacy loss, apart from the exact disclosures" + " and the ties" * ("combined" in plan.privacy)
    shown = _table(title, ["if", "rho", "epsilon"], rows)
    return shown + "\nThere is no bound on a change that an exact count shows." * (None in changes.values())


def _curve(plan: "Plan") -> str:
    curve = plan.losses.curve
    rows = [["epsilon", *(figure(point["epsilon"]) for point in curve)]]
    title = "The same guarantee at other deltas" + ", apart from the ties" * ("combined" in plan.privacy)
    return _table(title, ["delta", *(f"{p['delta']:g}" for p in curve)], rows)


def _warnings(plan: "Plan") -> str:
    texts = (f"Warning: {printable(each)}." for each in plan.warnings)
    return "\n".join(textwrap.fill(text, _WIDTH, subsequent_indent="  ") for text in texts)


def _table(title: str, headings: list[str], rows: Iterable[list[str]]) -> str:
    return f"{title}\n{table(rows, headings, right_from=1)}"


def _loss(loss: Loss | None) -> list[str]:
    return [figure(loss.rho), figure(loss.epsilon)] if loss else ["no bound"] * 2


def _share(share: float) -> str:
    return percent(share) if share else "-"


def _number(number: float | None) -> str:
    if not number:
        return "unknown" if number is None else "exact"
    return "<0.01" if number < 0.01 else f"{number:,.{max(0, 2 - math.floor(math.log10(number)))}f}"


def _duration(seconds: float) -> str:
    unit, length = ("s", 1) if seconds < 120 else ("min", 60) if seconds < 7200 else ("h", 3600)
    return f"{max(seconds / length, 1):,.0f} {unit}"


def _size(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{math.ceil(size / 2**20)} MiB"


@dataclass(frozen=True)
class Level:
    """`measured_areas` are more than the official `areas` where `align` cuts them. `share` is the tables'."""

    level: str
    areas: int
    measured_areas: int
    share: float


@dataclass(frozen=True)
class Median:
    level: str
    attribute: str
    share: float
    mechanism: str
    parameter: str
    by: list[str]


@dataclass(frozen=True)
class Sum:
    """`noise` is the standard deviation of what is added to one entry, in the units of the input's column."""

    level: str
    sum: str
    share: float
    mechanism: str
    parameter: str
    by: list[str]
    noise: float


@dataclass(frozen=True, repr=False)
class Plan(Displayed):
    """docs/plan.md describes each field. Printed, it is a few tables."""

    privacy: dict[str, Any]
    cells: int
    levels: list[Level]
    queries: list[LevelQuery]
    overlays: list[Overlay]
    medians: list[Median]
    losses: Losses
    respondents: int | None
    costs: Needs
    warnings: list[str]
    method: str
    """`dense` or `dealt`."""
    method_reason: str
    sums: list[Sum]
    sensitivities: dict[str, float]
    """Of each query: its L1 sensitivity if the budget is pure, and otherwise its L2 sensitivity."""

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return asdict(self)

    @property
    def frames(self) -> dict[str, pd.DataFrame]:
        """`levels`, `queries`, `overlays`, `medians` and `sums` as DataFrames, and the `std_errors`."""
        names = "levels", "queries", "overlays", "medians", "sums"
        frames = {name: pd.json_normalize(list(map(asdict, getattr(self, name)))) for name in names}
        errors: dict[str, dict[str, float | None]] = {}
        for each in self.queries:
            errors.setdefault(each.level, {})[each.query] = each.std_error
        errors |= {each.overlay: each.std_errors for each in self.overlays}
        return frames | {"std_errors": pd.DataFrame(errors, dtype=float).rename_axis("query")}

    def __str__(self) -> str:
        return text(self)

    def _brief(self) -> tuple[str, pd.DataFrame]:
        return heading(self), self.frames["std_errors"].reset_index(allow_duplicates=True)
