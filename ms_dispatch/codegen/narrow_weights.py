"""Remembers the integers that float32 weights were made of, so that flash can hold those."""

from __future__ import annotations

import math
import weakref
from typing import NamedTuple

import numpy as np

from ms_dispatch.graph import Array, Constant, Spec, constant_of


class Levels(NamedTuple):
    """Weights that equal `steps * scales`. Both have the weights' shape.

    The steps are floats where they are not whole, as those of a codebook are not.
    """

    steps: Array
    scales: Array


class PackedRows(NamedTuple):
    """A matrix as csrc/embedded/packed_rows.h reads it."""

    bits: int
    depth: int
    block: int
    codes: Array
    #: For each block of each row, or one for all. There are no `zeros` if all would be 0.
    scales: Array
    zeros: Array | None

    @property
    def fields(self) -> dict[str, int]:
        sizes = {"bits": self.bits, "depth": self.depth, "block": self.block}
        return sizes | {"shares_scale": self.scales.size == 1}


_levels: weakref.WeakKeyDictionary[Constant, Levels] = weakref.WeakKeyDictionary()


def remember(weights: Constant, levels: Levels) -> None:
    _levels[weights] = levels


def levels_of(weights: Spec | None) -> Levels | None:
    constant = constant_of(weights)
    return constant and _levels.get(constant)


def packed_rows(levels: Levels) -> PackedRows | None:
    """For levels that are a matrix. None where they are not whole, or would save no room."""
    steps, scales = levels
    if steps.dtype.kind == "f" or not np.isfinite(scales).all():
        return None
    rows, depth = steps.shape
    changes = np.flatnonzero((scales[:, 1:] != scales[:, :-1]).any(axis=0)) + 1
    block = math.gcd(*changes.tolist()) or depth
    firsts = np.arange(0, depth, block)
    least = np.minimum(np.minimum.reduceat(steps, firsts, axis=1), 0)
    most = np.maximum(np.maximum.reduceat(steps, firsts, axis=1), 0)
    bits = next((n for n in (4, 8) if (most - least).max() < 2**n), 16)
    half, zeros = 2 ** (bits - 1), None
    if least.min() < -half or most.max() >= half:
        if bits == 16:
            return None
        zeros = (-half - least).astype(np.int8)
        steps = steps + zeros.repeat(block, axis=1)[:, :depth]
    codes = steps.astype(np.int16 if bits == 16 else np.int8)
    if bits == 4:
        halves = np.pad(codes + 8, [(0, 0), (0, depth % 2)]).astype(np.uint8)
        codes = halves[:, ::2] | halves[:, 1::2] << 4
    scales = scales[:, firsts].astype(np.float32)
    scales = scales[:1, :1] if (scales == scales[0, 0]).all() else scales
    is_smaller = codes.nbytes + scales.nbytes < 4 * rows * depth or block == depth
    return PackedRows(bits, depth, block, codes, scales, zeros) if is_smaller else None


def rows_of(op: str, weights: Spec | None, transB: int = 0) -> PackedRows | None:
    """An op's weights with a row for each filter, if they were quantised and can stay so."""
    levels = levels_of(weights)
    if levels is None or (op in ("MatMul", "Gemm") and levels.steps.ndim != 2):
        return None

    def arranged(x: Array) -> Array:
        if op == "Conv":
            x = np.moveaxis(x, 1, -1)
        elif op in ("MatMul", "Gemm"):
            x = x if transB else x.T
        elif op != "Gather":
            x = x.reshape(-1, x.shape[-1])
        return x.reshape(len(x), -1)

    constant = constant_of(weights)
    assert constant is not None
    if not levels.steps.size or not levels.steps.ndim:
        return None
    key = ("packed rows", op, transB)
    return constant.derive(key, lambda: packed_rows(Levels(*map(arranged, levels))))
