"""A table laid out wide, as it is published: a row for each area and a column for each figure."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from topdown.publish.exports.files import MARK, distinct
from topdown.publish.exports.notes import DictionaryEntry
from topdown.publish.groups import IN_NONE, Groups
from topdown.publish.questions import Publication

_STUBS = {
    "geography": "The level or overlay. Each covers everybody, so never add rows of two",
    "area": f"The area's id, as text. In an overlay, {IN_NONE} is everywhere outside its areas",
    "name": "The area's name",
    "within": "The id of the area above it in the hierarchy",
}


@dataclass(frozen=True)
class Column:
    headings: tuple[str, ...]
    """From the widest to its own."""
    meaning: str
    style: str = "number"
    part: str = ""
    """What it says of the figure with those headings, such as its margin, if it is not the figure."""
    width: int = 0
    """The length of its longest text."""


NOTE = Column(("note",), "Why figures of this row are empty or modelled, if any are", "text", width=40)


@dataclass(frozen=True, eq=False)
class Grid:
    """A table to publish. `blocks` yields its rows: the `stubs` that name each, then the `columns`."""

    name: str
    title: str
    notes: list[str]
    geographies: list[str]
    length: int
    stubs: list[Column]
    columns: list[Column]
    blocks: Callable[[], Iterator[list[pa.Array]]]
    warnings: Sequence[str] = ()
    """Those of the notes that whoever exports it should see at once."""

    @property
    def headings(self) -> list[str]:
        own = (" / ".join(filter(None, [*each.headings, each.part])) for each in self.stubs + self.columns)
        return distinct(own, [MARK])

    def entries(self, file: str) -> list[DictionaryEntry]:
        columns = zip(self.headings, self.stubs + self.columns, strict=True)
        return [DictionaryEntry(file, heading, column.meaning) for heading, column in columns]


@dataclass(frozen=True, eq=False)
class Rows:
    """The areas of one level or overlay, in the order in which they are published."""

    name: str
    groups: Groups
    parents: pa.Array | None
    """Each area's parent's id, unless its own id shows that, or it has none."""

    @staticmethod
    def of(publication: Publication, name: str) -> "Rows":
        geography, levels = publication.release.geography, publication.pipeline.geography.levels
        groups, names, parents = publication.groups(name).with_rest(), list(levels), None
        if name in names[1:] and any(levels[each].column for each in names[:-1]):
            above, positions = geography.areas_of(names[names.index(name) - 1])
            first_members = groups.members.indices[groups.members.indptr[:-1]]
            parents = above.cast(pa.string()).take(positions[first_members])
        return Rows(name, groups, parents)

    @property
    def texts(self) -> dict[str, pa.Array | None]:
        return {"area": self.groups.ids, "name": self.groups.names, "within": self.parents}

    def stubs(self, columns: Sequence[Column], part: slice) -> list[pa.Array]:
        """The text of these stubs in a run of rows."""
        size, texts = part.stop - part.start, [self.texts[each.headings[0]] for each in columns[1:]]
        return [
            pa.repeat(self.name, size),
            *(pa.nulls(size, pa.string()) if own is None else own[part] for own in texts),
        ]


def stubs_of(geographies: Sequence[Rows]) -> list[Column]:
    """The columns that name an area in any of these."""
    texts = {
        name: [each for rows in geographies if (each := rows.texts.get(name)) is not None] for name in _STUBS
    }
    texts["geography"] = [pa.array([rows.name for rows in geographies])]
    return [
        Column((name,), _STUBS[name], "text", width=max(map(longest, own)))
        for name, own in texts.items()
        if own
    ]


def longest(texts: pa.Array) -> int:
    return int(pc.max(pc.utf8_length(texts.cast(pa.string()))).as_py() or 0)
