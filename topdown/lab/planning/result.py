"""What `plan` returns."""

from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd

from topdown.common.display import Displayed
from topdown.lab.planning import report
from topdown.lab.planning.accuracy import LevelQuery, Overlay
from topdown.lab.planning.losses import Losses
from topdown.lab.planning.needs import Needs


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
        return report.text(self)

    def _brief(self) -> tuple[str, pd.DataFrame]:
        return report.heading(self), self.frames["std_errors"].reset_index(allow_duplicates=True)
