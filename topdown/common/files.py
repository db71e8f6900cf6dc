"""Files that appear whole or not at all."""

import errno
import fcntl
import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path, whose file takes the place of `path` if the block succeeds."""
    temporary = temporary_beside(path)
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def create_exclusively(path: Path, content: bytes, mode: int = 0o600) -> None:
    """Create a whole, durable file, or raise `FileExistsError`. A rename would overwrite."""
    temporary = temporary_beside(path)
    try:
        write_durably(temporary, content)
        temporary.chmod(mode)
        path.hardlink_to(temporary)
    finally:
        temporary.unlink(missing_ok=True)
    flush(path.parent)


def write_durably(path: Path, content: bytes | memoryview) -> None:
    """Write a new file that only its owner can read, and that outlasts a power cut."""
    owner_only(path).write_bytes(content)
    flush(path)


def flush(path: Path) -> None:
    """Make a file's content, or a folder's names, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        # On macOS, fsync stops at the drive's cache. Some network file systems offer nothing more.
        if full := getattr(fcntl, "F_FULLFSYNC", None):
            with suppress(OSError):
                fcntl.fcntl(descriptor, full)
    except OSError as error:
        # A share has no way to sync a folder, whose names are in the server's care.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


def owner_only(path: Path) -> Path:
    """Create an empty file that only its owner can read."""
    path.touch(mode=0o600, exist_ok=False)
    return path


def temporary_beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(8)}")


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
