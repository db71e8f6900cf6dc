"""The owner-only folder beside a release: the lock, the journal and the scratch files of its run.

.NAME.topdown/
    lock
    journal.json
    RUN_ID/             a task left over from another run knows another name, and so can write nothing
        receipts/       which parts are drawn
        charged.json    the batches and shares that the receipts stand for
        head.json       the manifest, but for the draws and the tables
        work/           results of post-processing, which can be made again
        confidential*/  true counts
"""

import json
import logging
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from topdown.common.errors import CheckError, UserError
from topdown.common.files import create_exclusively, flush, replacing, write_durably
from topdown.common.scratch import lock, try_file_system
from topdown.common.stopping import if_forced_out
from topdown.privacy.store import Run, private_folder
from topdown.release import manifest

_JOURNAL = "journal.json"
_LOCK = "lock"
_HEAD = "head.json"


@dataclass(frozen=True)
class Journal:
    """What was fixed before the first draw. `fingerprints` name all that a resumed run may not change."""

    format_version: int
    """Both of the journal and of its release."""
    run_id: str
    out: str
    pipeline: dict[str, Any]
    batches: list[list[int]]
    fingerprints: dict[str, str]
    versions: dict[str, str]


@dataclass(frozen=True)
class Workspace:
    out: Path
    product: bool = False
    """Whether `out` is one of several products. The workspace then lies beside the folder of them all."""

    @property
    def folder(self) -> Path:
        return private_folder(self.out, self.product)

    @property
    def finished(self) -> bool:
        return (self.out / manifest.NAME).exists()

    @property
    def begun(self) -> bool:
        """Whether there is any trace of a run that may have drawn."""
        return (self.folder / _JOURNAL).exists() or any(self.folder.glob("*/receipts/*"))

    def journal(self) -> Journal | None:
        path = self.folder / _JOURNAL
        if not path.exists():
            return None
        try:
            content = json.loads(path.read_text(encoding="utf-8"))
            journal = Journal(**content) if content["format_version"] <= manifest.FORMAT_VERSION else None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise CheckError(f"{path} is damaged, so the run cannot be resumed") from None
        if journal is None:
            raise UserError(f"{path} is of another version of topdown; finish the run with that one")
        if not (receipts := self.run(journal).receipts).is_dir():
            raise CheckError(f"{receipts} is missing, so what was drawn is unknown and nothing is resumed")
        return journal

    def new_run(self) -> str:
        """Make the scratch folder of a new run, and return its id."""
        run_id = secrets.token_hex(16)
        (self.folder / run_id).mkdir(mode=0o700)
        (self.folder / run_id / "receipts").mkdir(mode=0o700)
        return run_id

    def begin(self, journal: Journal) -> None:
        create_exclusively(self.folder / _JOURNAL, json.dumps(asdict(journal)).encode())

    def run(self, journal: Journal) -> Run:
        return Run(journal.run_id.encode(), self.out, product=self.product)

    def has_drawn(self, journal: Journal) -> bool:
        return any(self.run(journal).receipts.iterdir())

    def record_head(self, journal: Journal, head: manifest.Manifest) -> None:
        with replacing(self.run(journal).folder / _HEAD) as path:
            write_durably(path, json.dumps(head).encode())
        flush(path.parent)

    def head(self, journal: Journal) -> manifest.Manifest | None:
        path = self.run(journal).folder / _HEAD
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else None
        except (ValueError, TypeError):
            raise CheckError(f"{path} is damaged. Delete it, and finish the run with its input") from None

    def abandon(self) -> None:
        """Forget a run that has drawn nothing."""
        (self.folder / _JOURNAL).unlink()

    def keep_work_of(self, journal: Journal, maker: object) -> None:
        """Forget the results of post-processing, unless they were made by the same settings and versions."""
        stamp, text = self.run(journal).folder / "work" / "maker.json", json.dumps(maker).encode()
        if not stamp.exists() or stamp.read_bytes() != text:
            self.forget_work()
            stamp.parent.mkdir(exist_ok=True)
            stamp.write_bytes(text)

    def forget_work(self) -> None:
        self._remove(self.folder.glob("*/work"))

    def remove_truth(self) -> None:
        self._remove(self.folder.glob("*/confidential*"))

    def tidy(self) -> None:
        """Remove all true counts, and everything else too unless a run has begun and is unfinished."""
        self.remove_truth()
        if not self.begun:
            self._empty()

    def close(self) -> None:
        """Forget the run, whose release is finished and verified."""
        (self.folder / _JOURNAL).unlink(missing_ok=True)
        self._empty()

    def _empty(self) -> None:
        self._remove(path for path in self.folder.iterdir() if path.is_dir())
        for temporary in self.folder.glob(f".{_JOURNAL}.*"):
            temporary.unlink()

    def _remove(self, folders: Iterable[Path]) -> None:
        """Each is renamed first, so that a task that is still running cannot write into it."""
        for folder in list(folders):
            with suppress(OSError):  # On a full disk even a new name may not fit.
                folder = folder.rename(self.folder / f"removed-{secrets.token_hex(8)}")
            shutil.rmtree(folder, ignore_errors=True)
        for folder in self.folder.glob("removed-*"):
            shutil.rmtree(folder, ignore_errors=True)
            if folder.exists():
                logging.getLogger("topdown").warning("Could not remove the confidential folder %s", folder)


@contextmanager
def open_workspace(workspace: Workspace) -> Iterator[Workspace]:
    """Lock the run, and tidy up before and after it."""
    out = workspace.out
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file, not a folder")
    make_private(workspace.folder)
    with (
        lock(workspace.folder / _LOCK, f"another run is working on {out}"),
        if_forced_out(workspace.remove_truth),
    ):
        try:
            workspace.tidy()
            if not (workspace.begun or workspace.finished):
                # The release's folder, or that of all the products, may be a mount point.
                for folder in workspace.folder, out.parent if workspace.product else out:
                    if folder.exists():
                        try_file_system(folder)
            yield workspace
        finally:
            workspace.tidy()
            if not workspace.begun:
                (workspace.folder / _LOCK).unlink(missing_ok=True)
                with suppress(OSError):  # The next run may have moved in already.
                    workspace.folder.rmdir()


def make_private(folder: Path) -> None:
    if folder.is_symlink() or (folder.exists() and folder.stat().st_uid != os.geteuid()):
        raise UserError(
            f"{folder} is a link or belongs to another user, so it cannot hold confidential files"
        )
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if folder.stat().st_uid != os.geteuid():  # A resumed run would refuse it, with the budget spent.
            folder.rmdir()
            raise UserError(
                f"the file system gives the new folder {folder} to another user, as some shares do, so it "
                "cannot hold confidential files. Choose a place on a local disk"
            )
        folder.chmod(0o700)
    except OSError as error:
        raise UserError(f"cannot make the private folder {folder}: {error.strerror}") from None


def refuse_open(folder: Path, remedy: str) -> None:
    """Some file systems take no notice of `make_private`."""
    if folder.stat().st_mode & 0o077:
        raise UserError(
            f"the file system of {folder} ignores permissions, so other users could read the confidential "
            f"files there. {remedy}"
        )
