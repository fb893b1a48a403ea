"""Looks elements up in a list that an op has as an attribute."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence

import numpy as np

from ms_dispatch.errors import InputError
from ms_dispatch.operators.rules import Array

_NAN = object()


def positions(x: Array, vocabulary: Sequence[Hashable]) -> Array:
    """Where each element of `x` last is in `vocabulary`, or -1. A NaN finds any NaN."""
    if len(vocabulary) and isinstance(vocabulary[0], str) != (x.dtype.kind in "OUT"):
        raise InputError(f"{x.dtype} cannot be looked up among keys such as {vocabulary[0]!r}")
    find = _index(tuple(vocabulary)).get
    found = [find(item if item == item else _NAN, -1) for item in x.ravel().tolist()]
    return np.array(found, np.intp).reshape(x.shape)


@functools.lru_cache(maxsize=64)
def _index(vocabulary: tuple[Hashable, ...]) -> dict[Hashable, int]:
    return {key if key == key else _NAN: at for at, key in enumerate(vocabulary)}
