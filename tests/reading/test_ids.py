import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from topdown.reading import ids

TEXTS = st.text("01é\0", max_size=20)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(TEXTS, min_size=1, unique=True), st.lists(TEXTS))
def test_an_index_agrees_with_a_list(known, others):
    asked = [*others, *reversed(known)]
    found = ids.TextIndex(pa.array(known)).find(pa.array(["sliced off", *asked])[1:])
    assert found.tolist() == [known.index(text) if text in known else -1 for text in asked]


def test_equal_hashes_are_not_taken_for_equal_texts(monkeypatch):
    monkeypatch.setattr(ids, "hashes", lambda texts: ~np.zeros(len(texts), np.uint64))
    assert ids.TextIndex(pa.array(list("acd"))).find(pa.array(list("badc"))).tolist() == [-1, 0, 2, 1]
