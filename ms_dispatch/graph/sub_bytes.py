"""Numbers of 2, 4 or 8 bits that fill bytes."""

from __future__ import annotations

import numpy as np

from ms_dispatch.graph.elements import Array


def split_bytes(packed: Array, bits: int) -> Array:
    """The numbers in the bytes along the last axis. A byte has the first in its lowest bits."""
    per_byte = 8 // bits
    numbers = np.empty((*packed.shape[:-1], packed.shape[-1] * per_byte), np.uint8)
    for place in range(per_byte):
        numbers[..., place::per_byte] = packed >> place * bits & (1 << bits) - 1
    return numbers


def join_bytes(numbers: Array, bits: int) -> Array:
    """Undoes `split_bytes`."""
    per_byte = 8 // bits
    packed = numbers if bits == 8 else numbers[..., ::per_byte].copy("K")
    for place in range(1, per_byte):
        some = numbers[..., place::per_byte]
        packed[..., : some.shape[-1]] |= some << place * bits
    return packed
