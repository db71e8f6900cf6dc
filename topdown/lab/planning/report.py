"""What `plan` reports, and how that reads in a terminal."""

import math
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from fractions import Fraction
from typing import Any

from topdown.common.terminal import printable, table
from topdown.lab.planning.accuracy import LevelQuery, Overlay
from topdown.lab.planning.losses import Loss, Losses
from topdown.lab.planning.waste import percent
from topdown.privacy.accounting import figure

_WIDTH = 100
_RELATIONS = {
    "local": "one person is replaced in the same area",
    "replace": "one person is replaced",
    "add-remove": "one person is added or removed",
    "add-remove-without-invariants": "the same, if there were no invariants",
}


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


@dataclass(frozen=True)
class Needs:
    """Estimates of what the run will take. `disk_bytes` includes its scratch files."""

    noisy_values: int
    workers: int
    seconds: float
    memory_bytes: int
    disk_bytes: int
    release_bytes: int


@dataclass(frozen=True)
class Plan:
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

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return asdict(self)

    def __str__(self) -> str:
        sections = (_summary, _levels, _shares, _noise, _errors, _overlays, _losses, _curve, _warnings)
        return "\n\n".join(filter(None, (section(self) for section in sections)))


def _summary(plan: Plan) -> str:
    privacy, costs = plan.privacy, plan.costs
    rho, epsilon, delta = (figure(Fraction(privacy["exact"][key])) for key in ("rho", "epsilon", "delta"))
    invariants = [f"{level} {query}" for level, queries in privacy["invariants"].items() for query in queries]
    people, mechanism = (
        privacy["records_per_person"],
        next(each.mechanism for each in plan.queries if each.share),
    )
    lines = {
        "Budget": f"rho {rho}, epsilon {epsilon} at delta {delta}"
        if privacy["delta"]
        else f"pure epsilon {epsilon}",
        "Neighbours": privacy["neighbours"] + f", with up to {people} records a person" * (people > 1),
        "Invariants": f"{', '.join(invariants)} (exact, outside the guarantee)" if invariants else "none",
        "Noise": f"{mechanism}; {costs.noisy_values:,} values, for {plan.cells:,} cells an area",
        "Time": f"about {_duration(costs.seconds)} with {costs.workers} worker{'s' * (costs.workers > 1)}",
        "Memory": f"about {_size(costs.memory_bytes)}",
        "Disk": f"about {_size(costs.disk_bytes)}, of which the release keeps {_size(costs.release_bytes)}",
    }
    return "\n".join(f"{title:<12}{printable(text)}" for title, text in lines.items())


def _levels(plan: Plan) -> str:
    medians = {each.level: each.share for each in plan.medians}
    title = [f"median {each.attribute}" for each in plan.medians[:1]]
    rows = [
        [
            each.level,
            f"{each.areas:,}" + f" in {each.measured_areas:,} pieces" * (each.measured_areas > each.areas),
            _share(each.share),
            *[_share(medians.get(each.level, 0))] * len(title),
            *_loss(plan.losses.levels[each.level]),
        ]
        for each in plan.levels
    ]
    return _table("Budget by level", ["level", "areas", "tables", *title, "rho", "epsilon"], rows)


def _shares(plan: Plan) -> str:
    return _by_query(plan, "Share of the budget", lambda each: _share(each.share))


def _noise(plan: Plan) -> str:
    title = "Standard deviation of the noise" + ", for one respondent" * bool(plan.respondents)
    return _by_query(
        plan, title, lambda each: _number(max(each.variance or 0, 1e-300) ** 0.5) if each.share else "-"
    )


def _errors(plan: Plan) -> str:
    title = "Standard error of the unbiased estimate (root mean square over areas and entries)"
    title += f", for {plan.respondents:,} respondents" if plan.respondents else ""
    return _by_query(plan, title, lambda each: _number(each.std_error), plan.overlays)


def _by_query(
    plan: Plan, title: str, show: Callable[[LevelQuery], str], overlays: Sequence[Overlay] = ()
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


def _overlays(plan: Plan) -> str:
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


def _losses(plan: Plan) -> str:
    losses, declared = plan.losses, plan.privacy["neighbours"]
    changes = {
        _RELATIONS[name] + " (declared)" * (name == declared): loss
        for name, loss in losses.neighbours.items()
    }
    changes |= {f"one person's {name} changes": loss for name, loss in losses.attributes.items()}
    changes |= {f"one person moves within one {name}": loss for name, loss in losses.within.items()}
    changes |= {f"{size:,} people change at once": loss for size, loss in losses.groups.items()}
    rows = [[change, *_loss(loss)] for change, loss in changes.items()]
    shown = _table("Privacy loss, apart from the exact disclosures", ["if", "rho", "epsilon"], rows)
    return shown + "\nThere is no bound on a change that an exact count shows." * (None in changes.values())


def _curve(plan: Plan) -> str:
    curve = plan.losses.curve
    rows = [["epsilon", *(figure(point["epsilon"]) for point in curve)]]
    return _table("The same guarantee at other deltas", ["delta", *(f"{p['delta']:g}" for p in curve)], rows)


def _warnings(plan: Plan) -> str:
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
    return f"{seconds / length:,.0f} {unit}"


def _size(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{math.ceil(size / 2**20)} MiB"
