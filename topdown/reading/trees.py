"""Code trees: an attribute's values, their labels and the levels above them, from a public file.

They are read as the pipeline is, and written into it as values, recodes and labels. So a release keeps
the tree, and nothing later needs the file.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from pydantic import Field, TypeAdapter, field_validator

from topdown.common.errors import UserError
from topdown.common.schema import stand_in
from topdown.reading.chunks import is_confidential, reading
from topdown.reading.columns import Column
from topdown.reading.fields import KeyProblem, at, known, repeated
from topdown.reading.formats.text import TOTAL
from topdown.reading.ids import ABSENT, checked_ids, distinct_ids, read_whole, refuse_rounded, without_marks
from topdown.reading.sources import Ids, Input, LevelSource, TableSource


class TreeFile(TableSource):
    """An attribute that has a `path`."""

    area: Ids = Field(alias="code")
    levels: dict[str, LevelSource] = Field(default_factory=dict)
    """From the top. A list of names stands for columns of those names, or for the depths of a `.hrc`."""
    names: dict[str, str] = Field(default_factory=dict)
    """For the attribute or a level, the column of its labels."""
    lead: str = Field(default="@", min_length=1)
    """What marks one step of depth in a `.hrc`."""

    @field_validator("levels", mode="before")
    @classmethod
    def _listed(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return given
        names = list(map(str, given if isinstance(given, list | tuple) else [given]))
        if (twice := repeated(names)) is not None:
            raise ValueError(f"the level {twice!r} is repeated")
        return {name: {"column": name} for name in names}


class _Rows(NamedTuple):
    """A tree with a row for each leaf. A level's text is empty where the leaf has no parent in it."""

    codes: Column
    levels: dict[str, list[str]]
    labels: Mapping[str, list[str]] = {}


_FILES = TypeAdapter(dict[str, dict[str, TreeFile]])
_OF_THE_VALUES = ("top_code", "not_stated")
"""The keys that mean what they do for any attribute."""


def tree_files(attributes: Any, context: Any) -> dict[str, TreeFile]:
    """Of the `attributes` section as it was written."""
    given = {
        name: {"code": name} | {key: value for key, value in each.items() if key not in _OF_THE_VALUES}
        for name, each in (attributes.items() if isinstance(attributes, dict) else ())
        if isinstance(each, dict) and each.get("path") is not None
    }
    return _FILES.validate_python({"attributes": given}, context=context)["attributes"]


def with_tree(content: Mapping[str, Any], name: str, file: TreeFile) -> dict[str, Any]:
    """A pipeline's content, as if the tree of the attribute `name` were written out in it."""
    attributes, recodes, labels = (content.get(key) or {} for key in ("attributes", "recodes", "labels"))
    for key, section in ("recodes", recodes), ("labels", labels):
        if not isinstance(section, dict):
            raise KeyProblem("expected keys and their values", key)
    own = {key: value for key, value in attributes[name].items() if key in ("path", *_OF_THE_VALUES)}
    with at("attributes", name):
        is_hrc = isinstance(file.path, Path) and file.path.suffix.lower() == ".hrc"
        rows = _read_hrc(name, file) if is_hrc else _read_table(name, file)
        for level in rows.levels.keys() & {*attributes, *recodes}:
            raise KeyProblem(f"{level!r} is already an attribute, a recode or a level", "levels", level)
        codes = _codes(name, rows)
    values = list(dict.fromkeys(codes[name]))
    for level in rows.levels:
        groups: dict[str, list[str]] = {}
        for value, group in dict(zip(codes[name], codes[level], strict=True)).items():
            groups.setdefault(group, []).append(value)
        if own.get("not_stated") is not None and (unstated := str(own["not_stated"])) not in values:
            groups[stand_in(unstated) if unstated in groups else unstated] = [unstated]
        recodes = recodes | {level: {"of": name, "groups": groups}}
    for axis, texts in _labels(codes, rows).items():
        if texts and isinstance(written := labels.get(axis) or {}, dict):
            labels = labels | {axis: texts | written}
    attribute = own | {"values": values, "levels": list(rows.levels)}
    return {**content, "attributes": attributes | {name: attribute}, "recodes": recodes, "labels": labels}


def refuse_confidential(files: Mapping[str, TreeFile], source: Input | None) -> None:
    for name, file in files.items():
        if is_confidential(file, source):
            problem = (
                "this is the confidential input, or a copy of it. A tree is published exactly, and so would "
                "disclose which codes somebody has. Take it from a public list of all the codes"
            )
            raise KeyProblem(problem, "attributes", name, "path")


def _read_table(name: str, file: TreeFile) -> _Rows:
    known("level", file.names, [name, *file.levels], "names")
    wanted = [*filter(None, (level.column for level in file.levels.values())), *file.names.values()]
    codes, columns = read_whole(file, wanted, f"attributes.{name}")
    for column in codes, *columns.values():
        column.refuse_errors()
    refuse_rounded(codes)
    codes = distinct_ids(codes)
    codes.refuse(codes.matches(TOTAL), f"is a total. Leave it out with attributes.{name}.where")
    leaves = codes.texts().to_pylist()
    levels = {}
    for level, source in file.levels.items():
        if source.column:
            levels[level] = checked_ids(without_marks(columns[source.column], ABSENT)).texts().to_pylist()
        elif source.prefix:
            _check_zeros(codes, leaves, source.prefix)
            levels[level] = [leaf[: source.prefix] for leaf in leaves]
        else:
            levels[level] = [level] * len(leaves)
    labels = {
        axis: [" ".join(text.split()) for text in columns[heading].by_labels().texts().to_pylist()]
        for axis, heading in file.names.items()
    }
    return _Rows(codes, levels, labels)


