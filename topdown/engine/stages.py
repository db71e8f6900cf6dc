"""The stages of a run that see no true counts, in order. `measuring` has the others."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from topdown.common.arrays import Counts, Ints
from topdown.common.errors import UserError
from topdown.common.files import create_exclusively, flush, hash_file, replacing
from topdown.common.schedule import Scheduler, downward_graph, flat_graph, progress, upward_graph
from topdown.common.schema import Bounds
from topdown.common.scratch import READING, WRITING, Scratch
from topdown.engine import steps
from topdown.engine.driver import thread_pools
from topdown.engine.passes import downward, upward
from topdown.engine.sum_fitting import SumFit, sum_distance
from topdown.geography.batches import Areas, Batch, BatchedGeography
from topdown.pipeline.design import Design
from topdown.pipeline.rules import Facts
from topdown.pipeline.statistics import sums_at
from topdown.privacy.store import commit_once, receipt_of
from topdown.release import manifest
from topdown.release.borrowing import borrow
from topdown.release.checks import check_release
from topdown.release.manifest import FORMAT_VERSION, list_files, restore_pipeline
from topdown.release.measurements import MeasurementLayout, read_measurements
from topdown.release.parts import Kind, Parts, encode_answers, read_counts, write_counts
from topdown.release.reader import GEOGRAPHY, Release, drawn_kinds, exact_kinds, load_facts
from topdown.release.sum_parts import read_noisy_sums, read_sums, write_sums


@dataclass(frozen=True)
class Job:
    """It is sent to the workers, whose logs show its `repr`. Nothing in it can open true counts."""

    out: Path
    workspace: Path
    pipeline: str = field(repr=False)
    """The public pipeline, as JSON."""
    format_version: int = FORMAT_VERSION
    """Of the release. A run ends in the version in which it began, or that of the measurements it uses."""

    @property
    def design(self) -> Design:
        return _design(self.pipeline)

    def load(self) -> None:
        """Work out the design now, ahead of the first task."""
        _design(self.pipeline)

    @property
    def work(self) -> Scratch:
        """Results of post-processing, which a resumed run keeps."""
        return Scratch(self.workspace / "work")

    @property
    def staged(self) -> Parts:
        """The release's files other than its measurements, until all are ready."""
        return Parts(self.workspace / "work" / "release", self.design.pipeline.levels)

    @property
    def published(self) -> Parts:
        return Parts(self.out, self.design.pipeline.levels)

    @property
    def receipts(self) -> Path:
        return self.workspace / "receipts"

    def share_areas(self, batched: BatchedGeography) -> None:
        """Store the geography so that a task can read its own batch and no more."""
        for depth, batches in enumerate(batched.batches):
            schema = batched.areas(batches[0]).table.schema
            with (
                replacing(self.work.folder / f"areas-{depth}") as path,
                pa.OSFile(str(path), "wb") as file,
                pa.ipc.new_file(file, schema, options=WRITING) as writer,
            ):
                for batch in batches:
                    writer.write(batched.areas(batch).table)

    def areas(self, batch: Batch) -> Areas:
        with pa.OSFile(str(self.work.folder / f"areas-{batch.depth}")) as file:
            return Areas(batch, pa.ipc.open_file(file, options=READING).get_batch(batch.number))

    def layout(self, areas: Areas) -> MeasurementLayout:
        return MeasurementLayout(self.design, areas, self.format_version)

    def measurements(self, batch: Batch) -> Ints:
        """As `Release.measurements`, but in 32 bits where that is enough."""
        return read_measurements(self.published.path("measurements", batch), len(batch), narrow=True)

    def facts(self, batch: Batch) -> Facts:
        return load_facts(self.areas(batch), self.design.rules, lambda kind: self.staged.path(kind, batch))


@lru_cache(maxsize=2)
def _design(pipeline: str) -> Design:
    return Design.of(restore_pipeline(json.loads(pipeline)))


def stage_borrowed(job: Job, batch: Batch) -> None:
    """Write the counts that a batch of smallest areas takes from earlier releases."""
    sizes = {each.name: each.size for each in job.design.rules.borrowed}
    size = sum(sizes.values())
    answers = job.work.gather("borrowed", batch.start, batch.stop).dense(len(batch), size)
    with replacing(job.staged.path("ties", batch)) as path:
        path.write_bytes(encode_answers(job.areas(batch).ids, sizes, answers))


def bound(job: Job, batch: Batch) -> str | None:
    """Pass the bounds up. Returns what is wrong if they cannot be met, in terms of public facts."""
    facts = job.facts(batch)
    children = [Bounds(*job.work.load(f"summed-bounds-{key}")) for key in batch.child_keys]
    bounds, fault = steps.bound(job.design, facts, children)
    job.work.save(f"bounds-{batch.key}", bounds)
    job.work.save(f"summed-bounds-{batch.key}", steps.sum_bounds(facts.areas, bounds))
    return fault


