"""The one way in which inner loops are compiled.

A first run waits for the compiler, whose time goes mostly on array expressions, sorting and allocation.
So compiled functions are plain loops over arrays that NumPy has made. Python handles no signal while one
runs, so none may run for long.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache

Function = TypeVar("Function", bound=Callable[..., Any])
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


class _DispensableCache(FunctionCache):  # type: ignore[misc]
    """Loops are first called after the draw, when neither a damaged cache nor a full disk may stop a run."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # Numba never syncs its files, and unpickling a cut one may raise anything.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(Exception):  # It reads the index first, which may still be the damaged one.
            super().save_overload(signature, result)


def compiled(function: Function) -> Function:
    """Compile on first use, and cache on disk if possible. Arithmetic keeps its order, so results repeat."""
    loop = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError):  # If no folder is writable, each process compiles anew.
        loop._cache = _DispensableCache(function)  # As `cache=True` does with Numba's own class.
    return cast(Function, loop)


def inner(function: Function) -> Function:
    """A function that only compiled ones of its module call, and that makes no array.

    It needs no way in from Python, and no counts of references, which would cost more than its work.
    """
    return cast(
        Function, numba.njit(no_cpython_wrapper=True, forceinline=True, _nrt=False, **_OPTIONS)(function)
    )
