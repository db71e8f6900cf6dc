"""The stages that put a release's folder together, in order. None sees a true count.

`measuring` has the stages that do, and `driver` makes the tables.
"""

import json
import os
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq

from topdown.common.files import create_exclusively, flush, hash_file, replacing
from topdown.common.schedule import Scheduler, progress
from topdown.engine.driver import Driver, Pass, published_counts
from topdown.engine.storage import Job
from topdown.geography.batches import Batch, BatchedGeography
from topdown.privacy.store import Run, commit_once
from topdown.release import manifest
from topdown.release.borrowing import borrow
from topdown.release.checks import check_release
from topdown.release.manifest import list_files
from topdown.release.parts import Kind, encode_answers
from topdown.release.reader import GEOGRAPHY, Release, exact_kinds
from topdown.release.statistics import fitted_at


@dataclass(frozen=True)
class Stages:
    job: Job
    batched: BatchedGeography
    scheduler: Scheduler
    waits: bool = False
    """Whether the borrowed counts come only after the draw, from a product that is drawn with this one."""

    def prepare(self) -> None:
        """Lay out the scratch folders, and share the geography."""
        job = self.job
        for depth, batches in enumerate(self.batched.batches):
            fitted = [each.fitted for each in fitted_at(job.design, depth, job.format_version)]
            for kind in *fitted, *exact_kinds(job.design.rules, batches[0]):
                job.staged.path(kind, batches[0]).parent.mkdir(parents=True, exist_ok=True)
        job.share_areas(self.batched)

    def borrow(self, sources: Sequence[Release]) -> None:
        """Take the counts that ties and bounds need from earlier releases."""
        if sources:
            shutil.rmtree(self.job.work.folder / "borrowed", ignore_errors=True)
            self.job.work.spill("borrowed", borrow(self.job.design.rules, self.batched.geography, sources))
            # Only this process has the key to what it has spilt.
            Scheduler().over("Borrowing", self.batched.batches[-1], _stage_borrowed, self.job)

    def adopt_facts(self, other: Release) -> None:
        """Take the invariants and borrowed counts from the release whose measurements are used again."""
        for batch in self.batched.all:
            for kind in self._facts(batch):
                shutil.copyfile(other.part(kind, batch), self.job.staged.path(kind, batch))

    def _facts(self, batch: Batch) -> list[Kind]:
        return [
            kind for kind in exact_kinds(self.job.design.rules, batch) if kind != "ties" or not self.waits
        ]

    def bound(self) -> None:
        """Refuse rules that cannot be met."""
        Driver(self.job, self.batched, self.scheduler).bound()

    def drawn_parts(self) -> dict[tuple[Kind, Batch], Path]:
        """Where the draws go. Their folders are made."""
        parts: dict[tuple[Kind, Batch], Path] = {
            (kind, batch): self.job.published.path(kind, batch)
            for batch in self.batched.all
            for kind in self.job.design.budget.draws(batch.depth)
        }
        for folder in {part.parent for part in parts.values()}:
            folder.mkdir(parents=True, exist_ok=True)
        return parts

    def adopt_draws(self, other: Release, run: Run) -> dict[Path, str]:
        """Commit copies of another release's draws, and return their hashes."""
        parts, hashes = self.drawn_parts(), {}
        with progress("Taking the measurements", len(parts), "file") as advance:
            for (kind, batch), part in parts.items():
                receipt = run.receipt(kind, batch.depth, batch.number)
                hashes[part] = commit_once(part, receipt, partial(_read_part, other, kind, batch))
                advance()
        return hashes

    def postprocess(self, measured: manifest.Manifest) -> Counter[str]:
        """Make and stage the tables of what the manifest says was measured. Returns the unusual events."""
        job, driver = self.job, Driver(self.job, self.batched, self.scheduler)
        events = driver.fit()
        for kind in job.design.pipeline.kinds:
            kind.fit(driver, self._as_release({**measured, "fallbacks": events}))
        driver.run(Pass("Writing tables", _publish, "light"))
        return events

    def commit_facts(self) -> dict[str, str]:
        """Put the geography and the exact answers in the release, and return their hashes."""
        out = self.job.out
        facts = [self.job.published.path(kind, b) for b in self.batched.all for kind in self._facts(b)]
        names = [GEOGRAPHY, *(path.relative_to(out).as_posix() for path in facts)]
        return self._copy_in("Storing the public facts", names)

    def finish(self, measured: manifest.Manifest, workers: int) -> Release:
        """Copy the tables in, verify the release, and only then write its manifest."""
        out, hashes = self.job.out, measured["files"]
        staged = [name for name in list_files(self.job.staged.folder) if not Path(name).name.startswith(".")]
        hashes = hashes | self._copy_in("Storing the tables", [name for name in staged if name not in hashes])
        for pattern in f".{manifest.NAME}.*", f".{GEOGRAPHY}.*", "*/*.parquet/.part-*":
            for leftover in out.glob(pattern):
                leftover.unlink(missing_ok=True)
        content = {key: value for key, value in measured.items() if key != "files"}
        content["files"] = dict(sorted(hashes.items()))
        text = json.dumps(content, indent=1, ensure_ascii=False) + "\n"
        release = self._as_release(json.loads(text))
        release.checked(out / GEOGRAPHY)
        check_release(release, workers)
        for path in out.rglob("*"):  # Their times would show how long each batch took to measure.
            os.utime(path)
        create_exclusively(out / manifest.NAME, text.encode(), mode=out.stat().st_mode & 0o666)
        return release

    def _as_release(self, content: manifest.Manifest) -> Release:
        """It is given what we hold already, as reading a nation's geography again would double its memory."""
        release = Release(self.job.out, content)
        release.design = self.job.design
        release.geography = self.batched.geography
        release.batched = self.batched
        return release

    def _copy_in(self, title: str, names: Sequence[str]) -> dict[str, str]:
        """Copy staged files to the release, and return their hashes. No power cut may then lose them."""
        out = self.job.out
        with progress(title, len(names), "file") as advance:
            for name in names:
                (out / name).parent.mkdir(parents=True, exist_ok=True)
                with replacing(out / name) as temporary:
                    shutil.copyfile(self.job.staged.folder / name, temporary)
                    flush(temporary)
                advance()
            for folder in {folder for name in names for folder in Path(name).parents}:
                flush(out / folder)
            return {name: hash_file(out / name) for name in names}


