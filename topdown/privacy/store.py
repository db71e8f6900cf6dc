"""The write-once store. Of all the draws ever made for one part, only one can become that part.

A draw is written under a temporary name, and is committed by the exclusive creation of a receipt in the
run's journal. Only then is it linked to its final name. So a part that has a receipt is never drawn
again, whatever became of its file.
"""

import hashlib
import json
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from topdown.errors import CheckError
from topdown.release.hashes import hash_file


def commit_once(part: Path, receipt: Path, draw: Callable[[], bytes]) -> str:
    """Make sure that `part` holds its one draw, and return its hash."""
    ours = None
    if not part.exists() and not receipt.exists():
        ours = _offer(part, receipt, draw())
    if not receipt.exists():
        raise CheckError(f"{part} is not in this run's journal")
    committed = json.loads(receipt.read_text())
    temporary = part.with_name(committed["temporary"])
    with suppress(FileExistsError, FileNotFoundError):
        part.hardlink_to(temporary)
    temporary.unlink(missing_ok=True)
    if not part.exists() or (temporary != ours and hash_file(part) != committed["sha256"]):
        raise CheckError(
            f"{part} was committed, but is now {'damaged' if part.exists() else 'missing'}. Drawing it "
            "again would spend the budget twice. Restore it from a backup, or start a new release in "
            "another folder, at the price of a new budget"
        )
    part.chmod(part.parent.stat().st_mode & 0o666)
    return str(committed["sha256"])


def create_exclusively(path: Path, content: bytes, mode: int = 0o600) -> None:
    """Create a whole, durable file, or raise `FileExistsError`. A rename would overwrite."""
    temporary = _temporary(path)
    try:
        _write(temporary, content)
        temporary.chmod(mode)
        path.hardlink_to(temporary)
    finally:
        temporary.unlink(missing_ok=True)
    _flush_folder(path.parent)


def _offer(part: Path, receipt: Path, content: bytes) -> Path:
    temporary = _temporary(part)
    entry = {"temporary": temporary.name, "sha256": hashlib.sha256(content).hexdigest()}
    try:
        _write(temporary, content)
        _flush_folder(part.parent)
        with suppress(FileExistsError):
            create_exclusively(receipt, json.dumps(entry).encode())
    finally:
        if not receipt.exists() or json.loads(receipt.read_text()) != entry:
            temporary.unlink(missing_ok=True)
    return temporary


def _temporary(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(8)}")


def _write(path: Path, content: bytes) -> None:
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _flush_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
