"""Where a command may write, and how: never inside a release, and all of its files or none."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from topdown.common.errors import UserError
from topdown.release.manifest import release_around

_UNFINISHED = ".unfinished-"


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
    """As `staged`, for a folder that must be new or empty. What a killed command left does not count."""
    check_folder(out)
    if out.exists() and not all(path.name.startswith(_UNFINISHED) for path in out.iterdir()):
        raise UserError(f"{out}: exists and is not an empty folder; choose another --out")
    with staged(out, confidential=confidential) as scratch:
        yield scratch


@contextmanager
def staged(folder: Path, *, replace: bool = False, confidential: bool = False) -> Iterator[Path]:
    """An owner-only scratch folder, whose files move into `folder` if the block succeeds.

    A file that is there already is refused, unless it is to be replaced. Confidential files are
    for their owner alone, and so is the folder if it is made here.
    """
    check_folder(folder)
    try:
        existed = folder.exists()
        folder.mkdir(0o700 if confidential else 0o777, parents=True, exist_ok=True)
        try:
            with TemporaryDirectory(prefix=_UNFINISHED, dir=folder) as scratch:
                yield Path(scratch)
                _move(Path(scratch), folder, replace, confidential)
        finally:
            if not existed and not any(folder.iterdir()):
                folder.rmdir()
    except OSError as error:
        raise UserError(f"{error.filename or folder}: {error.strerror or error}") from None


def _move(scratch: Path, folder: Path, replace: bool, confidential: bool) -> None:
    # Pipelines come last, so that a folder that has one is whole.
    files = sorted(scratch.iterdir(), key=lambda file: file.suffix == ".yaml")
    if not replace:
        refuse_existing(folder / file.name for file in files)
    for file in files:
        if confidential:
            file.chmod(0o700 if file.is_dir() else 0o600)
        file.replace(folder / file.name)
