"""What `optimize` reports."""

import textwrap
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from topdown.common.terminal import Displayed, table
from topdown.lab.planning.accuracy import percent
from topdown.lab.tuning.goals import Goals, Trial
from topdown.lab.tuning.solving import allocation_of
from topdown.pipeline.design import Design
from topdown.privacy.accounting import figure, round_up

_UNITS = ["rho", "epsilon", "delta"]
_QUERIES_WIDTH = 70
_WORSE = 1.5
"""A table with no target is named if its error grows by this factor, which one run's chance seldom does."""


class Optimum(Displayed):
    """A tuned pipeline, and what it achieves.

    pipeline  Its content, with absolute paths. `run` takes it as it is.
    budgets   The rows `before` and `after`, with the columns `rho`, `epsilon` and `delta`.
    split     `level`, `query`, and its share of the tables' budget `before` and `after`.
    errors    `geography`, `query`, `target`, the errors `before` and `after`, the latter's `std_error`, its
              `ratio` to the target, and the target in `words`. Under `within`, an error is a tolerance.
    seeds     Those of the simulated runs behind `after`. There are none if the errors are in closed form.
    others    `table`, `geography`, and the mean L1 errors `before` and `after`, of what has no target.
    notes     What the errors are, and what they leave out.
    """

    def __init__(
        self,
        goals: Goals,
        before: Trial,
        after: Trial,
        others: pd.DataFrame,
        content: dict[str, Any],
        file: Path | None,
    ) -> None:
        self.pipeline, self.file, self.others, self.seeds = content, file, others, after.seeds
        self.notes = tuple(_notes(goals, after))
        self.worst_ratio = float(after.ratios.max())
        self.met = self.worst_ratio <= 1
        pipeline, targets = after.design.pipeline, [goal.target for goal in goals.each]
        self.budgets = pd.DataFrame(columns=_UNITS, dtype=float)
        self.split = pd.DataFrame(product(pipeline.levels, pipeline.queries), columns=["level", "query"])
        rows = [(target.geography, target.name, float(target.limit)) for target in targets]
        self.errors = pd.DataFrame(rows, columns=["geography", "query", "target"])
        whole = [goal.whole for goal in goals.each]
        for side, trial in ("before", before), ("after", after):
            self.budgets.loc[side] = [round_up(getattr(trial.design.budget, unit)) for unit in _UNITS]
            allocation = allocation_of(trial.design).ravel()
            self.split[side] = allocation / allocation.sum()
            self.errors[side] = np.where(whole, trial.errors.round(), trial.errors)
        words = [str(each) if pipeline.targets else f"{each.name} in {each.geography}" for each in targets]
        self.errors = self.errors.assign(std_error=after.std_errors, ratio=after.ratios, words=words)
        # Each table with no target whose error grows much, in the geography where it grows most.
        growth = others["after"] / np.maximum(others["before"], 1)
        order = growth[growth > _WORSE].sort_values(ascending=False, kind="stable").index
        self._worse = others.loc[order].drop_duplicates("table")

    def __str__(self) -> str:
        parts = [self._budget_lines(), self._split_table(), self._error_table()]
        if len(self._worse):
            title = "These have no target, and get worse (a table's error per area, where it grows most)"
            parts.append(f"{title}\n{_before_and_after(self._worse)}")
        parts += ["\n".join([*self.notes, self._conclusion()]), f"Wrote {self.file}" if self.file else ""]
        return "\n\n".join(filter(None, parts))

    def _brief(self) -> tuple[str, pd.DataFrame]:
        shown = self.errors[["words", "before", "after", "ratio"]].rename(columns={"words": "target"})
        return f"{self._budget_lines()}\n{self._conclusion()}", shown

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
        part = figure(100 * after / before, digits=3)
        return f"Budget before  {lines[0]}\nBudget after   {lines[1]}  ({part}% of the {unit})"

    def _split_table(self) -> str:
        rows: list[list[str]] = []
        for level, shares in self.split.groupby("level", sort=False):
            measured = shares.loc[shares["after"] > 0, ["query", "after"]].to_numpy()
            queries = ", ".join(f"{query} {percent(share)}" for query, share in measured)
            totals = [percent(shares[side].sum()) for side in ("before", "after")]
            first, *rest = textwrap.wrap(queries or "not measured", _QUERIES_WIDTH, break_on_hyphens=False)
            rows += [[str(level), *totals, first], *(["", "", "", line] for line in rest)]
        return table(rows, ["level", "before", "after", "queries after"])

    def _error_table(self) -> str:
        if not self.pipeline.get("targets"):
            return _before_and_after(self.errors[["query", "geography", "before", "after"]])
        rows = []
        for row in self.errors.to_dict("records"):
            after = _number(row["after"])
            if self.seeds:
                after += f" ± {_number(row['std_error'], 2)}"
            verdict = "missed" if row["ratio"] > 1 else ""
            rows.append([row["words"], _number(row["before"]), after, f"{row['ratio']:.2f}", verdict])
        return table(rows, ["target", "before", "after", "ratio", ""], right_from=1)

    def _conclusion(self) -> str:
        worse = ", ".join(self._worse["table"])
        caveat = worse and f"\nWhat has no target gets worse: {worse}. Give a target to all that matters."
        if not self.pipeline.get("targets"):
            before, after = self.errors["before"], self.errors["after"]
            return (
                f"There are no targets. The tables' errors per area sum to {_number(after.sum())}, where "
                f"they summed to {_number(before.sum())}.\n"
                f"None is more than {(after / before).max():.2f} times what it was."
            )
        if self.met:
            return f"Every target is met.{caveat}"
        return (
            "The targets cannot all be met at this budget. The nearest that can are the errors\n"
            f"under 'after', at most {self.worst_ratio:.3g} times the targets.{caveat}"
        )


