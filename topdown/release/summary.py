"""What `run` and `verify` report."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from topdown.common.terminal import Displayed, printable
from topdown.pipeline.products import PLAIN
from topdown.pipeline.statistics import KINDS
from topdown.privacy.statement import Statement
from topdown.release.guarantee import (
    budget_text,
    household_neighbours,
    invariants,
    statement_of,
    whole_statement,
)
from topdown.release.reader import Release

SEEDED = (
    "NOT PRIVATE: this release was made with a seed, or from one that was. Whoever guesses the seed can "
    "subtract the noise, so it is as confidential as its input."
)
LEDGER = {
    True: "charged when the noise was drawn",
    False: "none was charged, so nothing adds this budget to that of other releases",
    None: "this release does not record whether one was charged",
}


@dataclass(frozen=True, repr=False)
class Summary(Displayed):
    """A release that passed `checks`. If it is `private`, what it drew is `rho`-zCDP and
    (`epsilon`, `delta`)-DP."""

    folder: Path
    private: bool
    rho: float
    epsilon: float
    delta: float
    neighbours: str
    invariants: tuple[str, ...]
    levels: tuple[str, ...]
    checks: tuple[str, ...]
    statistics: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each kind of statistic, such as `sums`, the levels that measured it. Each is also an attribute."""
    statement: Statement = field(default_factory=dict, repr=False)
    """The manifest's privacy statement. Its `combined` is the loss of a tied release with its sources."""
    products: Mapping[str, "Summary"] = field(default_factory=dict, repr=False)
    """The summary of each product, if there are several. The other fields are then of the whole."""

    def __getattr__(self, key: str) -> tuple[str, ...]:
        if key not in KINDS:
            raise AttributeError(f"a summary has no {key!r}")
        return self.statistics.get(key, ())

    def __str__(self) -> str:
        return titled(self._lines())

    def _brief(self) -> tuple[str, pd.DataFrame]:
        return str(self), pd.DataFrame()

    def _lines(self) -> list[tuple[str, str]]:
        lines = [
            ("Release", f"{self.folder}" + ("" if self.private else "  (NOT PRIVATE: seeded)")),
            *privacy_lines(self.statement),
            ("Ledger", LEDGER[self.statement["ledger_charged"]]),
        ]
        for each in self.products.values() or [self]:
            for name, levels in {"counts": each.levels, **each.statistics}.items():
                title = "Tables" if name == "counts" else name.capitalize()
                files = ", ".join(f"{level}.parquet" for level in levels)
                lines.append((title, f"{each.folder / name}: {files}"))
        return [*lines, ("Checks", f"passed: {', '.join(self.checks)}")]


def titled(lines: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"{title:<12}{printable(text)}" for title, text in lines)


def summarise(release: Release, checks: tuple[str, ...]) -> Summary:
    levels, terms = tuple(release.pipeline.geography.levels), _terms(statement_of(release))
    statistics = {
        kind.draw: tuple(dict.fromkeys(each["level"] for each in release.manifest[kind.draw]))
        for kind in release.pipeline.kinds
    }
    return Summary(
        release.folder, release.private, levels=levels, checks=checks, statistics=statistics, **terms
    )


def summarise_all(folder: Path, releases: Mapping[str, Release], parts: Mapping[str, Summary]) -> Summary:
    """The summary of a folder, from those of its products."""
    *_, last = parts.values()
    if PLAIN in parts:
        return last
    terms = _terms(whole_statement(list(releases.values())))
    private = all(each.private for each in parts.values())
    return replace(last, folder=folder, private=private, statistics={}, products=parts, **terms)


def _terms(statement: Statement) -> dict[str, Any]:
    """The fields of a summary that follow from its statement."""
    figures = {key: statement[key] for key in ("rho", "epsilon", "delta", "neighbours")}
    return figures | {"invariants": tuple(invariants(statement)), "statement": statement}


def privacy_lines(statement: Statement) -> Iterator[tuple[str, str]]:
    """The statement in short. It leaves out nothing that weakens the guarantee."""
    yield "Budget", f"{budget_text(statement)}; {_relation(statement)}"
    for each in statement.get("products", []):
        yield "Of which", f"{each['name']}: {budget_text(each)}; {_relation(each)}"
    for each in statement["ancestors"]:
        terms = _relation(each) if "costs" in each else "its invariants and its own sources are NOT RECORDED"
        yield "Rests on", f"{each['name']}: {budget_text(each)}; {terms}"
    if combined := statement.get("combined"):
        yield "Combined", f"{'' if combined['complete'] else 'at least '}{budget_text(combined)}"
    if neighbours := household_neighbours(statement):
        yield "Neighbours", f"a person's change {neighbours}"
    if "void" in statement:
        yield "WARNING", statement["void"]
    if any(each.get("neighbours") == "local" for each in (statement, *statement["ancestors"])):
        yield "Disclosed", "each respondent's area, and so every area's total"
    if exact := invariants(statement):
        yield "Invariants", f"{', '.join(exact)} (exact, outside the guarantee)"


def _relation(terms: Statement) -> str:
    parts = [f"neighbours: {terms['neighbours']}"]
    if terms["protect"] != "person":
        parts.append(f"hides a whole {terms['protect']}")
    if "household_rows" in terms:
        parts.append("its rows are taken for households, so it costs a person more")
    if terms["records_per_person"] > 1:
        parts.append(f"up to {terms['records_per_person']} records per {terms['protect']}")
    return "; ".join(parts)
