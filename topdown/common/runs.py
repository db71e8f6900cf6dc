"""Tables of any size on disk, as sorted runs that are encrypted with a key which is never stored.

A run's file holds blocks of equally many entries, and then an index of each block's first and last area.
Each is sealed apart, so a reader decrypts only what it needs. The last block is padded, so that a file's
size does not count the cells that are not empty.
"""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from topdown.common.arrays import Counts
from topdown.common.errors import CheckError
from topdown.common.files import owner_only, replacing

_RUN_ENTRIES = 3_000_000  # Sorted at once, which bounds the memory however large the table is.
_BLOCK_ENTRIES = 2048
_NONCE_BYTES, _TAG_BYTES = 12, 16
_BLOCK_BYTES = _NONCE_BYTES + 3 * 8 * _BLOCK_ENTRIES + _TAG_BYTES
_INDEX_BYTES = 2 * 8  # For each block.
_PADDING = np.iinfo(np.int64).max  # As an area, it sorts after all real ones.


@dataclass(frozen=True)
class Key:
    """AES-256-GCM. What is sealed for one `place` opens for no other, so pieces cannot be swapped."""

    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)

    def seal(self, content: bytes, place: str) -> bytes:
        nonce = secrets.token_bytes(_NONCE_BYTES)
        return nonce + AESGCM(self.secret).encrypt(nonce, content, place.encode())

    def open(self, sealed: bytes, place: str) -> bytes:
        try:
            return AESGCM(self.secret).decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], place.encode())
        except (InvalidTag, ValueError):
            raise CheckError("a scratch file is damaged. Run the same command again") from None


@cache
def own_key() -> Key:
    """This process's key. When the process ends, however it does, nothing can read what it wrote."""
    return Key()


@dataclass
class RunWriter:
    """Adds a table of any size to a folder. Writing the same table under the same `name` changes nothing."""

    folder: Path
    key: Key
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
        path, index = self.folder / f"{self.name}-{self._written}", []
        with replacing(path) as temporary, owner_only(temporary).open("wb") as file:
            for number, start in enumerate(range(0, max(len(run.areas), 1), _BLOCK_ENTRIES)):
                entries = np.stack([column[start : start + _BLOCK_ENTRIES] for column in run])
                block = np.full((3, _BLOCK_ENTRIES), _PADDING)
                block[:, : entries.shape[1]] = entries
                file.write(self.key.seal(block.tobytes(), _place(path, number)))
                index.append((block[0, 0], entries[0].max(initial=0)))
            file.write(self.key.seal(np.array(index, np.int64).tobytes(), _place(path, "index")))
        self._written += 1


@dataclass(frozen=True)
class Runs:
    """Some areas of a folder's table, numbered from zero, in pieces that add up to it."""

    folder: Path
    key: Key
    areas: range

    def __iter__(self) -> Iterator[Counts]:
        held: list[Counts] = []
        for path in sorted(self.folder.glob("[0-9]*")):
            held += self._read(path)
            if sum(len(each.areas) for each in held) >= _RUN_ENTRIES:
                yield Counts.join(held)
                held = []
        yield Counts.join(held)

    def _read(self, path: Path) -> Iterator[Counts]:
        with path.open("rb") as file:
            file.seek(path.stat().st_size // (_BLOCK_BYTES + _INDEX_BYTES) * _BLOCK_BYTES)
            index = self.key.open(file.read(), _place(path, "index"))
            first, last = np.frombuffer(index, np.int64).reshape(-1, 2).T
            for number in np.flatnonzero((first < self.areas.stop) & (last >= self.areas.start)).tolist():
                file.seek(number * _BLOCK_BYTES)
                block = np.frombuffer(self.key.open(file.read(_BLOCK_BYTES), _place(path, number)), np.int64)
                yield Counts(*block.reshape(3, -1)).between(self.areas.start, self.areas.stop)


def _place(path: Path, part: int | str) -> str:
    return f"{path.parent.name}/{path.name}/{part}"