def other_tables(tables: Goals, before: Design, after: Design) -> pd.DataFrame:
    """The errors of what is published and has no target."""
    rows = [(each.target.name, each.place) for each in tables.each]
    old = tables.trial(before).errors if rows else np.zeros(0)
    new = tables.trial(after).errors if rows and after is not before else old
    return pd.DataFrame(rows, columns=["table", "geography"]).assign(before=old, after=new)


def _notes(goals: Goals, after: Trial) -> Iterator[str]:
    design, seeds = after.design, after.seeds
    tolerances = [goal for goal in goals.each if goal.target.within is not None]
    if tolerances:
        yield "For a target with `within`, the error is the tolerance that its share of the areas reaches."
    if any((goal.target.share or 1) == 1 for goal in tolerances):
        yield "A target for every area is taken as met if it holds in 9 releases of 10."
    if design.pipeline.kinds:
        yield "Medians and sums keep their shares of the budget. No target covers them."
    if seeds:
        yield f"Errors are those of the published tables, in {len(seeds)} runs on new seeds."
        return
    yield "Errors are those of the unbiased estimate, from public facts. No input was read."
    if any(goal.percent for goal in tolerances):
        yield "Percentages are for areas of exactly min_total. Larger ones do better."
    if design.dealt:
        yield "Dealing adds an error of its own, which these leave out and no budget removes."
    yield "Sparse tables are published with smaller errors. To tune for those, use stand-in data"
    yield "with `input.public: true`."


def _before_and_after(errors: pd.DataFrame) -> str:
    rows = [[name, place, _number(old), _number(new)] for name, place, old, new in errors.to_numpy()]
    return table(rows, ["table", "geography", "before", "after"], right_from=2)


def _number(error: float, digits: int = 4) -> str:
    if error == np.inf:
        return "unknown"
    return f"{error:.{digits}g}" if error < 10 ** (digits - 1) else f"{error:,.0f}"
