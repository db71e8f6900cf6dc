import numpy as np
import pytest
from worlds import make_world, random_where

from topdown.common.errors import UserError
from topdown.pipeline.model import load_pipeline
from topdown.postprocess.estimate.symmetry import find_symmetry, inverse_on, span


@pytest.mark.parametrize("seed", range(20))
def test_blocks_add_multiply_and_invert_as_the_dense_matrices_do(seed):
    rng = np.random.default_rng(seed)
    world = make_world(rng, 1, tuple(rng.integers(1, 6, 3).tolist()))
    pipeline = load_pipeline(world.settings)
    schema, identity = pipeline.cells, np.eye(pipeline.cells.size)
    margins = [schema.margin(axes) for axes in pipeline.queries.values() if rng.random() < 0.5] or [
        schema.margin([])
    ]
    kept = schema.select(random_where(world, rng))
    symmetry, weights = find_symmetry(schema, margins, [kept]), rng.uniform(0.1, 9, len(margins))
    mask = symmetry.diagonal(kept[symmetry.examples])
    blocks = mask @ sum(w * symmetry.gram(margin) for w, margin in zip(weights, margins, strict=True)) @ mask
    dense = np.outer(kept, kept) * sum(
        w * (m.index[:, None] == m.index) for w, m in zip(weights, margins, strict=True)
    )
    assert np.allclose(symmetry.apply(blocks, identity), dense)
    assert np.allclose(
        symmetry.apply(inverse_on(blocks, span(blocks)), identity), np.linalg.pinv(dense, rtol=1e-9)
    )


def wide(**recodes):
    world = make_world(np.random.default_rng(0), 1, (2, 2))
    attributes = {"a": {"from": 0, "to": 115}, "b": {"from": 0, "to": 62}}
    recodes = {
        f"{of}_group": {
            "of": of,
            "groups": {f"g{k}": list(range(k, attributes[of]["to"] + 1, n)) for k in range(n)},
        }
        for of, n in recodes.items()
    }
    queries = {"detailed": ["a", "b"], "a": ["a"], "groups": list(recodes)}
    pipeline = load_pipeline(
        {**world.settings, "attributes": attributes, "recodes": recodes, "queries": queries}
    )
    return find_symmetry(pipeline.cells, [pipeline.cells.margin(axes) for axes in queries.values()], [])


def test_blocks_are_only_as_large_as_the_groups_that_recodes_tell_apart():
    assert wide(a=5, b=7).shape == (3, 35, 35)


def test_a_schema_with_too_little_symmetry_is_refused():
    with pytest.raises(UserError, match="fewer or coarser recodes"):
        wide(a=100, b=60)
