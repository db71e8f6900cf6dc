"""The input files that `synth` and `import` write."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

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
