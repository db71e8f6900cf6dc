"""Tasks over batches and independent calls, in this process and on a local cluster."""

import logging
import os
import signal

import dask
import pytest
from processes import wait_until

from topdown.common import schedule
from topdown.common.schedule import Scheduler
from topdown.engine.cluster import open_scheduler
from topdown.geography.batches import Batch

TOP, FIRST, SECOND = Batch(0, 0, 0, 1, None, range(2)), *(Batch(1, k, k, k + 1, 0, range(0)) for k in (0, 1))


@pytest.mark.parametrize("order", ["downward", "upward", "light"])
@pytest.mark.parametrize("given", [[TOP, FIRST, SECOND], [TOP, SECOND], [FIRST, SECOND], [TOP], []])
def test_the_batches_that_are_given_are_taken_once_and_in_order(order, given):
    depths = []
    results = Scheduler().over(
        "Trying", given, lambda _, batch: depths.append(batch.depth) or batch.key, 0, order
    )
    assert results == {batch: batch.key for batch in given}
    assert depths == sorted((batch.depth for batch in given), reverse=order != "downward")


def test_a_call_is_skipped_on_what_earlier_calls_gave():
    results = {}
    calls = {k: (10, k) for k in range(5)}
    for key, result in Scheduler().each("Powers", pow, calls, skip=lambda key: 100 in results.values()):
        results[key] = result
    assert results == {0: 1, 1: 10, 2: 100}


@pytest.mark.slow
def test_only_the_call_that_kills_its_workers_is_blamed():
    def task(table, k):
        return os.kill(os.getpid(), signal.SIGKILL) if k == 1 else table[k]

    table = list("abcdef")
    calls = {k: (table, k) for k in range(6)}
    with dask.config.set({"distributed.scheduler.allowed-failures": 0}), open_scheduler(2) as scheduler:
        results = dict(scheduler.each("Looking up", task, calls, if_killed=lambda key: "killed"))
    assert results == {0: "a", 1: "killed", 2: "c", 3: "d", 4: "e", 5: "f"}


def test_a_stage_gives_signs_of_life_while_one_step_lasts(monkeypatch, caplog):
    monkeypatch.setattr(schedule, "_LINE_SECONDS", (0.01, 0.01))
    caplog.set_level(logging.INFO, "topdown")
    with schedule.progress("Rounding", 3) as advance:
        advance()
        wait_until(lambda: caplog.text.count("Rounding: batch 2 of 3 after") > 1)
