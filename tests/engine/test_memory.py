"""A run that cannot fit is refused before the draw, and `plan` allows for any population."""

import resource

import pandas as pd
import psutil
import pytest

import topdown
from topdown.common import limits
from topdown.common.errors import UserError
from topdown.engine import costs
from topdown.inputs.layout import read_and_choose
from topdown.pipeline.model import load_pipeline

AREAS = pd.DataFrame({"ward": [f"w{number}" for number in range(40)]})
PIPELINE = {
    "input": {"area": "ward", "count": "count"},
    "geography": {"area": "ward", "levels": {"nation": {}, "ward": {"column": "ward"}}},
    "attributes": {name: {"from": 0, "to": 99} for name in "abc"},
    "tables": {"T": {"by": ["a", "b"]}},
    "privacy": {"rho": 1},
}


def people(each):
    return AREAS.assign(a=1, b=2, c=3, count=each)


def check(each, workers=1):
    return topdown.check(PIPELINE, input=people(each), geography=AREAS, workers=workers)


def test_a_run_too_large_for_the_machine_draws_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("distributed.system.memory_limit", lambda: 2**30)
    assert check(10).records == 400
    with pytest.raises(UserError, match=r"GiB of memory, but this machine or container has 1\.0 GiB"):
        topdown.run(PIPELINE, tmp_path / "out", input=people(10**6), geography=AREAS, workers=1)
    assert not list(tmp_path.iterdir())


def test_a_limit_on_address_space_counts_too(monkeypatch):
    limit = psutil.Process().memory_info().vms + 2**29
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limit, limit))
    with pytest.raises(UserError, match="limit on address space"):
        check(10**6)


def test_fewer_workers_are_suggested_if_they_would_fit(monkeypatch):
    monkeypatch.setattr("distributed.system.memory_limit", lambda: 7 * 2**29)
    needs = costs.Costs(0, 1, 9, main_bytes=2**30, worker_bytes=2**30, release_bytes=0, scratch_bytes=0)
    with pytest.raises(UserError, match="Give --workers 2"):
        costs.check_memory(needs, 4, float("inf"))


def test_plan_allows_for_far_more_records_than_are_likely():
    blind, told = (
        topdown.plan(PIPELINE, geography=AREAS, workers=1, records=records).costs.memory_bytes
        for records in (None, 10**9)
    )
    assert blind >= 0.6 * told


def test_a_spare_query_is_not_chosen_if_it_would_pass_the_limit_on_a_family(monkeypatch):
    pipeline = load_pipeline(PIPELINE, None, people(1), AREAS)
    assert "by_a" in read_and_choose(pipeline)[0].queries
    monkeypatch.setattr(limits, "FAMILY", 10_050 * len(AREAS))
    assert "by_a" not in read_and_choose(pipeline)[0].queries
