"""The `topdown` command in real processes, and a small study to run it on.

Each process is forked from a server that has loaded the libraries, which would take seconds every time.
"""

import atexit
import json
import os
import signal
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from multiprocessing import forkserver, get_context
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import psutil

import topdown
from topdown.cli.entry import main

ENVIRONMENT = {"PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[:2]))}
PATIENCE = 120
"""Seconds. It only turns a hang into a failure."""


@dataclass(frozen=True)
class Study:
    """A pipeline with a ledger, its files and its release, all in `folder`."""

    folder: Path

    @staticmethod
    def write(folder, blocks=12):
        rng, ids = np.random.default_rng(0), [f"{k * 3 // blocks}{k // 4:04}{k % 4}" for k in range(blocks)]
        people = pd.MultiIndex.from_product([ids, ["f", "m"], [0, 1]], names=["id", "sex", "age"])
        folder.mkdir(exist_ok=True)
        pd.DataFrame({"n": rng.poisson(5, len(people))}, people).to_csv(folder / "secret-people.csv")
        pd.DataFrame({"id": ids}).to_csv(folder / "areas.csv", index=False)
        levels = {"state": {"prefix": 1}, **({"tract": {"prefix": 4}} if blocks > 99 else {})}
        settings = {
            "input": {"path": "secret-people.csv", "area": "id", "count": "n"},
            "geography": {"path": "areas.csv", "area": "id", "levels": levels | {"block": {"prefix": 6}}},
            "attributes": {"sex": ["f", "m"], "age": [0, 1]},
            "queries": {"total": [], "detailed": ["sex", "age"]},
            "privacy": {"rho": "1/8", "ledger": {"path": "ledger.db", "limit": {"rho": "1/4"}}},
            "invariants": {"state": ["total"]},
        }
        (folder / "pipeline.yaml").write_text(json.dumps(settings))
        return Study(folder)

    @property
    def pipeline(self):
        return self.folder / "pipeline.yaml"

    @property
    def out(self):
        return self.folder / "out"

    @property
    def workspace(self):
        return self.folder / ".out.topdown"

    def run(self, out="out", **options):
        """Run in this process."""
        return topdown.run(self.pipeline, self.folder / out, **{"workers": 1, **options})

    def start(self, *options, out="out", fault=None):
        return Command(["run", self.pipeline, "--out", self.folder / out, *options], fault)

    def charges(self):
        try:
            return len(topdown.ledger(self.folder / "ledger.db").entries)
        except topdown.UserError:
            return 0

    def draws(self):
        """Whatever somebody who copies the measurements now would get, hidden files too."""
        return contents(self.out / "measurements")


class Command:
    """A process with a session of its own. It calls `fault`, if any, and then the command."""

    def __init__(self, arguments, fault=None):
        context = _warm_context()
        self._output, writer = context.Pipe(duplex=False)
        state = os.environ["XDG_STATE_HOME"]  # The server has that of the test which started it.
        self._process = context.Process(
            target=_execute, args=(list(map(str, arguments)), fault, writer, state)
        )
        self._process.start()
        self.pid = self._process.pid
        self.text = ""
        writer.close()
        _unfinished.add(self)

    def wait(self):
        """The exit status. No process of the session may be left."""
        try:
            self._process.join(PATIENCE)
            wait_until(lambda: not self.family())
        finally:
            self.kill()
        with open(self._output.fileno(), closefd=False) as output:
            self.text += output.read()
        return self._process.exitcode

    def wait_until_stopped(self):
        wait_until(lambda: is_stopped(self.pid))

    def family(self):
        found = []
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if os.getsid(pid) == self.pid and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    found.append(psutil.Process(pid))
        return found

    def kill(self):
        _unfinished.discard(self)
        if self.family():
            os.killpg(self.pid, signal.SIGKILL)


_unfinished = set()


def kill_unfinished():
    for command in list(_unfinished):
        command.kill()


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return result


@cache
def _warm_context():
    forkserver.set_forkserver_preload(["warm"])
    with patch.dict(os.environ, ENVIRONMENT):
        forkserver.ensure_running()
    atexit.register(kill_unfinished)
    return get_context("forkserver")


def _execute(arguments, fault, output, state):
    os.environ["XDG_STATE_HOME"] = state
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it ignored.
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    sys.stdout = os.fdopen(1, "w", closefd=False)  # The old one still takes it for a file that can seek.
    if fault:
        fault()
    sys.argv = ["topdown", *arguments]
    sys.exit(main())
