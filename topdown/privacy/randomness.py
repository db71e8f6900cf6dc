"""The one source of entropy."""

import hashlib
import json
import operator
import secrets
from typing import NoReturn, Self, TypeVar

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

_Word = TypeVar("_Word", np.uint16, np.uint64)


class Stream:
    """Random bits: the key stream of AES-256 in counter mode.

    A stream cannot be copied or pickled, so the same bits are never handed out twice and the key
    never leaves its process. Use each from one thread.
    """

    def __init__(self, key: bytes) -> None:
        # No two streams share a key, so the counter may start at zero.
        self._cipher = Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Stream cannot be copied or pickled: open one where it is used")

    @classmethod
    def open(cls, seed: int | None, *public_ids: str | int) -> Self:
        """A stream with a fresh key from the operating system or, given a seed, one that repeats.

        Seeded streams differ whenever the seed or the ids do. They protect nobody: whoever guesses
        the seed can subtract the noise.
        """
        if seed is None:
            return cls(secrets.token_bytes(32))
        # JSON keeps ("ab", "c") apart from ("a", "bc"), and 1 from "1".
        name = json.dumps(["topdown stream 1", seed, *public_ids], default=operator.index)
        return cls(hashlib.sha256(name.encode()).digest())

    def words(self, size: int, dtype: type[_Word]) -> NDArray[_Word]:
        """`size` uniform words, read-only, and the same on either byte order."""
        word = np.dtype(dtype).newbyteorder("<")
        return np.frombuffer(self._cipher.update(bytes(size * word.itemsize)), word)
