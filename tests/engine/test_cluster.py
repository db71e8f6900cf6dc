"""Runs on real Dask processes, all of them on loopback."""

import json
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import dask
import psutil
import pytest
from distributed import Client, Scheduler, Security, SpecCluster, Worker
from faults import signal_at, signal_workers_at
from processes import ENVIRONMENT, PATIENCE, Study, contents, is_stopped, kill_unfinished, wait_until

from topdown import CheckError, UserError
from topdown.engine import cluster, measuring
from topdown.privacy.curator import Curator, Measurer

pytestmark = pytest.mark.slow

BLOCKS = 18_000
"""Enough for several batches."""
SEED = 987654321987
HELD = "link .*/receipts/[^/]*$"
"""A draw is written, and is about to be committed."""


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """The seeded release of one process."""
    study = Study.write(tmp_path_factory.mktemp("alone"), BLOCKS)
    study.run(seed=SEED)
    assert len(list(study.out.glob("measurements/block.parquet/*"))) > 2
    return contents(study.out)


@pytest.fixture
def study(tmp_path):
    yield Study.write(tmp_path / "study", BLOCKS)
    kill_unfinished()


def stopped_worker(folder, name):
    """Wait for a worker to stop itself, and return its process id."""
    mark = folder / f"struck-{name}"
    pid = int(wait_until(lambda: mark.exists() and mark.read_text()))
    wait_until(lambda: is_stopped(pid))
    return pid


def test_a_script_with_no_main_guard_gets_the_same_release_from_two_workers(study, expected):
    script = study.folder / "script.py"
    script.write_text(
        "import os, topdown\n"
        "print('once')\n"
        "before = dict(os.environ)\n"
        f"topdown.run('pipeline.yaml', 'out', workers=2, seed={SEED})\n"
        "assert not [name for name in os.environ.keys() - before if 'THR' in name]\n"
    )
    done = subprocess.run([sys.executable, script], cwd=study.folder, capture_output=True, timeout=PATIENCE)
    assert (done.returncode, done.stdout) == (0, b"once\n"), done.stderr
    assert [line[:11] for line in done.stderr.splitlines()] == [b"Created the", b"NOT PRIVATE"]
    assert contents(study.out) == expected


def test_a_worker_killed_in_each_stage_changes_nothing(study, expected, tmp_path):
    stages = {
        "tally": "rename .*/counts-1-0/1-0",
        "measure": HELD,
        "estimate": "rename .*/estimates-1-0",
        "split": "rename .*/tables-2-1",
        "publish": "rename .*/counts/state",
    }
    fault = partial(signal_workers_at, stages, signal.SIGKILL, tmp_path)
    command = study.start("--workers", 2, "--seed", SEED, fault=fault)
    assert command.wait() == 0, command.text
    assert len(list(tmp_path.glob("struck-*"))) == len(stages)
    assert contents(study.out) == expected
    assert study.charges() == 1


