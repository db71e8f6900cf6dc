"""Time, memory and disk of a whole `topdown` command, with every process that it starts."""

import itertools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

GIB = 2**30
_SAMPLE_SECONDS = 0.1


@dataclass(frozen=True)
class Usage:
    seconds: float
    memory: int
    """The highest sum of the processes' resident sizes. Libraries that they share count once for each."""
    disk: int
    """The most that the file system's used space grew."""
    stages: dict[str, float]
    output: str


def start(arguments: Sequence[object], log: IO[str], checkout: Path | None = None) -> psutil.Popen:
    """`topdown` with the arguments. A `checkout` replaces the installed code."""
    command = [sys.executable, "-P", "-m", "topdown", *map(str, arguments)]
    environment = os.environ | ({"PYTHONPATH": str(checkout.resolve())} if checkout else {})
    return psutil.Popen(command, stdout=log, stderr=log, env=environment)


def measure(*arguments: object, disk: Path = Path(), checkout: Path | None = None) -> Usage:
    """Run `topdown` with the arguments. `disk` lies on the file system to watch."""
    memory, grown, used = 0, 0, shutil.disk_usage(disk).used
    with tempfile.TemporaryFile("w+") as log:
        began, process = time.monotonic(), start(arguments, log, checkout)
        family, samples = [process], itertools.count()
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                if next(samples) % 10 == 0:  # Listing all processes is slow enough to disturb the run.
                    family = [process, *process.children(recursive=True)]
                memory = max(memory, sum(each.memory_info().rss for each in family))
            grown = max(grown, shutil.disk_usage(disk).used - used)
            time.sleep(_SAMPLE_SECONDS)
        seconds = time.monotonic() - began
        log.seek(0)
        output = log.read()
    if process.returncode:
        raise subprocess.SubprocessError(f"{' '.join(process.args)} failed:\n{output}")
    stages = {name: float(took) for name, took in re.findall(r"^(\w[\w ]*) took ([\d.]+) s", output, re.M)}
    return Usage(seconds, memory, grown, stages, output)
