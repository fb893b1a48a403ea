"""MatMul, Gemm and GroupedMatMul, and the product with an epilogue that they are fused into."""

from __future__ import annotations

from typing import Any

import numpy as np

from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.graph import Array, Shape, Spec, describe
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.epilogue import UNCHANGED, Epilogue
from ms_dispatch.opdef.definition import Builder, operator
from ms_dispatch.opdef.rules import Shaped, broadcast_shapes, product_shape
from ms_dispatch.opdef.widening import at_least_float32, cast, is_float, is_half, widen_half_inputs
from ms_dispatch.operators.linalg.gemm import (
    Arrange,
    multiply,
    product_kernels,
    swap_last_axes,
    with_axis,
)
from ms_dispatch.program import Tensor


def _common_dtype(first: Shaped, *others: Any) -> np.dtype[Any]:
    for other in others:
        if other is not None and other.dtype != first.dtype:
            raise InputError(f"its inputs must be of one type, not {first.dtype} and {other.dtype}")
    return np.dtype(first.dtype)


def _swapped(shape: Shape, wanted: int) -> Shape:
    return (*shape[:-2], *shape[-2:][::-1]) if wanted else shape


def _accumulable(x: Array) -> Array:
    return x.astype(np.float32) if is_half(x.dtype) else x


def _product(a: Array, b: Array) -> Array:
    product_shape(a.shape, b.shape)
    with np.errstate(all="ignore"):
        return np.asarray(_accumulable(a) @ _accumulable(b))


def _matmul_shape(a: Spec, b: Spec) -> Spec:
    return Spec(_common_dtype(a, b), product_shape(a.shape, b.shape))


@operator("MatMul", shape=_matmul_shape)
def matmul(a: Array, b: Array) -> Array:
    """The matrix product, as NumPy's `matmul`."""
    return _product(a, b).astype(np.result_type(a, b), copy=False)


widen_half_inputs(matmul)


def _lower_product(
    arrange: Arrange,
    ctx: LoweringContext,
    a: Tensor,
    b: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    epilogue: Epilogue = UNCHANGED,
) -> Tensor:
    """Multiplies as NumPy does: a vector is a matrix of one row on the left, or one column."""
    y = out = ctx.output(0)
    residual = residual and residual.broadcast_to(y.shape)
    if b.ndim == 1:
        b, out = with_axis(b, 1), with_axis(out, out.ndim)
        residual = residual and with_axis(residual, residual.ndim)
    if a.ndim == 1:
        a, out = with_axis(a, 0), with_axis(out, out.ndim - 1)
        residual = residual and with_axis(residual, residual.ndim - 1)
    multiply(ctx, a, b, out, scale, bias, residual, epilogue, arrange)
    return y


@product_kernels(matmul, "float32", "float64")
def lower_matmul(arrange: Arrange, ctx: LoweringContext, a: Tensor, b: Tensor) -> Tensor:
    return _lower_product(arrange, ctx, a, b)


def _gemm_shape(
    a: Shaped,
    b: Shaped,
    c: Shaped | None = None,
    *,
    transA: int = 0,
    transB: int = 0,
    **factors: float,
) -> Spec:
    if b.ndim != 2:
        raise ShapeError(f"B must be a matrix, not of shape {describe(b.shape)}")
    shape = product_shape(_swapped(a.shape, transA), _swapped(b.shape, transB))
    if c is not None and broadcast_shapes(shape, c.shape) != shape:
        raise ShapeError(f"C of shape {describe(c.shape)} does not broadcast to {describe(shape)}")
    return Spec(_common_dtype(a, b, c), shape)


def _gemm_settings(
    *inputs: Any, transA: int = 0, transB: int = 0, **others: Any
) -> tuple[bool, ...]:
    """Factors have no bearing on which kernel is fastest."""
    return bool(transA), bool(transB)


@operator("Gemm", shape=_gemm_shape, settings=_gemm_settings)
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    """`alpha * a @ b + beta * c`, of `a` and `b` transposed on request."""
    _gemm_shape(a, b, c, transA=transA, transB=transB)
    y = _product(a.swapaxes(-1, -2) if transA and a.ndim > 1 else a, b.T if transB else b)
    with np.errstate(all="ignore"):
        if alpha != 1:
            y = y * _factor(alpha, y)
        if c is not None and beta != 0:
            y = y + _accumulable(c) * _factor(beta, y)
    return np.asarray(y).astype(a.dtype, copy=False)


def _factor(value: float, like: Array) -> Any:
    """A whole factor keeps integers exact."""
    is_whole = not is_float(like.dtype) and float(value).is_integer()
    return np.int64(value).astype(like.dtype) if is_whole else value


def transpose_matrices(g: Builder, x: Any) -> Any:
    """The Value `x` with its last two axes swapped. A vector stays as it is."""
    rank = x.spec.ndim
    return g.add("Transpose", x, perm=(*range(rank - 2), rank - 1, rank - 2)) if rank > 1 else x