@pytest.mark.parametrize("stop", ["kill -9", "Ctrl-C"])
def test_the_local_cluster_listens_on_loopback_and_ends_with_its_run(study, tmp_path, stop):
    fault = partial(signal_workers_at, {"measure": HELD}, signal.SIGSTOP, tmp_path)
    command = study.start("--workers", 2, fault=fault)
    worker = stopped_worker(tmp_path, "measure")
    ports = [each for process in command.family() for each in process.net_connections()]
    assert {each.laddr.ip for each in ports if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    if stop == "Ctrl-C":
        os.killpg(command.pid, signal.SIGINT)
    else:
        os.kill(command.pid, signal.SIGKILL)
    os.kill(worker, signal.SIGCONT)
    assert command.wait() == (130 if stop == "Ctrl-C" else -signal.SIGKILL)
    assert "Traceback" not in command.text
    seen = study.draws()
    study.run()
    assert seen.items() <= study.draws().items()
    assert study.charges() == 1
    assert not study.workspace.exists()


def trusting(security):
    """Dask's settings for a client of a cluster with these credentials."""
    tls = {
        "ca-file": security.tls_ca_file,
        "client.cert": security.tls_client_cert,
        "client.key": security.tls_client_key,
    }
    return {f"distributed.comm.tls.{key}": value for key, value in tls.items()}


@pytest.fixture(scope="module")
def dask_cluster(tmp_path_factory):
    """`dask scheduler` and two `dask worker`s, with TLS. One stops itself at a draw after `stop_once`."""
    folder = tmp_path_factory.mktemp("cluster")
    card, log, mark = folder / "scheduler.json", folder / "log", folder / "struck-measure"
    mark.touch()
    faults = json.dumps([{"measure": HELD}, signal.SIGSTOP, str(folder), True])
    environment = (
        os.environ | ENVIRONMENT | {"WORKER_FAULTS": faults, "DASK_TEMPORARY_DIRECTORY": str(folder)}
    )
    own = Security.temporary()
    (folder / "cert.pem").write_text(own.tls_client_cert)
    (folder / "key.pem").write_text(own.tls_client_key)
    pair = {"cert": str(folder / "cert.pem"), "key": str(folder / "key.pem")}
    tls = {"ca-file": pair["cert"], "scheduler": pair, "worker": pair, "client": pair}
    (folder / "tls.yaml").write_text(json.dumps({"distributed": {"comm": {"tls": tls}}}))
    environment["DASK_CONFIG"] = str(folder / "tls.yaml")
    trust = partial(dask.config.set, trusting(own))
    common = [
        "--protocol",
        "tls",
        "--host",
        "127.0.0.1",
        "--dashboard-address",
        "127.0.0.1:0",
        "--no-dashboard",
    ]
    worker = ["worker", "--nthreads", "2", "--no-nanny", "--memory-limit", "0", "--preload", "faults"]
    with ExitStack() as stack:
        stack.enter_context(trust())
        output = stack.enter_context(log.open("w"))
        for role in (["scheduler", "--port", "0"], worker, worker):
            command = [Path(sys.executable).with_name("dask"), *role, *common, "--scheduler-file", card]
            process = subprocess.Popen(command, env=environment, cwd=folder, stdout=output, stderr=output)
            stack.enter_context(process)
            stack.callback(process.kill)
        wait_until(card.exists)
        with Client(scheduler_file=str(card), set_as_default=False) as client:
            client.wait_for_workers(2, PATIENCE)
            yield SimpleNamespace(
                address=client.scheduler.address,
                client=client,
                folder=folder,
                log=log,
                stop_once=mark.unlink,
                trust=trust,
            )


def test_a_given_cluster_makes_the_same_release_and_logs_nothing_confidential(dask_cluster, study, expected):
    command = study.start("--scheduler", dask_cluster.address, "--seed", SEED, fault=dask_cluster.trust)
    assert command.wait() == 0, command.text
    assert contents(study.out) == expected
    with pytest.raises(UserError, match="area 000000 breaks"):
        rule = {"where": {"sex": ["f"]}, "max": 0}
        study.run("bad", scheduler=dask_cluster.address, seed=SEED, overrides={"constraints": [rule]})
    fault = partial(signal_at, "rename .*/merged-", signal.SIGKILL)
    study.start("--workers", 1, "--seed", SEED, out="damaged", fault=fault).wait()
    (study.folder / "damaged/measurements/state.parquet/part-000000.parquet").write_bytes(b"")
    with pytest.raises(CheckError, match="is now damaged"):
        study.run("damaged", scheduler=dask_cluster.address, seed=SEED)
    wait_until(lambda: "Compute Failed" in dask_cluster.log.read_text())
    for secret in ("secret-people", str(SEED), "breaks"):
        assert secret not in dask_cluster.log.read_text()


def test_two_runs_on_one_cluster_share_no_noise(dask_cluster, study):
    for name in ("a", "b"):
        study.run(name, scheduler=dask_cluster.address)
    first, second = (contents(study.folder / name / "measurements") for name in ("a", "b"))
    assert not set(first.values()) & set(second.values())


@pytest.mark.parametrize("next_run", ["resumed", "begun anew"])
def test_a_task_that_outlives_its_run_cannot_add_its_draw(dask_cluster, study, next_run):
    dask_cluster.stop_once()
    command = study.start("--scheduler", dask_cluster.address, fault=dask_cluster.trust)
    worker = stopped_worker(dask_cluster.folder, "measure")
    try:
        command.kill()
        command.wait()
        held = {path.read_bytes() for path in study.workspace.glob("*/receipts/.*")}
        assert any(each.startswith(b"PAR1") for each in held)
        if next_run == "begun anew":
            for folder in (study.out, study.workspace):
                folder.rename(folder.with_name(f"old{folder.name}"))
        study.run()
        finished = contents(study.out)
    finally:
        os.kill(worker, signal.SIGCONT)
    idle = partial(dask_cluster.client.run, lambda dask_worker: dask_worker.state.executing_count)
    wait_until(lambda: not any(idle().values()))
    assert contents(study.out) == finished
    assert not study.workspace.exists()


def test_workers_that_cannot_use_the_storage_or_have_other_code_are_refused(dask_cluster, study, monkeypatch):
    with (
        pytest.raises(UserError, match="needs this storage at the same path"),
        cluster.open_scheduler(1, dask_cluster.address, study.folder / "not-mounted"),
    ):
        pass
    monkeypatch.setattr("topdown.release.manifest.VERSION", "99")
    with pytest.raises(UserError, match="but this is 99"):
        study.run(scheduler=dask_cluster.address)
    assert study.charges() == 0


@pytest.mark.parametrize("address", ["tcp://127.0.0.1:{}", "nonsense://127.0.0.1:{}", "tls://127.0.0.1:{}"])
def test_a_scheduler_that_cannot_be_reached_costs_nothing(study, monkeypatch, address):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 0.2)
    before = contents(study.folder)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match="cannot use the Dask scheduler at"):
            study.run(scheduler=address.format(deaf.getsockname()[1]), overrides={"input.public": True})
    assert contents(study.folder) == before


