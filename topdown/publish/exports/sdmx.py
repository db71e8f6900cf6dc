"""Published tables as SDMX: an SDMX-CSV 2 file for each, with every margin, and one SDMX-ML 2.1 structure."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
from jinja2 import Environment, PackageLoader, StrictUndefined

from topdown.common.schedule import progress
from topdown.publish.breakdown import Outline
from topdown.publish.exports.files import MARK, Destination, distinct, plain_name, repeated
from topdown.publish.exports.notes import condition, spoken, write_methods
from topdown.publish.table import UNRELIABLE_MEANS, PublishedTable
from topdown.release.reader import Release
from topdown.release.summary import SEEDED

_AGENCY, _TOTAL = "TOPDOWN", "_T"
_ROWS_AT_ONCE = 250_000
_CODE = re.compile(r"[A-Za-z0-9_@$\-]+")
_ID = re.compile(r"[A-Za-z][A-Za-z0-9_\-]*")
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_HEADINGS = ("STRUCTURE", "STRUCTURE_ID", "ACTION")
_KEPT = ("STRUCTURE_NAME", "SERIES_KEY", "OBS_KEY", "TIME_PERIOD", "REPORTING_YEAR_START_DAY")
"""Ids to which SDMX gives a meaning, though we do not use them."""
_CONCEPTS = {
    "GEO": "Area",
    "OBS_VALUE": "Figure",
    "OBS_MARGIN": "Margin of error of the figure",
    "OBS_STATUS": "Status of the figure",
    "MEAN_VALUE": "Mean of the amount that is summed",
    "MEAN_MARGIN": "Margin of error of the mean",
    "MEAN_STATUS": "Status of the mean",
    MARK: SEEDED,
}
_STATUSES = {
    "A": "Normal value",
    "U": f"Low reliability. {UNRELIABLE_MEANS}",
    "E": "Estimated value. Nothing measured it: it is only what the fit assumed",
    "O": "Missing value. Nothing measured it, which does not mean zero",
    "M": "Missing value. There are too few records for it to have one",
}
"""One for each `Status`. They have the meanings of SDMX's cross-domain list of statuses."""
_ABOUT = (
    "Each CSV file is a table in SDMX-CSV 2, with a row for each figure, zeros included. structure.xml "
    f"describes them, and gives each code's name and parent. {_TOTAL} is a total. The rows include every "
    "subtotal and may cover several geographies, so add only the children of one code."
)


class _CodeList(NamedTuple):
    """Each code has a name, a description that says what level it is of, and its parent's number or -1."""

    name: str
    codes: tuple[str, ...]
    names: tuple[str, ...]
    descriptions: tuple[str, ...]
    parents: tuple[int, ...]

    def rows(self) -> Iterator[tuple[str, str, str, str]]:
        parents = (self.codes[each] if each >= 0 else "" for each in self.parents)
        return zip(self.codes, self.names, self.descriptions, parents, strict=True)


_STATUS_LIST = _CodeList("OBS_STATUS", tuple(_STATUSES), tuple(_STATUSES.values()), ("",) * 5, (-1,) * 5)


