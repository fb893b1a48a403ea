"""The com.microsoft ops whose weights have a few bits each, and a scale for each block."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ms_dispatch.errors import ShapeError, UnsupportedError
from ms_dispatch.graph import Dim, ceil_div, describe
from ms_dispatch.lowering.packed_products import INT8_LEVEL
from ms_dispatch.opdef.rules import normalize_axis
from ms_dispatch.operators.contrib._composite import (
    Add,
    Operand,
    cast_to,
    composite,
    described,
    int64s,
    number_like,
    positions_up_to,
    refuse_any,
)
from ms_dispatch.storage.code_panels import DEPTH_UNIT, INTEGER_CODES, Codes, Coding

_PRODUCT = "ms_dispatch::PackedMatMul"


def _first_along(add: Add, x: Operand, count: Dim, axis: int = -1) -> Any:
    return add("Slice", x, int64s(0), [count], int64s(axis))


def _unpacked(add: Add, packed: Operand, bits: int, *, highest_first: bool = False) -> Any:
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


@composite("com.microsoft::MatMulNBits")
def matmul_n_bits(
    add: Add,
    a: Operand,
    b: Operand,
    scales: Operand,
    zero_points: Operand | None = None,
    g_idx: Operand | None = None,
    bias: Operand | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    **others: Any,
) -> Any:
    """A product with weights of a few bits, scaled in blocks."""
    refuse_any(**others)
    _check_blocks(bits, block_size)
    return add(
        _PRODUCT,
        *(a, b, None, bias, None, scales, zero_points, g_idx),
        coding=Coding(Codes.BYTES, bits, K, N, block_size),
        may_round=accuracy_level == INT8_LEVEL,
        origin="com.microsoft::MatMulNBits",
    )


@composite("com.microsoft::MatMulBnb4")
def matmul_bnb4(
    add: Add,
    a: Operand,
    b: Operand,
    absmax: Operand,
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
    if quant_type not in (0, 1):
        raise UnsupportedError(f"the quant_type {quant_type} is neither 0 (FP4) nor 1 (NF4)")
    count, blocks = N * K, ceil_div(N * K, block_size)
    if described(b).size < ceil_div(count, 2) or described(absmax).size < blocks:
        shapes = describe(described(b).shape, described(absmax).shape)
        raise ShapeError(f"codes and scales of {shapes} are too few for {N} by {K} weights")
    # Blocks of this length end with the rows.
    coding = Coding(Codes.NF4 if quant_type else Codes.FP4, 4, K, N, math.gcd(K, block_size))
    if transB and coding.block % DEPTH_UNIT == 0 and 2 * described(b).size == count:
        if described(absmax).size != coding.scale_count:
            owners = np.arange(coding.scale_count) * coding.block // block_size
            absmax = add("Gather", add("Reshape", absmax, int64s(-1)), owners)
        origin = "com.microsoft::MatMulBnb4"
        return add(_PRODUCT, a, b, None, None, None, absmax, coding=coding, origin=origin)
    codes = _unpacked(add, add("Reshape", b, int64s(-1)), 4, highest_first=True)
    codes = add("Pad", _first_along(add, codes, count), [0, blocks * block_size - count])
    codes = cast_to(add, add("Reshape", codes, [blocks, block_size]), np.int32)
    levels = add("Gather", np.array(coding.codebook, described(absmax).dtype), codes)
    scales = _first_along(add, add("Reshape", absmax, int64s(-1, 1)), blocks, axis=0)
    weights = add("Reshape", add("Mul", levels, scales), int64s(-1))
    weights = add("Reshape", _first_along(add, weights, count), [N, K])
    return add("MatMul", a, add("Transpose", weights) if transB else weights)


def _rows_to_gather(add: Add, indices: Operand, count: Dim) -> tuple[Any, Any]:
    """The indices, flattened and counted from the front, and which are in range. Others are 0."""
    flat = add("Reshape", indices, [described(indices).size], allowzero=1)
    flat, zero = cast_to(add, flat, np.int64), int64s(0)
    rows = add("Where", add("Less", flat, zero), add("Add", flat, [count]), flat)
    is_valid = add("And", add("GreaterOrEqual", rows, zero), add("Less", rows, [count]))
    return add("Where", is_valid, rows, zero), is_valid


@composite("com.microsoft::GatherBlockQuantized")
def gather_block_quantized(
    add: Add,
    data: Operand,
    indices: Operand,
    scales: Operand,
    zero_points: Operand | None = None,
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
    if in_bytes:
        _check_blocks(bits, block_size or 1)
    if is_packed:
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
    kind = (Codes.BYTES, bits) if in_bytes else INTEGER_CODES.get(described(data).dtype.name)
    is_embedding = (axis, blocked, rank) == (0, 1, 2) and list(given) == counts
    if kind and is_embedding and all(type(size) is int and size for size in shape):
        coding = Coding(*kind, int(shape[1]), int(shape[0]), int(block))
        indices = cast_to(add, indices, np.int64)
        y = add("ms_dispatch::PackedGather", data, indices, scales, zero_points, coding=coding)
        return cast_to(add, y, described(scales).dtype)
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
