"""What an override may not change in passing: the keys that protect people, and the claim of public data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

_SAFEGUARDS = {
    "privacy.ledger": None,
    "privacy.records_per_person": "1",
    "privacy.neighbours": "replace",
    "privacy.protect": "person",
    "input.households.max_persons": None,
}
"""Each key, and its default. To remove a key that only states its default changes nothing."""

PUBLIC = "input.public"
_DATA = [
    f"{table}.{key}" for table in ("input", "input.households", "input.members") for key in ("path", "sheet")
]
"""The keys that say which data `input.public` speaks of."""
_ABSENT = object()


def lost_safeguards(
    before: Mapping[str, Any], after: Mapping[str, Any], overrides: Mapping[str, Any], earlier: frozenset[str]
) -> frozenset[str]:
    """The safeguards that these overrides, or `earlier` ones, have removed without naming them."""
    had = {key for key, default in _SAFEGUARDS.items() if _is_set(before, key, default)}
    return frozenset(
        key for key in had | earlier if _value(after, key) is None and not _named(key, overrides)
    )


def outlives_its_data(
    before: Mapping[str, Any], after: Mapping[str, Any], overrides: Mapping[str, Any], folder: Path
) -> bool:
    """Whether `input.public` would now speak of other data than it was written for."""
    if (
        not _is_set(after, PUBLIC, "false")
        or _named(PUBLIC, overrides)
        or _value(before, "input.path") is None
    ):
        return False
    return not all(_same(_value(before, key), _value(after, key), folder) for key in _DATA)


def _is_set(content: Mapping[str, Any], key: str, default: str | None) -> bool:
    value = _value(content, key)
    return value is not None and str(value).lower() != default


def _named(key: str, overrides: Mapping[str, Any]) -> bool:
    """Whether an override gives the key, or removes a mapping that holds it other than the whole section."""
    for dotted, value in overrides.items():
        if not f"{key}.".startswith(f"{dotted}."):
            continue
        path, depth = key.split("."), len(dotted.split("."))
        while depth < len(path) and isinstance(value, Mapping):
            value, depth = value.get(path[depth], _ABSENT), depth + 1
        if value is not _ABSENT and (depth == len(path) or (value is None and depth > 1)):
            return True
    return False


def _value(content: Any, key: str) -> Any:
    for name in key.split("."):
        content = content.get(name) if isinstance(content, Mapping) else None
    return content


def _same(one: object, other: object, folder: Path) -> bool:
    if isinstance(one, str | Path) and isinstance(other, str | Path):
        return (folder / one).absolute() == (folder / other).absolute()
    return one is other
