"""The one way in which inner loops are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    """Compile on first use and cache on disk. Arithmetic keeps its order, so results repeat."""
    return cast(Function, numba.njit(cache=True, nogil=True, error_model="numpy")(function))
