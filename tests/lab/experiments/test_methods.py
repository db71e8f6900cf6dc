"""Cell keys, random rounding, suppression and swapping, and their comparison with topdown."""

import numpy as np
import pandas as pd
import pytest
from reports import HOSTILE, Report, village
from worlds import make_world

from topdown.common.errors import UserError
from topdown.inputs.geography import read_geography
from topdown.inputs.records import read_truth
from topdown.lab.evaluation import risk
from topdown.lab.evaluation.attack import Attack, Resolution
from topdown.lab.evaluation.comparison import Records
from topdown.lab.evaluation.evaluate import evaluate
from topdown.lab.evaluation.metrics import Queries
from topdown.lab.evaluation.risk import certainty
from topdown.lab.experiments.experiment import experiment
from topdown.lab.experiments.methods import (
    CellKey,
    Perturbed,
    RandomRounding,
    Suppression,
    Swapping,
    even_changes,
)
from topdown.lab.experiments.trials import flaw_rows
from topdown.lab.reports import plots
from topdown.pipeline.model import load_pipeline

METHODS = [
    CellKey(max_change=2, variance=1),
    CellKey(max_change=3, variance="0.3", threshold=5),
    RandomRounding(base=5),
    Suppression(threshold=3),
    Suppression(threshold=4, zeros=True),
]


def opened(settings, frames):
    pipeline = load_pipeline(settings, **frames)
    geography = read_geography(pipeline)
    return pipeline, geography, read_truth(pipeline, geography)


@pytest.fixture(scope="module")
def country():
    world = make_world(np.random.default_rng(3), fan_out=9, mean=1.0)
    return opened(world.settings, world.frames)


def test_cell_keys_give_the_table_of_the_ons_package(tmp_path):
    ons = pytest.importorskip("cell_key_perturbation.create_perturbed_table")
    rng, (settings, frames) = np.random.default_rng(0), village()
    people = pd.DataFrame(
        {
            "id": rng.choice(frames["geography"]["id"], 6000, p=[0.002, 0.004, 0.01, 0.7, 0.284, 0]),
            "age": rng.choice(["child", "adult"], 6000, p=[0.3, 0.7]),
            "key": rng.integers(256, size=6000),
        }
    ).assign(n=1, ward=lambda table: table["id"].str[0])
    pcv, ckey = np.indices((750, 256)).reshape(2, -1)
    ptable = pd.DataFrame({"pcv": pcv + 1, "ckey": ckey, "pvalue": rng.integers(-np.minimum(pcv + 1, 4), 5)})
    ptable.sample(frac=1, random_state=0).to_csv(tmp_path / "ptable.csv", index=False)
    pipeline, geography, truth = opened(settings, frames | {"input": people[["id", "age", "n"]]})
    keys = people.groupby(["id", people["age"] == "adult"])["key"].sum().to_numpy()
    for level, column, threshold in ("block", "id", 0), ("block", "id", 10), ("ward", "ward", 0):
        method = CellKey(ptable=tmp_path / "ptable.csv", threshold=threshold)
        tables = Perturbed(method, pipeline.cells, geography, truth, keys, 0)
        ours = tables.table(level, ("age",)).published.toarray()
        theirs = ons.create_perturbed_table(people, ptable, [column], ["age"], "key", threshold=threshold)
        theirs = theirs.pivot_table("count", column, "age", dropna=False)[["child", "adult"]].fillna(0)
        assert ours.max() > 750 and (ours[: len(theirs)] == theirs.to_numpy()).all()


@pytest.mark.parametrize(
    ("rows", "message"),
    [("1,0,0\n1,1,0\n2,0,0", "one row for every"), ("0,0,1\n1,0,0", "zero"), ("1,0,-2", "no negative count")],
)
def test_a_faulty_table_of_changes_is_refused(tmp_path, rows, message):
    (tmp_path / "p.csv").write_text(f"pcv,ckey,pvalue\n{rows}\n")
    with pytest.raises(UserError, match=message):
        _ = CellKey(ptable=tmp_path / "p.csv").changes


