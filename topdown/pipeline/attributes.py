"""The `attributes` and `recodes` sections: the values of a variable, and how a number finds its own."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_serializer, model_validator

from topdown.common import limits
from topdown.common.arrays import Floats, Ints
from topdown.common.errors import UserError, unknown
from topdown.common.margins import Axis, Value
from topdown.common.schema import Schema, follows_from
from topdown.reading.fields import KeyProblem, Section, Source, Values, at, typed_values

NOT_STATED = "not stated"
"""The value that `""` stands for in a list of values."""

Break = Annotated[Decimal, Field(max_digits=15)]
"""Fifteen digits survive the comparison with a value that was read as a float."""


class Attribute(Section):
    """A list of values, a range of whole numbers, bands of a number, or the leaves of a code tree."""

    listed: Values | None = Field(default=None, alias="values")
    top_code: bool = False
    """Whether a number above the last value is read as that value."""
    breaks: Annotated[tuple[Break, ...], Field(min_length=1, max_length=limits.ENTRIES)] | None = None
    """The lower end of each band. The last band has no upper end."""
    not_stated: Annotated[str, Field(min_length=1)] | None = None
    """The value that an empty cell is read as. It follows the others, unless it is one of them."""
    path: Source | None = None
    """The file of its tree, which `reading/trees.py` has read by now."""
    levels: tuple[str, ...] = ()
    """The recodes that are the levels of its tree, from the top."""

    @model_validator(mode="before")
    @classmethod
    def _short_forms(cls, given: Any) -> Any:
        if isinstance(given, list | tuple) and "" in given:
            return {"values": [NOT_STATED if v == "" else v for v in given], "not_stated": NOT_STATED}
        if not isinstance(given, dict):
            return given if isinstance(given, cls) else {"values": given}
        if re.search(r"\d{4}-\d\d-\d\d", str(given.get("breaks"))):
            raise KeyProblem("breaks are numbers; input.age_on turns dates of birth into ages", "breaks")
        ends = {key: value for key, value in given.items() if key in ("from", "to")}
        if ends and "values" in given:
            raise KeyProblem("give values, or from and to, but not both", "values")
        others = {key: value for key, value in given.items() if key not in ends}
        return others | {"values": ends} if ends else others

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self._check_kind()
        if self.breaks and any(low >= high for low, high in pairwise(self.breaks)):
            raise KeyProblem("each break must be above the one before", "breaks")
        if self.breaks and (self.top_code or self.listed not in (None, self.values)):
            raise KeyProblem("the bands are the values, and the last has no upper end already", "breaks")
        if self.top_code and not (len(self.numbers) and (np.diff(self.numbers, prepend=-np.inf) > 0).all()):
            raise KeyProblem("needs values that are numbers in rising order", "top_code")
        return self

    def _check_kind(self) -> None:
        if not (self.listed or self.breaks):
            raise ValueError("give a list of values, a range such as {from: 0, to: 17}, breaks, or a path")

    @model_serializer
    def _serialised(self) -> dict[str, Any]:
        return {key: value for key, value in self._settings().items() if value}

    def _settings(self) -> dict[str, Any]:
        """The values are all listed, bands too, so that a release can be read without working them out."""
        return {
            "values": list(self.values),
            "top_code": self.top_code,
            "breaks": list(map(_plain, self.breaks or ())),
            "not_stated": self.not_stated,
            "levels": list(self.levels),
        }

    @cached_property
    def values(self) -> tuple[Value, ...]:
        values = _bands(self.breaks) if self.breaks else self.listed or ()
        if self.not_stated is None or self.not_stated in map(str, values):
            return values
        return typed_values([*values, self.not_stated])

    @property
    def open_ended(self) -> bool:
        """Whether the last of `numbers` stands for all that are larger too."""
        return self.top_code or bool(self.breaks)

    @property
    def numbers(self) -> Floats:
        """The least number that each value stands for, or NaN. A closing `not_stated` value is left out."""
        if self.breaks:
            return np.array(self.breaks, float)
        stated = self.values[:-1] if str(self.values[-1]) == self.not_stated else self.values
        return np.array([float(each) if _is_number(each) else np.nan for each in stated])

    def positions(self, numbers: Floats | Ints) -> Ints:
        """The position of each number's value or band, or -1 if it has none."""
        own = self.numbers
        order = np.argsort(own)
        below = order[np.maximum(np.searchsorted(own[order], numbers, "right") - 1, 0)]
        is_band = bool(self.breaks) | (self.top_code & (below == len(own) - 1))
        fits = np.where(is_band, numbers >= own[below], numbers == own[below])
        return np.where(fits, below, -1)

    @property
    def labels(self) -> dict[str, str]:
        """The values that need a label in any table: a top code of 85 stands for `85+`."""
        top = self.values[len(self.numbers) - 1] if self.top_code else None
        return {} if top is None else {str(top): f"{top}+"}


