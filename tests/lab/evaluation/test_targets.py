"""Targets in an office's terms, scored on tables small enough to count by hand."""

import numpy as np
import pytest
from reports import village

from topdown.common.arrays import Counts
from topdown.common.errors import UserError
from topdown.inputs.geography import read_geography
from topdown.lab.evaluation.targets import score_targets
from topdown.pipeline.model import load_pipeline
from topdown.release.manifest import public_pipeline, restore_pipeline

TRUE = [[2, 3], [0, 0], [0, 20], [200, 800], [0, 1], [40, 60]]
PUBLISHED = [[2, 4], [3, 0], [1, 19], [250, 751], [0, 1], [40, 54]]
TABLES = {"adults": {"by": ["age"], "where": {"age": ["adult"]}}}


def loaded(**target):
    settings, frames = village(targets=[{"geography": "block", **target}], tables=TABLES)
    return load_pipeline(settings, **frames)


def scored(**target):
    pipeline = loaded(**target)
    tables = (Counts(*np.nonzero(each), np.array(each)[np.nonzero(each)]) for each in (TRUE, PUBLISHED))
    return score_targets(pipeline, read_geography(pipeline), *tables)[0]


@pytest.mark.parametrize(
    ("target", "errors", "value", "met"),
    [
        ({"query": "detailed", "error": 19}, [1, 3, 2, 99, 0, 6], 18.5, True),
        ({"query": "detailed", "within": "5%", "share": 0.6}, [20, 5, 5, 0, 6], 0.6, True),
        ({"query": "detailed", "within": "5%", "share": "51%", "min_total": 100}, [5, 6], 0.5, False),
        ({"within": 3}, [1, 3, 0, 1, 0, 6], 5 / 6, False),
        ({"within": 1, "areas": ["b1", "a1"]}, [1, 1], 1, True),
        ({"within": "10%", "where": {"age": "child"}}, [0, 25, 0], 2 / 3, False),
        ({"within": 6, "table": "adults", "min_total": 50}, [49, 6], 0.5, False),
        ({"geography": "town", "within": 2, "share": 0.5}, [2, 1], 1, True),
    ],
)
def test_a_target_is_scored_as_it_reads(target, errors, value, met):
    score = scored(**target)
    assert (score.errors.tolist(), score.value, score.met) == (errors, pytest.approx(value), met)
    share = score.target.share or 1
    reached = (
        np.quantile(errors, float(share), method="inverted_cdf") if "within" in target else np.mean(errors)
    )
    assert (reached <= score.target.limit) == met


def test_a_target_that_covers_no_area_is_neither_met_nor_missed():
    assert scored(within=1, min_total=10**6).met is None


def test_targets_read_as_words_and_survive_the_manifest():
    pipeline = loaded(query="total", within="2.5%", share=0.95, min_total=500)
    assert str(pipeline.targets[0]) == "total within 2.5% in 95% of block areas of 500 or more"
    assert restore_pipeline(public_pipeline(pipeline)).targets == pipeline.targets
    stored = public_pipeline(loaded(query="total", error=0.5))["targets"]
    assert stored == [{"geography": "block", "query": "total", "error": "1/2"}]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({}, "give either within"),
        ({"within": 1, "error": 1}, "give either within"),
        ({"within": 0.05}, "write a percentage with its sign"),
        ({"within": "five"}, "not a percentage"),
        ({"within": 1, "share": 95}, "not a share"),
        ({"error": 1, "share": 0.5}, "goes with within"),
        ({"within": 1, "query": "totl"}, "did you mean 'total'"),
        ({"within": 1, "table": "total"}, "unknown table"),
        ({"within": 1, "where": {"age": ["old"]}}, "unknown value of age"),
        ({"within": 1, "table": "adults", "where": {"age": ["child"]}}, "counts none"),
        ({"within": 1, "areas": ["c9"]}, "unknown block 'c9'"),
    ],
)
def test_a_bad_target_is_refused(target, message):
    with pytest.raises(UserError, match=message):
        scored(**target)
