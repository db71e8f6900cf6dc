"""Which of the input's columns hold attributes, and which hold counts."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa

from topdown.common import limits
from topdown.common.errors import UserError, unknown
from topdown.inputs.cells import Decoder, stride
from topdown.inputs.columns import Column
from topdown.pipeline.attributes import Attribute
from topdown.pipeline.model import Pipeline
from topdown.pipeline.sources import Input


@dataclass(frozen=True)
class Layout:
    """A row's count in column `c` goes to the cell that its attributes give, plus `counts[c]`."""

    headings: Mapping[str, str]
    """The column of each attribute that the rows give."""
    counts: Mapping[str, int]
    """Empty if each row is a record."""

    @staticmethod
    def of(pipeline: Pipeline, source: Input) -> "Layout":
        wide = _wide_columns(pipeline, source)
        across = next(iter(wide.values()), {}).keys()
        decoders = {name: Decoder(name, _attribute(pipeline, name)) for name in across}
        counts = {source.count: 0} if source.count else {}
        for heading, values in wide.items():
            key = f"input.wide.{heading}"
            if values.keys() != across:
                raise UserError(f"{key}: every column must give the same attributes: {list(across)}")
            counts[heading] = sum(
                _position(decoders[name], name, value, key) * stride(pipeline.cells, name)
                for name, value in values.items()
            )
        headings = {
            name: source.columns.get(name, name) for name in pipeline.attributes if name not in across
        }
        for heading, times in Counter(
            [*source.area_columns, *counts, *dict.fromkeys(headings.values())]
        ).items():
            if times > 1 and heading in counts:
                raise UserError(f"input: the column {heading!r} is given two meanings")
        _check_shared(pipeline, headings)
        return Layout(headings, counts)


def _check_shared(pipeline: Pipeline, headings: Mapping[str, str]) -> None:
    """Two attributes may band one column of numbers. To list its values twice is a slip."""
    listed = Counter(
        heading for name, heading in headings.items() if not pipeline.attributes[name].open_ended
    )
    for heading, times in listed.items():
        if times > 1:
            raise UserError(f"input: the column {heading!r} is given two meanings")


def _wide_columns(pipeline: Pipeline, source: Input) -> Mapping[str, Mapping[str, str]]:
    """The heading of each column of counts in a wide table, and the values that it stands for."""
    if not isinstance(source.wide, str | tuple):
        return source.wide or {}
    names = [source.wide] if isinstance(source.wide, str) else source.wide
    values = [list(map(str, _attribute(pipeline, name).values)) for name in names]
    if math.prod(map(len, values)) > limits.ENTRIES:
        raise UserError(f"input.wide: these attributes would head more than {limits.ENTRIES:,} columns")
    return {" ".join(each): dict(zip(names, each, strict=True)) for each in itertools.product(*values)}


def _attribute(pipeline: Pipeline, name: str) -> Attribute:
    if name not in pipeline.attributes:
        raise UserError(f"input.wide: {unknown('attribute', name, pipeline.attributes)}")
    return pipeline.attributes[name]


def _position(decoder: Decoder, name: str, value: str, key: str) -> int:
    return int(decoder.positions(Column.of(name, pa.array([value]), lambda _: key))[0])
