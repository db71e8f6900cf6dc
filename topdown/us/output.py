"""Writing a new folder of input files: all of it or none, and never over a user's files."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from topdown.exports.destination import new_folder as new_folder

PIPELINE = "pipeline.yaml"


@contextmanager
def table_writer(path: Path, *, confidential: bool = False) -> Iterator[Callable[[pa.Table], None]]:
    """A function that appends rows to a Parquet or CSV file. Its first call fixes the columns."""
    path.touch(mode=0o600 if confidential else 0o666)
    with ExitStack() as stack:
        writer = None

        def append(table: pa.Table) -> None:
            nonlocal writer
            if writer is None:
                writer = stack.enter_context(
                    pyarrow.csv.CSVWriter(str(path), table.schema)
                    if path.suffix == ".csv"
                    else pyarrow.parquet.ParquetWriter(path, table.schema, compression="zstd")
                )
            writer.write_table(table)

        yield append
