"""The driver's stores for a release and for one of its replicates, and the steps that only replicates take.

A replicate's noise protects nothing and is quicker to draw again than to store, so it has no files.
"""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from topdown.common.arrays import Counts, Ints
from topdown.common.scratch import Scratch
from topdown.engine.driver import estimate
from topdown.engine.simulation import seeded_answers
from topdown.engine.storage import Job
from topdown.geography.batches import Areas, Batch, BatchedGeography
from topdown.pipeline.design import Design
from topdown.pipeline.rules import Facts
from topdown.privacy.proposal import Draw
from topdown.publish.inference.totals import gather_totals, is_gathered
from topdown.publish.replicates.folder import write_table
from topdown.release.parts import Parts, Tables, read_counts
from topdown.release.sum_parts import read_sum_tables


class Published(Job):
    """A finished release. Its `work` holds its tables as the truth of all its replicates."""

    @property
    def staged(self) -> Parts:
        return self.published

    def truth(self, batch: Batch) -> Counts:
        return Counts(*self.work.load(f"truth-{batch.key}"))

    def centred_sums(self, batch: Batch) -> Tables:
        """What the kernel would add noise to."""
        pipeline, truth, tables = self.design.pipeline, self.truth(batch), {}
        for query in self.design.budget.queries("sums", batch.depth):
            assert query.amount
            sums = Counts(*self.work.load(f"sum{list(pipeline.sums).index(query.name)}-truth-{batch.key}"))
            counts = pipeline.sums[query.name].entries(pipeline.cells, truth)
            centres = counts._replace(counts=-query.amount.centre * counts.counts)
            tables[query.name] = Counts.join([sums, centres])
        return tables


@dataclass(frozen=True)
class ReplicateStore:
    """One replicate, in files that every worker can reach. `write` puts its tables in `draft`."""

    original: Published
    folder: Path
    seed: int
    draft: Path = Path()

    @property
    def design(self) -> Design:
        return self.original.design

    @property
    def work(self) -> Scratch:
        return Scratch(self.folder)

    def areas(self, batch: Batch) -> Areas:
        return self.original.areas(batch)

    def facts(self, batch: Batch) -> Facts:
        """The invariants are the release's, but what it borrowed has noise."""
        facts = self.original.facts(batch)
        if facts.borrowed.size:
            return replace(facts, borrowed=self.work.load(f"borrowed-{batch.key}")[0])
        return facts

    def borrow(self, batched: BatchedGeography, counts: Iterable[Counts]) -> None:
        shutil.rmtree(self.folder / "borrowed", ignore_errors=True)
        self.work.spill("borrowed", counts)
        size = sum(each.size for each in self.design.rules.borrowed)
        for batch in batched.batches[-1]:
            answers = self.work.gather("borrowed", batch.start, batch.stop).dense(len(batch), size)
            self.work.save(f"borrowed-{batch.key}", [answers])

    def answers(self, draw: Draw, batch: Batch) -> Ints:
        sums = self.original.centred_sums(batch) if draw == "sums" else {}
        answers = seeded_answers(
            self.design, self.areas(batch), draw, self.seed, self.original.truth(batch), sums
        )
        if draw == "members":  # An exact number is the release's own, which top-coded tables do not show.
            exact = [query.is_invariant for query in self.design.budget.queries(draw, batch.depth)]
            return np.where(exact, self.original.answers(draw, batch), answers)
        return answers


def stage_truth(release: Published, batch: Batch) -> None:
    """A batch's counts and sums by measured area. They come from below, as pieces are not published."""
    design, work, areas = release.design, release.work, release.areas(batch)
    pipeline = design.pipeline

    def stage(name: str, own: Counts | None) -> Counts:
        own = own or Counts.join([Counts(*work.load(f"{name}-summed-{key}")) for key in batch.child_keys])
        work.save(f"{name}-{batch.key}", own)
        work.save(f"{name}-summed-{batch.key}", own.into(areas.parents))
        return own

    path = release.published.path("counts", batch)
    truth = stage("truth", None if batch.children else read_counts(path, areas.ids, pipeline.cells).summed())
    for name, each in pipeline.sums_at(batch.depth).items():
        spread = None
        if batch.depth == each.depth(pipeline.levels):
            sums = read_sum_tables(release.published.path("fitted_sums", batch), design, areas)[name]
            records = each.entries(pipeline.cells, truth).summed()
            spread = spread_sums(sums, records, areas.official[1], pipeline.cells.margin(each.by).size)
        stage(f"sum{list(pipeline.sums).index(name)}-truth", spread)


def spread_sums(sums: Counts, records: Counts, official: Ints, size: int) -> Counts:
    """Share the sums of `official` areas among their pieces, evenly by record. Both have `size` entries."""
    entries, firsts, rows = np.unique(
        official[records.areas] * size + records.cells, return_index=True, return_inverse=True
    )
    totals = np.zeros(len(entries), np.int64)
    totals[np.searchsorted(entries, sums.areas * size + sums.cells)] = sums.counts
    means, left = np.divmod(totals, np.bincount(rows, records.counts, len(entries)).astype(np.int64))
    shares = means[rows] * records.counts
    shares[firsts] += left
    return records._replace(counts=shares)


def gather_published(release: Published, batch: Batch) -> None:
    if not is_gathered(release, batch):
        gather_totals(release, release.facts(batch), release.answers("measurements", batch))


def measure(store: ReplicateStore, batch: Batch) -> None:
    """Draw a batch's noise, and do all that the way up needs it for."""
    if not is_gathered(store, batch):
        answers = store.answers("measurements", batch)
        estimate(store, batch, answers)
        gather_totals(store, store.facts(batch), answers)


def write(store: ReplicateStore, batch: Batch) -> None:
    if not batch.children:
        counts = Counts(*store.work.load(f"tables-{batch.key}"))
        write_table(store.draft, store.design, store.areas(batch), counts)
