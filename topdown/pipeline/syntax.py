"""YAML as lists, mappings and text: scalars stay text, keys may not repeat, and faults name their line."""

import re
from typing import Any

import yaml

from topdown.common import limits
from topdown.common.errors import UserError

Keys = tuple[str | int, ...]

DEEPEST = 20  # Twice as deep as any key lies.
_CHARACTERS_AS_ONE_VALUE = 100
_ODD_SPACE = "[\u00a0\u2007\u2009\u202f\u3000]"
_ODD_SPACE_CAUSE = "has a no-break space, which YAML does not take for a space. Type an ordinary one"


def parse(text: str, name: str, lines: dict[Keys, int] | None = None) -> Any:
    """The content, in which a null is None. `lines` is given the line of each key."""
    try:
        node = yaml.compose(text, Loader=yaml.SafeLoader)
        size = 0 if node is None else _expanded_size(node, {})
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # Those two are for an escape past U+10FFFF.
        raise _invalid(text, name, error) from None
    except RecursionError:
        raise UserError(f"{name}: nested without end") from None
    if size > len(text) + limits.ALIASED:  # Without aliases, a value takes a character at least.
        raise UserError(f"{name}: its aliases repeat more than the limit of {limits.ALIASED:,} values")
    return None if node is None else _plain(node, (), name, {} if lines is None else lines)


def _invalid(text: str, name: str, error: Exception) -> UserError:
    for number, line in enumerate(text.split("\n"), 1):
        if re.search(rf"^ *-?{_ODD_SPACE}|\w:{_ODD_SPACE}", line.partition("#")[0]):
            return UserError(f"{name}, line {number}: {_ODD_SPACE_CAUSE}")
    return UserError(f"{name}: not valid YAML: {error}")


def _expanded_size(node: yaml.Node, sizes: dict[int, int]) -> int:
    """The number of values once aliases are written out, found without writing them out."""
    if id(node) not in sizes:
        if isinstance(node, yaml.ScalarNode):
            sizes[id(node)] = 1 + len(node.value) // _CHARACTERS_AS_ONE_VALUE
        else:
            children = (
                node.value if isinstance(node, yaml.SequenceNode) else [n for p in node.value for n in p]
            )
            sizes[id(node)] = 1 + sum(_expanded_size(child, sizes) for child in children)
    return sizes[id(node)]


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
        text = _text(key, name)
        if text in mapping:
            raise UserError(
                f"{name}, line {line}: the key {text!r} is repeated from line {lines[*keys, text]}"
            )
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