@pytest.mark.parametrize(("most", "variance"), [(1, 0.14), (2, 1), (8, 3)])
def test_our_table_of_changes_has_no_bias_and_the_variance_asked_for(most, variance):
    changes = even_changes(most, variance)
    assert np.abs(changes.mean(axis=1)).max() < 0.002 and changes[0].min() == -1
    assert changes[-1].var() == pytest.approx(variance, rel=0.01) and np.abs(changes).max() <= most


def test_random_rounding_has_no_bias():
    counts = np.tile(np.arange(1, 11), (20_000, 1))
    rounded = (
        RandomRounding(base=5).protect(counts.ravel(), None, np.random.default_rng(0)).reshape(counts.shape)
    )
    assert not (rounded % 5).any() and np.abs(rounded.mean(axis=0) - counts[0]).max() < 0.06


@pytest.mark.parametrize("method", METHODS)
def test_a_table_repeats_and_its_true_counts_lie_within_the_attackers_bounds(country, method):
    pipeline, geography, truth = country
    tables = method.publish(pipeline.cells, geography, truth, 1)
    for level, by in ("level2", ("a", "b", "c")), ("level0", ("b",)):
        table = tables.table(level, by)
        true, published = table.true.toarray(), table.published.toarray()
        low, high = method.bounds(published)
        assert ((low <= true) & (true <= high)).all() and not published[true == 0].any()
        assert (tables.table(level, by).published.toarray() == published).all()


def test_the_same_records_get_the_same_change_in_any_table():
    pipeline, geography, truth = opened(*village())
    for seed in range(5):
        tables = METHODS[0].publish(pipeline.cells, geography, truth, seed)
        # Block a3 holds adults alone.
        assert tables.table("block", ()).published_sizes[2] == tables.table("block", ("age",)).published[2, 1]


def test_swapping_moves_rare_records_first_and_keeps_what_it_promises(country):
    pipeline, geography, truth = country
    method = Swapping(method="swapping", rate="10%", threshold=2, similar=["b"], within="level1")
    swapped, moved = method.prepared(pipeline).swap(pipeline.cells, geography, truth, 0)
    records = Records.of(pipeline.cells, geography, truth, swapped)
    assert 0.03 < moved <= 0.101 and swapped.counts.min() > 0
    assert not records.table("level2", ("b",)).absolute.any()
    assert not records.table("level1", ("a", "b", "c")).absolute.any()
    true, published = records.smallest.true.toarray(), records.smallest.published.toarray()
    assert (true == 1).sum() > 0.1 * true.sum() and set(true[published < true]) == {1}


def test_gaps_and_sums_that_fail_are_counted_by_hand(tmp_path):
    pipeline, geography, truth = opened(*village())

    def flaws(method):
        tables = method.publish(pipeline.cells, geography, truth, 0)
        return {
            (row.geography, row.metric): row.value
            for row in flaw_rows(pipeline, tables, Queries.of(pipeline))
        }

    suppressed = flaws(Suppression(threshold=3))
    assert suppressed["block", "withheld_share"] == 3 / 10  # a1's children, and b2's total and adults.
    assert suppressed["ward", "not_adding_up_share"] == suppressed["block", "not_adding_up_share"] == 0
    (tmp_path / "p.csv").write_text("pcv,ckey,pvalue\n1,0,1\n")
    one_more = flaws(CellKey(ptable=tmp_path / "p.csv"))
    assert one_more["block", "not_adding_up_share"] == 2 / 8  # Two blocks have two ages, and so gain twice.
    assert one_more["ward", "not_adding_up_share"] == 1


def test_the_attack_reads_through_suppression_and_gains_from_crossing_rounded_tables(country):
    pipeline, geography, truth = country
    margins = list(Queries.of(pipeline).published("level2").values())

    def rates(method, margins):
        attack = Attack(Resolution.of(pipeline), geography, 0, 40)
        rebuilt, _ = attack.from_figures(method.publish(pipeline.cells, geography, truth, 0), margins)
        return attack.rates(truth, rebuilt)

    assert rates(Suppression(threshold=3), margins)["match_rate"] > 0.97
    crossed, alone = (rates(RandomRounding(base=3), each) for each in (margins, [(), ("a", "b", "c")]))
    assert crossed["match_rate"] > alone["match_rate"] > 0.6


