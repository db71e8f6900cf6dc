"""What `optimize` reports."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from topdown.common.terminal import table
from topdown.lab.tuning.allocation import allocation_of
from topdown.lab.tuning.search import Candidate
from topdown.pipeline.design import Design
from topdown.privacy.accounting import figure, round_up


@dataclass(frozen=True, eq=False)
class Optimum:
    """A tuned pipeline, and what it achieves."""

    pipeline: dict[str, Any]
    """Its content, with absolute paths. `run` takes it as it is."""
    file: Path | None
    budgets: pd.DataFrame
    """The rows `before` and `after`, with the columns `rho`, `epsilon` and `delta`."""
    split: pd.DataFrame
    """`level`, `query`, and its share of the tables' budget `before` and `after`."""
    errors: pd.DataFrame
    """`geography`, `query`, `target`, the errors `before` and `after`, and the latter's `std_error`."""
    seeds: tuple[int, ...]
    """Those of the simulated runs behind `after`. There are none if the errors are in closed form."""

    @property
    def worst_ratio(self) -> float:
        """The largest ratio of an error to its target."""
        return float((self.errors["after"] / self.errors["target"]).max())

    @property
    def met(self) -> bool:
        return self.worst_ratio <= 1

    def __str__(self) -> str:
        parts = [self._budget_lines(), self._split_table(), self._error_table(), self._conclusion()]
        return "\n\n".join([*parts, *([f"Wrote {self.file}"] if self.file else [])])

    def _budget_lines(self) -> str:
        lines = [
            f"rho {figure(rho)}, epsilon {figure(epsilon)} at delta {figure(delta)}"
            if delta
            else f"pure epsilon {figure(epsilon)}"
            for rho, epsilon, delta in self.budgets.to_numpy()
        ]
        if lines[0] == lines[1]:
            return f"Budget  {lines[0]}"
        unit = "rho" if self.budgets["delta"].any() else "epsilon"
        before, after = self.budgets[unit]
        return f"Budget before  {lines[0]}\nBudget after   {lines[1]}  ({after / before:.1%} of the {unit})"

    def _split_table(self) -> str:
        rows = []
        for level, shares in self.split.groupby("level", sort=False):
            measured = shares[shares["after"] > 0]
            queries = [
                f"{query} {_percent(share)}" for query, share in measured[["query", "after"]].to_numpy()
            ]
            totals = [_percent(shares[side].sum()) for side in ("before", "after")]
            rows.append([level, *totals, ", ".join(queries) or "not measured"])
        return table(rows, ["level", "before", "after", "queries after"])

    def _error_table(self) -> str:
        rows = []
        for geography, query, target, before, after, std_error in self.errors.to_numpy():
            figures = [f"{target:.6g}", _number(before), _number(after), f"{after / target:.2f}"]
            figures[2] += f" ± {_number(std_error, 2)}" * bool(self.seeds)
            rows.append([geography, query, *figures, "missed" * (after > target)])
        headers = ["geography", "query", "target", "before", "after", "ratio", ""]
        return table(rows, headers, right_from=2)

    def _conclusion(self) -> str:
        basis = (
            f"Errors are those of the published tables, in {len(self.seeds)} runs on new seeds."
            if self.seeds
            else "Errors are those of the unbiased estimate, from public facts. No input was read.\n"
            "Sparse tables are published with smaller errors. To tune for those, use stand-in data\n"
            "with `input.public: true`."
        )
        if self.met:
            return f"{basis}\nEvery target is met."
        return (
            f"{basis}\nThe targets cannot all be met at this budget. The nearest that can are the errors\n"
            f"under 'after', at most {self.worst_ratio:.3g} times the targets."
        )


def summarise(before: Candidate, after: Candidate, content: dict[str, Any], file: Path | None) -> Optimum:
    pipeline, sides = after.design.pipeline, {"before": before, "after": after}
    budgets = [
        [round_up(getattr(each.design.budget, name)) for name in ("rho", "epsilon", "delta")]
        for each in (before, after)
    ]
    split = pd.MultiIndex.from_product([pipeline.levels, list(pipeline.queries)], names=["level", "query"])
    targets = [(target.geography, target.query, float(target.error)) for target in pipeline.targets]
    return Optimum(
        content,
        file,
        pd.DataFrame(budgets, list(sides), ["rho", "epsilon", "delta"], float),
        split.to_frame(index=False).assign(**{side: _shares(each.design) for side, each in sides.items()}),
        pd.DataFrame(targets, columns=["geography", "query", "target"]).assign(
            before=before.evaluation.errors,
            after=after.evaluation.errors,
            std_error=after.evaluation.std_errors,
        ),
        after.evaluation.seeds,
    )


def _shares(design: Design) -> list[float]:
    allocation = allocation_of(design).ravel()
    return list(allocation / allocation.sum())


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _number(error: float, digits: int = 4) -> str:
    return f"{error:.{digits}g}" if error < 10 ** (digits - 1) else f"{error:,.0f}"