class Recode(Attribute):
    """Groups of the values of an attribute or a recode: listed, or found from their numbers."""

    of: str
    groups: dict[str, Values] = Field(default_factory=dict, min_length=1)

    def _check_kind(self) -> None:
        of_an_attribute = self.not_stated or self.levels or self.path is not None
        if of_an_attribute or bool(self.groups) == self.open_ended or (self.groups and self.listed):
            raise ValueError("give groups, or breaks, or from and to with top_code")

    def _settings(self) -> dict[str, Any]:
        groups = {name: list(values) for name, values in self.groups.items()}
        return {"of": self.of, "groups": groups, **super()._settings()}

    def axis(self, name: str, of: Axis, attribute: Attribute) -> Axis:
        values, codes = _grouped(self.groups, of) if self.groups else self._banded(of, attribute)
        return Axis(name, typed_values(values), of.attribute, tuple(codes[each] for each in of.codes))

    def _banded(self, of: Axis, attribute: Attribute) -> tuple[list[Value], list[int]]:
        """A value that is no number, such as `not stated`, stays a group of its own."""
        numbers = (attribute if attribute.values else Attribute(values=of.values)).numbers
        if attribute.breaks and not np.isin(self.numbers, numbers).all():
            raise UserError(f"each break must be one of those of {of.name}, whose bands cannot be divided")
        values, codes = list(self.values), self.positions(numbers).tolist()
        codes += [-1] * (len(of.values) - len(codes))
        for position, value in enumerate(of.values):
            if position >= len(numbers) or str(value) == attribute.not_stated or np.isnan(numbers[position]):
                codes[position] = len(values)
                values.append(value)
            elif codes[position] < 0:
                raise UserError(f"the value {value!r} of {of.name} is in no group")
        for code in sorted(set(range(len(values))) - set(codes)):
            raise UserError(f"no value of {of.name} falls in {values[code]!r}")
        return values, codes


def build_schema(attributes: Mapping[str, Attribute], recodes: Mapping[str, Recode]) -> Schema:
    """Raises a `KeyProblem` for a recode that does not fit its attribute, or has the name of one."""
    for name in recodes.keys() & attributes.keys():
        raise KeyProblem(f"{name!r} is already an attribute", "recodes", name)
    axes = tuple(
        Axis(name, attribute.values, number, tuple(range(len(attribute.values))))
        for number, (name, attribute) in enumerate(attributes.items())
    )
    built, declared = {axis.name: axis for axis in axes}, {**recodes, **attributes}
    while waiting := [name for name in recodes if name not in built]:
        if not (ready := [name for name in waiting if recodes[name].of not in waiting]):
            raise KeyProblem(
                "the recodes are of one another, and none of an attribute", "recodes", waiting[0]
            )
        for name in ready:
            with at("recodes", name):
                if (of := recodes[name].of) not in built:
                    raise UserError(unknown("attribute or recode", of, declared))
                built[name] = recodes[name].axis(name, built[of], declared[of])
    trees = tuple((*each.levels, name) for name, each in attributes.items() if each.levels)
    schema = Schema(axes, tuple(built[name] for name in recodes), trees)
    for tree in trees:
        with at("attributes", tree[-1], "levels"):
            for upper, lower in pairwise(map(schema.axis, tree)):
                is_recode = upper.name in recodes and upper.attribute == lower.attribute
                if not (is_recode and follows_from(np.array(upper.codes), np.array(lower.codes))):
                    raise UserError(f"{upper.name} is not a recode that joins whole values of {lower.name}")
    return schema


def _grouped(groups: Mapping[str, Sequence[Value]], of: Axis) -> tuple[list[Value], list[int]]:
    """The groups' names, and the group of each of the attribute's values."""
    positions = iter(of.positions(value for values in groups.values() for value in values))
    codes = [-1] * len(of.values)
    for code, values in enumerate(groups.values()):
        for value, position in zip(values, positions, strict=False):
            if codes[position] >= 0:
                raise UserError(f"the value {value!r} of {of.name} is in two groups")
            codes[position] = code
    if -1 in codes:
        raise UserError(f"the value {of.values[codes.index(-1)]!r} of {of.name} is in no group")
    return list(groups), codes


def _bands(breaks: Sequence[Decimal]) -> tuple[str, ...]:
    """`0-17`, `18-64`, `65+`. Whole breaks name completed units, as ages do: 17.5 is in `0-17`."""
    whole = all(each == int(each) for each in breaks)

    def name(low: Decimal, high: Decimal) -> str:
        if not whole:
            return f"{_plain(low)} to under {_plain(high)}"
        return _plain(low) if high == low + 1 else f"{int(low)}{' to ' if low < 0 else '-'}{int(high) - 1}"

    return (*(name(low, high) for low, high in pairwise(breaks)), f"{_plain(breaks[-1])}+")


def _plain(number: Decimal) -> str:
    return f"{number.normalize():f}"


def _is_number(value: Value) -> bool:
    return isinstance(value, int) or bool(re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", value))
