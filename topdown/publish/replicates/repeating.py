"""One replicate: the release's own noise and post-processing, with its published tables as the truth.

Tied counts carry the noise of the release that they came from, so that one is repeated too, and the
replicate is tied to its replicate. Otherwise they would look exact.
"""

import hashlib
import json
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from topdown.common.arrays import Counts, Floats, Ints
from topdown.common.errors import UserError
from topdown.common.schedule import Scheduler
from topdown.engine.driver import Driver, Pass
from topdown.postprocess.estimators import ESTIMATORS
from topdown.publish.inference.totals import share_totals
from topdown.publish.replicates import folder as stored
from topdown.publish.replicates import steps
from topdown.publish.replicates.steps import Published, ReplicateStore
from topdown.release.borrowing import borrow
from topdown.release.reader import Release

_ATTEMPTS = 20
"""A replicated source may contradict an invariant or a bound, where the real one happened not to."""


@dataclass(frozen=True)
class Workplace:
    shared: Path
    """For what all replicates have in common."""
    own: Path
    scheduler: Scheduler | None


@dataclass(eq=False)
class Replica(Release):
    """A release with other tables, which a tie can borrow from. `estimates` are its unbiased totals."""

    driver: Driver
    estimates: Floats

    def smallest_counts(self) -> Iterator[Counts]:
        for batch in self.batched.batches[-1]:
            counts = Counts(*self.driver.store.work.load(f"tables-{batch.key}"))
            yield counts._replace(areas=counts.areas + np.int64(batch.start))

    def write(self, folder: Path) -> None:
        store = self.driver.store
        assert isinstance(store, ReplicateStore)
        replace(self.driver, store=replace(store, draft=folder)).run(Pass("Writing", steps.write, "light"))
        for kind in self.pipeline.kinds:
            kind.replicate(self.driver, self, folder)
        stored.write_totals(folder / stored.TOTALS, self, _totals_of(self), self.estimates)


@dataclass(frozen=True, eq=False)
class Original:
    """A release and, in the order of its `rules.borrowed`, those that it borrows from."""

    release: Release
    sources: Sequence["Original"]

    @staticmethod
    def open(folder: Path, tied_to: Sequence[Path]) -> "Original":
        """Its sources are sought among `tied_to`, and beside it."""
        release, sources = Release.open(folder), []
        for number, borrowed in enumerate(release.design.rules.borrowed):
            if not (source := release.source(number, tied_to)):
                raise UserError(
                    f"{folder} takes counts from the release {borrowed.release.name}, whose noise is part of "
                    "their error. It is not beside this one, so give its folder with --tied-to"
                )
            sources.append(Original.open(source.folder, tied_to))
        return Original(release, sources)

    @property
    def private(self) -> bool:
        return self.release.private and all(source.private for source in self.sources)

    def prepare(self, place: Workplace) -> None:
        """Stage what all replicates read, of this release and its sources."""
        for source in self.sources:
            source.prepare(place)
        release, published = self.release, self._published(place)
        for name in release.manifest["files"]:
            release.checked(release.folder / name)
        published.work.folder.mkdir(parents=True, exist_ok=True)
        published.share_areas(release.batched)
        driver = Driver(published, release.batched, place.scheduler)
        driver.run(Pass("Reading the release", steps.stage_truth, "light"))
        if not self.sources:
            driver.bound()

    def totals(self, place: Workplace) -> tuple[Ints, Floats]:
        """Each smallest area's total, and its unbiased estimate from the release's own measurements."""
        if (number := self._totals_source) is not None:
            source = self.sources[number]
            return self._totals, source.totals(place)[1][self._rows_in(source)]
        driver = Driver(self._published(place), self.release.batched, place.scheduler)
        driver.run(Pass("Estimating the release's totals", steps.gather_published, "upward"))
        return self._totals, _estimates(driver)

    def repeat(self, run: int, place: Workplace) -> Replica:
        """After `prepare`. A `run` always gives the same tables, and takes up any work that it left."""
        for attempt in range(_ATTEMPTS if self.sources else 1):
            try:
                return self._repeat(f"{run} {attempt}", place, {})
            except UserError as error:
                fault = error
                shutil.rmtree(place.own, ignore_errors=True)
        raise UserError(f"{self.release.folder} cannot be replicated: {fault}")

    def _published(self, place: Workplace) -> Published:
        """A release with a prior is repeated without it.

        Its tables are what the prior expects, so they would not show what it does to those that are not.
        """
        release, pipeline = self.release, self.release.manifest["pipeline"]
        if ESTIMATORS[release.pipeline.postprocess.estimator].has_prior:
            pipeline = pipeline | {"postprocess": pipeline.get("postprocess", {}) | {"estimator": "full"}}
        workspace = place.shared / release.identity
        return Published(release.folder.resolve(), workspace, json.dumps(pipeline), release.format_version)

    def _seed(self, draw: str) -> int:
        """The noise protects nothing, as its truth is published. So anybody may make it again."""
        return int.from_bytes(hashlib.sha256(f"{self.release.identity} {draw}".encode()).digest()[:7])

    def _repeat(self, draw: str, place: Workplace, made: dict[str, Replica]) -> Replica:
        """A release that several others borrow from is `made` once."""
        release, identity = self.release, self.release.identity
        if identity not in made:
            sources = [source._repeat(draw, place, made) for source in self.sources]
            seed = self._seed(draw)
            store = ReplicateStore(self._published(place), place.own / str(seed), seed)
            store.folder.mkdir(parents=True, exist_ok=True)
            driver = Driver(store, release.batched, place.scheduler)
            if sources:
                store.borrow(release.batched, borrow(release.design.rules, release.geography, sources))
                driver.bound()
            else:  # The bounds are then the release's own.
                for name in (f"bounds-{batch.key}" for batch in release.batched.all):
                    shutil.copyfile(store.original.work.folder / name, store.folder / name)
            driver.run(Pass("Measuring and estimating", steps.measure, "upward"))
            driver.fit()
            if (number := self._totals_source) is None:
                estimates = _estimates(driver)
            else:
                estimates = sources[number].estimates[self._rows_in(self.sources[number])]
            made[identity] = replica = Replica(release.folder, release.manifest, driver, estimates)
            replica.pipeline, replica.geography = release.pipeline, release.geography
            replica.batched = release.batched
        return made[identity]

    @cached_property
    def _totals(self) -> Ints:
        return _totals_of(self.release)

    @cached_property
    def _totals_source(self) -> int | None:
        """The source whose totals a tie makes these, if any. Their errors are then that release's."""
        for number, source in enumerate(self.sources[: len(self.release.pipeline.ties)]):
            if np.array_equal(self._totals, source._totals[self._rows_in(source)]):
                return number
        return None

    def _rows_in(self, source: "Original") -> Ints:
        ours, theirs = (each.release.geography.levels[-1].ids for each in (self, source))
        return np.array(pc.index_in(ours, theirs.cast(ours.type)), np.int64)


def _totals_of(release: Release) -> Ints:
    """Each smallest area's total."""
    totals = np.zeros(len(release.geography.table), np.int64)
    for counts in release.smallest_counts():
        np.add.at(totals, counts.areas, counts.counts)
    return totals


def _estimates(driver: Driver) -> Floats:
    """Each smallest area's unbiased total, once they are gathered."""
    shared = driver.run(Pass("Estimating the totals", share_totals, "downward"))
    return np.concatenate([shared[batch] for batch in driver.batched.batches[-1]])
