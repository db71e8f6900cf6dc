"""A settings file with its overrides, whose errors name their line."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from topdown.common import limits
from topdown.common.errors import UserError
from topdown.pipeline.fields import KeyProblem
from topdown.pipeline.safeguards import PUBLIC, lost_safeguards, outlives_its_data
from topdown.pipeline.syntax import DEEPEST, Keys, parse

Model = TypeVar("Model", bound=BaseModel)
_log = logging.getLogger(__name__)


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
        if outlives_its_data(self.content, content, overrides, self.folder):
            _log.warning(
                "%s was written for other data, so this input is taken for confidential. If it is public "
                "too, set %s to true along with it.",
                PUBLIC,
                PUBLIC,
            )
            content = _with(content, tuple(PUBLIC.split(".")), None, PUBLIC)
        lost = lost_safeguards(self.content, content, overrides, self.lost)
        return Document(content, self.name, self.folder, lines, lost)

    def validate(self, model: type[Model]) -> Model:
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
