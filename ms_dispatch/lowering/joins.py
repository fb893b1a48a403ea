"""Lets a kernel write its image straight into the Concat of channels that will read it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ms_dispatch import native
from ms_dispatch.graph import Node
from ms_dispatch.lowering.context import LoweringContext, ProgramBuilder
from ms_dispatch.lowering.weights import channels_last
from ms_dispatch.program import Tensor


def expect_concats(builder: ProgramBuilder, nodes: Iterable[Node]) -> None:
    """Notes which values are joined along their channels by our own Concat kernel."""
    for node in nodes:
        if node.op == "Concat" and node.choice and node.choice.fusable and len(node.inputs) > 1:
            joined = _spec(node.outputs[0])
            if node.attributes["axis"] in (1, 1 - joined.ndim):
                builder.concats.update(dict.fromkeys(node.reads(), node))


def image_output(ctx: LoweringContext) -> Tensor:
    """The node's output with its channels last. There may be gaps between its pixels."""
    value, spec, builder = ctx.node.outputs[0], ctx.specs[0], ctx.builder
    concat, order = value and builder.concats.get(value), channels_last(spec.ndim)
    # The kernels of export targets write dense images only.
    if concat is None or ctx.level not in native.levels():
        return ctx.output(order=order)
    if concat not in builder.joined:
        builder.joined[concat] = ctx.allocate(spec.dtype, _spec(concat.outputs[0]).shape, order)
    start = sum(_spec(part).shape[1] for part in concat.inputs[: concat.inputs.index(value)])
    ctx.note("writes into the Concat that reads it")
    return builder.joined[concat].sliced(1, start, spec.shape[1])


def _spec(value: Any) -> Any:
    return value.spec
