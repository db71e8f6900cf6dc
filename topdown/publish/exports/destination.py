"""Writing new files: all of them or none, never over a user's files, and never inside a release."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from topdown.common.errors import UserError
from topdown.release import manifest

AREAS, DICTIONARY, METHODS = "areas.csv", "dictionary.csv", "methods.txt"
_UNFINISHED = ".unfinished-"
_FILE_ENDINGS = {".csv", ".txt", ".gz", ".parquet", ".xlsx", ".xls", ".ods", ".tsv", ".zip", ".json"}


@dataclass(frozen=True)
class Destination:
    """The scratch folder that an export is written in. `name` is its main file's, if the user chose one."""

    folder: Path
    name: str | None = None

    def main(self, default: str) -> Path:
        return self.folder / (self.name or default)

    def companion(self, name: str) -> Path:
        """Beside `people.csv`, the file `methods.txt` is `people.csv.methods.txt`."""
        return self.folder / (f"{self.name}.{name}" if self.name else name)


@contextmanager
def open_destination(out: Path, endings: Collection[str], companions: Iterable[str]) -> Iterator[Destination]:
    """`out` is one file if it has one of the format's `endings`, and otherwise a folder."""
    _refuse_inside_release(out)
    if out.is_dir() or not endings or out.suffix.lower() not in _FILE_ENDINGS:
        with new_folder(out) as scratch:
            yield Destination(scratch)
        return
    if out.suffix not in endings:
        raise UserError(f"{out}: this format goes in a folder, or a file ending in {', '.join(endings)}")
    _refuse_existing([out, *map(Destination(out.parent, out.name).companion, companions)])
    with _staging(out.parent) as scratch:
        yield Destination(scratch, out.name)


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """An owner-only scratch folder, whose files move into `out` if the block succeeds."""
    if out.exists() and not (out.is_dir() and all(p.name.startswith(_UNFINISHED) for p in out.iterdir())):
        raise UserError(f"{out}: exists and is not an empty folder; choose another --out")
    with _staging(out) as scratch:
        yield scratch


def distinct(names: Iterable[str], taken: Iterable[str] = (), most: int | None = None) -> list[str]:
    """The names, cut to `most` characters, and numbered where they would repeat in any letter case."""
    seen, found = {name.casefold() for name in taken}, []
    for name in names:
        candidate, number = name[:most], 1
        while candidate.casefold() in seen:
            number += 1
            suffix = f" ({number})"
            candidate = name[: most and most - len(suffix)] + suffix
        seen.add(candidate.casefold())
        found.append(candidate)
    return found


def plain_name(name: str) -> str:
    """A name that any file system and any spreadsheet accepts."""
    return re.sub(r"[^\w -]", "_", name).strip() or "_"


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    try:
        existed = folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with TemporaryDirectory(prefix=_UNFINISHED, dir=folder) as scratch:
                yield Path(scratch)
                # Pipelines come last, so that a folder that has one is whole.
                files = sorted(Path(scratch).iterdir(), key=lambda file: file.suffix == ".yaml")
                _refuse_existing(folder / file.name for file in files)
                for file in files:
                    file.rename(folder / file.name)
        finally:
            if not existed and not any(folder.iterdir()):
                folder.rmdir()
    except OSError as error:
        raise UserError(f"{error.filename or folder}: {error.strerror or error}") from None


def _refuse_existing(paths: Iterable[Path]) -> None:
    for path in filter(os.path.lexists, paths):
        raise UserError(f"{path}: exists, and is never overwritten; choose another --out")


def _refuse_inside_release(out: Path) -> None:
    if folder := manifest.release_around(out):
        raise UserError(f"{out} is inside the release {folder}, which would then fail to verify")
