"""Evaluations, experiments and the reconstruction audit on a schema too wide to list."""

import numpy as np
import pandas as pd
import pytest

from topdown.lab.audits.reconstruction import audit_reconstruction
from topdown.lab.evaluation.attack import Resolution
from topdown.lab.evaluation.evaluate import evaluate
from topdown.lab.experiments.experiment import experiment
from topdown.lab.reports import plots
from topdown.pipeline.model import load_pipeline

NAMES = list("abcdefgh")
QUERIES = {"ab": ["half", "b"], "bc": ["b", "c"], "de": ["d", "e"], "fgh": ["f", "g", "h"]}
SETTINGS = {
    "input": {"area": "id"},
    "geography": {"area": "id", "levels": {"ward": {"prefix": 1}, "block": {"prefix": 2}}},
    "attributes": {name: {"from": 0, "to": 29} for name in NAMES},
    "recodes": {"half": {"of": "a", "breaks": [0, 15]}},
    "queries": QUERIES,
    "privacy": {
        "rho": 1,
        "split": {"ward": 1, "block": {"weight": 1, "queries": {"ab": 1, "bc": 1, "de": 1}}},
    },
    "constraints": [{"where": {"b": [29]}, "max": 0}],
}


def people(seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.integers(0, 4, (60, len(NAMES))) * 7, columns=NAMES)
    return table.assign(id=rng.choice(["x1", "x2", "y1"], 60))


FRAMES = {"input": people(0), "geography": pd.DataFrame({"id": ["x1", "x2", "y1"]})}


def test_the_mean_error_is_over_the_queries_that_a_level_measures():
    metrics = evaluate(SETTINGS, protected=people(1), **FRAMES).metrics
    sides = [table.assign(half=table["a"] // 15, ward=table["id"].str[0]) for table in (people(0), people(1))]
    for level, column, areas, queries in ("block", "id", 3, ["ab", "bc", "de"]), ("ward", "ward", 2, QUERIES):
        tables = ([side.groupby([column, *QUERIES[name]]).size() for side in sides] for name in queries)
        errors = [true.sub(ours, fill_value=0).abs().sum() / areas for true, ours in tables]
        found = metrics[(metrics["metric"] == "mean_query_error") & (metrics["geography"] == level)]
        assert found["value"].item() == pytest.approx(np.mean(errors))
    assert set(metrics["query"]) == {"", "total", *QUERIES}


def test_an_attack_tells_apart_only_what_its_margins_show():
    resolution = Resolution.of(load_pipeline(SETTINGS, **FRAMES))
    assert resolution.margins == (("half", "b"), ("b", "c")) and resolution.kinds.shape == (2, 30, 30)
    assert len(resolution.possible) == 2 * 29 * 30
    assert resolution.shows(("half", "c")) and not resolution.shows(("a",))


def test_exact_tables_have_all_the_risk_though_no_query_has_every_attribute():
    result = evaluate(SETTINGS, protected=people(0), **FRAMES)
    assert result.metrics.query("metric == 'unique_certainty'")["value"].item() == 1
    assert "going by b and c" in " ".join(str(result).split())


@pytest.mark.slow
def test_dealt_releases_are_attacked_and_compared(tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "draw", lambda *_: "<svg/>")
    audit = audit_reconstruction(SETTINGS, **FRAMES, epsilons=[], replicates=1)
    exact, protected = audit.rates["match_rate"]
    assert audit.attributes == ("a", "b", "c") and exact > protected
    methods = {kind: {"method": kind} for kind in ("cell-key", "swapping")}
    result = experiment(
        {"pipeline": SETTINGS, "methods": methods, "replicates": 1}, tmp_path, workers=1, **FRAMES
    )
    assert not result.failures and (result.results["metric"] == "unique_certainty").sum() == 3
