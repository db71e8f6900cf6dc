"""A working folder: its lock, and the files that carry arrays from one task to another."""

import fcntl
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from topdown.common.arrays import Counts
from topdown.common.errors import UserError
from topdown.common.files import flush, owner_only, replacing, write_durably
from topdown.common.runs import Runs, RunWriter, own_key

WRITING = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
READING = pa.ipc.IpcReadOptions(use_threads=False)


@dataclass(frozen=True)
class Scratch:
    folder: Path

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def save(self, name: str, arrays: Sequence[NDArray[Any]]) -> None:
        columns = {f"{k} {' '.join(map(str, each.shape))}": _one_row(each) for k, each in enumerate(arrays)}
        batch = pa.record_batch(columns)
        with (
            replacing(self.folder / name) as path,
            pa.OSFile(str(owner_only(path)), "wb") as file,
            pa.ipc.new_file(file, batch.schema, options=WRITING) as writer,
        ):
            writer.write(batch)

    def load(self, name: str) -> list[NDArray[Any]]:
        with pa.OSFile(str(self.folder / name)) as file:
            batch = pa.ipc.open_file(file, options=READING).get_batch(0)
        shapes = [[int(size) for size in title.split()[1:]] for title in batch.schema.names]
        return [
            _writable(own.values).reshape(shape) for own, shape in zip(batch.columns, shapes, strict=True)
        ]

    def remove(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)

    def spill(self, name: str, chunks: Iterable[Counts]) -> None:
        """Store a table of any size, from which this process can `gather` any range of areas."""
        writer = RunWriter(self.folder / name, own_key())
        writer.folder.mkdir(mode=0o700)
        for chunk in chunks:
            writer.add(chunk)
        writer.flush()

    def terms(self, name: str, start: int, stop: int) -> Runs:
        return Runs(self.folder / name, own_key(), range(start, stop))

    def gather(self, name: str, start: int, stop: int) -> Counts:
        return Counts.join(list(self.terms(name, start, stop))).summed()


def _one_row(array: NDArray[Any]) -> pa.Array:
    return pa.LargeListArray.from_arrays([0, array.size], np.ascontiguousarray(array).ravel())


def _writable(values: pa.Array) -> NDArray[Any]:
    """Arrow's own view of numbers is read-only, even of a buffer that nothing else holds."""
    if not len(values) or pa.types.is_boolean(values.type):
        return np.array(values)
    return np.require(
        np.frombuffer(values.buffers()[1], values.type.to_pandas_dtype(), len(values)), None, ["A", "W"]
    )


def lock(path: Path, refusal: str) -> IO[bytes]:
    """Hold the file's lock until it is closed, however the process ends, or raise `refusal`."""
    with suppress(FileNotFoundError):
        file = open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A command that is ending may delete the file, and a lock on a deleted file keeps nobody out.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return file
        except (BlockingIOError, FileNotFoundError):
            pass
        except OSError as error:
            refusal = _unfit(path.parent, "lock a file", error)
        file.close()
    raise UserError(refusal)


def try_file_system(folder: Path) -> None:
    """Refuse a folder in which a draw could not be committed. The trial's names are fixed, so that it also
    removes the files of one that was killed."""
    first, second = folder / ".topdown-trial", folder / ".topdown-trial-link"
    step = "write a file to last"
    try:
        for path in first, second:
            path.unlink(missing_ok=True)
        write_durably(first, b"trial")
        flush(folder)
        step = "set a file's permissions"
        first.chmod(0o640)
        step = "make a hard link"
        second.hardlink_to(first)
    except OSError as error:
        raise UserError(_unfit(folder, step, error)) from None
    finally:
        for path in first, second:
            with suppress(OSError):
                path.unlink()


def _unfit(folder: Path, step: str, error: OSError) -> str:
    return f"cannot {step} in {folder}: {error.strerror}. Choose another folder, such as one on a local disk"
