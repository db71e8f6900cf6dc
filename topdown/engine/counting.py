"""What an input holds: its fingerprint, the counts that show it was read right, and any rule it breaks."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import yaml
from numpy.typing import NDArray
from pandas.util import hash_array

from topdown.common import terminal
from topdown.common.arrays import Bools, Counts, Ints
from topdown.common.errors import UserError
from topdown.common.margins import Axis
from topdown.common.terminal import Displayed
from topdown.geography.batches import Areas
from topdown.geography.tree import Geography
from topdown.pipeline.model import Pipeline
from topdown.pipeline.rules import Rules, first_broken
from topdown.privacy.measure import InputRows
from topdown.reading.fields import Where, boxes

Hashes = NDArray[np.uint64]
_MOST_VALUES_SHOWN = 30
_SLICE = 100_000
_UNSEEN = (
    "These combinations in the declared tables never occur in this public input. Paste those that cannot\n"
    "occur into the pipeline. They are then published as 0, and an input that has one is refused.\n"
    "constraints:"
)


@dataclass(frozen=True, eq=False, repr=False)
class Counted(Displayed):
    """The true counts of an input that `run` would accept. They are as confidential as the input."""

    records: int
    areas: int
    """The smallest areas of the geography."""
    inhabited: int
    """How many of them have a record."""
    values: pd.DataFrame
    """The `records` of each `attribute` and `value`."""
    public: bool
    unseen: tuple[Where, ...] = ()
    """Of public input alone, the entries of the declared tables that have no record, but may have one."""

    def __str__(self) -> str:
        rows: list[tuple[object, str, str]] = []
        for name, values in self.values.groupby("attribute", sort=False):
            shown, rest = values[:_MOST_VALUES_SHOWN], values[_MOST_VALUES_SHOWN:]
            rows += [(name, value, f"{records:,}") for _, value, records in shown.to_numpy()]
            if len(rest):
                rows.append((name, f"({len(rest):,} more)", f"{rest['records'].sum():,}"))
        table = terminal.table(rows, list(self.values.columns), right_from=2) if rows else ""
        return "\n\n".join(filter(None, [self._brief()[0], table, self._constraints()]))

    def _constraints(self) -> str:
        style: dict[str, Any] = {"default_flow_style": True, "sort_keys": False, "allow_unicode": True}
        rules = ({"where": {name: list(own) for name, own in each.items()}, "max": 0} for each in self.unseen)
        lines = [f"  - {yaml.safe_dump(rule, width=math.inf, **style).strip()}" for rule in rules]
        return "\n".join([_UNSEEN, *lines]) if lines else ""

    def _brief(self) -> tuple[str, pd.DataFrame]:
        lines = [
            "The run would go ahead. Nothing was drawn, charged or written.",
            f"Counted {self.records:,} records, in {self.inhabited:,} of the {self.areas:,} smallest areas.",
        ]
        if not self.public:
            lines.append("CONFIDENTIAL: these are true counts, with no noise.")
        return "\n".join(lines), self.values


class InputCounter:
    """Counts an input as it is read.

    The fingerprint is a sum over the records, of a hash of their area's id, their values and their amounts.
    So it does not depend on how the file is saved or ordered, nor on the order of the pipeline's lists.
    """

    def __init__(self, pipeline: Pipeline, geography: Geography) -> None:
        self._pipeline = pipeline
        self._schema = pipeline.cells
        self._reports = bool(pipeline.input and pipeline.input.reports)
        self._public = bool(pipeline.input and pipeline.input.public)
        self._axes = () if self._reports else self._schema.attributes
        self._value_hashes = [
            _hashes(pa.array(f"{axis.name}={value}" for value in axis.values)) for axis in self._axes
        ]
        self._area_hashes = _hashes(geography.levels[-1].ids)
        self._by_value = [np.zeros(len(axis.values), np.int64) for axis in self._axes]
        self.by_area = np.zeros(len(self._area_hashes), np.int64)
        self._sum = 0
        self._seen = {
            name: np.zeros(self._schema.margin(table.by).size, bool)
            for name, table in pipeline.tables.items()
            if self._public and not self._reports and table.by
        }

    @property
    def fingerprint(self) -> str:
        return f"{self._sum % 2**64:016x}"

    def counted(self) -> Counted:
        rows = [
            (axis.name, str(value), int(records))
            for axis, counts in zip(self._axes, self._by_value, strict=True)
            for value, records in zip(axis.values, counts, strict=True)
        ]
        return Counted(
            records=int(self.by_area.sum()),
            areas=len(self.by_area),
            inhabited=int(np.count_nonzero(self.by_area)),
            values=pd.DataFrame(rows, columns=["attribute", "value", "records"]),
            public=self._public,
            unseen=tuple(_unseen(self._pipeline, self._seen)),
        )

    def add(self, chunk: Counts | InputRows) -> None:
        (areas, cells, counts), amounts = chunk if isinstance(chunk, InputRows) else InputRows(chunk, {})
        # Among reports, cell 0 counts the respondents.
        np.add.at(self.by_area, areas, np.where(cells == 0, counts, 0) if self._reports else counts)
        hashes = self._area_hashes[areas] + self._count_cells(cells, counts)
        for name in sorted(amounts):
            hashes = hash_array(hashes) + amounts[name].astype(np.uint64)
        self._sum += int(hash_array(hashes) @ counts.astype(np.uint64))

    def _count_cells(self, cells: Ints, counts: Ints) -> Hashes:
        """Add to each value's count, and return each row's hash. Each distinct cell is decoded once."""
        if self._reports:
            return cells.astype(np.uint64)
        numbers, distinct = pd.factorize(cells)
        totals, hashes = np.zeros(len(distinct), np.int64), np.zeros(len(distinct), np.uint64)
        np.add.at(totals, numbers, counts)
        for name, seen in self._seen.items():
            table = self._pipeline.tables[name]
            counted = distinct[(totals > 0) & self._schema.matches(table.where, distinct)]
            seen[self._schema.margin(table.by).entries(counted)] = True
        for axis, by_value, value_hashes in zip(self._axes, self._by_value, self._value_hashes, strict=True):
            positions = self._schema.positions(axis, distinct)
            np.add.at(by_value, positions, totals)
            hashes += value_hashes[positions]
        return hashes[numbers]


def _unseen(pipeline: Pipeline, seen: Mapping[str, Bools]) -> Iterator[Where]:
    """The entries of each table that are not `seen`, less those that are listed or forbidden already."""
    schema = pipeline.cells
    zeros = [schema.chosen(each.where) for each in pipeline.constraints if each.is_structural_zero]
    for name, entries in seen.items():
        table, margin = pipeline.tables[name], schema.margin(pipeline.tables[name].by)
        counted, empty = schema.chosen(table.where), ~entries.reshape(margin.shape)
        axes = {axis.attribute: axis for axis in margin.axes}
        for zero in zeros:
            # What it does not forbid.
            left = {k: counted.get(k, True) & ~values for k, values in zero.items()}
            if not any(left[k].any() for k in left.keys() - axes.keys()):
                empty[np.ix_(*(~_on_axis(axis, left.get(k, False)) for k, axis in axes.items()))] = False
        shown = np.zeros_like(empty)
        shown[np.ix_(*(_on_axis(axis, counted.get(k, True)) for k, axis in axes.items()))] = True
        for where in boxes(empty & shown, margin.axes):
            zeros.append(schema.chosen(table.where | where))
            yield table.where | where


def _on_axis(axis: Axis, values: Bools | bool) -> Bools:
    """Which of its positions hold any of these values of its attribute."""
    codes = np.array(axis.codes)
    return np.isin(np.arange(len(axis.values)), codes[np.broadcast_to(values, codes.shape)])


def _hashes(texts: pa.Array) -> Hashes:
    """In slices, as a nation's ids would take much memory as Python's strings."""
    slices = (texts[start : start + _SLICE] for start in range(0, len(texts), _SLICE))
    return np.concatenate(
        [hash_array(each.to_numpy(zero_copy_only=False), categorize=False) for each in slices]
    )


def meets_input_bounds(truth: Counts, areas: Areas, rules: Rules) -> bool:
    try:
        check_input_bounds(truth, areas, rules, "input")
    except UserError:
        return False
    return True


def check_input_bounds(truth: Counts, areas: Areas, rules: Rules, source: str) -> None:
    """Raise a `UserError` that names the first area whose true counts break a constraint."""
    for rule, bounds in rules.input_bounds(areas):
        area = first_broken(truth, rule, bounds)
        if area is not None:
            count = rule.tally(truth, len(areas))[area, 0]
            low, high = bounds.low[area, 0], bounds.high[area, 0]
            limit = f"below its min of {low:.0f}" if count < low else f"above its max of {high:.0f}"
            raise UserError(
                f"{source}: area {areas.ids[area]} breaks {rule.name}: it counts {count}, {limit}"
            )
