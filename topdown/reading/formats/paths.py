"""The files that a path stands for, and their bytes."""

import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

import pyarrow as pa

from topdown.common import limits
from topdown.common.errors import UserError

_BESIDE_DATA = re.compile(
    r"^(\.|~\$|_SUCCESS|_metadata|_common_metadata|_temporary|__MACOSX)"
    r"|(?i:^((eh)?thumbs\.db|desktop\.ini|icon\r|\$recycle\.bin|readme(\.txt|\.md)?)$)"
    r"|(?i:(~|\.lnk|\.url|\.webloc|:zone\.identifier)$)"
)
"""The names of the files that programs and desktops leave beside data."""
_DOCUMENTS = {".pdf", ".doc", ".docx", ".md", ".htm", ".html", ".xml", ".json"}
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_R_FILES = {".rda", ".rdata", ".rds"}
_TAR_MARK = slice(257, 262)
_RENAME, _CONVERT = "End its name in", "Save the table as CSV or Parquet"
_SIGNATURES = {
    b"PK\x03\x04": f"a zip archive or a workbook. {_RENAME} .zip, .xlsx or .ods",
    b"\x1f\x8b": f"compressed with gzip. {_RENAME} .gz",
    b"BZh91": f"compressed with bzip2. {_RENAME} .bz2",
    b"\x28\xb5\x2f\xfd": f"compressed with Zstandard. {_RENAME} .zst",
    b"PAR1\x15": f"a Parquet file. {_RENAME} .parquet",
    b"\xd0\xcf\x11\xe0": f"an old or encrypted Office file. {_RENAME} .xls if it is an Excel 97 workbook",
    b"<stata_dta>": f"a Stata file. {_RENAME} .dta",
    b"$FL2@": f"an SPSS file. {_RENAME} .sav",
    bytes(12) + b"\xc2\xea\x81\x60": f"a SAS file. {_RENAME} .sas7bdat",
    b"HEADER RECORD*": f"a SAS transport file. {_RENAME} .xpt",
    b"\xfd7zXZ": "compressed with xz. Unpack it",
    b"7z\xbc\xaf": "a 7-Zip archive. Unpack it",
    b"Rar!\x1a": "a RAR archive. Unpack it",
    b"%PDF-": f"a PDF document. {_CONVERT}",
    b"SQLite format 3": f"an SQLite database. {_CONVERT}",
    b"\x00\x01\x00\x00Standard": f"an Access database. {_CONVERT}",
    b"ARROW1\x00": f"an Arrow or Feather file. {_CONVERT}",
    b"\x00\x00\x27\x0a": f"a shapefile. {_CONVERT}",
    b"\x03": f"a dBase file. {_CONVERT}",
    b"<?xml": f"an XML document. {_CONVERT}",
    b'{"': f"a JSON document. {_CONVERT}",
    b'[{"': f"a JSON document. {_CONVERT}",
}
"""How files begin that are taken for text because of their names, and what to tell the user."""


