"""Matrices as the bfloat16 pieces that AMX multiplies. See csrc/kernels/linalg/bfloat_pieces.h."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ms_dispatch.errors import InputError
from ms_dispatch.storage.layout import Array
from ms_dispatch.storage.memory import aligned_zeros

#: By the number of pieces.
LAYOUT_NAMES = {1: "bfloat16_tiles", 2: "split_bfloat16_tiles"}
#: The depth of a chunk, and the columns of a strip.
SQUARE = 32
_HALF = SQUARE // 2
#: So many columns are split at a time, which keeps the temporaries in the cache.
_COLUMNS_AT_ONCE = 4 * SQUARE


class BfloatTiles(NamedTuple):
    """[..., K, N] as uint16 [..., strip, chunk, piece, half of the strip, 16, 32].

    A row of 32 has, for each of 16 columns, a piece of rows k and k + 16 of the chunk.
    """

    pieces: int

    def pack(self, array: Array, block: int) -> Array:
        if array.ndim < 2 or array.dtype != np.float32:
            raise InputError(f"it takes float32 matrices, not {array.dtype} of shape {array.shape}")
        *batch, depth, columns = array.shape
        strips, chunks = -(-columns // SQUARE), -(-depth // SQUARE)
        shape = (*batch, strips, chunks, self.pieces, 2, _HALF, SQUARE)
        data = aligned_zeros(shape, np.dtype(np.uint16))
        for index in np.ndindex(*batch):
            for first in range(0, columns, _COLUMNS_AT_ONCE):
                last = first + _COLUMNS_AT_ONCE
                words = data[index][first // SQUARE : last // SQUARE].view(np.uint32)
                self._split(array[index][:, first:last], words)
        return data

    def unpack(self, data: Array, shape: tuple[int, ...], block: int) -> Array:
        *batch, strips, chunks = data.shape[:-4]
        numbers = (data.astype(np.uint32) << 16).view(np.float32).sum(-4)
        pairs = numbers.reshape(*numbers.shape[:-1], _HALF, 2)
        rows = np.einsum("...schknp->...cpkshn", pairs)
        matrices = rows.reshape(*batch, chunks * SQUARE, strips * SQUARE)
        return np.array(matrices[..., : shape[-2], : shape[-1]], order="C")

    def _split(self, matrix: Array, words: Array) -> None:
        strips, chunks = words.shape[:2]
        rest = np.zeros((chunks * SQUARE, strips * SQUARE), np.float32)
        rest[: len(matrix), : matrix.shape[1]] = matrix
        for piece in range(self.pieces):
            bits = _rounded_bits(rest)
            halves = bits.reshape(chunks, 2, _HALF, strips, 2, _HALF)
            words[:, :, piece] = (halves[:, 0] >> 16 | halves[:, 1]).transpose(2, 0, 3, 1, 4)
            if piece + 1 < self.pieces:
                leading = bits.view(np.float32)
                rest = np.subtract(rest, leading, np.zeros_like(rest), where=np.isfinite(leading))


def _rounded_bits(x: Array) -> Array:
    """The nearest bfloat16, in the upper half of each word."""
    bits = x.view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
    rounded[np.isnan(x)] = 0x7FC00000
    return np.asarray(rounded)
