"""Looks elements up in a list that an op has as an attribute."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from ms_dispatch.errors import InputError
from ms_dispatch.graph import Array

_NAN = object()


class Vocabulary:
    """Keys by position. Of equal keys the last counts, and a NaN finds any NaN."""

    def __init__(self, keys: Sequence[Hashable]) -> None:
        self._sample = keys[0] if len(keys) else None
        self._index = {key if key == key else _NAN: at for at, key in enumerate(keys)}

    def positions(self, x: Array) -> Array:
        """Where each element of `x` is, or -1."""
        if self._index and isinstance(self._sample, str) != (x.dtype.kind in "OUT"):
            raise InputError(f"{x.dtype} cannot be looked up among keys such as {self._sample!r}")
        find = self._index.get
        found = [find(item if item == item else _NAN, -1) for item in x.ravel().tolist()]
        return np.array(found, np.intp).reshape(x.shape)
