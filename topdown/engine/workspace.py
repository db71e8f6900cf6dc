"""The owner-only folder beside a release: the lock, the journal and the scratch files of its run."""

import json
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from topdown.engine.measuring import CONFIDENTIAL
from topdown.errors import CheckError, UserError
from topdown.privacy.store import create_exclusively
from topdown.release import manifest

_JOURNAL = "journal.json"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Journal:
    """What was fixed before the first draw. `fingerprints` name all that a resumed run may not change."""

    run_id: str
    pipeline: dict[str, Any]
    batches: list[list[int]]
    fingerprints: dict[str, str]


@dataclass(frozen=True)
class Workspace:
    out: Path
    folder: Path

    def journal(self) -> Journal | None:
        path = self.folder / _JOURNAL
        if not path.exists():
            return None
        try:
            content = json.loads(path.read_text(encoding="utf-8"))
            if content.pop("format_version") == _FORMAT_VERSION:
                return Journal(**content)
        except (ValueError, KeyError, TypeError):
            raise CheckError(f"{path} is damaged, so the run cannot be resumed") from None
        raise UserError(f"{path} is of another version of topdown; finish the run with that one")

    def begin(self, journal: Journal) -> None:
        content = {"format_version": _FORMAT_VERSION, **asdict(journal)}
        create_exclusively(self.folder / _JOURNAL, json.dumps(content).encode())

    def abandon(self) -> None:
        """Forget a run that has drawn nothing."""
        (self.folder / _JOURNAL).unlink()

    def clear(self, name: str) -> None:
        """Remove a folder. It is renamed first, so that a straggling task cannot write into it."""
        if (self.folder / name).exists():
            (self.folder / name).rename(self.folder / f"removed-{secrets.token_hex(8)}")
        for removed in self.folder.glob("removed-*"):
            shutil.rmtree(removed, ignore_errors=True)

    @property
    def finished(self) -> bool:
        return (self.out / manifest.NAME).exists()


@contextmanager
def open_workspace(out: Path) -> Iterator[Workspace]:
    """Lock the run. Afterwards no confidential scratch file is left, and nothing at all unless the run
    has begun and is unfinished."""
    workspace = Workspace(out, out.with_name(f".{out.name}.topdown"))
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file, not a folder")
    lock = FileLock(workspace.folder / "lock", blocking=False)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        workspace.folder.mkdir(mode=0o700, exist_ok=True)
        workspace.folder.chmod(0o700)
        lock.acquire()
    except Timeout:
        raise UserError(f"another run is working on {out}") from None
    except OSError as error:
        raise UserError(
            f"cannot make the run's private folder {workspace.folder}: {error.strerror}"
        ) from None
    try:
        workspace.clear(CONFIDENTIAL)
        yield workspace
    finally:
        workspace.clear(CONFIDENTIAL)
        if workspace.finished or not (workspace.folder / _JOURNAL).exists():
            shutil.rmtree(workspace.folder, ignore_errors=True)
        lock.release()