class _Flow:
    """A table, with the code list of each of its columns that has one. `dimensions` begin with the area."""

    def __init__(self, id: str, table: PublishedTable, areas: _CodeList, concepts: Mapping[str, str]) -> None:
        self.id = id
        self.table = table
        schema, axis, where = table.pipeline.cells, table.statistic.axis, table.declared.where
        self.notes = [f"It covers the records where {condition(where)}."] if where else []
        self.notes += table.notes
        self.dimensions = {"GEO": areas}
        for outline in table.outlines:
            attribute = schema.attributes[outline.levels[-1].attribute]
            self.dimensions[concepts[attribute.name]] = _code_list(table, outline)
        self.measure = self.values = None
        if axis:  # A figure is then a code.
            outline = Outline(schema.levels(axis.name))
            self.measure = _code_list(table, outline)
            self.values = pa.array(self.measure.codes).take(outline.numbers[-1])
        self.attributes: dict[str, _CodeList | None] = {}
        for kind in table.statistic.kinds:
            prefix = "MEAN" if kind == "mean" else "OBS"
            for name in ("VALUE", "MARGIN", "STATUS") if table.has_margins else ("VALUE", "STATUS"):
                self.attributes[f"{prefix}_{name}"] = _STATUS_LIST if name == "STATUS" else None
        del self.attributes["OBS_VALUE"]

    def write(self, path: Path, starts: Mapping[str, int]) -> None:
        """No field needs quotes. Nor can a code be a formula that does anything: it has no brackets."""
        headings = [*_HEADINGS, *self.dimensions, "OBS_VALUE", *self.attributes]
        options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
        with path.open("wb") as file:
            file.write(f"{','.join(headings)}\n".encode())
            for block in self._blocks(starts):
                pyarrow.csv.write_csv(pa.table(block, headings), file, options)

    def _blocks(self, starts: Mapping[str, int]) -> Iterator[list[pa.Array]]:
        table, order = self.table, self.table.order
        areas, *axes = (pa.array(each.codes) for each in self.dimensions.values())
        constants = ("dataflow", f"{_AGENCY}:{self.id}(1.0)", "I")
        for geography, part in table.parts.items():
            for run in part.counts.slices():
                kinds, count = part.figures(part.counts.read(run)), run.stop - run.start
                figures = list(table.arrays(kinds, self.values, _STATUS_LIST.codes))
                for start in range(0, count * len(order), _ROWS_AT_ONCE):
                    lines = np.arange(start, min(start + _ROWS_AT_ONCE, count * len(order)))
                    rows, entries = lines // len(order), order[lines % len(order)]
                    block = [repeated(text, len(rows)) for text in constants]
                    block.append(areas.take(rows + run.start + starts[geography]))
                    block += [codes.take(own[entries]) for codes, own in zip(axes, table.keys.T, strict=True)]
                    block += [each.take(entries * count + rows) for each in figures]
                    yield [*block, repeated("seeded", len(rows))] if MARK in self.attributes else block


def export_sdmx(
    releases: Sequence[Release], tables: Sequence[PublishedTable], destination: Destination
) -> None:
    tables = [table.with_every_margin() for table in tables]
    private = all(each.private for each in releases)
    areas, starts = _areas(tables)
    names = list(dict.fromkeys(name for table in tables for name in table.pipeline.attributes))
    ids = dict(zip(names, _ids(names, [*_HEADINGS, *_KEPT, *_CONCEPTS]), strict=True))
    flows = []
    for own, table in zip(_ids([table.name for table in tables]), tables, strict=True):
        flows.append(flow := _Flow(own, table, areas, ids))
        if not private:
            flow.attributes[MARK] = None
    concepts = _CONCEPTS | {own: spoken(name) for name, own in ids.items()}
    _write_structure(destination.folder / "structure.xml", flows, concepts, private)
    files = distinct([plain_name(table.name) for table in tables], most=60)
    with progress("Writing", len(flows), "table") as advance:
        for file, flow in zip(files, flows, strict=True):
            flow.write(destination.folder / f"{file}.csv", starts)
            advance()
    write_methods(destination, releases, [_ABOUT, *tables[0].showing.about_margins()])


def _allowed(
    texts: Sequence[str], levels: Sequence[str], taken: Iterable[str], pattern: re.Pattern[str]
) -> list[str]:
    """A distinct id for each text. One that SDMX allows is kept, for the first that has it.

    Any other is spelled as closely as it can be, after the name of its level if that is needed.
    """
    ids, used = [""] * len(texts), set(taken)
    for number, text in enumerate(texts):
        if text not in used and pattern.fullmatch(text):
            ids[number] = text
            used.add(text)
    for number, (text, level) in enumerate(zip(texts, levels, strict=True)):
        if not ids[number]:
            own = _spelled(text)
            if own in used or not pattern.fullmatch(own):
                own = f"{_spelled(level)}_{own or number}"
            while own in used:
                own += f"_{number}"
            ids[number] = own
            used.add(own)
    return ids


