"""The measured hierarchy beside the declared one."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from topdown.geography.batches import BatchedGeography, plan_starts
from topdown.geography.overlays import Cut, cut_up
from topdown.geography.tree import TreeError, from_table

LEVELS = ["region", "district", "ward", "street"]
LAYOUTS = [
    [Cut("ward", ("town",))],
    [Cut("ward", ("town",), further=True), Cut("ward", ("town", "seat"), further=True)],
    [Cut("district", ("town",), further=True), Cut("ward", ("town", "seat"))],
    [Cut("region", ("seat",)), Cut("district", ("seat",)), Cut("ward", ("seat", "town"))],
]


def declared(seed):
    rng = np.random.default_rng(seed)
    ids = pd.Series([f"{number:04}" for number in np.sort(rng.choice(3000, 200, replace=False))])
    columns = {level: ids.str[:length] for length, level in enumerate(LEVELS, 1)}
    overlays = {name: rng.choice(["a", "b", "c", None], len(ids)) for name in ("town", "seat")}
    return from_table(pa.table(columns | overlays), LEVELS)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("cuts", LAYOUTS)
def test_cuts_keep_every_declared_area_and_no_batch_parts_its_pieces(cuts, seed):
    whole = declared(seed)
    measured = cut_up(whole, cuts)
    names = [level.name for level in measured.levels]
    assert measured.declared == LEVELS and len(names) == len(LEVELS) + sum(each.further for each in cuts)
    for level in LEVELS:
        ids, positions = measured.areas_of(level)
        assert ids.take(measured.declared_order(level)).equals(whole.areas_of(level)[0])
        assert ids.take(positions).to_pylist() == measured.table[level].to_pylist()
    rows = measured.table.to_pandas()
    for each in cuts:
        pieces = rows.groupby([each.level, *each.along], dropna=False).ngroup()
        ancestors = measured.ancestors(names.index(each.name))
        assert len(set(pieces)) == len(set(ancestors)) == len(set(zip(pieces, ancestors, strict=True)))
    batched = BatchedGeography(measured, plan_starts(measured, numbers_per_area=10**6), [])
    for depth, batches in enumerate(batched.batches):
        published = [area for batch in batches for area in batched.areas(batch).official[0].to_pylist()]
        assert sorted(published) == sorted(measured.official(depth)[0].to_pylist())
    assert len(batched.batches[-2]) > 1


def test_a_cut_must_go_on_through_the_levels_that_it_divides():
    with pytest.raises(TreeError, match="ward"):
        cut_up(declared(0), [Cut("district", ("town",))])
