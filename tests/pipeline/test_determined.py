import numpy as np
import pandas as pd
import pytest
from scipy.linalg import null_space
from scipy.sparse import csr_array
from worlds import make_world, random_split, random_where

from topdown import run
from topdown.inputs.geography import read_geography
from topdown.pipeline.design import Design
from topdown.pipeline.determined import Determined
from topdown.pipeline.model import load_pipeline
from topdown.release.determination import tied_parts, with_ties
from topdown.release.reader import Release

AREAS = pd.DataFrame({"id": ["11", "12", "21"], "place": ["p", "q", "q"], "side": ["s", "s", ""]})
AGES = {
    "stage": {"of": "age", "groups": {"child": [0, 1], "adult": [2, 3, 4, 5]}},
    "third": {"of": "age", "groups": {"low": [0, 1, 2], "high": [3, 4, 5]}},
}


def settings(queries, **sections):
    levels = {"country": {}, "ward": {"prefix": 1}, "block": {"prefix": 2}}
    return {
        "geography": {"area": "id", "levels": levels, "overlays": ["place", "side"]},
        "attributes": {"age": list(range(6)), "job": ["none", "some"], "sex": ["f", "m"]},
        "recodes": AGES,
        "queries": {"_".join(by) or "total": by for by in queries},
        "privacy": {"rho": 1},
    } | sections


def known(content, areas=AREAS):
    pipeline = load_pipeline(content, geography=areas)
    return Determined.of(Design.of(pipeline), read_geography(pipeline))


def only_total_in_blocks():
    return {"rho": 1, "split": {"country": 0, "ward": 1, "block": {"weight": 1, "queries": {"total": 1}}}}


def test_two_margins_do_not_determine_their_cross():
    support = known(settings([["age"], ["job"]])).support(["stage", "job"], {}, "country")
    assert not support.complete and not support.figures().any()
    assert support.reason == "Nothing measures stage by job at any level"
    assert support.remedy == "Add a query by [stage, job]"


def test_a_structural_zero_settles_what_the_margins_leave_open():
    rule = {"where": {"stage": ["child"], "job": ["some"]}, "max": 0}
    determined = known(settings([["age"], ["job"]], constraints=[rule]))
    assert determined.support(["stage", "job"], {}, "block").complete
    by_age = determined.support(["age", "job"], {}, "country").figures().reshape(6, 2)
    assert by_age.all(axis=1).tolist() == by_age.any(axis=1).tolist() == [True] * 2 + [False] * 4


def test_crossing_recodes_determine_their_difference():
    support = known(settings([["stage"], ["third"]])).support(["age"], {}, "country")
    assert np.flatnonzero(support.figures()).tolist() == [2]


def test_only_children_and_unions_of_measured_areas_are_determined_from_above():
    determined = known(settings([[], ["job"]], privacy=only_total_in_blocks()))
    found = {name: determined.support(["job"], {}, name) for name in ("country", "block", "place", "side")}
    assert found["country"].complete and found["side"].complete
    assert found["block"].figures()[:, 0].tolist() == [False, False, True]
    assert not found["place"].figures().any()
    assert found["place"].reason == "Nothing measures job below the level ward"
    assert found["place"].remedy == "Give the query job a weight in privacy.split.block"
    assert determined.supported() == [("country", [("job",)]), ("ward", [("job",)]), ("block", [()])]


def test_a_where_must_be_measured_too():
    determined = known(settings([["sex"], ["stage", "job"]]))
    assert determined.support(["job"], {"age": [0, 1]}, "block").complete
    assert not determined.support(["job"], {"age": [0]}, "block").complete
    assert not determined.support(["sex"], {"job": ["some"]}, "block").complete


def test_a_count_that_bounds_fix_is_determined():
    rule = {"where": {"job": ["some"]}, "min": {"column": "jobs"}, "max": {"column": "jobs"}}
    determined = known(settings([[]], constraints=[rule]), AREAS.assign(jobs=3))
    assert determined.support(["job"], {}, "block").complete


@pytest.mark.parametrize("seed", range(12))
def test_agrees_with_the_null_space_of_all_measurements(seed):
    rng = np.random.default_rng(seed)
    world = make_world(rng, fan_out=3)
    del world.settings["queries"]["abc"]
    random_split(world, rng, unmeasured=0.7)
    for _ in range(seed % 3):
        world.forbid(random_where(world, rng) | random_where(world, rng))
    world.settings["invariants"] = {"level0": ["c"]}
    determined = known(world.settings, world.areas)
    design, geography = determined.design, determined.geography
    schema = design.pipeline.cells
    allowed = np.ones(schema.size, bool)
    for rule in design.pipeline.constraints:
        allowed &= ~schema.select(rule.where)

    def sums(members, margin, where):
        entries = (margin.index == np.arange(margin.size)[:, None]) & schema.select(where)
        return np.kron(members, entries[:, allowed]) * 1.0

    rows = [
        sums(geography.ancestors(depth) == np.arange(len(level))[:, None], margin, {})
        for depth, level in enumerate(geography.levels)
        for margin in [
            *(q.margin for q in design.budget.levels[depth]),
            *design.rules.invariants[depth].values(),
        ]
    ]
    free = null_space(np.vstack(rows))
    groups = np.vstack([geography.ancestors(depth) == 0 for depth in range(3)])
    groups = np.vstack([groups, groups[2] | (rng.random(groups.shape[1]) < 0.5)])
    for by in [], ["a"], ["band", "c"], ["c", "b"], ["b", "a", "c"]:
        where = random_where(world, rng) if rng.random() < 0.5 else {}
        expected = np.abs(sums(groups, schema.margin(by), where) @ free).sum(axis=1) < 1e-8
        assert (determined.support(by, where, csr_array(groups)).figures().ravel() == expected).all()


def test_a_tie_gives_only_what_its_source_measured(tmp_path):

    first = settings([[], ["stage"]], privacy=only_total_in_blocks(), input={"area": "id"})
    people = pd.DataFrame({"id": ["11", "12", "21"], "age": 3, "job": "none", "sex": "f"})
    run(first, tmp_path / "first", input=people, geography=AREAS, workers=1)
    second = known(settings([["sex"]], ties=[{"release": tmp_path / "first", "by": ["age"]}]))
    parts = tied_parts(second.design, second.geography, [Release.open(tmp_path / "first")])
    determined = with_ties(second.design, second.geography, parts)
    assert determined.support(["stage"], {}, "ward").complete
    assert not determined.support(["age"], {}, "ward").complete
    reason = determined.support(["stage"], {}, "block").reason
    assert reason == "Tie 1 takes stage from a release that did not measure it below the level ward"