def test_differencing_finds_the_sliver_and_is_certain_only_of_exact_tables(country):
    settings, frames = village()
    frames["geography"]["town"] = ["x", "x", "x", "x", "y", "y"]
    slivers = risk.between_overlays(opened(settings, frames)[1], ["town"])
    found = {(s.outer, s.inner): (s.wholes.toarray().tolist(), s.parts.toarray().tolist()) for s in slivers}
    assert found == {("ward", "town"): ([[0, 1]], [[0, 1]]), ("town", "ward"): ([[1, 0]], [[1, 0]])}
    pipeline, geography, truth = country
    slivers = list(risk.between_siblings(geography, np.arange(len(geography.levels[-1]))))
    exact, rounded = (
        certainty(risk.differences(tables, Queries.of(pipeline), slivers))
        for tables in (
            Records.of(pipeline.cells, geography, truth, truth),
            RandomRounding(base=3).publish(pipeline.cells, geography, truth, 0),
        )
    )
    assert exact == 1 and 0 < rounded < 0.3


def test_an_experiment_sets_the_methods_beside_topdown_with_no_epsilon(tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "draw", lambda *_: "<svg/>")
    settings, frames = village(targets=[{"geography": "block", "within": 0}])
    kinds = "cell-key", "rounding", "suppression", "swapping"
    methods = {name: {"method": kind} for name, kind in zip(HOSTILE, kinds, strict=False)}
    file = {"pipeline": settings, "methods": methods, "grid": {"privacy.rho": ["1/100"]}, "replicates": 2}
    result = experiment(file, tmp_path, workers=1, **frames)
    variants, report = result.variants, Report(tmp_path / "report.html")
    assert not result.failures and variants["epsilon"].isna().tolist() == [False, *[True] * 4]
    assert variants["meets_targets"].tolist() == [False, False, False, True, True]
    for metric in "unique_certainty", "differencing_certainty", "max_entry_error", "withheld_share":
        assert set(result.results["variant"][result.results["metric"] == metric]) == set(variants["variant"])
    assert report.self_contained and "methods have no ε" in report.text and HOSTILE[0] in report.text
    assert len(repr(result)) < 1500 and "<script" not in result._repr_html_()


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"attributes": None, "queries": {"total": []}, "input.ignore": ["age"]},
        {"geography.levels": {"block": {"prefix": 2}}, "invariants": None},
        {
            "queries": None,
            "invariants": None,
            "tables": {"T": {"by": ["age"], "geographies": ["ward", "block"]}},
        },
        {"geography.align": ["town"], "invariants": None},
        {"input.where": {"n": [0]}},
    ],
    ids=["totals alone", "one level", "tables first", "aligned", "nobody"],
)
def test_every_method_and_the_evaluation_cope_with_a_bare_pipeline(tmp_path, monkeypatch, changes):
    monkeypatch.setattr(plots, "draw", lambda *_: "<svg/>")
    settings, frames = village(targets=[{"geography": "block", "within": "5%"}])
    frames["input"].loc[len(frames["input"])] = ["b3", "adult", 0]
    methods = {kind: {"method": kind} for kind in ("cell-key", "rounding", "suppression", "swapping")}
    file = {"pipeline": settings, "set": changes, "methods": methods, "replicates": 1}
    result = experiment(file, tmp_path / "tried", workers=1, **frames)
    assert not result.failures and "nan" not in Report(tmp_path / "tried" / "report.html").text.split()
    same = evaluate(settings, out=tmp_path / "same", protected=frames["input"], overrides=changes, **frames)
    assert not same.areas["error"].any() and "in every block" in str(same) and "off by" not in str(same)
