"""Matrix products, with any strides."""

from __future__ import annotations

from typing import Any

import numpy as np

from ms_dispatch.codegen import spelling
from ms_dispatch.codegen.targets.portable.lowering import REALS, coder, loop, starts
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.operators.linalg.gemm import swap_last_axes
from ms_dispatch.program import Tensor


def emit_product(
    ctx: LoweringContext,
    a: Tensor,
    b: Tensor,
    y: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    dot: str = "dot_f32",
) -> None:
    """`y = alpha * a @ b + beta * c`, for matrices or stacks of them. `dot` names a C function."""
    rank, depth, kind = b.ndim, a.shape[-1], spelling.c_type(y.dtype)
    if b.is_constant:
        b = ctx.dense(b, (*range(rank - 2), rank - 1, rank - 2))
    steps = a.strides[-1], b.strides[-2]
    is_dot = steps == (1, 1) and y.dtype == np.float32
    if is_dot:
        body = f"const float sum = {dot}(&$0, &$1, {depth});"
    else:
        # Integers are summed without their signs, so that they may wrap round.
        total, cast = (f"u{kind}", f"(u{kind})") if y.dtype.kind == "i" else (kind, "")
        body = (
            f"const {kind} *row = &$0, *column = &$1;\n{total} sum = 0;\n"
            f"for (int32_t k = 0; k < {depth}; k++) "
            f"sum += {cast}row[k * {steps[0]}] * column[k * {steps[1]}];"
        )
    inputs, result = [starts(a, a.ndim - 1), starts(b, rank - 2)], _times(alpha, "sum", y)
    if c and beta:
        inputs.append(c)
        result += f" + {_times(beta, '$2', y)}"
    body += f"\n${len(inputs)} = {result};"
    loop(ctx, body, inputs, [y], headers=[dot] if is_dot else [], macs=y.size * depth)


def _times(factor: float, value: str, like: Tensor) -> str:
    return value if factor == 1 else f"{spelling.literal(like.dtype.type(factor))} * {value}"


def emit_matmul(ctx: LoweringContext, dot: str, a: Tensor, b: Tensor) -> Tensor:
    y = ctx.output()
    shape = list(y.shape)
    if b.ndim == 1:
        b, shape = b.view((*b.shape, 1), (*b.strides, 0)), [*shape, 1]
    if a.ndim == 1:
        a, shape = a.view((1, *a.shape), (0, *a.strides)), [*shape[:-1], 1, shape[-1]]
    emit_product(ctx, a, b, ctx.reshape(y, shape), dot=dot)
    return y


def emit_gemm(
    ctx: LoweringContext,
    dot: str,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = ctx.output()
    b, into = swap_last_axes(b) if transB else b, y
    if a.ndim == 1:
        a, into = a.broadcast_to((1, *a.shape)), y.broadcast_to((1, *y.shape))
    elif transA:
        a = swap_last_axes(a)
    emit_product(ctx, a, b, into, c, alpha, beta, dot)
    return y


@coder("MatMul", *REALS, "int32", "int64")
def lower_matmul(ctx: LoweringContext, a: Tensor, b: Tensor) -> Tensor:
    return emit_matmul(ctx, "dot_f32", a, b)


@coder("Gemm", *REALS)
def lower_gemm(ctx: LoweringContext, *inputs: Any, **attributes: Any) -> Tensor:
    return emit_gemm(ctx, "dot_f32", *inputs, **attributes)
