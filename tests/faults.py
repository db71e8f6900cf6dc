"""Faults for real processes. They hang on Python's audit events, so the product needs no hooks.

Dask workers load this module as a preload, so it imports nothing heavy.
"""

import itertools
import json
import os
import re
import resource
import signal
import sys
from contextlib import suppress
from pathlib import Path

_CHANGES = {"os.link", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "shutil.copyfile", "sqlite3.connect"}


def on_change(pattern, act):
    """Call `act` just before each change to the disk whose event and paths match."""

    def hook(event, arguments):
        if event in _CHANGES and re.search(pattern, " ".join([event, *map(str, arguments[:2])])):
            act()

    sys.addaudithook(hook)


def signal_at(pattern, number, nth=1, group=False):
    """Send a signal to this process, or as a terminal does to its group, at the nth matching change."""
    seen = itertools.count(1)
    on_change(pattern, lambda: next(seen) == nth and os.kill(0 if group else os.getpid(), number))


def fill_disk_at(pattern):
    """From then on the system refuses to write to any file."""
    on_change(pattern, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)))


def signal_workers_at(patterns, number, folder, once=True):
    """Have a local cluster's worker signal itself at each pattern. A file in `folder` says who did."""
    os.environ["DASK_DISTRIBUTED__WORKER__PRELOAD"] = '["faults"]'
    os.environ["WORKER_FAULTS"] = json.dumps([patterns, number, str(folder), once])
    import dask

    dask.config.refresh()


def dask_setup(worker):
    patterns, number, folder, once = json.loads(os.environ["WORKER_FAULTS"])

    def strike(name):
        with suppress(FileExistsError):
            with (Path(folder) / f"struck-{name}").open("x" if once else "w") as file:
                file.write(str(os.getpid()))
            os.kill(os.getpid(), signal.Signals(number))

    for name, pattern in patterns.items():
        on_change(pattern, lambda name=name: strike(name))


def break_solvers(*names):
    """Make solvers give up, as they do at their iteration limit."""
    from importlib import import_module

    for name in names:
        module = import_module(f"topdown.postprocess.fit.{name}")
        module.solve = lambda *problem, solve=module.solve: (solve(*problem)[0], False)
