"""Importing this loads what a worker needs. It is for workers and the fork server alone."""

import gc

import distributed  # noqa: F401
from numba.core.registry import cpu_target

import topdown.engine.measuring
import topdown.engine.stages  # noqa: F401

cpu_target.target_context.refresh()  # Numba would do this at the first call of a compiled loop.
gc.freeze()  # Otherwise every full collection, and the exit, walks through all the libraries.
