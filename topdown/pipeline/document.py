"""A settings file with its overrides, whose errors name their line."""

import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from topdown.common import limits
from topdown.common.errors import UserError
from topdown.reading.fields import KeyProblem

Keys = tuple[str | int, ...]

DEEPEST = 20  # Twice as deep as any key lies.
_CHARACTERS_AS_ONE_VALUE = 100
_ODD_SPACE = "[\u00a0\u2007\u2009\u202f\u3000]"
_ODD_SPACE_CAUSE = "has a no-break space, which YAML does not take for a space. Type an ordinary one"


def parse(text: str, name: str, lines: dict[Keys, int] | None = None) -> Any:
    """The content, in which a null is None. `lines` is given the line of each key."""

    @cache
    def size(node: yaml.Node) -> int:
        """The number of values once aliases are written out, found without writing them out."""
        if isinstance(node, yaml.ScalarNode):
            return 1 + len(node.value) // _CHARACTERS_AS_ONE_VALUE
        return 1 + sum(map(size, node.value if isinstance(node, yaml.SequenceNode) else chain(*node.value)))

    try:
        node = yaml.compose(text, Loader=yaml.SafeLoader)
        values = 0 if node is None else size(node)
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # Those two are for an escape past U+10FFFF.
        for number, line in enumerate(text.split("\n"), 1):
            if re.search(rf"^ *-?{_ODD_SPACE}|\w:{_ODD_SPACE}", line.partition("#")[0]):
                raise UserError(f"{name}, line {number}: {_ODD_SPACE_CAUSE}") from None
        raise UserError(f"{name}: not valid YAML: {error}") from None
    except RecursionError:
        raise UserError(f"{name}: nested without end") from None
    if values > len(text) + limits.ALIASED:  # Without aliases, a value takes a character at least.
        raise UserError(f"{name}: its aliases repeat more than the limit of {limits.ALIASED:,} values")
    return None if node is None else _plain(node, (), name, {} if lines is None else lines)


def _plain(node: yaml.Node, keys: Keys, name: str, lines: dict[Keys, int]) -> Any:
    lines.setdefault(keys, node.start_mark.line + 1)
    if len(keys) > DEEPEST:
        raise UserError(f"{name}, line {lines[keys]}: nested more than {DEEPEST} deep")
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else _text(node, name)
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, (*keys, k), name, lines) for k, item in enumerate(node.value)]
    mapping = {}
    for key, value in node.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise UserError(f"{name}, line {line}: a key must be plain text")
        if (text := _text(key, name)) in mapping:
            first = lines[*keys, text]
            raise UserError(f"{name}, line {line}: the key {text!r} is repeated from line {first}")
        lines[*keys, text] = line
        mapping[text] = _plain(value, (*keys, text), name, lines)
    return mapping


def _text(node: yaml.ScalarNode, name: str) -> str:
    text: str = node.value
    if not text.isascii():
        place = f"{name}, line {node.start_mark.line + 1}"
        if re.search("[\ud800-\udfff]", text):
            raise UserError(f"{place}: {text!a:.80} holds half of a surrogate pair, which is no character")
        if node.style is None and re.search(rf"^(-|[a-z_]+:)?{_ODD_SPACE}|{_ODD_SPACE}$", text):
            raise UserError(f"{place}: {_ODD_SPACE_CAUSE}")
    return text


_SAFEGUARDS = {
    "privacy.ledger": None,
    "privacy.records_per_person": "1",
    "privacy.neighbours": "replace",
    "privacy.protect": "person",
    "input.households.max_persons": None,
}
"""Each key, and its default. To remove a key that only states its default changes nothing."""

_PUBLIC = "input.public"
_DATA = [f"input.{table}{key}" for table in ("", "households.", "members.") for key in ("path", "sheet")]
"""The keys that say which data `input.public` speaks of."""


def _is_set(content: Mapping[str, Any], key: str, default: str | None) -> bool:
    value = _value(content, key)
    return value is not None and str(value).lower() != default


def _named(key: str, overrides: Mapping[str, Any], within: str = "") -> bool:
    """Whether an override gives the key, or removes a mapping that holds it other than the whole section."""
    for name, value in overrides.items():
        dotted = f"{within}{name}"
        holds_it = key.startswith(f"{dotted}.")
        if dotted == key or (holds_it and value is None and "." in dotted):
            return True
        if holds_it and isinstance(value, Mapping) and _named(key, value, f"{dotted}."):
            return True
    return False


def _value(content: Any, key: str) -> Any:
    for name in key.split("."):
        content = content.get(name) if isinstance(content, Mapping) else None
    return content


Model = TypeVar("Model", bound=BaseModel)


