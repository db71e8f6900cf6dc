"""A run that cannot fit is refused before the draw, and `plan` allows for any population."""

import resource
from types import SimpleNamespace

import pandas as pd
import psutil
import pytest

import topdown
from topdown.common import limits
from topdown.common.errors import UserError
from topdown.engine import costs
from topdown.engine.attempt import FromInput
from topdown.geography.batches import BatchedGeography
from topdown.inputs.geography import read_geography
from topdown.inputs.layout import read_and_choose
from topdown.pipeline.design import Design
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
    needs = costs.Costs(0, 1, 9, 2**30, [2**30 - costs.PROCESS_BYTES] * 9, release_bytes=0, scratch_bytes=0)
    with pytest.raises(UserError, match="Give --workers 2"):
        costs.check_memory(needs, 4, float("inf"))


def planned(overrides=None, **options):
    return topdown.plan(
        PIPELINE, overrides=overrides, geography=AREAS, workers=1, **options
    ).costs.memory_bytes


def test_plan_allows_for_any_number_of_records_unless_it_is_told():
    assert planned(records=400) < planned(records=10**9) <= planned(records=10**12) == planned() < 2**32


@pytest.mark.parametrize(
    "more",
    [
        {"sums": {"pay": {"from": 0, "to": 9, "by": ["a", "b"], "share": "1/4", "levels": ["ward"]}}},
        {"medians": [{"attribute": "a", "by": ["b"], "share": "1/4", "levels": ["ward"]}]},
        {"postprocess.estimator": "bayes"},
    ],
)
def test_the_bound_allows_for_each_statistic_and_for_the_prior(more):
    dense = {"attributes": {name: {"from": 1, "to": 44} for name in "ab"}, "input.count": None}
    assert planned(dense | more, records=10) > planned(dense, records=10) + 2**20


def test_the_bound_follows_the_fullest_batch():
    design = Design.of(load_pipeline(PIPELINE, None, people(1), AREAS))
    geography = read_geography(design.pipeline)
    halves = BatchedGeography(geography, [[0], [0, 20]], [])
    even, crowded, unknown = (
        costs.estimate_costs(design, halves, records).memory_bytes(3)
        for records in ([10**6, 10**6], [0, 2 * 10**6], 2 * 10**6)
    )
    assert max(even, crowded) < unknown
    assert costs.estimate_costs(design, halves, [0, 2 * 10**6]).batch_bytes[-1] < 2**26


def run(out, **options):
    return topdown.run(PIPELINE, out, input=people(10), geography=AREAS, **options)


@pytest.fixture
def crowded(monkeypatch):
    """Calling it makes each record take a MiB, on a machine with so many GiB."""

    def crowd(gib):
        monkeypatch.setitem(costs._BYTES, "row", 2**20)
        monkeypatch.setattr("distributed.system.memory_limit", lambda: int(gib * 2**30))

    return crowd


def test_using_measurements_again_is_refused_if_it_cannot_fit(tmp_path, crowded):
    run(tmp_path / "first", workers=1)
    crowded(1)
    with pytest.raises(UserError, match="GiB of memory, but this machine"):
        run(tmp_path / "again", workers=1, measurements=tmp_path / "first")
    assert [path.name for path in tmp_path.iterdir()] == ["first"]


@pytest.mark.parametrize("stage", ["measure", "make_tables"])
def test_a_resumed_run_is_refused_only_if_it_has_drawn_nothing(tmp_path, monkeypatch, crowded, caplog, stage):
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(FromInput, stage, lambda *_: 1 / 0)
        run(tmp_path / "out", workers=1)
    crowded(1)
    if stage == "measure":
        with pytest.raises(UserError, match="GiB of memory, but this machine"):
            run(tmp_path / "out", workers=1)
        assert not list(tmp_path.rglob("measurements*"))
    else:
        assert run(tmp_path / "out", workers=1).private
        assert "will try to finish, but the run may need" in caplog.text


@pytest.mark.slow
def test_fewer_workers_are_taken_by_default_if_the_input_needs_that(tmp_path, monkeypatch, crowded):
    monkeypatch.setattr("topdown.engine.run.processes_for", lambda likely, asked: 2)
    crowded(2)
    with pytest.raises(UserError, match="Give --workers 1"):
        run(tmp_path / "out", workers=2)
    assert run(tmp_path / "out").private


@pytest.mark.slow
def test_a_given_cluster_whose_workers_cannot_fit_is_refused(tmp_path, monkeypatch):
    from distributed import LocalCluster

    place = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    memory = psutil.virtual_memory()._replace(total=3 * 2**28)
    monkeypatch.setattr("topdown.engine.cluster.psutil", SimpleNamespace(virtual_memory=lambda: memory))
    with LocalCluster(n_workers=2, threads_per_worker=1, processes=False, **place) as cluster:
        options = {"scheduler": cluster.scheduler_address, "overrides": {"input.public": True}}
        with pytest.raises(UserError, match=r"GiB of memory on the host .* Start fewer workers or threads"):
            run(tmp_path / "out", workers=1, **options)
    assert not list(tmp_path.iterdir())


def test_a_spare_query_is_not_chosen_if_it_would_pass_the_limit_on_a_family(monkeypatch):
    pipeline = load_pipeline(PIPELINE, None, people(1), AREAS)
    assert "by_a" in read_and_choose(pipeline)[0].queries
    monkeypatch.setattr(limits, "FAMILY", 10_050 * len(AREAS))
    assert "by_a" not in read_and_choose(pipeline)[0].queries
