"""Lowers an Expression over broadcast tensors to one task of the pointwise interpreter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ms_dispatch.graph import Shape, hint, same, same_shape
from ms_dispatch.graph.formulas import Expression
from ms_dispatch.lowering.bytecode import compile_expression
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.program import Tensor, dense_strides, merge_axes


class Loop(NamedTuple):
    """A pointwise computation, ready to be a task: its tensors have one shape, merged and in the
    order of memory. With rows, the last axis is the reduced one, and per-row outputs have size 1.
    """

    expression: Expression
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    @property
    def is_flat(self) -> bool:
        tensors = (*self.inputs, *self.outputs)
        return all(x.ndim == 1 and same(x.strides[0], 1) for x in tensors)


def make_loop(
    ctx: LoweringContext, expression: Expression, inputs: Sequence[Tensor], shape: Shape
) -> tuple[Loop, list[Tensor]]:
    """Allocates the outputs of `expression` over `shape`, to which its `inputs` broadcast.

    Gives the Loop, and the outputs with their axes unmerged.
    """
    has_rows = any(term.per_row for term in expression.terms())
    inputs = [x.broadcast_to(shape) for x in inputs]
    order = _order_of_largest(inputs)
    if has_rows:
        order = tuple(sorted(order, key=lambda axis: axis == len(shape) - 1))
    outputs = [
        ctx.allocate(term.dtype, (*shape[:-1], 1) if term.per_row else shape, order)
        for term in expression.outputs
    ]
    inputs = [_stored_in(ctx, order, x) for x in inputs]
    merged = _merged([x.transposed(order) for x in (*inputs, *outputs)], has_rows)
    return Loop(expression, merged[: len(inputs)], merged[len(inputs) :]), outputs


def _order_of_largest(inputs: Sequence[Tensor]) -> tuple[int, ...]:
    """Among equals a permuted image wins, so that a layout spreads, but no transposed matrix."""

    def rank(x: Tensor) -> tuple[int, bool, bool, tuple[int, ...]]:
        moving, order = sum(not same(stride, 0) for stride in _moving_strides(x)), x.order
        is_permuted = order != tuple(range(x.ndim))
        return moving, x.buffer.constant is None, is_permuted == (x.ndim > 2), order

    return max(map(rank, inputs), key=lambda ranked: ranked[:-1])[-1]


def _stored_in(ctx: LoweringContext, order: tuple[int, ...], x: Tensor) -> Tensor:
    """A constant is rearranged once, so that no run has to read it across its grain."""
    if x.buffer.constant is None:
        return x
    strides = [abs(hint(s)) for s in _moving_strides(x.transposed(order)) if not same(s, 0)]
    if strides == sorted(strides, reverse=True):
        return x
    own = [1 if same(s, 0) else dim for dim, s in zip(x.shape, x.strides, strict=True)]
    source = x.view(own, x.strides)
    return ctx.dense(source, order).broadcast_to(x.shape) if source.is_constant else x


def emit_interpreted(ctx: LoweringContext, loop: Loop) -> None:
    """Emits the task. For coders it carries the Expression too."""
    code = compile_expression(loop.expression)
    kernel = "pointwise_flat" if loop.is_flat else "pointwise"
    kernel = "pointwise_rows" if code.reduces_rows else kernel
    in_place = overwritable(loop, code.spent_inputs)
    attributes = {"expression": loop.expression} if ctx.builder.for_coders else None
    ctx.call(
        kernel, loop.inputs, loop.outputs, code.params, in_place=in_place, attributes=attributes
    )


def overwritable(loop: Loop, candidates: Sequence[int]) -> tuple[int, ...]:
    """The inputs that lie element for element as the first output does, and are read only so."""
    output, buffers = loop.outputs[0], [x.buffer for x in loop.inputs]
    return tuple(
        at
        for at in candidates
        if buffers.count((x := loop.inputs[at]).buffer) == 1
        and x.dtype.itemsize == output.dtype.itemsize
        and same(x.offset, 0)
        and same_shape((*x.shape, *x.strides), (*output.shape, *output.strides))
    )


def _merged(tensors: Sequence[Tensor], keeps_last_axis: bool) -> tuple[Tensor, ...]:
    end = tensors[0].ndim - keeps_last_axis
    shape, strides = merge_axes(tensors[0].shape[:end], [x.strides[:end] for x in tensors])
    if not shape and not keeps_last_axis:
        shape, strides = (1,), [dense_strides((1,))] * len(tensors)
    return tuple(
        x.view((*shape, *x.shape[end:]), (*own, *x.strides[end:]))
        for x, own in zip(tensors, strides, strict=True)
    )


def _moving_strides(x: Tensor) -> Shape:
    return tuple(s for dim, s in zip(x.shape, x.strides, strict=True) if not same(dim, 1))
