import numpy as np
import pandas as pd
import pytest
from worlds import make_world

from topdown.inputs.geography import read_geography
from topdown.lab.tuning.goals import Goals
from topdown.lab.tuning.solving import ClosedForm, allocation_of
from topdown.pipeline.approximation import contrasts
from topdown.pipeline.crosstabs import Crosstab
from topdown.pipeline.design import Design
from topdown.pipeline.model import load_pipeline


@pytest.mark.parametrize(
    "privacy",
    [{"rho": "1/2"}, {"rho": 90, "records_per_person": 2}, {"epsilon": 3}, {"epsilon": 3, "delta": "1e-9"}],
)
def test_is_exact_on_an_even_tree_for_levels_and_overlays(privacy):
    rng = np.random.default_rng(0)
    world = make_world(rng)
    ids = [f"x{a}{b}{c}" for a in range(2) for b in range(3) for c in range(4)]
    areas = pd.DataFrame({"id": ids, "place": rng.choice(["p", ""], len(ids))})
    queries = list(world.settings["queries"])
    split = {
        level: {"weight": k + 1, "queries": {name: int(rng.integers(1, 9)) for name in queries}}
        for k, level in enumerate(world.levels)
    }
    targets = [{"geography": g, "query": q, "error": 1} for g in [*world.levels, "place"] for q in queries]
    changes = {
        "privacy": privacy | {"split": split},
        "geography.overlays": ["place"],
        "invariants": {"level0": ["band"], "level1": ["total"]},
        "targets": targets,
    }
    design = Design.of(load_pipeline(world.settings, changes, geography=areas))
    goals = Goals(design, read_geography(design.pipeline), design.pipeline.targets, None)
    exact = goals.trial(design).errors
    assert ClosedForm(goals).errors(allocation_of(design)) == pytest.approx(exact, rel=1e-3, abs=1e-6)


def contrasts_of(queries):
    halves = {"half": {"low": [0, 1], "high": [2, 3]}, "parity": {"even": [0, 2], "odd": [1, 3]}}
    recodes = {name: {"of": "a", "groups": groups} for name, groups in halves.items()}
    schema = load_pipeline(
        make_world(np.random.default_rng(0)).settings, {"recodes": recodes, "queries.band": None}
    ).cells
    return contrasts([Crosstab.of(schema, axes) for axes in queries])


def test_a_query_sees_as_many_contrasts_as_it_has_entries_even_if_recodes_cross():
    _, seen, sizes = contrasts_of([[], ["half"], ["parity", "b"], ["a", "c"], ["a", "b", "c"]])
    assert (seen @ sizes).tolist() == [1, 2, 4, 12, 24]
