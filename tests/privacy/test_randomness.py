import copy
import pickle

import numpy as np
import pytest

from topdown.privacy.randomness import Stream


def start(seed, *ids):
    return Stream.open(seed, *ids).words(4, np.uint64).tobytes()


def test_the_stream_is_aes_256_of_a_counter():
    # The encryptions of blocks 0 and 1 under the zero key: the hash key and tag of GCM's test case 13.
    expected = "dc95c078a2408989ad48a21492842087" + "530f8afbc74536b9a963b4f1c4cb738b"
    stream = Stream(bytes(32))
    assert (stream.words(4, np.uint16).tobytes() + stream.words(3, np.uint64).tobytes()).hex() == expected


def test_without_a_seed_no_stream_repeats():
    assert len({start(None, "block", 1) for _ in range(20)}) == 20


def test_a_seed_and_ids_name_exactly_one_stream():
    names = [(0,), (-1,), (1,), (12,), (1, 2), (1, "2"), (1, ""), (1, "ab", "c"), (1, "a", "bc"), (2**80,)]
    assert len({start(*name) for name in names * 2}) == len(names)
    assert start(0, np.int64(3)) == start(0, 3)


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.copy, copy.deepcopy])
def test_a_stream_cannot_be_duplicated(duplicate):
    with pytest.raises(TypeError, match="cannot be copied"):
        duplicate(Stream.open(None))
