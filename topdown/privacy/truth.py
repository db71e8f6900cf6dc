"""True tables on their way from the input to the noise, as sorted runs in an owner-only folder."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from topdown.common.arrays import Counts
from topdown.common.files import owner_only, replacing

_RUN_ENTRIES = 3_000_000  # Sorted at once, which bounds the memory however large the table is.


@dataclass
class RunWriter:
    """Adds a table of any size to a folder. Writing the same table under the same `name` changes nothing."""

    folder: Path
    name: int = 0
    _held: list[Counts] = field(default_factory=list, repr=False)
    _written: int = 0

    def add(self, chunk: Counts) -> None:
        self._held.append(chunk.summed())
        if sum(len(each.areas) for each in self._held) >= _RUN_ENTRIES:
            self.flush()

    def flush(self) -> None:
        run = self._held[0] if len(self._held) == 1 else Counts.join(self._held).summed()
        self._held = []
        if len(run.areas):
            path = self.folder / f"{self.name}-{self._written}"
            with replacing(path) as temporary, owner_only(temporary).open("wb") as file:
                file.writelines(np.ascontiguousarray(column).data for column in run)
            self._written += 1


@dataclass(frozen=True)
class Runs:
    """Some areas of a folder's table, numbered from zero, in pieces that add up to it."""

    folder: Path
    areas: range

    def __iter__(self) -> Iterator[Counts]:
        held: list[Counts] = []
        for path in sorted(self.folder.glob("[0-9]*")):
            run = Counts(*np.memmap(path, np.int64, "r").reshape(3, -1))
            held.append(Counts(*map(np.array, run.between(self.areas.start, self.areas.stop))))
            if sum(len(each.areas) for each in held) >= _RUN_ENTRIES:
                yield Counts.join(held)
                held = []
        yield Counts.join(held)


class Fingerprint:
    """A sum of salted hashes of the records, so the same however they are ordered or grouped into rows.

    A resumed run compares it, to refuse input that has changed. It is confidential.
    """

    def __init__(self, salt: str) -> None:
        self._salts = np.frombuffer(hashlib.sha256(salt.encode()).digest(), np.uint64)[:2]
        self._sums = np.zeros(2, np.uint64)

    def add(self, chunk: Counts) -> None:
        areas, cells, counts = (column.astype(np.uint64) for column in chunk)
        # The upper half of a cell's number is scrambled, so that it cannot cancel the area's.
        keys = (areas << 32 | cells & 0xFFFFFFFF) + (cells >> 32) * np.uint64(0x9E3779B97F4A7C15)
        mixed = keys + self._salts[:, None]
        for multiplier in np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB):  # SplitMix64's
            mixed ^= mixed >> 30
            mixed *= multiplier
        mixed ^= mixed >> 31
        self._sums += mixed @ counts

    def __str__(self) -> str:
        return self._sums.tobytes().hex()
