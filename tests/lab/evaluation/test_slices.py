"""Tables that are compared in slices, against the same tables in memory."""

import numpy as np
import pytest
from least_squares import varied_world

from topdown.common.arrays import Counts
from topdown.lab.evaluation import comparison
from topdown.lab.evaluation.attack import Attack, Resolution
from topdown.lab.evaluation.comparison import Records, SlicedRecords
from topdown.lab.evaluation.metrics import Queries, score


def in_chunks(table, rng):
    return (
        Counts(*(each[rows] for each in table)) for rows in np.array_split(rng.permutation(len(table[0])), 4)
    )


@pytest.mark.parametrize("seed", [0, 1, 4])
def test_scores_and_the_attacks_guesses_do_not_depend_on_the_slices(seed, monkeypatch):
    monkeypatch.setattr(comparison, "_SLICE_ENTRIES", 20)
    if seed % 2:  # As in a wide schema, each slice then has columns of its own.
        monkeypatch.setattr(comparison, "_LISTED", 1)
    simulator, rng = varied_world(seed)[1], np.random.default_rng(seed)
    pipeline, geography = simulator.design.pipeline, simulator.batched.geography
    sides = simulator.levels[-1], simulator.run(seed)
    whole = Records.of(pipeline.cells, geography, *sides)
    sliced = SlicedRecords(pipeline.cells, geography, *(in_chunks(side, rng) for side in sides))
    assert len(list(sliced.slices(pipeline.levels[-1], ()))) > 1
    queries = Queries.of(pipeline)
    ours, theirs = (
        list(score(each, pipeline.geographies, queries, queries.detailed)) for each in (sliced, whole)
    )
    assert [each[:-1] for each in ours] == [each[:-1] for each in theirs]
    assert [each.value for each in ours] == pytest.approx([each.value for each in theirs])
    attack = Attack(Resolution.of(pipeline), geography, seed, areas=3)
    for guess in attack.as_published, attack.baseline:
        assert (guess(sliced.into("published", attack.needed)) != guess(sides[1])).nnz == 0