@dataclass(frozen=True)
class Document:
    """Settings before validation. `lines` holds the line of each key that came from a file."""

    content: dict[str, Any]
    name: str = "pipeline"
    folder: Path = field(default_factory=Path)
    lines: Mapping[Keys, int] = field(default_factory=dict)
    lost: frozenset[str] = frozenset()
    """The safeguards that overrides have removed without naming them."""

    @staticmethod
    def read(path: Path) -> "Document":
        try:
            with path.open(encoding="utf-8-sig") as file:
                text = file.read(limits.PIPELINE + 1)
        except OSError as error:
            raise UserError(f"{path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise UserError(f"{path}: not UTF-8 text; save it as UTF-8") from None
        if len(text) > limits.PIPELINE:
            raise UserError(f"{path}: over the limit of {limits.PIPELINE:,} characters")
        lines: dict[Keys, int] = {}
        content = parse(text, str(path), lines)
        if not isinstance(content, dict):
            raise UserError(f"{path}: expected keys and their values, such as 'version: 1'")
        return Document(content, str(path), path.parent, lines)

    def changed(self, overrides: Mapping[str, Any]) -> "Document":
        """A copy with dotted keys set, or removed where the value is None."""
        content, lines = self.content, dict(self.lines)
        for dotted, value in overrides.items():
            keys = tuple(dotted.split("."))
            if len(keys) > DEEPEST:
                raise UserError(f"cannot set {dotted:.80}: no key lies so deep")
            content = _with(content, keys, value, dotted)
            lines = {at: line for at, line in lines.items() if tuple(map(str, at[: len(keys)])) != keys}
        stays_public = _is_set(content, _PUBLIC, "false") and not _named(_PUBLIC, overrides)
        if stays_public and self._has_other_data(content):
            logging.getLogger(__name__).warning(
                "input.public was written for other data, so this input is taken for confidential. If it is "
                "public too, set input.public to true along with it."
            )
            content = _with(content, ("input", "public"), None, _PUBLIC)
        had = self.lost | {key for key, default in _SAFEGUARDS.items() if _is_set(self.content, key, default)}
        lost = frozenset(key for key in had if _value(content, key) is None and not _named(key, overrides))
        return Document(content, self.name, self.folder, lines, lost)

    def _has_other_data(self, content: Mapping[str, Any]) -> bool:
        def same(key: str) -> bool:
            one, other = _value(self.content, key), _value(content, key)
            if isinstance(one, str | Path) and isinstance(other, str | Path):
                return (self.folder / one).absolute() == (self.folder / other).absolute()
            return one is other

        return _value(self.content, "input.path") is not None and not all(map(same, _DATA))

    def validate(self, model: type[Model]) -> Model:
        if "products" in self.content and "products" not in model.model_fields:
            raise UserError(
                f"{self.name}: products stand at the top of a file for plan, check, run and evaluate. "
                "Here, give one product as a pipeline of its own"
            )
        if lost := sorted(key for key in self.lost if key.partition(".")[0] in self.content):
            raise UserError(
                f"{self.name}: an override replaces a whole section, and so removes {' and '.join(lost)} "
                "without saying so. Set only the keys that are to change, as in privacy.epsilon=4, or name "
                f"what is to go, as in {lost[0]}=null"
            )
        try:
            return model.model_validate(self.content, context={"folder": self.folder})
        except ValidationError as error:
            raise UserError("\n".join(map(self._describe, error.errors()[:5]))) from None

    def _describe(self, problem: ErrorDetails) -> str:
        keys, cause = problem["loc"], problem.get("ctx", {}).get("error")
        if isinstance(cause, KeyProblem):
            keys += cause.keys
        if cause is not None:
            message = str(cause)
        elif problem["type"] == "missing":
            message = "this key is required"
        elif problem["type"] in ("model_type", "dict_type"):
            message = f"expected keys and their values; got {problem['input']!r:.80}"
        else:
            message = f"{problem['msg'].replace('Input should', 'should')}; got {problem['input']!r:.80}"
        line = next((self.lines[keys[:k]] for k in range(len(keys), 0, -1) if keys[:k] in self.lines), None)
        place = f"{self.name}, line {line}" if line else self.name
        return ": ".join(filter(None, [place, ".".join(map(str, keys)), message]))


def with_frames(overrides: Mapping[str, Any] | None, input: object, geography: object) -> dict[str, Any]:
    """A DataFrame takes the place of that section's `path`, as one more override."""
    frames = {"input.path": input, "geography.path": geography}
    given = {key: frame for key, frame in frames.items() if frame is not None}
    return {key: value for key, value in (overrides or {}).items() if key not in given} | given


def parse_overrides(settings: Iterable[str]) -> dict[str, Any]:
    """The values of `--set dotted.key=value` options."""
    overrides = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not key or not equals:
            raise UserError(f"--set {setting}: expected dotted.key=value")
        overrides[key.strip()] = parse(value, f"--set {key}")
    return overrides


def _with(content: Any, keys: tuple[str, ...], value: Any, dotted: str) -> Any:
    if not keys:
        return value
    key, rest = keys[0], keys[1:]
    removing = value is None and not rest
    if isinstance(content, list | tuple) and key.isdecimal() and int(key) < len(content):
        at = int(key)
        replaced = [] if removing else [_with(content[at], rest, value, dotted)]
        return [*content[:at], *replaced, *content[at + 1 :]]
    if content is not None and not isinstance(content, Mapping):
        raise UserError(f"cannot set {dotted}: {content!r:.80} has no key {key!r}")
    changed = dict(content or {})
    if removing:
        changed.pop(key, None)
    elif value is not None or key in changed:
        changed[key] = _with(changed.get(key), rest, value, dotted)
    return changed
