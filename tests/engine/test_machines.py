"""Shares, containers, caches and clusters as offices have them, each played by a mock."""

import errno
import fcntl
import importlib.util
import logging
import os
import stat
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numba
import pytest
from processes import ENVIRONMENT, PATIENCE, Study
from reports import village

import topdown
from topdown import UserError
from topdown.common import files, schedule
from topdown.engine import cluster
from topdown.engine.costs import PROCESS_BYTES, Costs

GIB = 2**30


def release(folder):
    settings, frames = village()
    settings["privacy"]["ledger"] = {"path": str(folder / "ledger.db"), "limit": {"rho": 1}}
    return topdown.run(settings, folder / "out", workers=1, **frames)


def failing(real, number, when=lambda *_: True):
    def call(*arguments, **options):
        if when(*arguments):
            raise OSError(number, os.strerror(number))
        return real(*arguments, **options)

    return call


@pytest.mark.parametrize(
    ("module", "name", "number", "step"),
    [
        (fcntl, "flock", errno.ENOLCK, "lock a file"),
        (fcntl, "flock", errno.ENOSYS, "lock a file"),
        (Path, "hardlink_to", errno.EPERM, "make a hard link"),
        (os, "fsync", errno.EINVAL, "write a file to last"),
    ],
)
def test_a_share_that_lacks_something_is_named_before_the_charge(
    tmp_path, monkeypatch, module, name, number, step
):
    with monkeypatch.context() as share:
        share.setattr(module, name, failing(None, number))
        with pytest.raises(UserError, match=f"cannot {step} in {tmp_path}/.out.topdown"):
            release(tmp_path)
    assert not (tmp_path / "ledger.db").exists() and not (tmp_path / "out").exists()


def test_a_release_folder_that_is_mounted_from_a_share_is_tried_too(tmp_path, monkeypatch):
    out = tmp_path / "out"
    out.mkdir()
    link = failing(Path.hardlink_to, errno.EPERM, lambda path, _: path.is_relative_to(out))
    with monkeypatch.context() as share:
        share.setattr(Path, "hardlink_to", link)
        with pytest.raises(UserError, match=f"hard link in {out}:"):
            release(tmp_path)
    assert list(tmp_path.rglob("*")) == [out]
    (out / ".topdown-trial").touch()  # As a trial that was killed leaves it.
    assert release(tmp_path).private and not list(out.glob(".*"))


def test_a_share_that_gives_new_folders_away_is_refused_before_the_charge(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(UserError, match=f"new folder {tmp_path}/.out.topdown to another user"):
        release(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_share_that_cannot_sync_folders_takes_a_release_but_a_failing_disk_is_heard(tmp_path, monkeypatch):
    def is_folder(descriptor):
        return stat.S_ISDIR(os.fstat(descriptor).st_mode)

    monkeypatch.setattr(os, "fsync", failing(os.fsync, errno.EINVAL, is_folder))
    assert release(tmp_path).private
    monkeypatch.setattr(os, "fsync", failing(None, errno.EIO))
    with pytest.raises(OSError, match="Input/output"):
        files.flush(tmp_path)


@pytest.fixture
def load_loop(tmp_path, monkeypatch):
    """Gives a compiled loop as a new process would have it."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    source = tmp_path / "loop.py"
    source.write_text(
        "from topdown.postprocess.compiled import compiled\n@compiled\ndef twice(x):\n    return 2 * x\n"
    )

    def load():
        spec = importlib.util.spec_from_file_location("loop", source)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "loop", module)
        spec.loader.exec_module(module)
        return module.twice

    return load


@pytest.mark.parametrize("ending", ["nbi", "nbc"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_damaged_cache_is_replaced(tmp_path, load_loop, ending, kept):
    load_loop()(1)
    (path,) = tmp_path.rglob(f"*.{ending}")
    os.truncate(path, int(kept * path.stat().st_size))
    assert load_loop()(2) == 4
    loop = load_loop()
    assert loop(3) == 6 and loop.stats.cache_hits


def test_a_damaged_cache_on_a_full_disk_stops_nothing(tmp_path, load_loop, monkeypatch):
    load_loop()(1)
    next(tmp_path.rglob("*.nbi")).write_bytes(b"")
    monkeypatch.setattr(os, "replace", failing(os.replace, errno.ENOSPC, lambda _, to: ".nb" in str(to)))
    assert load_loop()(2) == 4


@pytest.mark.parametrize(("limit", "expected"), [(1000, 64), (8, 7), (2, 1), (0.5, 1)])
def test_the_default_workers_fit_in_the_containers_memory(monkeypatch, limit, expected):
    monkeypatch.setattr(schedule, "CPU_COUNT", 64)
    monkeypatch.setattr("distributed.system.memory_limit", lambda: int(limit * GIB))
    costs = Costs(
        0,
        1000,
        100,
        main_bytes=GIB,
        batch_bytes=[GIB - PROCESS_BYTES] * 100,
        release_bytes=0,
        scratch_bytes=0,
    )
    assert cluster.processes_for(costs, None) == expected
    assert cluster.processes_for(costs, 12) == 12
    assert cluster.processes_for(replace(costs, core_seconds=1), None) == 1


def python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    environment = os.environ | ENVIRONMENT | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE)


def test_windows_is_told_of_wsl_in_one_sentence():
    done = python("import sys; sys.platform = 'win32'; sys.modules['fcntl'] = None; import topdown.cli.entry")
    assert done.returncode == 1 and "WSL" in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.slow
def test_workers_start_under_a_temporary_folder_too_long_for_a_socket(tmp_path):
    study, long = Study.write(tmp_path / "study"), tmp_path / ("t" * 120)
    long.mkdir()
    arguments = "run", study.folder / "pipeline.yaml", "--out", study.out, "--workers", 2
    done = python("import topdown.__main__", *arguments, TMPDIR=str(long))
    assert done.returncode == 0 and (study.out / "manifest.json").exists(), done.stderr


@pytest.mark.slow
def test_an_adaptive_cluster_with_no_workers_is_made_to_start_one():
    from distributed import LocalCluster

    quiet = {"dashboard_address": "127.0.0.1:0", "silence_logs": logging.CRITICAL}
    with LocalCluster(n_workers=0, processes=False, protocol="tcp", host="127.0.0.1", **quiet) as adaptive:
        adaptive.adapt(minimum=0, maximum=1, interval="50ms")
        with cluster.open_scheduler(1, adaptive.scheduler_address, public=True) as scheduler:
            assert scheduler.client.nthreads()
            assert dict(scheduler.each("Trying", abs, {"one": (-1,)})) == {"one": 1}
