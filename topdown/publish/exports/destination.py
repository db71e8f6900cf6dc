"""The names of an export's files."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from topdown.common.errors import UserError
from topdown.release.outputs import new_folder, refuse_existing, staged

AREAS, DICTIONARY, METHODS = "areas.csv", "dictionary.csv", "methods.txt"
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
def open_destination(
    out: Path, endings: Collection[str], companions: Iterable[str], private: bool
) -> Iterator[Destination]:
    """`out` is one file if it has one of the format's `endings`, and otherwise a folder."""
    if out.is_dir() or not endings or out.suffix.lower() not in _FILE_ENDINGS:
        with new_folder(out, confidential=not private) as scratch:
            yield Destination(scratch)
        return
    if out.suffix not in endings:
        raise UserError(f"{out}: this format goes in a folder, or a file ending in {', '.join(endings)}")
    refuse_existing([out, *map(Destination(out.parent, out.name).companion, companions)])
    with staged(out.parent, confidential=not private) as scratch:
        yield Destination(scratch, out.name)


def distinct(
    names: Iterable[str], taken: Iterable[str] = (), most: int | None = None, fold: bool = True
) -> list[str]:
    """The names, cut to `most` characters, and numbered where they repeat. `fold` ignores letter case."""
    key = str.casefold if fold else str
    seen, found = set(map(key, taken)), []
    for name in names:
        candidate, number = name[:most], 1
        while key(candidate) in seen:
            number += 1
            suffix = f" ({number})"
            candidate = name[: most and most - len(suffix)] + suffix
        seen.add(key(candidate))
        found.append(candidate)
    return found


def plain_name(name: str) -> str:
    """A name that any file system and any spreadsheet accepts."""
    return re.sub(r"[^\w -]", "_", name).strip() or "_"