def stage_geography(job: Job, batched: BatchedGeography) -> None:
    table, path = batched.geography.table, job.staged.folder / GEOGRAPHY
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary:
        pq.write_table(table, temporary, compression="zstd", store_schema=False)


def _stage_borrowed(job: Job, batch: Batch) -> None:
    """Write the counts that a batch of smallest areas takes from earlier releases."""
    sizes = {each.name: each.size for each in job.design.rules.borrowed}
    size = sum(sizes.values())
    answers = job.work.gather("borrowed", batch.start, batch.stop).dense(len(batch), size)
    with replacing(job.staged.path("ties", batch)) as path:
        path.write_bytes(encode_answers(job.areas(batch).ids, sizes, answers))


def _publish(job: Job, batch: Batch) -> None:
    """Stage a batch's tables of every statistic."""
    fitted = fitted_at(job.design, batch.depth, job.format_version)
    if not all(job.staged.path(each.fitted, batch).exists() for each in fitted):
        areas = job.areas(batch)
        counts = published_counts(job, areas)
        for each in fitted:
            with replacing(job.staged.path(each.fitted, batch)) as path:
                each.write(path, job, areas, counts)


def _read_part(release: Release, kind: Kind, batch: Batch) -> bytes:
    return release.part(kind, batch).read_bytes()
