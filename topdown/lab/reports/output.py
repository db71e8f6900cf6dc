"""The folder of a report: never in a release, never over a user's files, and for its owner alone."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd
import pyarrow as pa

from topdown.common.errors import UserError
from topdown.common.files import replacing
from topdown.publish.exports.files import inert
from topdown.release import manifest

REPORT = "report.html"


def check_folder(out: Path, command: str, tables: Mapping[str, str]) -> None:
    """Refuse a folder that a report may not go in. `tables` gives each CSV file's first heading.

    An earlier report of the same command may be replaced.
    """
    if release := manifest.release_around(out):
        raise UserError(
            f"{out} lies inside the release {release}, where everything may be published. "
            "A report is made from the true counts, so choose a folder outside it"
        )
    for folder in out, *out.parents:
        if folder.exists() and not folder.is_dir():
            raise UserError(f"{folder} is a file, not a folder")
    others = [name for name, heading in tables.items() if _foreign(out / name, f"{heading},", ",marking")]
    others += [REPORT] * _foreign(out / REPORT, "<!DOCTYPE html>", f'"generator" content="topdown {command}"')
    if others:
        raise UserError(f"{out / others[0]} exists, and this command did not write it; choose another folder")


def make_folder(folder: Path, confidential: bool) -> None:
    folder.mkdir(0o700 if confidential else 0o777, parents=True, exist_ok=True)


def write_text(path: Path, text: str, confidential: bool) -> None:
    """The file appears whole or not at all."""
    with replacing(path) as temporary:
        temporary.touch(0o600 if confidential else 0o666)
        temporary.write_text(text, encoding="utf-8", newline="")


def as_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe in front."""
    table = table.copy()
    for name in table.columns:
        if pd.api.types.is_string_dtype(table[name].dtype):
            table[name] = inert(pa.array(table[name], pa.string())).to_pylist()
    return table.to_csv(index=False, float_format="%.10g", lineterminator="\r\n")


def _foreign(path: Path, start: str, sign: str) -> bool:
    """Whether a file is there that does not begin as ours do."""
    if not path.is_file():
        return path.exists()
    with path.open(encoding="utf-8", errors="replace") as file:
        head = file.read(10_000)
    return not (head.startswith(start) and sign in head)
