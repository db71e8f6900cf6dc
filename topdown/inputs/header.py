"""LEGACY."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Request:
    columns: Sequence[str]
    key: str
    encoding: str | None = None
    sheet: str | None = None
    most_rows: int | None = None
