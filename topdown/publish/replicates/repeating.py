"""One replicate: the release's own noise and post-processing, with its published tables as the truth.

Tied counts carry the noise of the release that they came from, so that one is repeated too, and the
replicate is tied to its replicate. Otherwise they would look exact.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow.compute as pc

from topdown.common.arrays import Counts, Floats, Ints
from topdown.common.errors import UserError
from topdown.common.scratch import Scratch
from topdown.engine.driver import Measured
from topdown.engine.simulation import Simulator, spread_sums
from topdown.geography.batches import Batch
from topdown.pipeline.design import Design
from topdown.publish.inference.unbiased import smallest_totals
from topdown.release.measurements import read_measurements
from topdown.release.parts import Tables
from topdown.release.reader import Release
from topdown.release.sum_parts import level_sums

_ATTEMPTS = 20
"""A replicated source may contradict an invariant or a bound, where the real one happened not to."""


@dataclass(eq=False)
class Replica(Release):
    """A release with other tables, which a tie can borrow from. `estimates` are its unbiased totals."""

    tables: Counts
    sums: dict[str, Counts]
    """Each declared sum at its lowest level."""
    estimates: Floats

    def smallest_counts(self) -> Iterator[Counts]:
        yield self.tables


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

    @cached_property
    def truth(self) -> Counts:
        return Counts.join(list(self.release.smallest_counts())).summed()

    def estimates(self, within: Path) -> Floats:
        """The unbiased estimate of each smallest area's total, from the release's own measurements."""
        if (number := self._totals_source) is not None:
            return self.sources[number].estimates(within)[self._rows_in(self.sources[number])]
        return _estimates(self.release, Measured(self.release.measurements, self.release.facts), within)

    def repeat(self, run: int, within: Path) -> Replica:
        """The same `run` always gives the same tables. Scratch files go in the folder `within`."""
        for attempt in range(_ATTEMPTS if self.sources else 1):
            try:
                return self._repeat(f"{run} {attempt}", within, {}, self._true_sums)
            except UserError as error:
                fault = error
        raise UserError(f"{self.release.folder} cannot be replicated: {fault}")

    @cached_property
    def _design(self) -> Design:
        """Before version 0.3, `bayes` was `full` above the smallest areas, and nearer to it in those.

        Replicates under today's prior would have less error than such a release has.
        """
        design, made_by = self.release.design, self.release.manifest["versions"]["topdown-dp"]
        if design.pipeline.postprocess.estimator == "bayes" and made_by.startswith(("0.1.", "0.2.")):
            return replace(design, pipeline=design.pipeline.with_estimator("full"))
        return design

    @cached_property
    def _true_sums(self) -> dict[str, Counts]:
        release = self.release
        levels, declared = release.pipeline.levels, release.pipeline.sums
        sums = {name: level_sums(release, name, each.depth(levels)) for name, each in declared.items()}
        return spread_sums(release.design, release.geography, sums, self.truth)

    def _seed(self, draw: str) -> int:
        """The noise protects nothing, as its truth is published. So anybody may make it again."""
        return int.from_bytes(hashlib.sha256(f"{self.release.identity} {draw}".encode()).digest()[:7])

    def _repeat(self, draw: str, within: Path, made: dict[str, Replica], true_sums: Tables) -> Replica:
        """A release that several others borrow from is `made` once. Nothing borrows its sums."""
        release, identity = self.release, self.release.identity
        if identity not in made:
            sources = [source._repeat(draw, within, made, {}) for source in self.sources]
            simulator = Simulator.of(self._design, release.geography, self.truth, sources)
            with TemporaryDirectory(dir=within) as folder:
                seed = self._seed(draw)
                measured = _kept(
                    _with_exact_members(simulator.measured(seed), release), Scratch(Path(folder))
                )
                tables, sums = simulator.run_with_sums(measured, true_sums, seed)
                if (number := self._totals_source) is None:
                    estimates = _estimates(release, measured, within, simulator)
                else:
                    estimates = sources[number].estimates[self._rows_in(self.sources[number])]
            made[identity] = Replica(release.folder, release.manifest, tables, sums, estimates)
            made[identity].geography = release.geography
        return made[identity]

    @cached_property
    def _totals_source(self) -> int | None:
        """The source whose totals a tie makes these, if any. Their errors are then that release's."""
        ours = totals_of(self.release, self.truth)
        for number, source in enumerate(self.sources[: len(self.release.pipeline.ties)]):
            if np.array_equal(ours, totals_of(source.release, source.truth)[self._rows_in(source)]):
                return number
        return None

    def _rows_in(self, source: "Original") -> Ints:
        ours, theirs = (each.release.geography.levels[-1].ids for each in (self, source))
        return np.array(pc.index_in(ours, theirs.cast(ours.type)), np.int64)


def totals_of(release: Release, counts: Counts) -> Ints:
    """Each smallest area's total."""
    return counts._replace(cells=np.zeros_like(counts.cells)).dense(len(release.geography.table), 1)[:, 0]


def _estimates(
    release: Release, measured: Measured, within: Path, simulator: Simulator | None = None
) -> Floats:
    with TemporaryDirectory(dir=within) as folder:
        return smallest_totals(
            release.design, (simulator or release).batched, measured, Scratch(Path(folder))
        )


def _kept(measured: Measured, scratch: Scratch) -> Measured:
    """Answers are read several times. Drawing them again would be slower, and a nation's fill the memory."""

    def answers(batch: Batch) -> Ints:
        if not scratch.has(batch.key):
            scratch.save(batch.key, [measured.answers(batch)])
        return scratch.load(batch.key)[0]

    return replace(measured, answers=answers)


def _with_exact_members(measured: Measured, release: Release) -> Measured:
    """An exact number of members is the release's own, which its top-coded tables do not show."""

    def members(batch: Batch) -> Ints:
        assert measured.members
        exact = [query.is_invariant for query in release.design.budget.queries("members", batch.depth)]
        return np.where(
            exact, read_measurements(release.part("members", batch), len(batch)), measured.members(batch)
        )

    return replace(measured, members=members)
