"""Lets a kernel write its image straight into the Concat of channels that will read it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ms_dispatch import native
from ms_dispatch.graph import Node
from ms_dispatch.lowering.context import Assembly, Lowering
from ms_dispatch.lowering.weights import channels_last
from ms_dispatch.program import Tensor


def expect_concats(assembly: Assembly, nodes: Iterable[Node]) -> None:
    """Notes which values are joined along their channels by our own Concat kernel."""
    for node in nodes:
        if node.op == "Concat" and node.choice and node.choice.fusable and len(node.inputs) > 1:
            joined = _spec(node.outputs[0])
            if node.attributes["axis"] in (1, 1 - joined.ndim):
                assembly.concats.update(dict.fromkeys(node.reads(), node))


def image_output(task: Lowering) -> Tensor:
    """The node's output with its channels last. There may be gaps between its pixels."""
    value, spec, assembly = task.node.outputs[0], task.specs[0], task.assembly
    concat, order = value and assembly.concats.get(value), channels_last(spec.ndim)
    # The kernels of export targets write dense images only.
    if concat is None or task.level not in native.levels():
        return task.output(order=order)
    if concat not in assembly.joined:
        assembly.joined[concat] = task.allocate(spec.dtype, _spec(concat.outputs[0]).shape, order)
    start = sum(_spec(part).shape[1] for part in concat.inputs[: concat.inputs.index(value)])
    task.note("writes into the Concat that reads it")
    return assembly.joined[concat].sliced(1, start, spec.shape[1])


def _spec(value: Any) -> Any:
    return value.spec
