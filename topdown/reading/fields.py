"""The kinds of value that pipeline keys take. A scalar arrives as the text that the user typed."""

import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import pandas as pd
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationInfo,
    model_validator,
)

from topdown.common import limits
from topdown.common.arrays import Bools
from topdown.common.errors import UserError, unknown
from topdown.common.margins import Axis, Value


class KeyProblem(ValueError):
    """A fault at `keys`, counted from the section being validated."""

    def __init__(self, message: str, *keys: str | int) -> None:
        super().__init__(message)
        self.keys = keys


@contextmanager
def at(*keys: str | int) -> Iterator[None]:
    """Report a fault in the block as one of the key that `keys` lead to."""
    try:
        yield
    except UserError as error:
        raise KeyProblem(str(error), *keys) from None
    except KeyProblem as problem:
        raise KeyProblem(str(problem), *keys, *problem.keys) from None


def known(kind: str, names: Iterable[str], valid: Iterable[str], *keys: str | int) -> None:
    """Raise a `KeyProblem` for the first of `names` that is not among the `valid` ones."""
    for name in names:
        if name not in valid:
            raise KeyProblem(unknown(kind, name, valid), *keys, name)


def repeated(names: Iterable[str]) -> str | None:
    """The name that occurs most often, if any occurs twice."""
    return next((name for name, times in Counter(names).most_common(1) if times > 1), None)


def optional(empty: Callable[[], Any]) -> Any:
    """The default of a key that may be left out. While it is empty, a release leaves it out too."""
    return Field(default_factory=empty, exclude_if=operator.not_)


class Section(BaseModel):
    """A mapping with fixed keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, serialize_by_alias=True
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known("key", given, [each.alias or name for name, each in cls.model_fields.items()])
        return {key: value for key, value in given.items() if value is not None}

    def replacing(self, **keys: Any) -> Self:
        """A copy in which these keys have other values, which are not validated."""
        return self.model_copy(update=keys)


def _fraction(given: Any) -> Fraction:
    text = str(given).strip()
    too_long = ValueError(f"{text!r:.80} is not a number of at most {limits.DIGITS} digits")
    # Fraction would compute ten to the power of the exponent, however large.
    if len(text) > 3 * limits.DIGITS or re.search(r"[eE][-+]?[0_]*[^\D0](_?\d){3}", text):
        raise too_long
    try:
        number = Fraction(text)
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"{text!r} is not a number such as 4, 0.25, 1e-10 or 1/3") from None
    if max(abs(number.numerator), number.denominator) >= 10**limits.DIGITS:
        raise too_long
    return number


def _positive(number: Fraction) -> Fraction:
    if number <= 0:
        raise ValueError(f"must be positive, not {number}")
    return number


def _not_negative(number: Fraction) -> Fraction:
    if number < 0:
        raise ValueError(f"must not be negative, not {number}")
    return number


def whole_range(given: dict[str, Any]) -> range:
    if set(given) != {"from", "to"} or not all(re.fullmatch(r"-?\d{1,18}", str(v)) for v in given.values()):
        raise ValueError(f"a range is two whole numbers, as in {{from: 0, to: 17}}, not {given}")
    return range(int(given["from"]), int(given["to"]) + 1)


def _values(given: Any, info: ValidationInfo) -> tuple[Value, ...]:
    """A list, a range, or one value."""
    items = whole_range(given) if isinstance(given, dict) else given
    items = items if isinstance(items, list | tuple | range) else [items]
    if len(items) > limits.ENTRIES:
        raise ValueError(f"has {len(items):,} values; the limit is {limits.ENTRIES:,}")
    context = info.context or {}
    context["values"] = context.get("values", 0) + len(items)
    if context["values"] > limits.SETTINGS:
        raise ValueError(f"here the file's lists and ranges pass the limit of {limits.SETTINGS:,} values")
    if isinstance(items, range) and items:
        return tuple(items)
    if not items or any(item is None or item == "" or isinstance(item, list | dict) for item in items):
        raise ValueError(f"expected one or more values, or a range such as {{from: 0, to: 17}}, not {given}")
    return typed_values(items)


def typed_values(items: Iterable[Any]) -> tuple[Value, ...]:
    """Integers if all are written as plain integers, and otherwise text."""
    texts = [str(item) for item in items]
    "".join(texts).encode()  # Half of a surrogate pair raises a ValueError here, and not in a library.
    if (value := repeated(texts)) is not None:
        raise ValueError(f"the value {value!r} is repeated")
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) for text in texts):
        return tuple(int(text) for text in texts)
    return tuple(texts)


def _source(given: Any, info: ValidationInfo) -> Path | pd.DataFrame:
    if isinstance(given, pd.DataFrame):
        return given
    if hasattr(given, "to_pandas"):  # Its text would show its rows.
        raise ValueError(
            f"expected a path or a pandas DataFrame; call to_pandas() on this {type(given).__name__}"
        )
    return _location(given, info)


def _location(given: Any, info: ValidationInfo) -> Path:
    if not isinstance(given, str | Path) or not str(given) or "\0" in str(given):
        raise ValueError(f"expected a path, not {given!r:.80}")
    try:
        return Path((info.context or {}).get("folder", "")) / Path(given).expanduser()
    except RuntimeError:
        raise ValueError(f"{str(given)!r} begins with a home folder that does not exist") from None


def _file_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w -]{0,63}", name):
        raise ValueError(f"{name!r} names files, so it must be up to 64 letters, digits, spaces, _ or -")
    return name


Exact = Annotated[Fraction, PlainValidator(_fraction), PlainSerializer(str)]
Positive = Annotated[Exact, AfterValidator(_positive)]
Weight = Annotated[Exact, AfterValidator(_not_negative)]
Values = Annotated[tuple[Value, ...], PlainValidator(_values), PlainSerializer(list)]
Where = dict[str, Values]
FileName = Annotated[str, AfterValidator(_file_name)]
Location = Annotated[Path, PlainValidator(_location), PlainSerializer(str)]
"""A path, relative to the pipeline file."""
Source = Annotated[Path | pd.DataFrame, PlainValidator(_source), PlainSerializer(lambda _: None)]
"""A path relative to the pipeline file or, from Python, a DataFrame. It is never serialised."""


def boxes(cells: Bools, axes: Sequence[Axis]) -> Iterator[Where]:
    """Few conditions that together name just these cells."""
    if cells.all():
        yield {}
    elif cells.any():
        _, examples, alike = np.unique(cells.reshape(len(cells), -1), True, True, axis=0)
        for kind, example in enumerate(examples):
            values = tuple(axes[0].values[k] for k in np.flatnonzero(alike.ravel() == kind))
            for where in boxes(cells[example], axes[1:]):
                yield {axes[0].name: values} | where if len(examples) > 1 else where
