"""Writing a new folder of input files: all of it or none, and never over a user's files."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from topdown.errors import UserError

PIPELINE = "pipeline.yaml"


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """An owner-only scratch folder, whose files move into `out` if the block succeeds."""
    try:
        existed = out.exists()
        if existed and (not out.is_dir() or any(out.iterdir())):
            raise UserError(f"{out}: exists and is not an empty folder; choose another --out")
        out.mkdir(parents=True, exist_ok=True)
        try:
            with TemporaryDirectory(prefix=".unfinished-", dir=out) as scratch:
                yield Path(scratch)
                # The pipeline comes last, so that a folder that has one is whole.
                for file in sorted(Path(scratch).iterdir(), key=lambda file: file.name == PIPELINE):
                    file.rename(out / file.name)
        finally:
            if not existed and not any(out.iterdir()):
                out.rmdir()
    except OSError as error:
        raise UserError(f"{error.filename or out}: {error.strerror or error}") from None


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
