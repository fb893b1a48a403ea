"""The memory of packed arrays."""

import mmap
import weakref

import numpy as np
import pytest

from ms_dispatch.storage.memory import aligned_zeros


@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="slabs are for huge pages")
def test_many_middling_arrays_share_slabs_that_die_with_them():
    arrays = [aligned_zeros((300_001,), np.dtype(np.uint8)) for _ in range(100)]
    for number, array in enumerate(arrays):
        assert array.ctypes.data % 64 == 0 and not array.any()
        array[:] = number
    assert all((array == number).all() for number, array in enumerate(arrays))
    assert len({id(array.base) for array in arrays[-20:]}) <= 3
    slab = weakref.ref(arrays[-1].base)
    del arrays, array
    assert slab() is None
