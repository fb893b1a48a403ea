"""The built-in builders, whose kernels are programs of the precompiled interpreter."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ms_dispatch.fusion.registry import GraphKernelBuilder, register
from ms_dispatch.fusion.subgraph import Read, Subgraph, spec_of, trace
from ms_dispatch.graph import Value, constant_of, hint
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.interpreter import Loop, emit_interpreted, make_loop
from ms_dispatch.program import Tensor

#: Up to this many elements, setting up a loop costs as much as running it.
_SHORT_LOOP = 512


class LoopKernel:
    """A subgraph as one native task, which `emit` makes from the subgraph's Loop."""

    def __init__(self, subgraph: Subgraph, emit: Callable[[LoweringContext, Loop], None]) -> None:
        self._subgraph, self._emit = subgraph, emit
        self.traced = trace(subgraph)
        choice = subgraph.nodes[0].choice
        assert choice is not None
        self.level: str = choice.implementation.level  # type: ignore[union-attr]

    def lower(self, ctx: LoweringContext, *tensors: Tensor) -> tuple[Tensor, ...]:
        subgraph, traced = self._subgraph, self.traced
        given = dict(zip(subgraph.inputs, tensors, strict=True))
        inputs = [_in_space(ctx, read, given) for read in traced.reads]
        loop, outputs = make_loop(ctx, traced.expression, inputs, traced.space)
        self._emit(ctx, loop)
        return tuple(map(_as_value, outputs, subgraph.outputs, traced.output_axes))


@register("cpu", dynamic=True)
class InterpreterBuilder(GraphKernelBuilder):
    """Its kernels work out their tiles on each run, and so serve every size."""

    def build(self, subgraph: Subgraph) -> LoopKernel:
        return LoopKernel(subgraph, emit_interpreted)


@register("cpu", dynamic=False)
class SpecializingBuilder(GraphKernelBuilder):
    """Broadcasts the weights of a short loop in advance, which leaves no tiles to work out."""

    def build(self, subgraph: Subgraph) -> LoopKernel:
        return LoopKernel(subgraph, lambda task, loop: emit_interpreted(task, _flat(task, loop)))


def _flat(ctx: LoweringContext, loop: Loop) -> Loop:
    """The loop over one axis of gapless tensors, if only constants keep it from that."""
    size = hint(loop.inputs[0].size)
    if (
        not 0 < size <= _SHORT_LOOP
        or loop.expression.has_rows
        or not all(x.is_dense() or x.is_constant for x in loop.inputs)
    ):
        return loop
    inputs = (x if x.is_dense() else ctx.derive(x, "broadcast", np.array) for x in loop.inputs)
    return loop._replace(
        inputs=tuple(x.view((size,), (1,)) for x in inputs),
        outputs=tuple(y.view((size,), (1,)) for y in loop.outputs),
    )


def _in_space(ctx: LoweringContext, read: Read, given: dict[Value, Tensor]) -> Tensor:
    constant = constant_of(spec_of(read.value))
    x = (ctx.constant(constant) if constant else given[read.value]).broadcast_to(read.shape)
    shape, strides = [x.shape[axis] for axis in read.axes], [x.strides[axis] for axis in read.axes]
    return x.view([*shape, 1], [*strides, 0]) if read.per_row else x.view(shape, strides)


def _as_value(output: Tensor, value: Value, axes: tuple[int, ...]) -> Tensor:
    shape, strides = spec_of(value).shape, dict(zip(axes, output.strides, strict=False))
    return output.view(shape, [strides.get(axis, 0) for axis in range(len(shape))])
