"""`topdown replicate`: repeat a release's method on its own tables, for margins of error."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from topdown.common.errors import UserError
from topdown.common.files import flush, replacing
from topdown.common.schedule import progress
from topdown.common.scratch import lock
from topdown.engine.cluster import open_scheduler, processes_for
from topdown.engine.costs import estimate_costs
from topdown.pipeline.model import PathName
from topdown.pipeline.products import PLAIN
from topdown.publish.replicates import folder as stored
from topdown.publish.replicates.repeating import Original, totals_of
from topdown.release.outputs import new_folder
from topdown.release.products import open_products
from topdown.release.reader import Release
from topdown.release.summary import SEEDED

FEWEST_RUNS, MOST_RUNS = 2, 999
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

    It reads no input and spends no budget. Given an `out` that it began before, it makes the runs that are
    missing. `tied_to` are the releases that this one borrows from, unless they lie beside it. `workers` and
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
        try:
            _complete(original, _Job(Path(release).resolve(), sources, folder), runs, workers, scheduler)
            runs = max(runs, index["runs"])
            stored.write_index(folder, original.release, runs, index["files"])
        finally:
            shutil.rmtree(folder / ".scratch", ignore_errors=True)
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

    @cached_property
    def original(self) -> Original:
        return Original.open(self.release, self.tied_to)

    @property
    def scratch(self) -> Path:
        return self.out / ".scratch"


def _complete(original: Original, job: _Job, runs: int, workers: int | None, address: str | None) -> None:
    """Make whatever is missing."""
    release = original.release
    job.scratch.mkdir(exist_ok=True)
    if not (job.out / stored.TOTALS).exists():
        with progress("Estimating the release's totals"), replacing(job.out / stored.TOTALS) as path:
            stored.write_totals(
                path, release, totals_of(release, original.truth), original.estimates(job.scratch)
            )
            flush(path)
    missing = [run for run in range(1, runs + 1) if not stored.run_folder(job.out, run).exists()]
    if missing:
        processes = min(_processes(release, len(missing), workers), len(missing))
        with open_scheduler(processes, address, job.scratch, public=original.private) as scheduler:
            for _ in scheduler.each("Replicating", _make, {run: (job, run) for run in missing}):
                pass


def _processes(release: Release, runs: int, asked: int | None) -> int:
    costs = estimate_costs(release.design, release.batched)
    return processes_for(replace(costs, core_seconds=costs.core_seconds * runs), asked)


def _make(job: _Job, run: int) -> None:
    """A run's folder appears whole or not at all. Dask may run a task twice, with the same result."""
    release, target = job.original.release, stored.run_folder(job.out, run)
    with TemporaryDirectory(dir=job.scratch) as scratch:
        replica, draft = job.original.repeat(run, Path(scratch)), Path(scratch) / target.name
        draft.mkdir()
        stored.write_tables(draft, release, replica.tables, replica.sums)
        stored.write_totals(
            draft / stored.TOTALS, release, totals_of(release, replica.tables), replica.estimates
        )
        for path in draft.rglob("*"):
            flush(path)
        if not target.exists():
            draft.rename(target)
