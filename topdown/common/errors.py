"""The two failures that a caller is expected to handle. Anything else is a bug of ours."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """The user's files or options are wrong. The command line exits with status 2."""


class CheckError(RuntimeError):
    """A release, or a run's stored work, failed a check. The command line exits with status 1."""


def unknown(kind: str, name: object, valid: Iterable[object]) -> str:
    """A message for a name that is not among the valid ones, suggesting the nearest."""
    names = [str(each) for each in valid]
    nearest = get_close_matches(str(name), names, n=1)
    hint = f"; did you mean {nearest[0]!r}?" if nearest else "."
    shown = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
    return f"unknown {kind} {str(name)!r}{hint} Valid: {shown or 'none'}"
