"""The tuned pipeline as a file that runs from wherever it is written."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import yaml
from pydantic import BaseModel

from topdown.common.errors import UserError
from topdown.pipeline.document import Document
from topdown.pipeline.model import Pipeline
from topdown.release.outputs import check_folder, staged

HEADER = "# Written by `topdown optimize`, which replaces this file if it is given as --out again.\n"
_BARE = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?|true|false")


def check_out(out: Path, source: Path | None, overwrite: bool) -> None:
    """Refuse, before the search, a place where the file cannot go or would destroy something."""
    if out.is_dir():
        raise UserError(f"{out}: is a folder")
    check_folder(out.resolve().parent)
    if out.exists() and not overwrite:
        if source and out.samefile(source):
            raise UserError(f"{out}: is the pipeline itself; choose another --out, or add --overwrite")
        with out.open("rb") as file:
            if file.read(len(HEADER) - 1) not in (HEADER.strip().encode(), b""):
                raise UserError(f"{out}: exists; choose another --out, or add --overwrite")


def settings(document: Document, folder: Path | None) -> dict[str, Any]:
    """The document as text, lists and mappings, with its paths as seen from `folder`, or absolute."""

    def plain(given: Any, checked: Any) -> Any:
        if isinstance(checked, Path):
            return _path(Path(given), document.folder, folder)
        if isinstance(given, Mapping):
            parts = dict(checked) if isinstance(checked, BaseModel | Mapping) else {}
            kept = {key: each for key, each in given.items() if not isinstance(each, pd.DataFrame)}
            return {str(key): plain(each, parts.get(key)) for key, each in kept.items()}
        if isinstance(given, list | tuple | range):
            items = checked if isinstance(checked, tuple) else [None] * len(given)
            return [plain(*pair) for pair in zip(given, items, strict=True)]
        return given if given is None or isinstance(checked, bool) else str(given)

    return dict(plain(document.content, document.validate(Pipeline)))


def write(out: Path, content: Mapping[str, Any]) -> None:
    """All of the file or none of it."""
    sections = (
        yaml.dump(
            {key: value},
            Dumper=_Dumper,
            sort_keys=False,
            allow_unicode=True,
            width=110,
            default_flow_style=None if isinstance(value, dict | list) else False,
        )
        for key, value in content.items()
    )
    out = out.resolve()
    with staged(out.parent, replace=True) as scratch:
        (scratch / out.name).write_text(HEADER + "\n".join(sections), encoding="utf-8")


def _path(given: Path, old: Path, new: Path | None) -> str:
    """A path stays as it is in its own folder. Elsewhere it is relative only if it leads downward."""
    if given.expanduser().is_absolute() or (new and new.resolve() == old.resolve()):
        return given.as_posix()
    whole = (old / given.parent).resolve() / given.name
    return (
        whole.relative_to(new.resolve()) if new and whole.is_relative_to(new.resolve()) else whole
    ).as_posix()


class _Dumper(yaml.SafeDumper):
    """We read every scalar as its text, so a number needs no quotes."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        if _BARE.fullmatch(text):
            return self.represent_scalar(self.resolve(yaml.ScalarNode, text, (True, False)), text)  # type: ignore[no-untyped-call]
        return self.represent_str(text)


_Dumper.add_representer(str, _Dumper.represent_text)
