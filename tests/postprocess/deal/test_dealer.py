import numpy as np
import pytest

from topdown.common.arrays import Counts
from topdown.common.margins import Axis, Margin
from topdown.common.schema import Bounds
from topdown.postprocess.deal import dealer as dealer_module
from topdown.postprocess.deal.dealer import Dealer, Family, capacity
from topdown.postprocess.deal.zeros import Zero, Zeros
from topdown.postprocess.pooling import Pooled

SHAPE, AREAS = (6, 2, 3, 4, 3), 4
AXES = [Axis(f"a{a}", tuple(range(size)), a, tuple(range(size))) for a, size in enumerate(SHAPE)]
AXES += [Axis("halves", (0, 1), 0, (0, 0, 0, 1, 1, 1)), Axis("thirds", (0, 1, 2), 0, (0, 0, 1, 1, 2, 2))]


def random_margin(rng):
    axes = {axis.attribute: axis for axis in (AXES[k] for k in rng.choice(len(AXES), rng.integers(1, 4)))}
    return Margin(tuple(axes.values()), SHAPE)


def answers(counts, margin, areas=AREAS):
    return counts._replace(cells=margin.entries(counts.cells)).dense(areas, margin.size)


@pytest.fixture(params=[dealer_module.SHIFT_BYTES, 50_000], ids=["at once", "in shifts"])
def shift_bytes(request, monkeypatch, scale):
    monkeypatch.setattr(dealer_module, "SHIFT_BYTES", request.param * (1 if scale < 10 else 10))


def test_more_queries_do_not_raise_the_capacity_without_end():
    assert capacity(5000, [Margin(tuple(AXES[:3]), SHAPE)] * 1000) == 2**22


@pytest.mark.usefixtures("shift_bytes")
@pytest.mark.parametrize(
    ("seed", "scale"), [*((seed, 3) for seed in range(12)), pytest.param(12, 10**6, marks=pytest.mark.slow)]
)
def test_dealing_keeps_the_parents_margins_the_cores_and_the_zeros_and_nears_the_estimates(seed, scale):
    rng, values = np.random.default_rng(seed), np.indices(SHAPE).reshape(len(SHAPE), -1)
    zero = Zero("zero", {0: np.arange(6) < 2, 3: np.arange(4) > 1})
    allowed = ~(zero.chosen[0][values[0]] & zero.chosen[3][values[3]])
    table = rng.poisson(scale * rng.gamma(0.3, 1, (AREAS, len(allowed))) * allowed)
    truth = Counts(*np.nonzero(table), table[table > 0])
    queries, above = (tuple(random_margin(rng) for _ in range(3)) for _ in range(2))
    core = Margin((AXES[1],), SHAPE)
    zeros = Zeros((zero,), tuple(np.arange(size) * (a == 1) for a, size in enumerate(SHAPE)))
    dealer = Dealer(queries, queries + above, core.axes, core, zeros, None, crossing=False)
    estimates = Pooled(np.hstack([answers(truth, each) for each in queries]), np.ones((AREAS, 3)))
    nothing = np.zeros((AREAS, 0))
    fitted = truth._replace(cells=core.entries(truth.cells)).summed()
    parent = truth.into(np.zeros(AREAS, int))

    dealt = dealer.deal(parent, Family(fitted, Bounds(nothing, nothing), estimates, capacity(AREAS, queries)))

    assert allowed[dealt.cells].all() and (dealt.counts > 0).all()
    assert (answers(dealt, core) == answers(truth, core)).all()
    for margin in queries + above:
        assert (answers(dealt, margin).sum(axis=0) == answers(parent, margin, 1)).all()
    gaps = np.hstack([answers(dealt, each) for each in queries]) - estimates.means
    assert np.abs(gaps).mean() < 0.5
