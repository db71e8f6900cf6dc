import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from user_files import RANDOM_LEVELS, Country, random_areas

from topdown.geography.tree import TreeError, from_table

LEVELS = list(RANDOM_LEVELS["geography__levels"])


@pytest.mark.parametrize("align", [[], ["place", "ward"]])
@pytest.mark.parametrize("seed", range(10))
def test_the_tree_says_what_the_rows_say_in_any_order_and_after_storage(tmp_path, seed, align):
    rng = np.random.default_rng(seed)
    areas = random_areas(rng, rng.integers(1, 60))
    settings = {**RANDOM_LEVELS, "geography__align": align}
    geography = Country(tmp_path).geography(areas, **settings)
    shuffled = Country(tmp_path).geography(areas.sample(frac=1, random_state=seed), **settings)
    assert shuffled.table.equals(geography.table)

    pq.write_table(geography.table, tmp_path / "geography.parquet", row_group_size=7)
    stored = from_table(pq.read_table(tmp_path / "geography.parquet"), LEVELS)
    rows = areas.set_index("id", drop=False).loc[geography.levels[-1].ids.to_pylist()]
    for tree in geography, stored:
        for depth, level in enumerate(tree.levels):
            assert set(np.diff(level.parents, prepend=0)) <= {0, 1}
            ids, positions = tree.official(depth)
            assert ids.take(positions[tree.ancestors(depth)]).to_pylist() == list(rows[level.name])
        for name in [*LEVELS, "place", "ward"]:
            ids, positions = tree.areas_of(name)
            assert sorted(ids.to_pylist()) == sorted(set(rows[name]) - {""})
            assert [ids[k].as_py() if k >= 0 else "" for k in positions] == list(rows[name])


@pytest.mark.parametrize("seed", range(10))
def test_pieces_are_exactly_the_intersections_with_the_overlays(tmp_path, seed):
    areas = random_areas(np.random.default_rng(seed), 50)
    geography = Country(tmp_path).geography(areas, **RANDOM_LEVELS, geography__align=["place", "ward"])
    keys = [(row["low"], row["place"], row["ward"]) for row in geography.table.to_pylist()]
    pieces = geography.levels[-2].ids.take(geography.ancestors(-2)).to_pylist()
    assert pieces == geography.table["piece"].to_pylist()
    assert len(set(keys)) == len(set(pieces)) == len(set(zip(keys, pieces, strict=True)))
    assert len(set(pieces)) == len(geography.levels[-2])


@pytest.mark.parametrize(
    ("columns", "problem"),
    [
        ({"a": "xyx", "b": "pqr", "c": "123"}, "do not stand together"),
        ({"a": "xxy", "b": "pqq", "c": "123"}, "b 'q' has two parents"),
        ({"a": "xxx", "b": "ppp", "c": "121"}, "listed twice"),
        ({"a": "xxx", "b": "ppq", "piece": "sss", "c": "123"}, "piece 's' has two parents"),
        ({"a": "x", "c": "1"}, "column named 'b'"),
        ({"a": "xx", "b": ["p", None], "c": "12"}, "text id"),
        ({"a": "x", "b": [1], "c": "1"}, "text id"),
        ({"a": "", "b": "", "c": ""}, "no areas"),
    ],
)
def test_a_table_that_is_no_tree_is_refused(columns, problem):
    with pytest.raises(TreeError, match=problem):
        from_table(pa.table({name: list(ids) for name, ids in columns.items()}), ["a", "b", "c"])
