"""The true counts on their way from the input to the noise, in the run's confidential scratch folder."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from topdown.common.arrays import Counts, Ints
from topdown.common.errors import UserError
from topdown.common.scratch import Scratch
from topdown.geography.batches import Areas, Batch
from topdown.pipeline.budget import Query
from topdown.pipeline.rules import Rules, first_broken
from topdown.privacy.measure import answer, measure, measure_medians


@dataclass(frozen=True)
class Truth:
    """No method returns a true count, except the declared invariants."""

    scratch: Scratch
    SPILL: ClassVar[str] = "input"

    @staticmethod
    def open(scratch: Scratch) -> "Truth":
        """The input that was stored there."""
        return Reports(scratch) if scratch.has(Reports.SPILL) else Truth(scratch)

    def store(self, records: Iterable[Counts], salt: str) -> str:
        """Sort the input into scratch files, and return its confidential fingerprint."""
        fingerprint = Fingerprint(salt)
        self.scratch.spill(self.SPILL, fingerprint.watch(records))
        return str(fingerprint)

    def tally(self, areas: Areas, rules: Rules) -> Ints | None:
        """Add up a batch, after its children, and return its invariants' answers `(areas, entries)`.

        Returns None if the input breaks a constraint there, which `complain` then explains.
        """
        batch = areas.batch
        if batch.children:
            truth = Counts.join([self.scratch.load_counts(f"sums-{key}") for key in batch.child_keys])
        else:
            truth = self.scratch.gather(self.SPILL, batch.start, batch.stop)
        self.scratch.save(f"truth-{batch.key}", truth)
        self.scratch.save(f"sums-{batch.key}", truth.into(areas.parents))
        if not batch.children and any(
            first_broken(truth, *each) is not None for each in rules.input_bounds(areas)
        ):
            return None
        return answer(truth, len(batch), list(rules.invariants[batch.depth].values()))

    def complain(self, areas: Areas, rules: Rules, source: str) -> None:
        """Raise the error for a broken constraint. It is for the user's terminal, and not for a worker."""
        check_input_bounds(self.scratch.load_counts(f"truth-{areas.batch.key}"), areas, rules, source)

    def measure(self, batch: Batch, queries: Sequence[Query], seed: int | None) -> Ints:
        return measure(self.scratch.load_counts(f"truth-{batch.key}"), batch, queries, seed)

    def medians(self, areas: Areas, query: Query, seed: int | None) -> Ints:
        return measure_medians(self.scratch.load_counts(f"truth-{areas.batch.key}"), areas, query, seed)


class Reports(Truth):
    """Input that its respondents have randomised already. Its sums are the measurements as they stand."""

    SPILL = "reports"

    def tally(self, areas: Areas, rules: Rules) -> Ints:
        """The one invariant is the number of respondents. No constraint can be checked on reports."""
        return self._first(areas.batch, len(rules.invariants[areas.batch.depth]))

    def measure(self, batch: Batch, queries: Sequence[Query], seed: int | None) -> Ints:
        return self._first(batch, sum(query.margin.size for query in queries))

    def _first(self, batch: Batch, entries: int) -> Ints:
        """The first entries of each area. Above the smallest areas, none is ever asked for."""
        if not entries:
            return np.zeros((len(batch), 0), np.int64)
        sums = self.scratch.gather(self.SPILL, batch.start, batch.stop)
        kept = Counts(*(field[sums.cells < entries] for field in sums))
        return kept.margin(len(batch), np.arange(entries), entries)


def check_input_bounds(truth: Counts, areas: Areas, rules: Rules, source: str) -> None:
    """Raise a `UserError` that names the first area whose true counts break a constraint."""
    for rule, bounds in rules.input_bounds(areas):
        area = first_broken(truth, rule, bounds)
        if area is not None:
            count, low, high = (
                rule.tally(truth, len(areas))[area, 0],
                bounds.low[area, 0],
                bounds.high[area, 0],
            )
            limit = f"below its min of {low:.0f}" if count < low else f"above its max of {high:.0f}"
            raise UserError(
                f"{source}: area {areas.ids[area]} breaks {rule.name}: it counts {count}, {limit}"
            )


class Fingerprint:
    """A sum of salted hashes of the records, so the same however they are ordered or grouped into rows."""

    def __init__(self, salt: str) -> None:
        self._salts = np.frombuffer(hashlib.sha256(salt.encode()).digest(), np.uint64)[:2]
        self._sums = np.zeros(2, np.uint64)

    def watch(self, chunks: Iterable[Counts]) -> Iterator[Counts]:
        for chunk in chunks:
            areas, cells, counts = (field.astype(np.uint64) for field in chunk)
            mixed = (areas << 32 | cells) + self._salts[:, None]
            for multiplier in np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB):  # SplitMix64's
                mixed ^= mixed >> 30
                mixed *= multiplier
            mixed ^= mixed >> 31
            self._sums += mixed @ counts
            yield chunk

    def __str__(self) -> str:
        return self._sums.tobytes().hex()
