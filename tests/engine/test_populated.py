"""With the invariant `populated`, a cell is published as empty exactly when it is."""

import json

import numpy as np
import pandas as pd
import pytest

import topdown
from topdown.engine.simulation import Simulator
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_truth
from topdown.pipeline.design import Design
from topdown.pipeline.model import load_pipeline
from topdown.release.checks import check_release
from topdown.release.reader import Release


def country(seed, people=25, **sections):
    """Six towns and 30 cells, each cut by up to three towns. Few people live in any piece."""
    rng = np.random.default_rng(seed)
    rows = [
        (f"R{town // 3}", f"T{town}", f"CRS3035RES1000mN0E{1000 * cell}")
        for cell in range(30)
        for town in rng.choice(6, rng.integers(1, 4), replace=False)
    ]
    pieces = pd.DataFrame(rows, columns=["region", "town", "cell"])
    persons = pieces.sample(people, replace=True, random_state=seed).reset_index(drop=True)
    persons = persons.assign(sex=rng.choice(["f", "m"], people), age=rng.integers(0, 5, people))
    levels = {"country": {}, "region": {"column": "region"}, "town": {"column": "town"}}
    grids = {"km5": 5000, "km1": 1000}
    settings = {
        "input": {"area": "town", "cell": "cell"},
        "geography": {"area": "town", "cell": "cell", "levels": levels, "grids": grids},
        "attributes": {"sex": ["f", "m"], "age": {"from": 0, "to": 4}},
        "tables": {"sexes": {"by": ["sex"]}, "ages": {"by": ["age"]}},
        "privacy": {"rho": "0.05"},
        "invariants": {"km1": ["populated"]},
    }
    return settings | sections, {"input": persons, "geography": pieces}


def simulate(settings, frames, seed, dealt=None):
    pipeline = load_pipeline(settings, **frames)
    geography = read_geography(pipeline)
    truth = read_truth(pipeline, geography)
    return geography, truth, Simulator.of(Design.of(pipeline, dealt), geography, truth).run(seed)


def totals(geography, name, counts):
    ids, areas = geography.areas_of(name)
    return np.bincount(areas[counts.areas], counts.counts, len(ids))


@pytest.mark.parametrize("dealt", [False, True])
@pytest.mark.parametrize(
    "exact", [{}, {"country": ["total"]}, {"town": ["total"]}, {"region": ["sexes"]}, {"town_km1": ["total"]}]
)
def test_the_same_cells_have_people_however_tight_the_exact_totals(exact, dealt):
    for seed, estimator in enumerate(["full", "classic", "bayes"]):
        sections = {"invariants": exact | {"km1": ["populated"]}, "postprocess": {"estimator": estimator}}
        geography, truth, published = simulate(*country(seed, **sections), seed, dealt)
        assert ((totals(geography, "km1", published) > 0) == (totals(geography, "km1", truth) > 0)).all()
        for level in exact:
            assert (totals(geography, level, published) == totals(geography, level, truth)).all()


@pytest.mark.parametrize("names", [["town_km1"], ["km5"], ["km1", "km5"], ["town", "region"]])
def test_any_level_or_grid_may_be_declared(names):
    geography, truth, published = simulate(
        *country(0, 6, invariants={name: ["populated"] for name in names}), 0
    )
    for name in names:
        assert ((totals(geography, name, published) > 0) == (totals(geography, name, truth) > 0)).all()


def test_which_piece_of_a_cell_is_inhabited_stays_noisy_and_is_right_at_a_huge_budget():
    def wrong_pieces(rho):
        geography, truth, published = simulate(*country(1, privacy={"rho": rho}), 1)
        return (
            (totals(geography, "town_km1", published) > 0) != (totals(geography, "town_km1", truth) > 0)
        ).sum()

    assert wrong_pieces("0.01") > 5
    assert wrong_pieces("1e9") == 0


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("populated")
    privacy = {"rho": "0.05", "ledger": {"path": str(folder / "ledger.db"), "limit": {"rho": 1}}}
    settings, frames = country(2, privacy=privacy)
    summary = topdown.run(settings, folder / "release", **frames, workers=1)
    return folder, settings, frames, summary


def inhabited(release):
    return set(topdown.tabulate(release, "km1").query("count > 0").area)


def test_the_statement_and_the_ledger_name_the_disclosure(released):
    folder, _, frames, summary = released
    assert inhabited(folder / "release") == set(frames["input"].cell)
    privacy = json.loads((folder / "release" / "manifest.json").read_text())["privacy"]
    assert privacy["invariants"] == {"km1": ["populated"]}
    assert "add-remove" not in privacy["costs"]
    assert "which of those areas are populated" in json.dumps(privacy)
    assert "km1 populated" in str(summary)
    assert "km1: populated" in str(topdown.ledger(folder / "ledger.db"))


def test_replays_other_estimators_and_replicates_keep_it(released, tmp_path):
    folder, settings, frames, _ = released
    release, cells = folder / "release", set(frames["input"].cell)
    assert not any(topdown.verify(release, replay=True, workers=1).distances.values())
    again = settings | {"postprocess": {"estimator": "classic"}}
    topdown.run(again, tmp_path / "again", **frames, measurements=release, workers=1)
    assert inhabited(tmp_path / "again") == cells
    replicates = topdown.replicate(release, tmp_path / "replicates", runs=2, workers=1)
    table = topdown.tabulate(release, "km1", replicates=replicates, zeros=True)
    assert (table.margin[~table.area.isin(cells)] == 0).all()


def test_verify_finds_a_populated_cell_with_nobody(released, monkeypatch):
    release = Release.open(released[0] / "release")
    monkeypatch.setattr(Release, "smallest_counts", lambda _: iter(()))
    with pytest.raises(topdown.CheckError, match="breaks the invariant populated"):
        check_release(release, 1)


def test_a_tie_that_leaves_a_populated_cell_nobody_is_refused_before_the_draw(tmp_path):
    settings, frames = country(3, invariants={})
    topdown.run(settings, tmp_path / "first", **frames, seed=1, workers=1)
    tied = settings | {"ties": [{"release": str(tmp_path / "first"), "by": []}]}
    with pytest.raises(topdown.UserError, match="earlier release"):
        topdown.check(tied | {"invariants": {"km1": ["populated"]}}, **frames, seed=2, workers=1)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"privacy": {"rho": 1, "neighbours": "add-remove"}}, "add-remove cannot go with invariants"),
        ({"invariants": {"km2": ["populated"]}}, "level or overlay"),
        ({"invariants": {"km1": ["populated"], "town": ["populated"]}}, "grids that nest"),
        (
            {
                "invariants": {"km1": ["populated"], "country": ["sexes"]},
                "constraints": [{"where": {"sex": ["f"]}, "max": 9}],
            },
            "cannot be guaranteed",
        ),
    ],
)
def test_what_cannot_be_guaranteed_is_refused(sections, message):
    settings, frames = country(0, **sections)
    with pytest.raises(topdown.UserError, match=message):
        load_pipeline(settings, **frames)
