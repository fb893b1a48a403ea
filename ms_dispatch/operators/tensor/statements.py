"""The ops that stand for a captured function's checks and growing lists."""

from __future__ import annotations

import numpy as np

from ms_dispatch.errors import KernelError, ShapeError
from ms_dispatch.graph import Array, Spec, describe
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.lines import ANY_LAYOUT
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.program import Tensor


def _require_shape(condition: Spec) -> Spec:
    if condition.dtype != np.bool_ or condition.ndim:
        raise ShapeError("the condition must be a bool scalar")
    return Spec(np.bool_, ())


@operator("ms_dispatch::Require", shape=_require_shape)
def require(condition: Array) -> Array:
    """The condition, which fails the run unless it is true."""
    if not condition:
        raise KernelError("a condition does not hold")
    return condition


@require.native("bool")
def lower_require(ctx: LoweringContext, condition: Tensor) -> Tensor:
    result = ctx.output()
    ctx.call("require_true", [condition], [result])
    return result


@operator("ms_dispatch::After", shape=lambda x, *others: Spec(x.dtype, x.shape))
def after(x: Array, *others: Array) -> Array:
    """`x`, once the others have been computed. It keeps alive the nodes that nothing else reads."""
    return x


@after.native("any", layouts=ANY_LAYOUT)
def lower_after(ctx: LoweringContext, x: Tensor, *others: Tensor) -> Tensor:
    return x


def _append_shape(rows: Shaped, row: Shaped) -> Spec:
    is_alike = rows.dtype == row.dtype and rows.ndim == row.ndim + 1
    if not is_alike or (rows.shape[1:] != row.shape and rows.shape[0] != 0):
        raise ShapeError(f"{describe(row.shape)} is no row of {describe(rows.shape)}")
    return Spec(rows.dtype, (rows.shape[0] + 1, *row.shape))


@operator("ms_dispatch::Append", shape=_append_shape)
def append(rows: Array, row: Array) -> Array:
    """`rows` with one more. Where there are none yet, the new one may have any sizes."""
    _append_shape(rows, row)
    return np.concatenate([rows.reshape(len(rows), *row.shape), row[None]])


@append.native("any", layouts=ANY_LAYOUT)
def lower_append(ctx: LoweringContext, rows: Tensor, row: Tensor) -> Tensor:
    result, count = ctx.output(), rows.shape[0]
    if count != 0:
        ctx.copy(rows, result.sliced(0, 0, count))
    ctx.copy(row, result.sliced(0, count, 1))
    return result
