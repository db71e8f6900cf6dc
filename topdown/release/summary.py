"""What `run` and `verify` report."""

from dataclasses import dataclass
from pathlib import Path

from topdown.privacy.accounting import figure
from topdown.release.reader import Release

SEEDED = (
    "NOT PRIVATE: this release was made with a seed, or from one that was. Whoever guesses the seed can "
    "subtract the noise, so it is as confidential as its input."
)


@dataclass(frozen=True)
class Summary:
    """A release that passed `checks`. It is `rho`-zCDP and (`epsilon`, `delta`)-DP if it is `private`."""

    folder: Path
    private: bool
    rho: float
    epsilon: float
    delta: float
    neighbours: str
    invariants: tuple[str, ...]
    levels: tuple[str, ...]
    checks: tuple[str, ...]
    medians: tuple[str, ...] = ()
    """The levels that have medians."""

    def __str__(self) -> str:
        rho, epsilon, delta = map(figure, (self.rho, self.epsilon, self.delta))
        budget = f"rho {rho}, epsilon {epsilon} at delta {delta}" if self.delta else f"pure epsilon {epsilon}"
        lines = [
            f"Release     {self.folder}" + ("" if self.private else "  (NOT PRIVATE: seeded)"),
            f"Budget      {budget}; neighbours: {self.neighbours}",
            "Disclosed   each respondent's area, and so every area's total" * (self.neighbours == "local"),
            f"Invariants  {', '.join(self.invariants)} (exact, outside the guarantee)"
            if self.invariants
            else "",
            f"Tables      {self.folder / 'counts'}: {_files(self.levels)}",
            f"Medians     {self.folder / 'medians'}: {_files(self.medians)}" if self.medians else "",
            f"Checks      passed: {', '.join(self.checks)}",
        ]
        return "\n".join(filter(None, lines))


def summarise(release: Release, checks: tuple[str, ...]) -> Summary:
    privacy = release.manifest["privacy"]
    return Summary(
        release.folder,
        release.private,
        privacy["rho"],
        privacy["epsilon"],
        privacy["delta"],
        privacy["neighbours"],
        tuple(f"{level} {query}" for level, queries in privacy["invariants"].items() for query in queries),
        tuple(release.pipeline.levels),
        checks,
        tuple(each["level"] for each in release.manifest.get("medians", [])),
    )


def _files(levels: tuple[str, ...]) -> str:
    return ", ".join(f"{level}.parquet" for level in levels)