def estimate(job: Job, batch: Batch) -> None:
    """A batch's sums are a third of a run's scratch files, so they are removed once its parent is merged."""
    done = (
        [f"merged-{batch.key}"]
        if batch.children
        else [f"estimates-{batch.key}", f"merged-{batch.parent_key}"]
    )
    if any(map(job.work.has, done)):
        return
    children = [job.work.load(f"estimates-{key}") for key in batch.child_keys]
    with thread_pools().limit(limits=1):
        sums, kept = upward(job.design, job.facts(batch), job.measurements(batch), children)
    job.work.save(f"estimates-{batch.key}", sums)
    if kept:
        job.work.save(f"merged-{batch.key}", kept)
    for key in batch.child_keys:
        job.work.remove(f"estimates-{key}")


def split(job: Job, batch: Batch) -> Counter[str]:
    """Fit and round a batch. Returns the count of its unusual events."""
    record = job.work.folder / f"events-{batch.key}"
    if not record.exists():
        areas, bounds = job.areas(batch), Bounds(*job.work.load(f"bounds-{batch.key}"))
        kept = job.work.load(f"merged-{batch.key}") if batch.children else ()
        above = job.work.load_counts(f"tables-{batch.parent_key}") if batch.depth else None
        with thread_pools().limit(limits=1):
            counts, events = downward(
                job.design, areas, partial(job.measurements, batch), kept, bounds, above
            )
        job.work.save(f"tables-{batch.key}", counts)
        with replacing(record) as path:
            path.write_text(json.dumps(events))
    return Counter(json.loads(record.read_text()))


def publish(job: Job, batch: Batch) -> None:
    """Stage a batch's counts. Every table is a sum of the smallest areas' tables."""
    part = job.staged.path("counts", batch)
    if not part.exists():
        areas = job.areas(batch)
        names = [f"totals-{key}" for key in batch.child_keys] or [f"tables-{batch.key}"]
        counts = Counts.join([job.work.load_counts(name) for name in names])
        job.work.save(f"totals-{batch.key}", counts.into(areas.parents))
        ids, official = areas.official
        with replacing(part) as path:
            write_counts(path, ids, job.design.pipeline.cells, counts.into(official))


def stage_sums(job: Job, batched: BatchedGeography, scheduler: Scheduler) -> None:
    """Fit the sums to the staged counts, and stage them."""
    pipeline = job.design.pipeline
    if pipeline.sums:
        scheduler.run_light("Estimating the sums", "estimate_sums", batched.all, _estimate, job)
        published = [batch for batch in batched.all if sums_at(pipeline, batch.depth)]
        scheduler.run("Fitting the sums", downward_graph("fit_sums", published, _fit, job))


def replayed_sum_distance(job: Job, batch: Batch) -> int:
    """How far a batch's staged sums are from the release's, in units."""
    pipeline, ids = job.design.pipeline, job.areas(batch).official[0]
    if not sums_at(pipeline, batch.depth):
        return 0
    paths = (parts.path("fitted_sums", batch) for parts in (job.published, job.staged))
    return sum_distance(*(read_sums(path, ids, pipeline, batch.depth) for path in paths))


def _estimate(job: Job, batch: Batch) -> None:
    areas, queries = job.areas(batch), job.design.budget.sums[batch.depth]
    smallest = None
    if not batch.children:
        smallest = read_counts(job.staged.path("counts", batch), areas.ids, job.design.pipeline.cells)
    noisy = read_noisy_sums(job.published.path("sums", batch), len(batch), queries) if queries else []
    SumFit(job.design, job.work).upward(areas, smallest, noisy)


def _fit(job: Job, batch: Batch) -> None:
    areas, part = job.areas(batch), job.staged.path("fitted_sums", batch)
    part.parent.mkdir(parents=True, exist_ok=True)
    with replacing(part) as path:
        write_sums(path, areas.official[0], job.design.pipeline, SumFit(job.design, job.work).downward(areas))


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
                "Borrowing", flat_graph("borrow", self.batched.batches[-1], stage_borrowed, self.job)
            )

    def adopt_facts(self, other: Release) -> None:
        """Take the invariants and borrowed counts from the release whose measurements are used again."""
        for batch in self.batched.all:
            for kind in exact_kinds(self.job.design.rules, batch):
                shutil.copyfile(other.part(kind, batch), self.job.staged.path(kind, batch))

    def bound(self) -> None:
        """Pass the bounds up the tree, and refuse rules that cannot be met."""
        faults = self.scheduler.run_light("Bounding", "bound", self.batched.all, bound, self.job)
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
        self.scheduler.run("Estimating", upward_graph("estimate", batches, estimate, self.job))
        events = self.scheduler.run("Fitting and rounding", downward_graph("split", batches, split, self.job))
        self.scheduler.run_light("Writing tables", "publish", batches, publish, self.job)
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
