"""Lowers an Expression over broadcast tensors to one task of the pointwise interpreter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ms_dispatch.graph import Shape, hint, same, same_shape
from ms_dispatch.graph.formulas import Expression
from ms_dispatch.lowering.bytecode import compile_expression
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.program import Tensor
from ms_dispatch.program.tensors import lie_alike, merge_alike


class Loop(NamedTuple):
    """A pointwise computation, ready to be a task: its tensors have one shape, merged and in the
    order of memory. With rows, the last axis is the reduced one, and per-row outputs have size 1.
    """

    expression: Expression
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    @property
    def is_flat(self) -> bool:
        return all(same_shape(x.strides, (1,)) for x in self.inputs + self.outputs)


def make_loop(
    ctx: LoweringContext, expression: Expression, inputs: Sequence[Tensor], shape: Shape
) -> tuple[Loop, list[Tensor]]:
    """Allocates the outputs of `expression` over `shape`, to which its `inputs` broadcast.

    Gives the Loop, and the outputs with their axes unmerged.
    """
    has_rows = expression.has_rows
    inputs = [x.broadcast_to(shape) for x in inputs]
    order = _order_of_largest(inputs)
    if has_rows:
        order = tuple(sorted(order, key=lambda axis: axis == len(shape) - 1))
    outputs = [
        ctx.allocate(term.dtype, (*shape[:-1], 1) if term.per_row else shape, order)
        for term in expression.outputs
    ]
    inputs = [_stored_in(ctx, order, x) for x in inputs]
    merged = merge_alike([*inputs, *outputs], order, has_rows)
    return Loop(expression, merged[: len(inputs)], merged[len(inputs) :]), outputs


def _order_of_largest(inputs: Sequence[Tensor]) -> tuple[int, ...]:
    """Among equals a permuted image wins, so that a layout spreads, but no transposed matrix."""

    in_sequence = tuple(range(inputs[0].ndim))
    best, best_rank = in_sequence, (-1, False, False)
    for x in inputs:
        order = x.order
        is_permuted = order != in_sequence
        rank = len(x.moving_axes), x.buffer.constant is None, is_permuted == (len(order) > 2)
        if rank > best_rank:
            best, best_rank = order, rank
    return best


def _stored_in(ctx: LoweringContext, order: tuple[int, ...], x: Tensor) -> Tensor:
    """A constant is rearranged once, so that no run has to read it across its grain."""
    if x.buffer.constant is None:
        return x
    moving = x.moving_axes
    strides = [abs(hint(x.strides[axis])) for axis in order if axis in moving]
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
    attributes = {"expression": loop.expression} if ctx.for_coders else None
    ctx.call(
        kernel, loop.inputs, loop.outputs, code.params, in_place=in_place, attributes=attributes
    )


def overwritable(loop: Loop, candidates: Sequence[int]) -> tuple[int, ...]:
    """The inputs that lie element for element as the first output does, and are read only so."""
    output, buffers = loop.outputs[0], [x.buffer for x in loop.inputs]
    unshared = [at for at in candidates if buffers.count(buffers[at]) == 1]
    return tuple([at for at in unshared if lie_alike(loop.inputs[at], output)])