def small_cluster(protocols, security=None, memory_limit=0):
    """A scheduler and one worker in this process."""
    common = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "security": security}
    listening = {"protocol": protocols, "port": [0] * len(protocols), "dashboard": False}
    return SpecCluster(
        {0: {"cls": Worker, "options": common | {"nthreads": 1, "memory_limit": memory_limit}}},
        {"cls": Scheduler, "options": common | listening},
        security=security,
        silence_logs=logging.CRITICAL,
    )


def test_a_scheduler_without_tls_is_sent_nothing_unless_the_input_is_public(tmp_path):
    study = Study.write(tmp_path)
    before = contents(study.folder)
    with small_cluster(["tcp"]) as plain:
        for address in plain.scheduler_address, plain.scheduler_address.removeprefix("tcp://"):
            with pytest.raises(UserError, match="does not use TLS"):
                study.run(scheduler=address)
        assert not any(name.startswith("Client") for name in plain.scheduler.get_events())
        assert contents(study.folder) == before
        assert study.run(scheduler=plain.scheduler_address, overrides={"input.public": True}).private


@pytest.mark.parametrize(
    ("protocols", "memory_limit", "message"),
    [(["tls"], "4GB", "--memory-limit 0"), (["tls", "tcp"], 0, "scheduler at tcp://.* does not use TLS")],
)
def test_a_cluster_that_spills_or_also_listens_without_tls_is_refused(
    tmp_path, protocols, memory_limit, message
):
    study, own = Study.write(tmp_path), Security.temporary()
    own.require_encryption = False
    with (
        small_cluster(protocols, own, memory_limit) as leaky,
        dask.config.set(trusting(own)),
        pytest.raises(UserError, match=message),
    ):
        study.run(scheduler=leaky.scheduler_address)
    assert study.charges() == 0


def test_a_killed_run_leaves_no_readable_count_and_is_finished_from_its_input(tmp_path):
    study, count = Study.write(tmp_path), 0x1234567
    with (study.folder / "secret-people.csv").open("a") as file:
        file.write(f"000000,x,0,{count}\n")
    study.pipeline.write_text(study.pipeline.read_text().replace('["f", "m"]', '["f", "m", "x"]'))
    study.start("--workers", 1, fault=partial(signal_at, HELD, signal.SIGKILL)).wait()
    left = [path.read_bytes() for path in study.workspace.glob("*/confidential*/counts*/*")]
    assert len(left) > 1
    assert not any(count.to_bytes(4, "little") in each or bytes(8) in each for each in left)
    assert study.run().private
    assert study.charges() == 1


@pytest.mark.parametrize("step", [(Curator, "tally"), (Measurer, "_draw")])
@pytest.mark.parametrize("error", [MemoryError("shape (31337,)"), OSError(5, "after 31337 bytes")])
def test_an_error_on_true_counts_carries_none_of_its_text(tmp_path, monkeypatch, step, error):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(*step, fail)
    with pytest.raises((CheckError, OSError)) as caught:
        Study.write(tmp_path).run()
    assert b"31337" not in pickle.dumps(caught.value)
    assert caught.value.__context__ is None
    assert caught.traceback[-1].path == Path(measuring.__file__)
