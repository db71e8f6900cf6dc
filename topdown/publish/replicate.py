"""`topdown replicate`: repeat a release's method on its own tables, for margins of error."""

import hashlib
import json
import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from topdown.common.errors import CheckError, UserError
from topdown.common.files import flush, replacing
from topdown.common.schedule import Scheduler, progress
from topdown.common.scratch import lock
from topdown.engine.cluster import open_scheduler, processes_for
from topdown.engine.costs import check_disk, estimate_costs
from topdown.pipeline.model import PathName
from topdown.pipeline.products import PLAIN
from topdown.publish.replicates import folder as stored
from topdown.publish.replicates.repeating import Original, Workplace
from topdown.release.manifest import versions
from topdown.release.outputs import new_folder
from topdown.release.products import open_products
from topdown.release.summary import SEEDED

FEWEST_RUNS, MOST_RUNS = 2, 999
_FEW_BATCHES = 8
"""So few batches of smallest areas cannot keep workers busy, so each worker makes whole replicates."""
_log = logging.getLogger("topdown")


def replicate(
    release: PathName,
    out: PathName,
    *,
    runs: int = 20,
    tied_to: Sequence[PathName] = (),
    workers: int | None = None,
    scheduler: str | None = None,
) -> Path:
    """Repeat the release's method `runs` times, with its tables as the truth, and return the folder `out`.

    It reads no input and spends no budget. Given an `out` that it began before, it goes on where that
    stopped. `tied_to` are the releases that this one borrows from, unless they lie beside it. `workers` and
    `scheduler` are as for `run`. Of several products, each has its replicates in `out`/NAME.
    """
    if PLAIN not in (products := open_products(release)):
        for name, product in products.items():
            replicate(
                product.folder,
                Path(out, name),
                runs=runs,
                tied_to=tied_to,
                workers=workers,
                scheduler=scheduler,
            )
        return Path(out)
    if not FEWEST_RUNS <= runs <= MOST_RUNS:
        raise UserError(f"--runs: must be from {FEWEST_RUNS} to {MOST_RUNS}, not {runs}")
    folder, sources = Path(out).resolve(), tuple(Path(each).resolve() for each in tied_to)
    original = Original.open(Path(release), sources)
    if not (folder / stored.NAME).exists():
        with new_folder(Path(out), confidential=not original.private) as scratch:
            stored.write_index(scratch, original.release, 0, {})
    index = stored.read_index(Path(out), original.release)
    with lock(folder / ".lock", f"another command is working on {out}"):
        job = _Job(Path(release).resolve(), sources, folder, _scratch(folder))
        try:
            _complete(original, job, runs, workers, scheduler)
            runs = max(runs, index["runs"])
            stored.write_index(folder, original.release, runs, index["files"])
            shutil.rmtree(job.scratch.parent, ignore_errors=True)
        except (CheckError, ValueError):  # These may be the fault of what was kept.
            shutil.rmtree(job.scratch.parent, ignore_errors=True)
            raise
        finally:
            (folder / ".lock").unlink()
    _log.info("%s holds %s replicates. Give it to tabulate or export with --replicates", out, runs)
    if not original.private:
        folder.chmod(0o700)
        _log.warning(SEEDED)
    return Path(out)


@dataclass(frozen=True, eq=False)
class _Job:
    """What a worker is sent. It opens the releases for itself, once."""

    release: Path
    tied_to: tuple[Path, ...]
    out: Path
    scratch: Path

    @cached_property
    def original(self) -> Original:
        return Original.open(self.release, self.tied_to)


def _scratch(folder: Path) -> Path:
    """Unfinished work is not flushed to disk. So it serves until the machine restarts, and one version."""
    stamp = hashlib.sha256(json.dumps([psutil.boot_time(), versions()]).encode()).hexdigest()[:16]
    scratch = folder / ".scratch" / stamp
    if not scratch.exists():
        shutil.rmtree(scratch.parent, ignore_errors=True)
        scratch.mkdir(parents=True)
    return scratch


def _complete(original: Original, job: _Job, runs: int, workers: int | None, address: str | None) -> None:
    """Make whatever is missing."""
    release, totals = original.release, job.out / stored.TOTALS
    missing = [run for run in range(1, runs + 1) if not stored.run_folder(job.out, run).exists()]
    if not missing and totals.exists():
        return
    costs = estimate_costs(release.design, release.batched)
    if not any(job.scratch.iterdir()):
        check_disk(job.scratch, costs.scratch_bytes)
    processes = processes_for(replace(costs, core_seconds=costs.core_seconds * len(missing)), workers)
    processes = min(processes, max(len(missing), costs.batches))
    with open_scheduler(processes, address, job.scratch, public=original.private) as scheduler:
        place = Workplace(job.scratch, job.scratch / "release", scheduler)
        original.prepare(place)
        if not totals.exists():
            with replacing(totals) as path:
                stored.write_totals(path, release, *original.totals(place))
                flush(path)
        if scheduler.client and costs.batches <= _FEW_BATCHES:
            for _ in scheduler.each("Replicating", _make_alone, {run: (job, run) for run in missing}):
                pass
            return
        with progress("Replicating", len(missing), "run") as advance:
            for run in missing:
                _make(original, job, run, job.scratch / f"run-{run}", scheduler)
                advance()


def _make_alone(job: _Job, run: int) -> None:
    """Dask may run a task twice, with the same result."""
    with TemporaryDirectory(dir=job.scratch) as folder:
        _make(job.original, job, run, Path(folder, "run"), None)


def _make(original: Original, job: _Job, run: int, within: Path, scheduler: Scheduler | None) -> None:
    """A run's folder appears whole or not at all."""
    target, draft = stored.run_folder(job.out, run), within / "draft"
    original.repeat(run, Workplace(job.scratch, within, scheduler)).write(draft)
    for path in list(draft.rglob("*")):
        if path.name.startswith("."):  # Left by a worker that was killed.
            path.unlink()
        else:
            flush(path)
    if not target.exists():
        draft.rename(target)
    shutil.rmtree(within)
