"""Packed arrays are aligned, zeroed and writable at every size."""

import mmap

import numpy as np
import pytest

from ms_dispatch.storage.memory import aligned_zeros


@pytest.mark.parametrize("floats", [1, 1000, 3 * 2**17 - 1, 3 * 2**17, 2**19 + 1, 2**21])
def test_zeros_start_on_a_cache_line(floats):
    zeros = aligned_zeros((1, floats), np.dtype(np.float32))
    assert zeros.shape == (1, floats) and zeros.ctypes.data % 64 == 0 and not zeros.any()
    zeros[...] = 1
    assert zeros.sum() == floats


def test_a_system_that_refuses_the_mapping_gets_ordinary_memory(monkeypatch):
    def refuse(*arguments):
        raise OSError

    monkeypatch.setattr(mmap, "mmap", refuse)
    assert not aligned_zeros((2**20,), np.dtype(np.float32)).any()
