"""`topdown audit noise`: attack the real measuring stage, and bound from below the budget that it spends."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from topdown.common.errors import UserError
from topdown.common.schedule import progress
from topdown.engine.resuming import is_there
from topdown.inputs.cells import with_headings
from topdown.inputs.layout import is_open, read_and_choose
from topdown.lab.audits import evidence
from topdown.lab.audits.evidence import Implied, least_epsilon, least_rho, lower_bound
from topdown.lab.audits.probes import Claimed, Probe, probed, values_per_trial
from topdown.lab.reports.builder import Report, Reported, TextTable
from topdown.lab.reports.words import spaced
from topdown.pipeline.model import PipelineSource, load_pipeline
from topdown.privacy.accounting import figure
from topdown.privacy.proposal import Budget

CONFIDENCE = 0.99
"""That all the bounds of one audit hold together."""
FEWEST_TRIALS, MOST_TRIALS = 100, 1_000_000
_DEFAULT_VALUES = 300_000_000
"""By default an audit draws about so many values, which bounds its time."""
_RUN_VALUES = 8_000_000
"""One run draws at most about so many, which bounds its memory."""
_ALL = "(all)"


@dataclass(frozen=True, eq=False, repr=False)
class NoiseAudit(Reported):
    """`bounds` has a row per claim: its `level`, `query` and `unit`, the `claim`, and the highest
    `lower_bound` with its `attack`. The first two rows are the whole release's ε, at `delta`, and its ρ."""

    bounds: pd.DataFrame
    delta: float
    trials: int
    _report: Report

    @property
    def passed(self) -> bool:
        """Whether no claim was disproved. That is evidence for them, and no proof."""
        return not (self.bounds["lower_bound"] > self.bounds["claim"]).any()


class _Claim(NamedTuple):
    level: str
    query: str
    unit: str
    amount: float
    queries: slice


def audit_noise(
    pipeline: PipelineSource, *, overrides: Mapping[str, Any] | None = None, trials: int | None = None
) -> NoiseAudit:
    """Measure two neighbouring inputs at least `trials` times each, as a run would, and tell them apart.

    The inputs are invented: no record is read and no ledger is charged, so the result may
    be published. By default there are 1,000 to 50,000 trials, and fewer for a larger schema.
    """
    if trials is not None and not FEWEST_TRIALS <= trials <= MOST_TRIALS:
        raise UserError(f"trials must be from {FEWEST_TRIALS} to {MOST_TRIALS:,}, not {trials}")
    loaded = with_headings(load_pipeline(pipeline, overrides))
    design = probed(read_and_choose(loaded)[0] if is_open(loaded) and is_there(loaded.geography) else loaded)
    values = values_per_trial(design)
    trials = trials or min(max(_DEFAULT_VALUES // values, 1000), 50_000)
    pairs = math.ceil(trials / 2 / max(_RUN_VALUES // values, 1))
    probe = Probe(design, math.ceil(trials / 2 / pairs))
    scores = _attack(probe, pairs)
    claims = _claims(design.budget, probe.queries)
    risk = (1 - CONFIDENCE) / len(claims) / len(scores)
    delta = float(design.budget.delta)
    implied: dict[str, Implied] = {"epsilon": least_epsilon(delta), "rho": least_rho}
    rows = []
    for claim in claims:
        totals = {name: each[claim.queries].sum(axis=0, dtype=np.float64) for name, each in scores.items()}
        found = {name: lower_bound(a, b, implied[claim.unit], risk) for name, (a, b) in totals.items()}
        best = max(found, key=found.__getitem__)
        rows.append((claim.level, claim.query, claim.unit, claim.amount, found[best], best))
    bounds = pd.DataFrame(rows, columns=["level", "query", "unit", "claim", "lower_bound", "attack"])
    trials = 2 * pairs * probe.trials
    return NoiseAudit(bounds, delta, trials, _report(bounds, delta, trials))


def _report(bounds: pd.DataFrame, delta: float, trials: int) -> Report:
    """The claims of the whole release, which come first, and any other that was disproved."""
    disproved = bounds["lower_bound"] > bounds["claim"]
    whole = bounds.index < 2
    rows = [
        {
            "claim about": "the whole release" if row < 2 else spaced(f"{each['level']}: {each['query']}"),
            "result": "DISPROVED" if each["lower_bound"] > each["claim"] else "not disproved",
            "best attack": each["attack"],
            "claimed": f"{each['unit']} {figure(each['claim'])}",
            "at least": f"{each['lower_bound']:.4g}",
        }
        for row, each in enumerate(bounds[whole | disproved].to_dict("records"))
    ]
    verdict = "a claim was DISPROVED" if disproved.any() else "no claim was disproved"
    caption = f"In {trials:,} trials of each input, {verdict} (delta {delta:g}; confidence {CONFIDENCE:.0%})."
    summary = {
        "Shares": "Each level's queries were tested against their own shares: "
        f"{disproved[~whole].sum()} of {len(bounds) - 2} disproved."
    }
    return Report("audit", "Noise", False, summary, TextTable.of(caption, rows, labels=3))


def _attack(probe: Probe, pairs: int) -> dict[str, NDArray[Any]]:
    """Each attack's scores, `(queries, 2, trials)`, over so many pairs of runs."""
    found = []
    with progress("Measuring neighbouring inputs", pairs) as advance:
        for _ in range(pairs):
            runs = zip(probe.queries, probe.measure(), probe.measure(), strict=True)
            found.append([evidence.scores(each, *answers) for each, *answers in runs])
            advance()
    return {
        name: np.concatenate([[each[name] for each in pair] for pair in found], axis=2)
        for name in found[0][0]
    }


def _claims(budget: Budget, queries: list[Claimed]) -> list[_Claim]:
    """They come from the shares, and not from the noise, so a wrong sensitivity would show.

    Pure queries of ε each are together ρ-zCDP with ρ = Σ ε²/2, which is easier to disprove than their sum.
    """
    unit = "epsilon" if budget.pure else "rho"
    own = [
        _Claim(each.level, each.name, unit, float(each.query.share * budget.whole), slice(k, k + 1))
        for k, each in enumerate(queries)
        if each.query.share
    ]
    rho = sum(claim.amount**2 / 2 for claim in own) if budget.pure else float(budget.rho)
    together = {"epsilon": float(budget.epsilon), "rho": rho}
    return [*(_Claim(_ALL, _ALL, name, amount, slice(None)) for name, amount in together.items()), *own]