def _spelled(text: str) -> str:
    """`Côte Nord` becomes `Cote_Nord`, and `65+` becomes `65_plus`."""
    plain = "".join(each for each in unicodedata.normalize("NFKD", text) if not unicodedata.combining(each))
    return "_".join(re.findall(r"[A-Za-z0-9\-]+", plain.replace("+", " plus "))).lstrip("-")


def _ids(names: Sequence[str], taken: Iterable[str] = ()) -> list[str]:
    return _allowed(names, ["X"] * len(names), taken, _ID)


def _areas(tables: Sequence[PublishedTable]) -> tuple[_CodeList, dict[str, int]]:
    """One list of the areas of all the tables, and the number at which each geography's begin.

    The finest come first, and so keep their ids where two geographies share one.
    """
    groups = {name: part.counts.groups for table in tables for name, part in table.parts.items()}
    levels = [name for name in tables[0].pipeline.levels if name in groups]
    others = sorted((name for name in groups if name not in levels), key=lambda name: len(groups[name]))
    order = [*reversed(levels), *reversed(others)]
    starts = dict(zip(order, np.cumsum([0, *(len(groups[name]) for name in order)]).tolist(), strict=False))
    parents = {name: np.full(len(groups[name]), -1) for name in order}
    # A code has the children of one geography alone, or it would not be their sum.
    for chain in levels, others:
        for number, upper in enumerate(chain):
            for lower in chain[number + 1 :]:
                if parents[lower].max() < 0 and (found := groups[lower].within(groups[upper])) is not None:
                    parents[lower] = found + starts[upper]
                    break
    ids = [each for name in order for each in groups[name].ids.to_pylist()]
    geographies = tuple(name for name in order for _ in range(len(groups[name])))
    codes = _allowed(ids, geographies, [_TOTAL], _CODE)
    names = [each for name in order for each in (groups[name].names or groups[name].ids).to_pylist()]
    numbers = np.concatenate([parents[name] for name in order]).tolist()
    names_or_ids = tuple(name or own for name, own in zip(names, ids, strict=True))
    return _CodeList("GEO", tuple(codes), names_or_ids, geographies, tuple(numbers)), starts


def _code_list(table: PublishedTable, outline: Outline) -> _CodeList:
    """The lowest codes keep their text where an inner one has it too."""
    labels = {level.name: table.labels(level) for level in outline.levels}
    inner = outline.codes
    upwards = sorted(range(len(inner)), key=lambda number: -inner[number].depth)
    texts = [str(inner[number].value) for number in upwards]
    allowed = _allowed(texts, [inner[number].axis.name for number in upwards], [_TOTAL], _CODE)
    return _CodeList(
        outline.levels[-1].name,
        (_TOTAL, *(code for _, code in sorted(zip(upwards, allowed, strict=True)))),
        ("Total", *(labels[each.axis.name][each.position] for each in inner)),
        ("", *(each.axis.name for each in inner)),
        (-1, *(each.parent for each in inner)),
    )


def _write_structure(path: Path, flows: Sequence[_Flow], concepts: Mapping[str, str], private: bool) -> None:
    """It streams, as an area's code list may be a nation's. Tables that agree on a list share it."""
    used = [
        own for flow in flows for own in (*flow.dimensions.values(), flow.measure, *flow.attributes.values())
    ]
    lists = list(dict.fromkeys(filter(None, used)))
    environment = Environment(
        loader=PackageLoader("topdown.publish.exports", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pieces = environment.get_template("structure.xml.jinja").generate(
        agency=_AGENCY,
        prepared=datetime.now(UTC).isoformat(timespec="seconds"),
        private=private,
        flows=flows,
        concepts=concepts,
        lists=dict(zip(lists, _ids([f"CL_{each.name}" for each in lists]), strict=True)),
    )
    with path.open("w", encoding="utf-8") as file:
        file.writelines(_NOT_XML.sub(" ", piece) for piece in pieces)
