"""The folder of a report: never in a release, never over a user's files, and written all at once."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd
import pyarrow as pa

from topdown.common.errors import UserError
from topdown.lab.reports.page import Page, render
from topdown.publish.exports.files import write_rows
from topdown.release import outputs

REPORT = "report.html"


def check_folder(out: Path, command: str, tables: Mapping[str, str]) -> None:
    """Refuse a folder that a report may not go in. `tables` gives each CSV file's first heading.

    An earlier report of the same command may be replaced.
    """
    outputs.check_folder(out)
    others = [name for name, heading in tables.items() if _foreign(out / name, f"{heading},", ",marking")]
    others += [REPORT] * _foreign(out / REPORT, "<!DOCTYPE html>", f"generator content=topdown {command}")
    if others:
        raise UserError(f"{out / others[0]} exists, and this command did not write it; choose another folder")


def write(out: Path, tables: Mapping[str, pd.DataFrame], page: Page) -> None:
    """The tables as CSV files of those names, and the page."""
    with outputs.staged(out, replace=True, confidential=page.confidential) as scratch:
        for name, table in tables.items():
            write_rows(scratch / name, [pa.Table.from_pandas(table, preserve_index=False)], private=True)
        (scratch / REPORT).write_text(render(page), encoding="utf-8")


def _foreign(path: Path, start: str, sign: str) -> bool:
    """Whether a file is there that does not begin as ours do, quotes apart."""
    if not path.is_file():
        return path.exists()
    with path.open(encoding="utf-8", errors="replace") as file:
        head = file.read(10_000).replace('"', "")
    return not (head.startswith(start) and sign in head)
