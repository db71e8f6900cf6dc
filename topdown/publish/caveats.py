"""What a reader must be told beside the figures, in the same words in every output."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from topdown.common.arrays import Bools
from topdown.common.errors import UserError
from topdown.pipeline.model import PathName
from topdown.pipeline.table_warnings import swamped
from topdown.publish.figures import Figures, GroupTables
from topdown.publish.replicates.folder import Replicates
from topdown.release.reader import Release

USUAL_INTERVAL = 0.9
MODELLED, UNRELIABLE = "modelled", "unreliable"
MODELLED_MEANS = (
    f"A figure marked {MODELLED} was not measured. It is only what the fit assumed, may be wrong by any "
    "amount, and has no margin of error."
)
UNRELIABLE_MEANS = f"A figure is marked {UNRELIABLE} if its margin of error is more than half of it."
_ENOUGH_RUNS = 10


@dataclass(frozen=True)
class Showing:
    """How figures are shown: with margins of error from `replicates`, and with `modelled` ones or without."""

    replicates: Replicates | None = None
    interval: float = USUAL_INTERVAL
    modelled: bool = False

    @staticmethod
    def of(
        release: Release, replicates: PathName | None, interval: float | None, modelled: bool
    ) -> "Showing":
        if interval is not None and not 0 < interval < 1:
            raise UserError(f"--interval: must be between 0 and 1, such as 0.9, not {interval:g}")
        opened = None if replicates is None else Replicates.open(replicates, release)
        return Showing(opened, interval or USUAL_INTERVAL, modelled)

    @property
    def percent(self) -> str:
        return f"{100 * self.interval:g}%"

    def notes(self, reason: str, determined: Bools) -> pa.Array:
        """For each row, what became of its figures and why, unless they are all `determined`."""
        fate = MODELLED.capitalize() if self.modelled else "Left empty"
        return pa.array([f"{fate}: {reason[:1].lower()}{reason[1:]}", ""]).take(determined.astype(np.int8))

    def about_margins(self) -> list[str]:
        """What the margins mean, and where they fall short."""
        if not self.replicates:
            return []
        runs = self.replicates.runs
        return [
            f"About {self.percent} of the figures are within their margin of error of what the confidential "
            f"records would give. The margins come from {runs} repeats of the method, with the published "
            "tables as the truth. They cover the protection's error alone, and not that of collecting the "
            "data.",
            "The margins fall short more often for an area that is far larger or emptier than its "
            "neighbours, for a group that is rare but not absent, and for areas that cut across the "
            "hierarchy." + f" With only {runs} repeats, each margin is itself rough." * (runs < _ENOUGH_RUNS),
        ]


def about_bias(name: str, tables: GroupTables) -> list[str]:
    """A warning if the release's own measurements show more bias than the margins allow for."""
    if not tables.bias or not len(severe := tables.bias.severe):
        return []
    examples = ", ".join(tables.groups.ids.take(severe[:3]).to_pylist())
    return [
        f"The margins are too narrow for {len(severe):,} of the areas of {name}, such as {examples}: the "
        "measurements show that totals of their size are far more biased than the repeats are."
    ]


def about_clipping(name: str, places: Mapping[str, Figures]) -> list[str]:
    """A warning if the table is measured only as sums of many counts that are mostly zero."""
    supports = {place: figures.supports[-1] for place, figures in places.items() if not figures.reason}
    return [f"{warning}." for warning in swamped(name, supports, advise=False)]
