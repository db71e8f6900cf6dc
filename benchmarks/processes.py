"""Time, memory and disk of a whole `topdown` command, with every process that it starts."""

import itertools
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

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


def measure(*arguments: object, disk: Path = Path()) -> Usage:
    """Run `topdown` with the arguments. `disk` lies on the file system to watch."""
    command = [sys.executable, "-m", "topdown", *map(str, arguments)]
    memory, grown, used = 0, 0, shutil.disk_usage(disk).used
    with tempfile.TemporaryFile("w+") as log:
        start = time.monotonic()
        process = psutil.Popen(command, stdout=log, stderr=log)
        family, samples = [process], itertools.count()
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                if next(samples) % 10 == 0:  # Listing all processes is slow enough to disturb the run.
                    family = [process, *process.children(recursive=True)]
                memory = max(memory, sum(each.memory_info().rss for each in family))
            grown = max(grown, shutil.disk_usage(disk).used - used)
            time.sleep(_SAMPLE_SECONDS)
        seconds = time.monotonic() - start
        log.seek(0)
        output = log.read()
    if process.returncode:
        raise subprocess.SubprocessError(f"{' '.join(command)} failed:\n{output}")
    stages = {name: float(took) for name, took in re.findall(r"^(\w[\w ]*) took ([\d.]+) s", output, re.M)}
    return Usage(seconds, memory, grown, stages, output)
