import numpy as np
import pytest
from scipy.stats import chisquare

from topdown.postprocess.deal.zeros import Zero, Zeros

SHAPE = (4, 3, 2, 5)


def random_zeros(rng):
    """Some zeros and a core, with every cell's core cell and whether it is allowed, found by listing."""
    rules, values = [], np.indices(SHAPE).reshape(len(SHAPE), -1)
    for k in range(rng.integers(0, 6)):
        named = rng.choice(len(SHAPE), rng.integers(2, 4), replace=False).tolist()
        rules.append(Zero(f"zero {k}", {a: rng.random(SHAPE[a]) < 0.6 for a in named}))
    classes = [np.unique(rng.integers(0, rng.integers(1, 4), size), return_inverse=True)[1] for size in SHAPE]
    allowed = np.ones(values.shape[1], bool)
    for rule in rules:
        allowed &= ~np.all([chosen[values[a]] for a, chosen in rule.chosen.items()], axis=0)
    core = np.ravel_multi_index(
        [c[v] for c, v in zip(classes, values, strict=True)], [c.max() + 1 for c in classes]
    )
    return Zeros(tuple(rules), tuple(classes)), core, allowed


@pytest.mark.parametrize("seed", range(30))
def test_a_core_cell_is_allowed_if_any_of_its_cells_is(seed):
    zeros, core, allowed = random_zeros(np.random.default_rng(seed))
    assert zeros.allowed.tolist() == (np.bincount(core, allowed) > 0).tolist()


@pytest.mark.parametrize("seed", range(10))
def test_records_are_drawn_by_the_shares_among_the_allowed_cells_of_their_core_cell(seed):
    rng = np.random.default_rng(seed)
    zeros, core, allowed = random_zeros(rng)
    shares, cell = [rng.uniform(0.3, 1, size) for size in SHAPE], np.bincount(core, allowed).argmax()
    odds = np.prod(np.meshgrid(*shares, indexing="ij"), axis=0).ravel() * allowed * (core == cell)
    drawn = np.ravel_multi_index(zeros.draw(np.full(20_000, cell), shares, rng).T, SHAPE)
    counts = np.bincount(drawn, minlength=len(odds))
    assert not counts[odds == 0].any()
    assert chisquare(counts[odds > 0], 20_000 * odds[odds > 0] / odds.sum()).pvalue > 1e-3


def test_a_record_keeps_the_values_that_its_new_core_cell_allows():
    no_job_for_a_child = Zero("zero", {0: np.array([True, False]), 1: np.array([False, True])})
    zeros = Zeros((no_job_for_a_child,), (np.array([0, 1]), np.zeros(2, int), np.zeros(9, int)))
    assert zeros.keep(old=np.array([[1, 1, 7]]), new=np.array([[0, 0, 3]])).tolist() == [[0, 0, 7]]
