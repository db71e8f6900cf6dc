"""The stages of a run that see no true counts, in order. `measuring` has the others."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq

from topdown.common.errors import UserError
from topdown.common.files import create_exclusively, flush, hash_file, replacing
from topdown.common.schedule import Scheduler, downward_graph, flat_graph, progress, upward_graph
from topdown.engine import tasks
from topdown.engine.job import Job
from topdown.engine.sum_tasks import stage_sums
from topdown.geography.batches import Batch, BatchedGeography
from topdown.privacy.store import commit_once, receipt_of
from topdown.release import manifest
from topdown.release.checks import check_release
from topdown.release.manifest import list_files
from topdown.release.parts import Kind
from topdown.release.reader import GEOGRAPHY, Release, drawn_kinds, exact_kinds
from topdown.release.ties import borrow


@dataclass(frozen=True)
class Stages:
    job: Job
    batched: BatchedGeography
    scheduler: Scheduler

    def prepare(self) -> None:
        """Lay out the scratch folders, and share the geography."""
        job = self.job
        job.receipts.mkdir(exist_ok=True)
        for batches in self.batched.batches:
            kinds: list[Kind] = ["counts", *exact_kinds(job.design.rules, batches[0])]
            for kind in kinds:
                job.staged.path(kind, batches[0]).parent.mkdir(parents=True, exist_ok=True)
        job.share_areas(self.batched)

    def borrow(self, sources: Sequence[Release]) -> None:
        """Take the counts that ties and bounds need from earlier releases."""
        if sources:
            shutil.rmtree(self.job.work.folder / "borrowed", ignore_errors=True)
            self.job.work.spill("borrowed", borrow(self.job.design.rules, self.batched.geography, sources))
            self.scheduler.run(
                "Borrowing", flat_graph("borrow", self.batched.batches[-1], tasks.stage_borrowed, self.job)
            )

    def adopt_facts(self, other: Release) -> None:
        """Take the invariants and borrowed counts from the release whose measurements are used again."""
        for batch in self.batched.all:
            for kind in exact_kinds(self.job.design.rules, batch):
                shutil.copyfile(other.part(kind, batch), self.job.staged.path(kind, batch))

    def bound(self) -> None:
        """Pass the bounds up the tree, and refuse rules that cannot be met."""
        faults = self.scheduler.run_light("Bounding", "bound", self.batched.all, tasks.bound, self.job)
        for batch in reversed(self.batched.all):
            if fault := faults[batch]:
                raise UserError(fault)

    def drawn_parts(self) -> dict[tuple[Kind, Batch], Path]:
        """Where the measurements and medians go. Their folders are made."""
        parts: dict[tuple[Kind, Batch], Path] = {
            (kind, batch): self.job.published.path(kind, batch)
            for batch in self.batched.all
            for kind in drawn_kinds(self.job.design.budget, batch)
        }
        for folder in {part.parent for part in parts.values()}:
            folder.mkdir(parents=True, exist_ok=True)
        return parts

    def adopt_draws(self, other: Release) -> dict[Path, str]:
        """Commit copies of another release's measurements and medians, and return their hashes."""
        parts, hashes = self.drawn_parts(), {}
        with progress("Taking the measurements", len(parts), "file") as advance:
            for (kind, batch), part in parts.items():
                hashes[part] = self._copy(other, kind, batch)
                advance()
        return hashes

    def postprocess(self) -> Counter[str]:
        """Make and stage the tables. Returns the count of unusual events."""
        batches = self.batched.all
        self.scheduler.run("Estimating", upward_graph("estimate", batches, tasks.estimate, self.job))
        events = self.scheduler.run(
            "Fitting and rounding", downward_graph("split", batches, tasks.split, self.job)
        )
        self.scheduler.run_light("Writing tables", "publish", batches, tasks.publish, self.job)
        stage_sums(self.job, self.batched, self.scheduler)
        return sum(events.values(), Counter[str]())

    def commit_facts(self) -> dict[str, str]:
        """Put the geography and the exact answers in the release, and return their hashes."""
        out, rules = self.job.out, self.job.design.rules
        facts = [self.job.published.path(kind, b) for b in self.batched.all for kind in exact_kinds(rules, b)]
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
        release = Release(out, json.loads(text))
        # Reading a nation's geography again would double its memory.
        release.batched, release.design = self.batched, self.job.design
        release.checked(out / GEOGRAPHY)
        check_release(release, workers)
        for path in out.rglob("*"):  # Their times would show how long each batch took to measure.
            os.utime(path)
        create_exclusively(out / manifest.NAME, text.encode(), mode=out.stat().st_mode & 0o666)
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

    def _copy(self, other: Release, kind: Kind, batch: Batch) -> str:
        part = self.job.published.path(kind, batch)
        receipt = receipt_of(self.job.receipts, kind, batch.depth, batch.number)
        return commit_once(part, receipt, lambda: other.part(kind, batch).read_bytes())


def stage_geography(job: Job, batched: BatchedGeography) -> None:
    table, path = batched.geography.table, job.staged.folder / GEOGRAPHY
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary:
        pq.write_table(table, temporary, compression="zstd", store_schema=False)
