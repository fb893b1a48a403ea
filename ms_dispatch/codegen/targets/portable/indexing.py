"""Ops that read or write at computed places."""

from __future__ import annotations

import numpy as np

from ms_dispatch.codegen.targets.portable.lowering import NUMBERS, along, coder, loop, starts, whole
from ms_dispatch.errors import ExportError
from ms_dispatch.graph import Dim, Shape, Spec
from ms_dispatch.graph.formulas import Term, variable
from ms_dispatch.graph.formulas_c import spell_value
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.opdef.rules import normalize_axis
from ms_dispatch.program import Tensor

#: How a scatter's `reduction` combines an element with its update.
_COMBINATIONS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


def diagonals(ctx: LoweringContext, rows: Dim, columns: Dim) -> Tensor:
    """Each element's column less its row, from a table of one entry a diagonal."""
    table = ctx.constant(np.arange(-int(rows), int(columns), dtype=np.int32))
    return table.view((rows, columns), (-1, 1), rows)


def _offset(index: str, x: Tensor, axis: int) -> str:
    """Statements that add an index along an axis to `at`, or fail the run if it is out of range."""
    size = x.shape[axis]
    return (
        f"if ({index} < -{size} || {index} >= {size}) return 1;\n"
        f"at += ({index} < 0 ? {index} + {size} : {index}) * {x.strides[axis]};\n"
    )


def _by_element(x: Tensor, indices: Tensor, axis: int) -> tuple[str, Tensor, Tensor]:
    """Statements that find `at`, the view of indices that is `$0`, and where `at` counts from."""
    axis = normalize_axis(axis, x.ndim)
    strides = [0 if each == axis else stride for each, stride in enumerate(x.strides)]
    return f"int64_t at = 0;\n{_offset('$0', x, axis)}", indices, x.view(indices.shape, strides)


def _by_tuple(x: Tensor, indices: Tensor, shape: Shape, batch: int) -> tuple[str, Tensor, Tensor]:
    """As `_by_element`, where the last axis of `indices` names a slice of x."""
    end = batch + int(indices.shape[-1])
    listing, slices = indices.ndim - 1 - batch, x.ndim - end
    origins = x.view(shape, (*x.strides[:batch], *[0] * listing, *x.strides[end:]))
    tuples = indices.view(shape, (*indices.strides[:-1], *[0] * slices))
    finding = "int64_t at = 0;\n"
    for axis in range(batch, end):
        finding += _offset(f"(&$0)[{(axis - batch) * indices.strides[-1]}]", x, axis)
    return finding, tuples, origins


def _gather(ctx: LoweringContext, finding: str, indices: Tensor, origins: Tensor) -> Tensor:
    y = ctx.output()
    loop(ctx, f"{finding}$2 = (&$1)[at];", [indices, origins], [y])
    return y


@coder("GatherElements", "any")
def lower_gather_elements(
    ctx: LoweringContext, x: Tensor, indices: Tensor, *, axis: int = 0
) -> Tensor:
    return _gather(ctx, *_by_element(x, indices, axis))


@coder("GatherND", "any")
def lower_gather_nd(
    ctx: LoweringContext, x: Tensor, indices: Tensor, *, batch_dims: int = 0
) -> Tensor:
    return _gather(ctx, *_by_tuple(x, indices, ctx.specs[0].shape, batch_dims))


def _combines_numbers(x: Spec, *others: Spec, reduction: str = "none", **attributes: int) -> bool:
    return reduction == "none" or x.dtype.name in NUMBERS


@coder("ScatterElements ScatterND", "any", when=_combines_numbers)
def lower_scatter(
    ctx: LoweringContext,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Tensor:
    if reduction not in ("none", *_COMBINATIONS):
        raise ExportError(f"reduction={reduction!r} cannot be exported")
    y = ctx.output()
    ctx.copy(x, y)
    if ctx.node.op == "ScatterND":
        finding, indices, origins = _by_tuple(y, indices, updates.shape, 0)
    else:
        finding, indices, origins = _by_element(y, indices, axis)
    value = "$1"
    if reduction != "none":
        combination = Term(_COMBINATIONS[reduction], x.dtype, (variable(x.dtype),) * 2)
        value = spell_value(combination, ["(&$2)[at]", "$1"])
    loop(ctx, f"{finding}(&$2)[at] = {value};", [indices, updates], [origins])
    return y


@coder("OneHot", "int32", "int64")
def lower_one_hot(
    ctx: LoweringContext, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1
) -> Tensor:
    y = ctx.output()
    axis = normalize_axis(axis, y.ndim)
    count = int(y.shape[axis])
    classes = along(ctx, np.arange(count, dtype=np.int32), axis, y.ndim)
    wanted = ctx.reshape(indices, starts(y, axis).shape)
    body = f"$3 = (&$2)[$0 == $1 || $0 == $1 - {count}];"
    loop(ctx, body, [wanted, classes, whole(ctx.dense(values))], [y])
    return y


@coder("Trilu", "any")
def lower_trilu(
    ctx: LoweringContext, x: Tensor, k: Tensor | None = None, *, upper: int = 1
) -> Tensor:
    y, k = ctx.output(), k or ctx.constant(np.zeros((), np.int64))
    inputs = [x, diagonals(ctx, *x.shape[-2:]), whole(k)]
    loop(ctx, f"$3 = $1 {'>=' if upper else '<='} $2 ? $0 : 0;", inputs, [y])
    return y


@coder("ms_dispatch::Frames", "any")
def lower_frames(
    ctx: LoweringContext, x: Tensor, *, axis: int, first: int, sizes: Shape, steps: Shape
) -> Tensor:
    stride = x.strides[axis]
    strides = (*x.strides[:axis], *(step * stride for step in steps), *x.strides[axis + 1 :])
    return x.view(ctx.specs[0].shape, strides, first * stride)
