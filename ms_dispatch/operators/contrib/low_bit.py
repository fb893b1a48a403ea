"""The com.microsoft ops whose weights have a few bits each, and a scale for each block."""

from __future__ import annotations

from typing import Any

import numpy as np

from ms_dispatch.errors import InputError, ShapeError, UnsupportedError
from ms_dispatch.graph import Spec, ceil_div, describe
from ms_dispatch.opdef.definition import Array, operator
from ms_dispatch.opdef.rules import normalize_axis
from ms_dispatch.operators.contrib._composite import (
    Add,
    cast_to,
    composite,
    described,
    int64s,
    number_like,
    plus,
    positions_up_to,
    refuse_any,
)

#: What the codes of bitsandbytes stand for. FP4's highest bit is its sign.
_FP4_SIZES = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
_CODEBOOKS = {0: (*_FP4_SIZES, *-_FP4_SIZES), 1: _NF4}


def _first_along(add: Add, x: Any, count: Any, axis: int = -1) -> Any:
    return add("Slice", x, int64s(0), [count], int64s(axis))


def _unpacked(add: Add, packed: Any, bits: int, *, highest_first: bool = False) -> Any:
    """The numbers in the bytes along the last axis."""
    if bits == 8:
        return packed
    *rows, length = described(packed).shape
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:: -1 if highest_first else 1]
    each = add("BitShift", add("Unsqueeze", packed, int64s(-1)), shifts, direction="RIGHT")
    numbers = add("BitwiseAnd", each, np.array(2**bits - 1, np.uint8))
    return add("Reshape", numbers, [*rows, length * len(shifts)], allowzero=1)


def _check_blocks(bits: int, block_size: int) -> None:
    if bits not in (2, 4, 8) or block_size < 1:
        raise UnsupportedError(f"blocks of {block_size} numbers of {bits} bits are not supported")


def _scale_groups_shape(levels: Spec | Array, *others: Spec | Array) -> Spec:
    return Spec(levels.dtype, levels.shape)


@operator("ms_dispatch::ScaleGroups", shape=_scale_groups_shape, operands=(3,))
def scale_groups(levels: Array, scales: Array, zeros: Array, groups: Array) -> Array:
    """Dequantises columns that each name their group.

    It is one op so that it folds: the gathered scales alone would be too much of a growth.
    """
    if groups.shape != levels.shape[1:] or np.any((groups < 0) | (groups >= scales.shape[1])):
        raise InputError(f"g_idx must give each input feature one of {scales.shape[1]} groups")
    zeros = np.broadcast_to(zeros, scales.shape)
    return np.asarray((levels - zeros[:, groups]) * scales[:, groups])


@composite("com.microsoft::MatMulNBits")
def matmul_n_bits(
    add: Add,
    a: Any,
    b: Any,
    scales: Any,
    zero_points: Any = None,
    g_idx: Any = None,
    bias: Any = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    **others: Any,
) -> Any:
    """A product with weights of a few bits, scaled in blocks. They are expanded to floats."""
    refuse_any(**others)
    _check_blocks(bits, block_size)
    blocks, dtype = ceil_div(K, block_size), described(scales).dtype

    def by_row(packed: Any, columns: Any) -> Any:
        numbers = _unpacked(add, add("Reshape", packed, int64s(N, -1)), bits)
        return cast_to(add, _first_along(add, numbers, columns), dtype)

    if zero_points is None:
        zeros = np.full((1, 1), 2 ** (bits - 1), dtype)
    elif described(zero_points).dtype == np.uint8:
        zeros = by_row(zero_points, blocks)
    else:
        zeros = add("Reshape", cast_to(add, zero_points, dtype), [N, blocks])
    scales = add("Reshape", scales, [N, blocks])
    if g_idx is None:
        levels = add("Reshape", by_row(b, blocks * block_size), [N, blocks, block_size])
        scales, zeros = (add("Unsqueeze", x, int64s(2)) for x in (scales, zeros))
        weights = add("Reshape", add("Mul", add("Sub", levels, zeros), scales), int64s(N, -1))
        weights = _first_along(add, weights, K)
    else:
        groups = _first_along(add, g_idx, K)
        weights = add("ms_dispatch::ScaleGroups", by_row(b, K), scales, zeros, groups)
    return plus(add, add("MatMul", a, add("Transpose", weights)), bias)


