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
from topdown.release.parts import Parts, read_counts


class Published(Job):
    """A finished release. Its `work` holds its tables as the truth of all its replicates."""

    @property
    def staged(self) -> Parts:
        return self.published

    def truth(self, batch: Batch) -> Counts:
        return Counts(*self.work.load(f"truth-{batch.key}"))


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
        answers = seeded_answers(
            self.design, self.areas(batch), draw, self.seed, self.original.truth(batch), {}
        )
        if draw == "members":  # An exact number is the release's own, which top-coded tables do not show.
            exact = [query.is_invariant for query in self.design.budget.queries(draw, batch.depth)]
            return np.where(exact, self.original.answers(draw, batch), answers)
        return answers


def stage_truth(release: Published, batch: Batch) -> None:
    """A batch's counts by measured area. They come from below, as pieces are not published."""
    work, areas = release.work, release.areas(batch)
    if batch.children:
        truth = Counts.join([Counts(*work.load(f"truth-summed-{key}")) for key in batch.child_keys])
    else:
        path = release.published.path("counts", batch)
        truth = read_counts(path, areas.ids, release.design.pipeline.cells).summed()
    work.save(f"truth-{batch.key}", truth)
    work.save(f"truth-summed-{batch.key}", truth.into(areas.parents))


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
