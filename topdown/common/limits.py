"""The sizes past which a job is refused. docs/limits.md lists them."""

ATTRIBUTES = 30
"""Attributes in the schema. A table with an axis for each must stay within NumPy's 32 for broadcasting."""

CELLS = 10**15
"""Cells in the schema, so that a cell's number is exact as an int64 and as a float."""

ENTRIES = 1_000_000
"""Entries of one query, and so values of one attribute."""

COLUMNS = 16_000
"""Columns of counts in a table that is laid out wide. A worksheet has 16,384."""

MARGINS = 4096
"""Margins of one table that is exported with all of them."""

CUBE = 10_000_000
"""Figures of one area in such a table."""

PIPELINE = 2**22
"""Characters in a pipeline file."""

ALIASED = 200_000
"""Values that a pipeline file's aliases may repeat. Nine lines of them can stand for a billion."""

SETTINGS = 4_000_000
"""Values in a pipeline file, once its ranges are written out."""

DIGITS = 120
"""Digits above and below the bar of an exact number, so that its square is still a float."""

LINE = 2**22
"""Characters in one line of a text file, after unpacking."""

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

UNPACKED = 2**30
"""Bytes of a table inside a zip, if its format needs all of it in memory."""

DENSE_CELLS = 20_000
"""Up to so many cells, least squares on the whole table takes a fraction of a second for a family."""

DENSE_LEAVES = 1_000
"""A code tree with more leaves is fitted whole only where the smallest areas are measured in detail."""

DENSE_DETAIL = 8
"""A larger table is fitted whole only if some query has an entry for every so many cells. Otherwise nearly
all of least squares' unknowns are undetermined, and it is slow to settle."""


def is_fitted_whole(cells: int, largest_query: int) -> bool:
    """Whether least squares takes the whole table. Otherwise records are dealt."""
    return cells <= min(max(DENSE_CELLS, largest_query * DENSE_DETAIL), ENTRIES)