@dataclass(frozen=True)
class File:
    """A file, or the one table that a zip archive holds."""

    path: Path
    member: str | None = None

    @staticmethod
    def of(path: Path) -> "File":
        if path.suffix.lower() != ".zip":
            return File(path)
        with zipfile.ZipFile(path) as archive:
            tables = [each for each in archive.infolist() if _is_table(each)]
        if len(tables) != 1:
            names = [each.filename for each in tables]
            raise UserError(f"{path}: a zip must hold one table, but this holds {names!r:.200}. Unpack it")
        if tables[0].flag_bits & 1:
            raise UserError(f"{path}: the zip is encrypted. Unpack it")
        return File(path, tables[0].filename)

    def __str__(self) -> str:
        return f"{self.path} ({self.member})" if self.member else str(self.path)

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.member or self.path.name).suffix.lower()

    @contextmanager
    def stream(self) -> Iterator[pa.NativeFile]:
        """The unpacked bytes, from start to end."""
        with self._stored() as stored, pa.input_stream(stored, _CODECS.get(self.suffix)) as stream:
            yield stream

    def seekable(self) -> Path | IO[bytes]:
        """The file, for a format that is not read from start to end. A zip's member is held in memory."""
        if self.member is None:
            return self.path
        with zipfile.ZipFile(self.path) as archive:
            if archive.getinfo(self.member).file_size > limits.UNPACKED:
                raise UserError(f"{self}: over the limit of {limits.UNPACKED:,} bytes in a zip. Unpack it")
            return io.BytesIO(archive.read(self.member))

    def require_text(self) -> None:
        """Refuse a file that is plainly in another format, for which no encoding would help."""
        if self.suffix in _R_FILES:  # They are compressed, so their first bytes would mislead.
            raise UserError(f"{self}: this is not a text table, but an R data file. {_CONVERT}")
        with self.stream() as stream:
            start = stream.read(_TAR_MARK.stop)
        if start[_TAR_MARK] == b"ustar":
            raise UserError(f"{self}: this is not a text table, but a tar archive. Unpack it")
        for signature, what in _SIGNATURES.items():
            if start.startswith(signature):
                raise UserError(f"{self}: this is not a text table, but {what}")
        if bytes(8) in start.partition(b"\n")[0]:  # No encoding of text has so many zeros in a row.
            raise UserError(f"{self}: this is not a text table, nor a format that is read. {_CONVERT}")

    @contextmanager
    def _stored(self) -> Iterator[Path | IO[bytes]]:
        if self.member is None:
            yield self.path
            return
        with zipfile.ZipFile(self.path) as archive, archive.open(self.member) as member:
            yield member


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Report a file that is damaged, or closed to the user, by its name."""
    try:
        yield
    except (OSError, EOFError, NotImplementedError, pa.ArrowInvalid, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{name}: cannot be read: {getattr(error, 'strerror', None) or error}") from None


def list_files(path: Path) -> list[Path]:
    """A file, the files under a folder, or those that a glob matches. Each is listed under one name."""
    with reading(path):
        if path.is_file():
            return [path]
        # The pattern starts below the last folder that exists, whose own name may hold brackets.
        base = next(folder for folder in (path, *path.parents) if folder.exists())
        found = [path] if base == path else _glob(base, path)
        names: dict[tuple[int, int], Path] = {}
        files = sorted({file for match in found for file in _under(match, names)})
    if not files:
        raise UserError(f"{path}: {'holds no files' if path.exists() else 'no such file'}")
    return files


def _identity(path: Path) -> tuple[int, int]:
    """The same for every name of a file."""
    status = path.stat()
    return status.st_dev, status.st_ino or hash(path.resolve())  # Some network drives number no file.


def _glob(base: Path, pattern: Path) -> list[Path]:
    try:
        found = sorted(base.glob(str(pattern.relative_to(base))))
    except ValueError as error:
        raise UserError(f"{pattern}: {error}") from None
    return [path for path in found if all(map(_is_data, path.relative_to(base).parts))]


def _under(path: Path, names: dict[tuple[int, int], Path]) -> list[Path]:
    """Unlike `rglob`, this fails on a folder that cannot be listed, and follows links."""
    if (first := names.setdefault(_identity(path), path)) != path:
        kind = "folder" if path.is_dir() else "file"
        raise UserError(
            f"{first} and {path} are the same {kind}, so its rows would count twice. Leave one out"
        )
    if not path.is_dir():
        return [path]
    return [file for child in sorted(path.iterdir()) if _is_data(child.name) for file in _under(child, names)]


def _is_data(name: str) -> bool:
    return not _BESIDE_DATA.search(name)


def _is_table(member: zipfile.ZipInfo) -> bool:
    name = PurePosixPath(member.filename)
    about = name.suffix.lower() in _DOCUMENTS or name.name.lower().startswith(("readme", "licen"))
    return not (member.is_dir() or about) and all(map(_is_data, name.parts))
