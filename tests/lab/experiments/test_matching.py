"""The ε at which topdown is as accurate as another method."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from reports import Report

import topdown
from topdown.lab.experiments import experiment as command
from topdown.lab.experiments import results
from topdown.lab.experiments.trials import OVERALL_ERROR, TrialOutcome
from topdown.lab.reports import plots
from topdown.release.manifest import public_pipeline

SEEDS = [1, 2]
METHODS = {"keys": {"method": "cell-key"}, "tens": {"method": "rounding", "base": 10}}
TABLES = {
    "ages": {"by": ["age"], "geographies": ["ward", "block"]},
    "women": {"by": ["age"], "where": {"sex": ["f"]}, "geographies": ["town"]},
}


def town(privacy):
    """Two wards of 20 blocks, with no choice made for the engine."""
    random = np.random.default_rng(0)
    ids = [f"{ward}{block:02}" for ward in "ab" for block in range(20)]
    areas = pd.DataFrame({"id": ids, "town": random.choice(["x", "y"], len(ids))})
    values = {"id": ids, "age": [1, 2, 3], "sex": ["f", "m"]}
    records = pd.DataFrame({name: random.choice(own, 400) for name, own in values.items()})
    levels = {"ward": {"prefix": 1}, "block": {"prefix": 3}}
    settings = {
        "input": {"area": "id", "public": True},
        "geography": {"area": "id", "levels": levels, "overlays": ["town"]},
        "attributes": {"age": values["age"], "sex": values["sex"]},
        "tables": TABLES,
        "privacy": privacy,
    }
    return settings, {"input": records, "geography": areas}


def conduct(out, privacy, methods=METHODS):
    settings, frames = town(privacy)
    file = {"pipeline": settings, "methods": methods, "reconstruction": {"areas": 10}, "replicates": 2}
    return topdown.experiment(file, out, workers=1, **frames)


@pytest.fixture(autouse=True)
def charts(monkeypatch):
    drawn = {}
    monkeypatch.setattr(plots, "draw", lambda chart, *_: drawn.setdefault(chart.title, chart) and "<svg/>")
    return drawn


@pytest.fixture
def trials(monkeypatch):
    """The recipes of all the trials that are run."""
    recipes, attempt = [], command.attempt
    monkeypatch.setattr(command, "attempt", lambda *given: recipes.append(given[1]) or attempt(*given))
    return recipes


def error_of_releases(folder, chosen, epsilon):
    """The mean error of a declared table in real releases with the `chosen` split and layout, by pandas."""
    public = public_pipeline(chosen)
    settings, frames = town({"epsilon": str(epsilon), "delta": "1e-10", "split": public["privacy"]["split"]})
    settings["queries"], settings["geography"]["cuts"] = public["queries"], public["geography"]["cuts"]
    records = frames["input"].merge(frames["geography"]).assign(ward=lambda rows: rows["id"].str[0])
    records, errors = records.rename(columns={"id": "block"}), []
    for seed in SEEDS:
        out = folder / f"{epsilon}-{seed}"
        topdown.run(settings, out, seed=seed, workers=1, **frames)
        for name, where in ("ward", {}), ("block", {}), ("town", {"sex": ["f"]}):
            true = (records[records["sex"] == "f"] if where else records).groupby([name, "age"]).size()
            table = topdown.tabulate(out, geography=name, by=["age"], where=where)
            published = table.set_index([table.columns[0], table["age"].astype(int)])["count"]
            gaps = published.rename_axis([name, "age"]).sub(true, fill_value=0).abs()
            errors += list(gaps.groupby(level=0).sum())
    return np.mean(errors)


@pytest.mark.slow
def test_a_release_at_the_matching_epsilon_is_as_accurate_and_one_at_a_rung_less_is_not(
    tmp_path, trials, charts
):
    result = conduct(tmp_path / "tried", {"rho": 1})
    keys, tens = result.matches.itertuples()
    assert keys.epsilon > tens.epsilon and list(result.variants["variant"]) == ["base", *METHODS]
    below = max(float(each) for each in results.LADDER if float(each) < keys.epsilon)
    chosen = trials[0].pipeline
    assert chosen.geography.cuts
    assert error_of_releases(tmp_path, chosen, keys.epsilon) == pytest.approx(keys.topdown_error)
    assert keys.topdown_error <= keys.error < error_of_releases(tmp_path, chosen, below)

    light = [each for each in trials if not each.reconstruction]
    assert len(light) <= 8 * len(METHODS) * len(SEEDS)
    assert len(trials) - len(light) == (1 + 2 * len(METHODS)) * len(SEEDS)
    trials.clear()
    assert conduct(tmp_path / "tried", {"rho": 1}).matches.equals(result.matches) and not trials

    lines = {each.label: each for each in charts["Risk against error"].series}
    for row in keys, tens:
        assert lines[row.method].x == pytest.approx([row.error])
        assert lines[row.method].y == pytest.approx([100 * (row.risk - row.guess)])
    assert f"“keys” is matched at ε = {keys.epsilon:g}" in Report(tmp_path / "tried" / "report.html").text


@pytest.mark.slow
@pytest.mark.parametrize("privacy", [{"epsilon": 1, "delta": None}, {"epsilon": 1, "neighbours": "local"}])
def test_a_pure_epsilon_stays_pure(tmp_path, trials, privacy):
    (match,) = conduct(tmp_path, privacy, {"tens": METHODS["tens"]}).matches.itertuples()
    assert match.topdown_error <= match.error and not match.failure
    assert {each.pipeline.privacy.delta for each in trials} == {None}


@pytest.mark.parametrize("luck", [0.8, 1, 1.2])
def test_a_lucky_or_unlucky_first_seed_does_not_move_the_match(monkeypatch, luck):
    def run(epsilon, seeds):
        return SimpleNamespace(epsilon=epsilon, error=(luck if len(seeds) == 1 else 1) / epsilon)

    monkeypatch.setattr(results, "at_epsilon", lambda arm, epsilon, attacked: epsilon)
    ours = SimpleNamespace(arm=None, areas={OVERALL_ERROR: 10**6})
    match = results.find_match(ours, SimpleNamespace(error=0.101), range(10), run)
    assert match.ours.epsilon == 10


def test_a_method_that_no_budget_matches_is_said_to_be_so(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "LADDER", results.LADDER[:1] + results.LADDER[80:81])
    result = conduct(tmp_path, {"rho": 1}, {"keys": METHODS["keys"]})
    assert result.matches["epsilon"].isna().all() and "no ε up to 1 is" in " ".join(str(result).split())


def test_a_search_that_fails_loses_no_other_result(tmp_path, monkeypatch):
    attempt, failed = command.attempt, TrialOutcome(failure="no memory")
    monkeypatch.setattr(
        command, "attempt", lambda *given: attempt(*given) if given[1].reconstruction else failed
    )
    result = conduct(tmp_path, {"rho": 1})
    assert result.matches["failure"].str.endswith("failed: no memory").all() and len(result.results)
