"""What `optimize` reports."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from topdown.common.terminal import Displayed, table
from topdown.geography.tree import Geography
from topdown.lab.planning.accuracy import percent
from topdown.lab.tuning.evaluators import Evaluator
from topdown.lab.tuning.goals import Goals, published_tables
from topdown.lab.tuning.search import Candidate
from topdown.pipeline.design import Design
from topdown.pipeline.tables import Target
from topdown.privacy.accounting import figure, round_up

_QUERIES_WIDTH = 70
_WORSE = 1.5
"""A table with no target is named if its error grows by this factor, which one run's chance seldom does."""


@dataclass(frozen=True, eq=False, repr=False)
class Optimum(Displayed):
    """A tuned pipeline, and what it achieves."""

    pipeline: dict[str, Any]
    """Its content, with absolute paths. `run` takes it as it is."""
    file: Path | None
    budgets: pd.DataFrame
    """The rows `before` and `after`, with the columns `rho`, `epsilon` and `delta`."""
    split: pd.DataFrame
    """`level`, `query`, and its share of the tables' budget `before` and `after`."""
    errors: pd.DataFrame
    """`geography`, `query`, `target`, the errors `before` and `after`, the latter's `std_error`, its `ratio`
    to the target, and the target in `words`. Under `within`, an error is the tolerance reached."""
    seeds: tuple[int, ...]
    """Those of the simulated runs behind `after`. There are none if the errors are in closed form."""
    others: pd.DataFrame
    """`table`, `geography`, and the mean L1 errors `before` and `after`, of what has no target."""
    notes: tuple[str, ...]
    """What the errors are, and what they leave out."""

    @property
    def worst_ratio(self) -> float:
        """The largest ratio of an error to its target."""
        return float(self.errors["ratio"].max())

    @property
    def met(self) -> bool:
        return self.worst_ratio <= 1

    def __str__(self) -> str:
        parts = [self._budget_lines(), self._split_table(), self._error_table(), self._worse_table()]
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
            errors = self.errors[["query", "geography", "before", "after"]].to_numpy()
            return table(_error_rows(errors), list(self.others.columns), right_from=2)
        rows = []
        for row in self.errors.to_dict("records"):
            after = _number(row["after"])
            if self.seeds:
                after += f" ± {_number(row['std_error'], 2)}"
            verdict = "missed" if row["ratio"] > 1 else ""
            rows.append([row["words"], _number(row["before"]), after, f"{row['ratio']:.2f}", verdict])
        return table(rows, ["target", "before", "after", "ratio", ""], right_from=1)

    @property
    def _worse(self) -> pd.DataFrame:
        """Each table with no target whose error grows much, in the geography where it grows most."""
        growth = self.others["after"] / np.maximum(self.others["before"], 1)
        order = growth[growth > _WORSE].sort_values(ascending=False, kind="stable").index
        return self.others.loc[order].drop_duplicates("table")

    def _worse_table(self) -> str:
        rows = _error_rows(self._worse.to_numpy())
        title = "These have no target, and get worse (a table's error per area, where it grows most)"
        return f"{title}\n{table(rows, list(self.others.columns), right_from=2)}" if rows else ""

    def _conclusion(self) -> str:
        worse = ", ".join(self._worse["table"])
        caveat = ""
        if worse:
            caveat = f"\nWhat has no target gets worse: {worse}. Give a target to all that matters."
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


def other_tables(
    before: Design, after: Design, geography: Geography, targets: Sequence[Target], evaluator: Evaluator
) -> pd.DataFrame:
    """The errors of what is published and has no target that covers all of it."""
    whole = [each for each in targets if not (each.where or each.areas or each.min_total)]
    covered = {(each.name, each.geography) for each in whole}
    tables = [
        each for each in published_tables(before, geography) if (each.name, each.geography) not in covered
    ]
    frame = pd.DataFrame([(each.name, each.geography) for each in tables], columns=["table", "geography"])
    goals = Goals.of(before.pipeline, geography, tables)
    if not tables:
        return frame.assign(before=np.zeros(0), after=np.zeros(0))
    old = evaluator(before, goals, 1).errors
    return frame.assign(before=old, after=old if after is before else evaluator(after, goals, 1).errors)


def summarise(
    goals: Goals,
    before: Candidate,
    after: Candidate,
    others: pd.DataFrame,
    content: dict[str, Any],
    file: Path | None,
) -> Optimum:
    pipeline = after.design.pipeline
    sides = {"before": before, "after": after}
    units = ["rho", "epsilon", "delta"]
    budgets = [[round_up(getattr(each.design.budget, unit)) for unit in units] for each in sides.values()]
    split = pd.MultiIndex.from_product([pipeline.levels, list(pipeline.queries)], names=["level", "query"])
    return Optimum(
        content,
        file,
        pd.DataFrame(budgets, list(sides), units),
        split.to_frame(index=False).assign(**{side: _shares(each) for side, each in sides.items()}),
        _errors(goals, before, after),
        after.trial.seeds,
        others,
        tuple(_notes(goals, after)),
    )


def _errors(goals: Goals, before: Candidate, after: Candidate) -> pd.DataFrame:
    targets = [goal.target for goal in goals.each]
    whole = [goal.margin_for_rounding > 0 for goal in goals.each]
    old, new = (np.where(whole, each.trial.errors.round(), each.trial.errors) for each in (before, after))
    stated = after.design.pipeline.targets
    rows = [(target.geography, target.name, float(target.limit)) for target in targets]
    return pd.DataFrame(rows, columns=["geography", "query", "target"]).assign(
        before=old,
        after=new,
        std_error=after.trial.std_errors,
        ratio=after.ratios,
        words=[str(each) if stated else f"{each.name} in {each.geography}" for each in targets],
    )


def _notes(goals: Goals, after: Candidate) -> Iterator[str]:
    design, seeds = after.design, after.trial.seeds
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


def _shares(candidate: Candidate) -> list[float]:
    allocation = candidate.trial.allocation.ravel()
    return list(allocation / allocation.sum())


def _error_rows(rows: Iterable[Sequence[Any]]) -> list[list[str]]:
    return [[name, place, *map(_number, errors)] for name, place, *errors in rows]


def _number(error: float, digits: int = 4) -> str:
    if error == np.inf:
        return "unknown"
    return f"{error:.{digits}g}" if error < 10 ** (digits - 1) else f"{error:,.0f}"