@composite("com.microsoft::MatMulBnb4")
def matmul_bnb4(
    add: Add,
    a: Any,
    b: Any,
    absmax: Any,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Any:
    """A product with FP4 or NF4 weights, whose blocks run on from row to row."""
    _check_blocks(4, block_size)
    if quant_type not in _CODEBOOKS:
        raise UnsupportedError(f"the quant_type {quant_type} is neither 0 (FP4) nor 1 (NF4)")
    count, blocks = N * K, ceil_div(N * K, block_size)
    if described(b).size < ceil_div(count, 2) or described(absmax).size < blocks:
        shapes = describe(described(b).shape, described(absmax).shape)
        raise ShapeError(f"codes and scales of {shapes} are too few for {N} by {K} weights")
    codes = _unpacked(add, add("Reshape", b, int64s(-1)), 4, highest_first=True)
    codes = add("Pad", _first_along(add, codes, count), [0, blocks * block_size - count])
    codes = cast_to(add, add("Reshape", codes, [blocks, block_size]), np.int32)
    levels = add("Gather", np.array(_CODEBOOKS[quant_type], described(absmax).dtype), codes)
    scales = _first_along(add, add("Reshape", absmax, int64s(-1, 1)), blocks, axis=0)
    weights = add("Reshape", add("Mul", levels, scales), int64s(-1))
    weights = add("Reshape", _first_along(add, weights, count), [N, K])
    return add("MatMul", a, add("Transpose", weights) if transB else weights)


def _rows_to_gather(add: Add, indices: Any, count: Any) -> tuple[Any, Any]:
    """The indices, flattened and counted from the front, and which are in range. Others are 0."""
    flat = add("Reshape", indices, [described(indices).size], allowzero=1)
    flat, zero = cast_to(add, flat, np.int64), int64s(0)
    rows = add("Where", add("Less", flat, zero), add("Add", flat, [count]), flat)
    is_valid = add("And", add("GreaterOrEqual", rows, zero), add("Less", rows, [count]))
    return add("Where", is_valid, rows, zero), is_valid


@composite("com.microsoft::GatherBlockQuantized")
def gather_block_quantized(
    add: Add,
    data: Any,
    indices: Any,
    scales: Any,
    zero_points: Any = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Any:
    """Gather from a table that stays quantised. An index out of range gives zeros."""
    shape, in_bytes = list(described(data).shape), described(data).dtype == np.uint8
    rank, last = len(shape), len(shape) - 1
    axis, blocked = normalize_axis(gather_axis, rank), normalize_axis(quantize_axis, rank)
    is_packed = in_bytes and bits != 8
    if is_packed:
        _check_blocks(bits, block_size)
        if axis == last or blocked != last:
            raise UnsupportedError("packed blocks lie along the last axis, which is not gathered")
        shape[last] *= 8 // bits
    block = block_size or shape[blocked]
    counts = [ceil_div(size, block) if at == blocked else size for at, size in enumerate(shape)]
    given = described(scales).shape
    if len(given) != rank or any(
        size != counts[at] and (at == blocked or size != 1) for at, size in enumerate(given)
    ):
        raise ShapeError(f"the scales have the shape {describe(given)}, not {describe(counts)}")
    rows, is_valid = _rows_to_gather(add, indices, shape[axis])

    def gathered(table: Any, at: Any, is_in_bytes: bool) -> Any:
        picked = add("Gather", table, at, axis=axis)
        return cast_to(add, _unpacked(add, picked, bits) if is_in_bytes else picked, np.float32)

    def for_each_element(table: Any, is_in_bytes: bool) -> Any:
        if axis == blocked:
            return gathered(table, add("Div", rows, [block]), is_in_bytes)
        is_shared = described(table).shape[axis] == 1
        picked = gathered(table, int64s(0) if is_shared else rows, is_in_bytes)
        owners = add("Div", positions_up_to(add, shape[blocked]), [block])
        return add("Gather", picked, owners, axis=blocked)

    steps = gathered(data, rows, is_packed)
    if zero_points is not None:
        steps = add("Sub", steps, for_each_element(zero_points, is_packed))
    elif in_bytes:
        steps = add("Sub", steps, number_like(steps, 2 ** (bits - 1)))
    y = add("Mul", steps, for_each_element(scales, False))
    is_valid = add("Reshape", is_valid, [described(rows).size, *[1] * (last - axis)], allowzero=1)
    y = cast_to(add, add("Where", is_valid, y, number_like(y, 0)), described(scales).dtype)
    result = [*shape[:axis], *described(indices).shape, *shape[axis + 1 :]]
    return add("Reshape", y, result, allowzero=1)
