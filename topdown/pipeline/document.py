"""YAML settings files: scalars stay text, keys may not repeat, and errors name their line."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from topdown.common.errors import UserError
from topdown.pipeline.fields import KeyProblem

Keys = tuple[str | int, ...]
Model = TypeVar("Model", bound=BaseModel)
_MOST_NODES = 2_000_000  # Aliases can make a short file expand without end.


@dataclass(frozen=True)
class Document:
    """Settings before validation. `lines` holds the line of each key that came from a file."""

    content: dict[str, Any]
    name: str = "pipeline"
    folder: Path = field(default_factory=Path)
    lines: Mapping[Keys, int] = field(default_factory=dict)

    @staticmethod
    def read(path: Path) -> "Document":
        try:
            text = path.read_text(encoding="utf-8-sig")
        except OSError as error:
            raise UserError(f"{path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise UserError(f"{path}: not UTF-8 text; save it as UTF-8") from None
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
            content = _with(content, keys, value, dotted)
            lines = {at: line for at, line in lines.items() if tuple(map(str, at[: len(keys)])) != keys}
        return Document(content, self.name, self.folder, lines)

    def validate(self, model: type[Model]) -> Model:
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
        else:
            message = f"{problem['msg'].replace('Input should', 'should')}; got {problem['input']!r:.80}"
        line = next((self.lines[keys[:k]] for k in range(len(keys), 0, -1) if keys[:k] in self.lines), None)
        place = f"{self.name}, line {line}" if line else self.name
        return ": ".join(filter(None, [place, ".".join(map(str, keys)), message]))


def parse(text: str, name: str, lines: dict[Keys, int] | None = None) -> Any:
    """YAML as lists, mappings, text and None."""
    try:
        node = yaml.compose(text, Loader=yaml.SafeLoader)
        return None if node is None else _plain(node, (), name, {} if lines is None else lines)
    except yaml.YAMLError as error:
        raise UserError(f"{name}: not valid YAML: {error}") from None
    except RecursionError:
        raise UserError(f"{name}: nested without end") from None


def parse_overrides(settings: Iterable[str]) -> dict[str, Any]:
    """The values of `--set dotted.key=value` options."""
    overrides = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not key or not equals:
            raise UserError(f"--set {setting}: expected dotted.key=value")
        overrides[key.strip()] = parse(value, f"--set {key}")
    return overrides


def _plain(node: yaml.Node, keys: Keys, name: str, lines: dict[Keys, int]) -> Any:
    lines.setdefault(keys, node.start_mark.line + 1)
    if len(lines) > _MOST_NODES:
        raise UserError(f"{name}: holds more than {_MOST_NODES:,} values")
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, (*keys, k), name, lines) for k, item in enumerate(node.value)]
    mapping = {}
    for key, value in node.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise UserError(f"{name}, line {line}: a key must be plain text")
        if key.value in mapping:
            first = lines[*keys, key.value]
            raise UserError(f"{name}, line {line}: the key {key.value!r} is repeated from line {first}")
        lines[*keys, key.value] = line
        mapping[key.value] = _plain(value, (*keys, key.value), name, lines)
    return mapping


def _with(content: Any, keys: tuple[str, ...], value: Any, dotted: str) -> Any:
    if not keys:
        return value
    key, rest = keys[0], keys[1:]
    removing = value is None and not rest
    if isinstance(content, list | tuple) and key.isdecimal() and int(key) < len(content):
        at = int(key)
        return [
            *content[:at],
            *([] if removing else [_with(content[at], rest, value, dotted)]),
            *content[at + 1 :],
        ]
    if content is not None and not isinstance(content, Mapping):
        raise UserError(f"cannot set {dotted}: {content!r:.80} has no key {key!r}")
    changed = dict(content or {})
    if removing:
        changed.pop(key, None)
    elif value is not None or key in changed:
        changed[key] = _with(changed.get(key), rest, value, dotted)
    return changed
