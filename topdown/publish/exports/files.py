"""An export's files: their names, and rows written to them as CSV or Parquet as they come."""

import gzip
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from topdown.common.errors import UserError
from topdown.geography.tree import flat
from topdown.release.outputs import new_folder, refuse_existing, staged

MARK = "NOT_PRIVATE"
"""The last column of every file that is made from a seeded release."""
_FORMULA, _FEW_TEXTS = r"^(\s*[-=+@])", 8


def write_rows(path: Path, tables: Iterable[pa.Table], private: bool, *, quoted: bool = True) -> None:
    """Write one or more tables with the same columns, with `MARK` unless they are private.

    A second thread writes each while this one makes the next.
    """
    with row_writer(path, quoted=quoted) as append, ThreadPoolExecutor(1) as thread:
        writing = thread.submit(lambda: None)
        for table in tables:
            writing.result()
            marked = table if private else table.append_column(MARK, repeated("seeded", len(table)))
            writing = thread.submit(append, marked)
        writing.result()


@contextmanager
def row_writer(path: Path, *, quoted: bool = True) -> Iterator[Callable[[pa.Table], None]]:
    """A function that appends rows to a file. Its first call fixes the columns.

    The path's ending picks Parquet, CSV or gzipped CSV. Unless `quoted`, the text must be ours, and
    free of commas.
    """
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="needed" if quoted else "none")
    with ExitStack() as stack:
        file: Any = None

        def append(table: pa.Table) -> None:
            nonlocal file
            names = table.column_names
            if path.suffix == ".parquet":
                file = file or stack.enter_context(
                    pyarrow.parquet.ParquetWriter(path, table.schema, compression="zstd", store_schema=False)
                )
                file.write_table(table)
                return
            if not file:
                # Arrow's own gzip is fixed at the slowest level.
                opening = partial(gzip.open, compresslevel=3) if path.suffix == ".gz" else open
                file = stack.enter_context(opening(path, "wb"))
                append(pa.table([[name] for name in names], names))  # Headings are text too.
            pyarrow.csv.write_csv(pa.table(list(map(inert, table.columns)), names), file, options)

        yield append


def repeated(text: str, rows: int) -> pa.Array:
    return pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int8()), rows), [text])


def inert(column: pa.ChunkedArray | pa.Array) -> pa.Array:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front. Quotes do not stop it."""
    if pa.types.is_dictionary(column.type):
        coded = flat(column)
        return pa.DictionaryArray.from_arrays(coded.indices, inert(coded.dictionary), safe=False)
    if column.type not in (pa.string(), pa.large_string()):
        return column
    # Arrow compiles a pattern anew for each column, and a wide table has thousands with a few flags each.
    if len(column) <= _FEW_TEXTS and not any(re.match(_FORMULA, text or "") for text in column.to_pylist()):
        return column
    guarded = pc.replace_substring_regex(column, _FORMULA, r"'\1")
    if guarded.equals(column):
        return column
    return pc.if_else(pc.match_substring_regex(column, r"^[-+]?[0-9]+$"), column, guarded)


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
    seen = set(map(key, taken))
    found = []
    for name in names:
        candidate = name[:most]
        number = 1
        while key(candidate) in seen:
            number += 1
            suffix = f" ({number})"
            room = None if most is None else most - len(suffix)
            candidate = name[:room] + suffix
        seen.add(key(candidate))
        found.append(candidate)
    return found


def plain_name(name: str) -> str:
    """A name that any file system and any spreadsheet accepts."""
    return re.sub(r"[^\w -]", "_", name).strip() or "_"