def _check_zeros(codes: Column, leaves: Sequence[str], prefix: int) -> None:
    """Codes that lost a leading zero would be cut in the wrong place. Unlike ragged ones, they come first."""
    lengths = list(map(len, leaves))
    shorter = f"is shorter than the prefix {prefix}, as all are. Have they lost leading zeros?"
    if prefix > max(lengths):
        raise codes.error(0, shorter)
    are_numbers = codes.matches("^[1-9][0-9]*$").all()
    short_first = lengths == sorted(lengths) and lengths[0] + 1 == lengths[-1]
    if are_numbers and short_first and leaves != sorted(leaves):
        hint = "Save the codes as text or, if the tree is ragged, sort them as text"
        raise codes.error(0, f"may have lost a leading zero, which would shift its prefixes. {hint}")


def _read_hrc(name: str, file: TreeFile) -> _Rows:
    """One code a line, depth first, after a `lead` for each step down. Spaces around a code only pad it."""
    of_tables = file.model_fields_set - {"path", "area", "levels", "lead", "encoding", "intended"}
    if of_tables or any(source.column != level for level, source in file.levels.items()):
        raise UserError("a .hrc is no table. List names for its levels, and give labels under `labels`")
    lines = _hrc_lines(name, file)
    paths: dict[int, list[str]] = {}  # To the leaf on each line that has one.
    path: list[str] = []
    seen: dict[tuple[int | None, str], int] = {}
    for (number, depth, code), (_, next_depth, _) in pairwise([*lines, (0, 0, "")]):
        place, is_leaf = f"{file.path}, line {number}", next_depth <= depth
        if not code or depth > len(path):
            raise UserError(f"{place}: expected a code, at most one {file.lead} deeper than the one before")
        if (earlier := seen.setdefault((None if is_leaf else depth, code), number)) != number:
            raise UserError(f"{place}: the code {code!r:.80} is repeated from line {earlier}")
        path = [*path[:depth], code]
        if is_leaf:
            paths[number] = path
    depths, tops = max(map(len, paths.values())) - 1, {each[0] for each in paths.values()}
    if len(file.levels) > depths:
        raise KeyProblem(f"{file.path} has {depths} above its leaves, if {file.lead} is its lead", "levels")
    if 0 < len(file.levels) < depths and len(tops) == 1:
        raise UserError(
            f"{file.path}: all lies under {path[0]!r:.80}. Leave the total out, or name its level"
        )
    names = [*file.levels, *(f"{name}_{depth + 1}" for depth in range(len(file.levels), depths))]
    levels = {
        level: [each[depth] if depth < len(each) - 1 else "" for each in paths.values()]
        for depth, level in enumerate(names)
    }
    leaves = pa.array([each[-1] for each in paths.values()])
    return _Rows(Column.of(name, leaves, lambda row: f"{file.path}, line {list(paths)[row]}"), levels)


def _hrc_lines(name: str, file: TreeFile) -> list[tuple[int, int, str]]:
    """The number, the depth and the code of each line that is not blank."""
    assert isinstance(file.path, Path)
    try:
        with reading(file.path):
            text = file.path.read_text(file.encoding or "utf-8")
    except UnicodeError:
        hint = f"set attributes.{name}.encoding to the file's, such as cp1252"
        raise UserError(f"{file.path}: {hint}") from None
    lines = []
    for number, line in enumerate(text.strip("\ufeff\x1a").split("\n"), 1):
        depth, code = 0, line.strip()
        while code.startswith(file.lead):
            depth, code = depth + 1, code.removeprefix(file.lead).lstrip()
        if line.strip():
            lines.append((number, depth, code))
    if not lines:
        raise UserError(f"{file.path}: holds no codes")
    return lines


def _codes(name: str, rows: _Rows) -> dict[str, list[str]]:
    """Each row's code in the attribute and in each level upwards. With no parent, one stands for itself."""
    codes = {name: rows.codes.texts().to_pylist()}
    lower = name
    for level, texts in reversed(rows.levels.items()):
        taken, firsts = set(texts), dict[str, int]()
        own = codes[level] = []
        for row, (child, parent) in enumerate(zip(codes[lower], texts, strict=True)):
            own.append(parent or (stand_in(child) if child in taken else child))
            if own[row] != own[first := firsts.setdefault(child, row)]:
                raise UserError(
                    f"{rows.codes.place(row)}: {lower} {child!r:.80} has two parents: {level} {parent!r:.80} "
                    f"here, and {texts[first]!r:.80} at {rows.codes.place(first)}. Levels must nest, and go "
                    "from the top down"
                )
        lower = level
    return codes


def _labels(codes: Mapping[str, Sequence[str]], rows: _Rows) -> dict[str, dict[str, str]]:
    """A code that stands for itself keeps its label. Where two share a label, it gains their codes."""
    found: dict[str, dict[str, str]] = {}
    below = blank = [""] * len(rows.codes.codes)
    for axis, own in codes.items():
        texts = zip(rows.levels.get(axis, own), rows.labels.get(axis, blank), below, strict=True)
        below = [label if code else lower for code, label, lower in texts]
        labels = {code: label for code, label in zip(own, below, strict=True) if label}
        uses = Counter(labels.get(code, code) for code in set(own))
        found[axis] = {code: f"{text} ({code})" if uses[text] > 1 else text for code, text in labels.items()}
    return found