@gemm.expansion
def _expand_gemm(g: Builder, a: Any, b: Any, c: Any = None, **attributes: Any) -> Any:
    dtype = a.spec.dtype
    if is_half(dtype):
        inputs = [x and at_least_float32(g, x) for x in (a, b, c)]
        return cast(g, g.add("Gemm", *inputs, **attributes), dtype)
    if dtype != np.float64:
        return None
    a = transpose_matrices(g, a) if attributes.get("transA") else a
    b = transpose_matrices(g, b) if attributes.get("transB") else b
    alpha, beta = attributes.get("alpha", 1.0), attributes.get("beta", 1.0)
    y = g.add("MatMul", a, b)
    y = y if alpha == 1 else g.add("Mul", y, float(alpha))
    if c is None or beta == 0:
        return y
    return g.add("Add", y, c if beta == 1 else g.add("Mul", c, float(beta)))


gemm.expand_eagerly("float64")


@gemm.upgrade(before=7)
def _gemm_6(g: Builder, *inputs: Any, broadcast: int = 0, **attributes: Any) -> Any:
    return g.add("Gemm", *inputs, **attributes)


@product_kernels(gemm, "float32")
def lower_gemm(
    arrange: Arrange,
    ctx: LoweringContext,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a = swap_last_axes(a) if transA and a.ndim > 1 else a
    b = swap_last_axes(b) if transB else b
    scale = None
    if alpha != 1:
        scale = ctx.constant(np.array([alpha], np.float32)).broadcast_to(b.shape[-1:])
    if c is not None and beta not in (0, 1):
        c = _scaled(ctx, c, beta)
    return _lower_product(arrange, ctx, a, b, scale, None, c if beta else None)


def _scaled(ctx: LoweringContext, x: Tensor, factor: float) -> Tensor:
    """`x * factor`, as the epilogue of a product that sums nothing."""
    row, y = ctx.reshape(x, (1, x.size)), ctx.allocate(x.dtype, x.shape)
    nothing = row.view((1, 0), (0, 1)), row.view((0, x.size), (0, 1))
    multiply(ctx, *nothing, ctx.reshape(y, row.shape), residual=row, epilogue=Epilogue(gain=factor))
    return y


def _fused_gemm_shape(a: Spec, b: Spec, *addends: Any, transB: int = 0, **others: Any) -> Spec:
    return Spec(a.dtype, product_shape(a.shape, _swapped(b.shape, transB)))


@operator("ms_dispatch::FusedGemm", shape=_fused_gemm_shape, origin="MatMul")
def fused_gemm(
    a: Array,
    b: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    transB: int = 0,
    epilogue: Epilogue = UNCHANGED,
    origin: str = "MatMul",
) -> Array:
    """The epilogue of `a @ b`, where `b` is kept as the storage formats of the op `origin` say."""
    return epilogue.apply(_product(a, b.swapaxes(-1, -2) if transB else b), scale, bias, residual)


@product_kernels(fused_gemm, "float32")
def lower_fused_gemm(
    arrange: Arrange,
    ctx: LoweringContext,
    a: Tensor,
    b: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    transB: int = 0,
    epilogue: Epilogue = UNCHANGED,
    origin: str = "MatMul",
) -> Tensor:
    b = swap_last_axes(b) if transB else b
    return _lower_product(arrange, ctx, a, b, scale, bias, residual, epilogue)


def _grouped_matmul_shape(
    input: Shaped,
    weights: Shaped,
    group_indices: Shaped,
    bias: Shaped | None = None,
    *,
    transB: int = 0,
) -> Spec:
    if (input.ndim, weights.ndim, group_indices.ndim) != (2, 3, 2):
        raise ShapeError("the input, the weights and the indices must be of ranks 2, 3 and 2")
    groups, rows, columns = product_shape(input.shape, _swapped(weights.shape, transB))
    if group_indices.shape[0] != rows:
        raise ShapeError(f"the shapes {describe(input.shape, group_indices.shape)} differ in rows")
    if bias is not None and tuple(bias.shape) != (groups, columns):
        raise ShapeError(f"the bias must be of shape {describe((groups, columns))}")
    return Spec(_common_dtype(input, weights, bias), (*group_indices.shape, columns))


@operator("GroupedMatMul", shape=_grouped_matmul_shape, operands=(2,))
def grouped_matmul(
    input: Array,
    weights: Array,
    group_indices: Array,
    bias: Array | None = None,
    *,
    transB: int = 0,
) -> Array:
    """Each row times each of the matrices that its indices select."""
    spec = _grouped_matmul_shape(input, weights, group_indices, bias, transB=transB)
    y = np.empty(spec.shape, input.dtype)
    for group in np.unique(group_indices):
        if not 0 <= group < len(weights):
            raise InputError(f"the group index {group} is outside the {len(weights)} groups")
        rows, slots = np.nonzero(group_indices == group)
        sums = _product(input[rows], weights[group].T if transB else weights[group])
        y[rows, slots] = sums if bias is None else sums + _accumulable(bias[group])
    return y
