"""Strata: areas whose subtrees have the same shape and the same known zeros.

Two block groups of 20 blocks each, with no group quarters in any, have estimates of one covariance
whoever lives there. So a covariance is worked out once for each stratum, and not for each area.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from scipy.sparse import csr_array

from topdown.common.arrays import Bools, Floats, Ints
from topdown.engine.observing import allowed_classes
from topdown.geography.batches import Areas, Batch
from topdown.geography.tree import Geography
from topdown.pipeline.design import Design
from topdown.postprocess.groups import distinct_rows, tally


@dataclass(frozen=True, eq=False)
class Strata:
    """Area `i` is in stratum `of[i]`. An area in stratum `s` has `children[s, k]` children in stratum `k`."""

    of: Ints
    children: csr_array

    def __len__(self) -> int:
        return int(self.children.shape[0])


@dataclass(frozen=True, eq=False)
class Tree:
    """The measured tree by strata. The smallest areas' children are their patterns of known zeros."""

    design: Design
    geography: Geography
    levels: tuple[Strata, ...]
    patterns: Bools
    """`(patterns, classes)`: the classes that may hold somebody."""
    scales: Floats
    """For each stratum of smallest area, what its noise variances are multiplied by."""
    open: Bools
    """`(smallest areas,)`: false where every cell is a known zero. Strata do not count such children."""

    @staticmethod
    def of(design: Design, geography: Geography, respondents: Ints | None = None) -> "Tree":
        """`respondents`, `(smallest areas,)`, scales the local model's noise. By default it is 1."""
        patterns, pattern = _patterns(design, geography)
        scale = np.broadcast_to(1 if respondents is None else respondents, pattern.shape)
        if not scale.all():  # An area of no respondents is known to be empty.
            pattern = np.where(scale > 0, pattern, len(patterns))
            patterns = np.vstack([patterns, np.zeros_like(patterns[:1])])
        examples, strata = distinct(pattern + scale * np.int64(len(patterns)))
        levels = [
            Strata(strata, tally(np.arange(len(examples)), pattern[examples], len(examples), len(patterns)))
        ]
        counted = is_open = patterns.sum(axis=1)[pattern] > 0
        for above, level in zip(geography.levels[-2::-1], geography.levels[:0:-1], strict=True):
            below = levels[0]
            levels.insert(0, stratify(level.parents[counted], below.of[counted], len(above), len(below)))
            counted = np.ones(len(above), bool)
        return Tree(design, geography, tuple(levels), patterns, scale[examples] * 1.0, is_open)


def stratify(parents: Ints, children: Ints, count: int, strata: int) -> Strata:
    """The strata of `count` parents, from each child's parent and stratum, which is one of `strata`.

    Families are compared by a sum of random 64-bit marks. Among a million strata, the chance that any
    two are confused is about one in ten million.
    """
    sums = np.zeros(count, np.int64)
    np.add.at(sums, parents, _marks(strata)[children])
    examples, of = distinct(sums)
    shown = np.zeros(count, bool)
    shown[examples] = True
    shown = shown[parents]
    return Strata(of, tally(of[parents[shown]], children[shown], len(examples), strata))


def distinct(keys: NDArray[Any]) -> tuple[Ints, Ints]:
    """The position of the first of each distinct key, and for each key the number of that example."""
    numbers, values = pd.factorize(keys)
    examples = np.empty(len(values), np.int64)
    examples[numbers[::-1]] = np.arange(len(keys))[::-1]
    return examples, numbers


def alike_bounds(design: Design, geography: Geography) -> tuple[Areas, Ints]:
    """One smallest area for each distinct row of the columns that constraints name, and each area's row."""
    names, table = design.pipeline.bound_columns, geography.table
    sums = np.zeros(len(table), np.int64)
    for mark, name in zip(_marks(len(names)), names, strict=True):
        sums += mark * np.asarray(table[name], np.int64)
    examples, rows = distinct(sums)
    columns = {f"column {name}": table[name].take(examples).combine_chunks() for name in names}
    batch = Batch(len(geography.levels) - 1, 0, 0, len(examples), None, range(0))
    return Areas(batch, pa.record_batch({"area": geography.levels[-1].ids.take(examples), **columns})), rows


def _marks(count: int) -> Ints:
    """Random 64-bit numbers, the same each time. Their sums wrap around."""
    return np.random.default_rng(0).integers(-(2**63), 2**63, count)


def _patterns(design: Design, geography: Geography) -> tuple[Bools, Ints]:
    """The patterns of allowed classes, `(patterns, classes)`, and that of each smallest area."""
    areas, rows = alike_bounds(design, geography)
    allowed = allowed_classes(design, areas)
    examples, patterns = distinct_rows(allowed)
    return allowed[examples], patterns[rows]
