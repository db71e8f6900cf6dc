"""The sparse metrics against plain loops over dense tables."""

from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from worlds import make_world

from topdown.common.arrays import Counts
from topdown.inputs.geography import read_geography
from topdown.lab.evaluation import metrics
from topdown.lab.evaluation.comparison import Comparison, Records
from topdown.lab.evaluation.metrics import Queries, mean_error, score
from topdown.pipeline.model import load_pipeline


def sparse(dense):
    table = np.reshape(dense, (len(dense), -1))
    return Counts(*np.nonzero(table), table[np.nonzero(table)])


def compared(true, published):
    settings = {
        "geography": {"area": "id", "levels": {"block": {"column": "id"}}},
        "attributes": {"a": list(range(len(true[0])))},
        "queries": {"a": ["a"]},
        "privacy": {"rho": 1},
    }
    areas = pd.DataFrame({"id": [f"x{k}" for k in range(len(true))]})
    geography = read_geography(load_pipeline(settings, geography=areas))
    return Comparison.of(geography, len(true[0]), sparse(np.array(true)), sparse(np.array(published)))


def is_reliable(true, published):
    largest = int(published.argmax())
    shares = [Fraction(int(row[largest]), max(int(row.sum()), 1)) for row in (true, published)]
    return published.any() and abs(shares[0] - shares[1]) <= Fraction(1, 20)


def plain_metrics(true, published):
    errors, sizes = np.abs(published - true).sum(axis=1), true.sum(axis=1)
    some = sizes > 0
    return {
        "mean_absolute_error": errors.mean(),
        "mean_signed_error": (published - true).sum(axis=1).mean(),
        "root_mean_square_error": np.sqrt(np.mean((published - true) ** 2)),
        "mean_absolute_percentage_error": np.mean(100 * errors[some] / sizes[some]),
        "mean_signed_percentage_error": np.mean(100 * (published.sum(axis=1)[some] / sizes[some] - 1)),
        "p90_error": sorted(errors)[-(-len(errors) * 9 // 10) - 1],
        "max_error": errors.max(),
        "share_over_5_percent": np.mean(errors[some] / sizes[some] > 0.05),
        "false_zero_share": np.mean(published[true > 0] == 0),
        "false_nonzero_share": np.mean(true[published > 0] == 0),
        "true_diversity": sum(row.sum() - row @ row / row.sum() for row in true[some]) / sizes.sum(),
    }


@pytest.mark.parametrize("seed", range(4))
def test_every_metric_agrees_with_plain_loops(seed):
    rng = np.random.default_rng(seed)
    world = make_world(rng, fan_out=6, mean=[0.1, 40][seed % 2])
    world.truth[:, 0, 0, 0] += rng.random(len(world.truth)) < 0.7
    world.areas["town"] = np.resize(["a", "b", ""], len(world.areas))
    world.settings["geography"] |= {"overlays": ["town"], "align": ["town"]}
    published = rng.poisson(world.truth + 0.05)
    pipeline = load_pipeline(world.settings, **world.frames)
    geography, queries = read_geography(pipeline), Queries.of(pipeline)
    rows = pd.Index(world.areas["id"]).get_indexer(geography.levels[-1].ids.to_pylist())
    truth, release = sparse(world.truth[rows]), sparse(published[rows])
    tables = Records.of(pipeline.cells, geography, truth, release)
    scores = pd.DataFrame(score(tables, pipeline.geographies, queries, "a")).query("query != ''")
    for (name, query), found in scores.groupby(["geography", "query"]):
        true, ours = (
            world.margin(world.sums(each, name)[name == "town" and "" in set(world.areas[name]) :], query)
            for each in (world.truth, published)
        )
        true, ours = true.reshape(len(true), -1), ours.reshape(len(true), -1)
        expected = plain_metrics(true, ours)
        large = [is_reliable(*pair) for pair in zip(true, ours, strict=True) if pair[0].sum() >= 500]
        expected |= {"reliable_share": np.mean(large)} if large else {}
        whole = found[found.breakdown == "all"].set_index("metric").value
        assert len(whole.keys().intersection(expected)) >= 9
        for metric in whole.keys().intersection(expected):
            assert whole[metric] == pytest.approx(expected[metric]), (name, query, metric)
        margin = pipeline.cells.margin(queries.axes[query])
        assert mean_error(geography, name, margin, truth, release) == expected["mean_absolute_error"]
        banded = found[(found.breakdown == "size") & (found.metric == "mean_absolute_error")]
        assert banded.areas @ banded.value / len(true) == pytest.approx(expected["mean_absolute_error"])


def test_reliability_follows_the_largest_published_group_and_allows_exactly_five_points():
    true = [[600, 400, 0], [600, 400, 0], [400, 300, 300], [400, 380, 220], [5, 0, 0], [0, 0, 0]]
    published = [[650, 350, 0], [651, 349, 0], [390, 410, 200], [300, 400, 300], [0, 0, 0], [1, 0, 0]]
    assert compared(true, published).reliable.tolist() == [True, False, False, True, False, False]


def test_huge_counts_do_not_overflow():
    tables = compared([[2**39, 2**39]], [[2**40, 0]])
    assert tables.squared.tolist() == [2.0**78]
    assert [each.tolist() for each in tables.diversities] == [[0.5], [0]]


def test_size_bands_hold_their_edges_and_skip_empty_ones():
    found = metrics.by_size(np.array([0, 1, 9, 10, 200, 10**7]))
    assert {label: areas.tolist() for label, areas in found.items()} == {
        "0": [0],
        "1 to 9": [1, 2],
        "10 to 49": [3],
        "200 to 999": [4],
        "100,000 and up": [5],
    }


def test_equally_diverse_areas_share_a_band_and_empty_ones_have_none():
    found = metrics.by_diversity(np.array([0, 0, 0, 0, 0.5, 0.6]), np.array([0, 1, 1, 1, 4, 9]))
    assert [areas.tolist() for areas in found.values()] == [[1, 2, 3], [4], [5]]


def test_the_total_and_the_cells_are_evaluated_even_if_not_measured():
    world = make_world(np.random.default_rng(0))
    pipeline = load_pipeline(world.settings, {"queries": {"total": ["a"]}}, **world.frames)
    sizes = {name: pipeline.cells.margin(axes).size for name, axes in Queries.of(pipeline).axes.items()}
    assert list(sizes.items()) == [("total_", 1), ("total", 4), ("cells", 24)]
