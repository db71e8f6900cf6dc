"""Where a command may write, and how: never inside a release, and all of its files or none."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from topdown.common.errors import UserError
from topdown.common.scratch import lock
from topdown.release.manifest import release_around

_UNFINISHED = ".unfinished-"
_DRAFT = "topdown-draft"


def check_folder(folder: Path) -> None:
    """Refuse a folder that cannot take new files. It need not exist yet, and nothing is made."""
    if release := release_around(folder):
        raise UserError(
            f"{folder} is inside the release {release}, which holds only what its manifest lists; "
            "choose an --out outside it"
        )
    nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.lexists(each))
    if not nearest.is_dir():
        raise UserError(f"{nearest} is a file, not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"{nearest}: Permission denied")


def refuse_existing(paths: Iterable[Path]) -> None:
    for path in filter(os.path.lexists, paths):
        raise UserError(f"{path}: exists, and is never overwritten; choose another --out")


@contextmanager
def new_folder(out: Path, *, confidential: bool = False) -> Iterator[Path]:
    """As `staged`, for a folder that must be new or empty. What a killed command left there is deleted."""
    check_folder(out)
    if out.exists() and not all(path.name.startswith(_UNFINISHED) for path in out.iterdir()):
        raise UserError(f"{out}: exists and is not an empty folder; choose another --out")
    for leftover in out.glob(f"{_UNFINISHED}*"):
        shutil.rmtree(leftover, ignore_errors=True)
    with staged(out, confidential=confidential) as draft:
        yield draft


@contextmanager
def staged(folder: Path, *, replace: bool = False, confidential: bool = False) -> Iterator[Path]:
    """A draft folder, whose files move into `folder` if the block succeeds.

    The draft lies outside `folder`, so that a killed command leaves nothing there to be published.
    A file that is there already is refused, unless it is to be replaced. Confidential files are
    for their owner alone, and so is the folder if it is made here.
    """
    check_folder(folder)
    try:
        with _draft(_outside(folder.resolve())) as draft:
            yield draft
            if confidential:
                for path in draft, *draft.iterdir():
                    path.chmod(0o700 if path.is_dir() else 0o600)
            _deliver(draft, folder, replace)
    except OSError as error:
        raise UserError(f"{error.filename or folder}: {error.strerror or error}") from None


def _outside(folder: Path) -> Path:
    """Where a draft is kept: above the folder, so that its files need no copying, if that can be."""
    above = next((each for each in folder.parents if each.exists()), folder)
    usable = os.access(above, os.W_OK | os.X_OK) and not os.path.ismount(folder)
    return above if usable else Path(gettempdir())


@contextmanager
def _draft(place: Path) -> Iterator[Path]:
    """A new folder that only its owner can reach. The drafts that killed commands left here are deleted."""
    for other in place.glob(f"{_UNFINISHED}*/{_DRAFT}"):
        with suppress(UserError, OSError), lock(other.with_name("lock"), "still being written"):
            shutil.rmtree(other.parent)
    with TemporaryDirectory(prefix=_UNFINISHED, dir=place) as holder, ExitStack() as held:
        with suppress(OSError):  # A share may have no locks. Then no other command can delete it either.
            held.enter_context(lock(Path(holder, "lock"), f"{holder} is in use"))
        draft = Path(holder, _DRAFT)
        draft.mkdir()
        yield draft


def _deliver(draft: Path, folder: Path, replace: bool) -> None:
    """A new folder appears whole, in one step. In one that exists, each file does."""
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # Another command may have made it meanwhile.
            draft.rename(folder)
            return
    if not replace:
        refuse_existing(folder / file.name for file in draft.iterdir())
    try:
        _move_files(draft, folder)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with _draft(folder) as copy:
            _move_files(shutil.copytree(draft, copy, dirs_exist_ok=True), folder)


def _move_files(draft: Path, folder: Path) -> None:
    # Pipelines come last, so that a folder that has one is whole.
    for file in sorted(draft.iterdir(), key=lambda file: file.suffix == ".yaml"):
        file.replace(folder / file.name)
