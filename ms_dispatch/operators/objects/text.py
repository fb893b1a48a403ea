"""Tensors of strings, which are object arrays of str."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ms_dispatch.errors import InputError
from ms_dispatch.graph import Array


def strings_of(x: Array) -> list[str]:
    """The elements of `x`, flattened."""
    items = x.ravel().tolist()
    if x.dtype.kind not in "OUT" or not all(isinstance(item, str) for item in items):
        raise InputError(f"strings are needed, not {x.dtype}")
    return list(items)


def string_array(items: Sequence[str], *shape: int) -> Array:
    return np.array(items, object).reshape(shape)


def padded_rows(rows: Sequence[list[str]], filler: str, *shape: int) -> Array:
    """An array of `shape` and one more axis, which is as long as the longest row."""
    width = max(map(len, rows), default=0)
    items = [item for row in rows for item in row + [filler] * (width - len(row))]
    return string_array(items, *shape, width)
