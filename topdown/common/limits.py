"""The sizes past which a job is refused. docs/performance.md explains them."""

CELLS = 1_000_000
"""Cells in the schema."""

AREAS = 20_000_000
"""Smallest areas."""

FAMILY = 2**26
"""Numbers held for one parent's children: fan-out times cells."""

PRECISION = 2**20
"""Numbers in one area's precision matrix, once its symmetry is used."""

NESTED_SETS = 12
"""Disjoint sets of cells whose bounds are linked by one wider bound or invariant."""

POPULATION = 2**40
"""Records in all, so that floating-point least squares stays far finer than one record."""
