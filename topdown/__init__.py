"""Differentially private, non-negative, integer and consistent small-area tables.

The names in `__all__` are the whole public interface. Every module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from topdown.engine.run import run
    from topdown.errors import CheckError, UserError
    from topdown.ledgers import ledger
    from topdown.release.verify import verify
    from topdown.us.pl94 import import_pl94
    from topdown.us.ppmf import import_ppmf
    from topdown.us.synth import synth

__all__ = [
    "CheckError",
    "UserError",
    "import_pl94",
    "import_ppmf",
    "ledger",
    "run",
    "synth",
    "verify",
]

# Each name is imported on first use, so that a worker loads only what its tasks need.
_HOMES = {
    "CheckError": "errors",
    "UserError": "errors",
    "import_pl94": "us.pl94",
    "import_ppmf": "us.ppmf",
    "ledger": "ledgers",
    "run": "engine.run",
    "synth": "us.synth",
    "verify": "release.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'topdown' has no attribute {name!r}")
    return getattr(import_module(f"topdown.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
