"""Memory for packed arrays, placed so that kernels can stream it quickly."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from ms_dispatch.storage.layout import Array

_CACHE_LINE = 64
_HUGE_PAGE = 2**21
#: A huge page is resident as a whole, so an array takes one only if it fills this much of it.
_LEAST_FILL = _HUGE_PAGE * 3 // 4


def aligned_zeros(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """Zeros that start on a cache line, so that no vector load straddles two.

    Large arrays lie on huge pages where the system has them: a product of few rows spends a tenth
    of its time on translating the addresses of small ones.
    """
    if dtype.hasobject or not dtype.itemsize:
        return np.zeros(shape, dtype)
    size = prod(shape) * dtype.itemsize
    if size >= _LEAST_FILL and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError, OverflowError):
            return _on_huge_pages(size).view(dtype).reshape(shape)
    memory = np.zeros(size + _CACHE_LINE, np.uint8)
    start = _bytes_to_boundary(memory, _CACHE_LINE)
    return memory[start : start + size].view(dtype).reshape(shape)


def _on_huge_pages(size: int) -> Array:
    advised = (size + _HUGE_PAGE - _LEAST_FILL) // _HUGE_PAGE * _HUGE_PAGE
    mapping = mmap.mmap(-1, max(size, advised) + _HUGE_PAGE, mmap.MAP_PRIVATE)
    memory = np.frombuffer(mapping, np.uint8)
    start = _bytes_to_boundary(memory, _HUGE_PAGE)
    mapping.madvise(mmap.MADV_HUGEPAGE, start, advised)
    return memory[start : start + size]


def _bytes_to_boundary(memory: Array, alignment: int) -> int:
    return int(-memory.__array_interface__["data"][0] % alignment)
