"""The write-once store. Of all the draws ever made for one part, only one can become that part.

A draw is written in the run's private folder, and is committed by the exclusive creation of a receipt
there. Only then does it enter the release. So a draw that loses a race, or whose process is killed, is
never in the release folder under any name; and a part that has a receipt is never drawn again, whatever
became of its file. A run's receipts lie where its identity says, so one charge has one set of them.
"""

import errno
import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from topdown.common.errors import CheckError
from topdown.common.files import create_exclusively, flush, hash_file, temporary_beside, write_durably


@dataclass(frozen=True)
class Run:
    """The identity of a charge. Both its entry in the ledger and the place of its receipts follow from it."""

    token: bytes
    """Random, and the same each time that the run resumes."""
    out: Path
    """The folder that the run publishes."""
    unprotected: bool = False
    """Whether the run is seeded although its input is not public."""
    product: bool = False
    """Whether `out` lies in a folder of several products, which is published whole."""

    def __post_init__(self) -> None:
        if not self.out.is_absolute():
            raise ValueError(f"{self.out} would name another folder after a change of directory")

    @property
    def id(self) -> str:
        """A copy of an unfinished run would draw its missing parts again, so each place has its own."""
        return hashlib.sha256(self.token + bytes(self.out)).hexdigest()[:32]

    @property
    def folder(self) -> Path:
        return private_folder(self.out, self.product) / quote(self.token, safe="")

    @property
    def receipts(self) -> Path:
        return self.folder / "receipts"

    def receipt(self, kind: str, depth: int, number: int) -> Path:
        return receipt_of(self.receipts, kind, depth, number)

    def pin(self, parts: object) -> None:
        """Fix what the receipts stand for. Divided into other parts, the same areas could be drawn again."""
        if not self.receipts.is_dir():
            raise CheckError(f"{self.receipts} is missing, so what was drawn is unknown")
        path, content = self.folder / "charged.json", json.dumps(parts).encode()
        with suppress(FileExistsError):
            create_exclusively(path, content)
        if path.read_bytes() != content:
            raise CheckError(f"the run in {self.out} was charged for other draws, so it cannot be resumed")


def private_folder(out: Path, product: bool = False) -> Path:
    """Where an unfinished run keeps its journal, its receipts and its scratch files."""
    if product:
        return out.parent.with_name(f".{out.parent.name}.{out.name}.topdown")
    return out.parent / f".{out.name}.topdown"


def receipt_of(receipts: Path, kind: str, depth: int, number: int) -> Path:
    return receipts / f"{kind}-{depth}-{number}"


def commit_once(part: Path, receipt: Path, draw: Callable[[], bytes]) -> str:
    """Make sure that `part` holds its one draw, and return its hash."""
    ours = None
    if not part.exists() and not receipt.exists():
        ours = _offer(receipt, draw())
    if not receipt.exists():
        raise CheckError(f"{part} is not in this run's journal")
    held, digest = _read_receipt(receipt)
    published = _publish(held, part)
    if not part.exists() or (not (published and held == ours) and hash_file(part) != digest):
        raise CheckError(
            f"{part} was committed, but is now {'damaged' if part.exists() else 'missing'}. Drawing it "
            "again would spend the budget twice. Restore it from a backup, or start a new release in "
            "another folder, at the price of a new budget"
        )
    if held.exists():
        flush(part.parent)
        held.unlink(missing_ok=True)
    return digest


def _offer(receipt: Path, content: bytes) -> Path:
    """Hold a draw beside its receipt, and commit it unless another was first."""
    held = temporary_beside(receipt)
    entry = {"held": held.name, "sha256": hashlib.sha256(content).hexdigest()}
    try:
        write_durably(held, content)
        with suppress(FileExistsError):
            create_exclusively(receipt, json.dumps(entry).encode())
    finally:
        if not receipt.exists() or _read_receipt(receipt)[0] != held:
            held.unlink(missing_ok=True)
    return held


def _read_receipt(receipt: Path) -> tuple[Path, str]:
    try:
        entry = json.loads(receipt.read_bytes())
        return receipt.with_name(entry["held"]), entry["sha256"]
    except (ValueError, KeyError, TypeError):
        raise CheckError(f"{receipt} is damaged, so the run cannot be resumed") from None


def _publish(held: Path, part: Path) -> bool:
    """Give a committed draw its name in the release. Returns whether it was this call that did so."""
    try:
        mode = part.parent.stat().st_mode & 0o666
        held.chmod(mode)
        try:
            part.hardlink_to(held)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            create_exclusively(part, held.read_bytes(), mode)  # The release folder is a mount point.
    except (FileExistsError, FileNotFoundError):
        return False
    return True
