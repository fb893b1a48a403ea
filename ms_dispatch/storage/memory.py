"""Memory for packed arrays, placed so that kernels can stream it quickly."""

from __future__ import annotations

import contextlib
import mmap
import threading
import weakref
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from ms_dispatch.storage.layout import Array

_CACHE_LINE = 64
_HUGE_PAGE = 2**21
#: A huge page is resident as a whole, so an array takes one only if it fills this much of it.
_LEAST_FILL = _HUGE_PAGE * 3 // 4
#: Smaller arrays, from this size on, lie end to end in slabs of huge pages.
_LEAST_IN_SLAB, _SLAB = 2**14, 2 * _HUGE_PAGE
#: Weights of fewer bytes in all stay in the caches, and would leave most of a slab empty.
_BEFORE_SLABS = 2**24


class _Slabs(threading.local):
    """Deals out the memory of one slab after another. Each lives as long as any of its arrays."""

    def __init__(self) -> None:
        self._slab: Callable[[], Array | None] = lambda: None
        self._used = self._passed_over = 0

    def take(self, size: int) -> Array | None:
        """Zeroed bytes, or None as long as few have been asked for since a slab was in use."""
        slab = self._slab()
        if slab is None and self._passed_over < _BEFORE_SLABS:
            self._passed_over += size
            return None
        if slab is None or self._used + size > _SLAB:
            slab = np.frombuffer(_on_huge_pages(_SLAB).data, np.uint8)
            self._slab, self._used, self._passed_over = weakref.ref(slab), 0, 0
        start, self._used = self._used, self._used + size + -size % _CACHE_LINE
        return slab[start : start + size]


_slabs = _Slabs()


def aligned_zeros(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """Zeros that start on a cache line, so that no vector load straddles two.

    Large arrays lie on huge pages where the system has them: a product of few rows spends a tenth
    of its time on translating the addresses of small ones.
    """
    if dtype.hasobject or not dtype.itemsize:
        return np.zeros(shape, dtype)
    size = prod(shape) * dtype.itemsize
    if size >= _LEAST_IN_SLAB and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError, OverflowError):
            huge = _on_huge_pages(size) if size >= _LEAST_FILL else _slabs.take(size)
            if huge is not None:
                return huge.view(dtype).reshape(shape)
    return _on_cache_line(np.zeros, size).view(dtype).reshape(shape)


def bytes_to_read_into(size: int) -> Array:
    """Memory that a file fills quickly. It shares no slab, so that it is freed once packed.

    Faults on small pages take longer than the copy, and NumPy asks for huge ones from two on. Some
    AMD CPUs copy four times as slowly to where malloc puts an array, just past a page's start.
    """
    if _HUGE_PAGE <= size < 2 * _HUGE_PAGE:
        return aligned_zeros((size,), np.dtype(np.uint8))
    return _on_cache_line(np.empty, size)


def _on_cache_line(allocate: Callable[..., Array], size: int) -> Array:
    memory = allocate(size + _CACHE_LINE, np.uint8)
    start = _bytes_to_boundary(memory, _CACHE_LINE)
    return memory[start : start + size]


def _on_huge_pages(size: int) -> Array:
    advised = (size + _HUGE_PAGE - _LEAST_FILL) // _HUGE_PAGE * _HUGE_PAGE
    mapping = mmap.mmap(-1, max(size, advised) + _HUGE_PAGE, mmap.MAP_PRIVATE)
    memory = np.frombuffer(mapping, np.uint8)
    start = _bytes_to_boundary(memory, _HUGE_PAGE)
    mapping.madvise(mmap.MADV_HUGEPAGE, start, advised)
    return memory[start : start + size]


def _bytes_to_boundary(memory: Array, alignment: int) -> int:
    return int(-memory.__array_interface__["data"][0] % alignment)
