"""MurmurHash3, which scikit-learn's hashed features are made with."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from typing import Any

import numpy as np

from ms_dispatch.errors import InputError
from ms_dispatch.graph import Array, Spec
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.operators.objects.text import strings_of

_MASK = 0xFFFFFFFF
_WORD_BYTES = 4

#: 32 bits: an int, or an array of uint32 with one element for each key.
Word = Any


def _rotated(word: Word, bits: int) -> Word:
    return (word << bits | word >> (32 - bits)) & _MASK


def _scrambled(word: Word) -> Word:
    return (_rotated((word * 0xCC9E2D51) & _MASK, 15) * 0x1B873593) & _MASK


def _murmur3(words: Iterable[Word], tail: int, length: int, seed: int) -> Word:
    """The 32-bit hash of `length` bytes: whole little-endian words, and then the rest."""
    state: Word = seed & _MASK
    for word in words:
        state = (_rotated(state ^ _scrambled(word), 13) * 5 + 0xE6546B64) & _MASK
    state ^= _scrambled(tail) ^ length
    state = ((state ^ state >> 16) * 0x85EBCA6B) & _MASK
    state = ((state ^ state >> 13) * 0xC2B2AE35) & _MASK
    return state ^ state >> 16


def _hash_of_bytes(key: bytes, seed: int) -> Word:
    count = len(key) // _WORD_BYTES
    tail = int.from_bytes(key[count * _WORD_BYTES :], "little")
    return _murmur3(struct.unpack_from(f"<{count}I", key), tail, len(key), seed)


def _hash_shape(x: Shaped, *, positive: int = 1, seed: int = 0) -> Spec:
    if x.dtype.kind not in "OUT" and (x.dtype.kind not in "iuf" or x.dtype.itemsize not in (4, 8)):
        raise InputError(f"strings, or numbers of 32 or 64 bits, are needed, not {x.dtype}")
    return Spec(np.uint32 if positive == 1 else np.int32, x.shape)


@operator("com.microsoft::MurmurHash3", shape=_hash_shape)
def murmur_hash3(x: Array, *, positive: int = 1, seed: int = 0) -> Array:
    """The hash of each string's UTF-8, or of each number's bytes."""
    dtype = _hash_shape(x, positive=positive).dtype
    if x.dtype.kind in "OUT":
        hashes = [_hash_of_bytes(item.encode(), seed) for item in strings_of(x)]
    else:
        keys = x.astype(x.dtype.newbyteorder("<")).reshape(-1, 1)
        hashes = _murmur3(keys.view("<u4").T, 0, x.itemsize, seed)
    return np.array(hashes, np.uint32).view(dtype).reshape(x.shape)
