"""HiGHS does a bounded amount of work, and lets Python act on signals."""

import signal
import threading
import time

import numpy as np
import pytest
from scipy import sparse

from topdown.postprocess.round import highs


def market_split():
    """Four equations in 30 binary unknowns, which branch and bound needs minutes for."""
    matrix = sparse.csc_array(np.random.default_rng(0).integers(1, 100, (4, 30)) * 1.0)
    halves = matrix.sum(axis=1) // 2
    return highs.Program(np.ones(30), np.ones(30), matrix.indptr, matrix.indices, matrix.data, halves, halves)


def test_a_hard_search_gives_up(monkeypatch):
    monkeypatch.setattr(highs, "_CALLBACKS", 50)
    assert highs.minimise(market_split(), integer=False) is not None
    assert highs.minimise_whole(market_split()) is None


def test_an_interrupt_ends_a_search(monkeypatch):
    made = []

    def calls():
        """Send Ctrl-C at the tenth callback."""
        while True:
            made.append(None)
            if len(made) == 10:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                time.sleep(0.2)  # For the main thread to act on it.
            yield 0

    monkeypatch.setattr(highs, "count", calls)
    with pytest.raises(KeyboardInterrupt):
        highs.minimise(market_split(), integer=True)
    assert 10 <= len(made) < 1000


def test_a_linear_program_goes_on_where_it_paused(monkeypatch):
    whole = highs.minimise(market_split(), integer=False)
    monkeypatch.setattr(highs, "_PIVOTS_AT_ONCE", 2)
    monkeypatch.delattr(highs._solvers, "linear")
    paused = highs.minimise(market_split(), integer=False)
    del highs._solvers.linear
    assert paused.sum() == pytest.approx(whole.sum())
