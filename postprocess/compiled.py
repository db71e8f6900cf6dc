"""The one way in which inner loops are compiled.

A first run waits for the compiler, whose time goes mostly on array expressions, sorting and allocation.
So compiled functions are plain loops over arrays that NumPy has made. Python handles no signal while one
runs, so none may run for long.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def compiled(function: Function) -> Function:
    """Compile on first use, and cache on disk if possible. Arithmetic keeps its order, so results repeat."""
    try:
        return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # Neither the installation nor the home is writable: each process compiles anew.
        return cast(Function, numba.njit(**_OPTIONS)(function))


def inner(function: Function) -> Function:
    """A function that only compiled ones of its module call, and that makes no array.

    It needs no way in from Python, and no counts of references, which would cost more than its work.
    """
    return cast(
        Function, numba.njit(no_cpython_wrapper=True, forceinline=True, _nrt=False, **_OPTIONS)(function)
    )
