"""Drops the tiny biases of channels that nothing reads but tiny weights.

Weight decay leaves an unused channel with a subnormal bias, so that all its values are subnormal,
and an x86 core may take a hundred times as long to multiply those. The product of a tiny bias and a
tiny weight is far below the smallest float, so no sum can tell that the bias has gone.
"""

from __future__ import annotations

import numpy as np

from ms_dispatch.fusion.editor import Editor, is_fusable
from ms_dispatch.fusion.patterns._scalars import operand_orders
from ms_dispatch.fusion.rewriting import Stage, rewrite
from ms_dispatch.graph import Array, Node, Value, constant_of, same_shape
from ms_dispatch.operators.conv.tiny_weights import holds_tiny, is_tiny

_FUSED_CONV = "ms_dispatch::FusedConv"
#: Activations that never enlarge a difference more than twice.
_GENTLE = ("Relu", "Clip", "Gelu", "HardSwish", "Swish", "Sigmoid", "Tanh")
#: Times a tiny bias, summed over any filter, this is less than half of the smallest subnormal.
_FAINT = 2.0**-80


@rewrite("Add", stage=Stage.STRUCTURE)
def drop_unread_addends(g: Editor, node: Node) -> Value | None:
    for x, addend in operand_orders(node):
        shape = g.spec(addend).shape
        along_channels = (1, *g.spec(x).shape[1:2], *[1] * (g.spec(x).ndim - 2))
        if holds_tiny(constant_of(g.spec(addend))) and same_shape(
            shape, along_channels[-len(shape) :]
        ):
            kept = _without_unread(g, addend, node.outputs[0])
            return kept and g.add("Add", x, kept)
    return None


@rewrite(_FUSED_CONV, stage=Stage.EPILOGUE)
def drop_unread_biases(g: Editor, node: Node) -> Value | None:
    """Sees a convolution before anything has moved into its epilogue."""
    if len(node.inputs) != 4 or "epilogue" in node.attributes:
        return None
    *others, bias = node.inputs
    if bias is None or not holds_tiny(constant_of(g.spec(bias))):
        return None
    kept = _without_unread(g, bias, node.outputs[0])
    return kept and g.add(node.op, *others, kept, **node.attributes)


def _without_unread(g: Editor, bias: Value, y: Value | None) -> Value | None:
    """The bias of the channels of `y` with zeros where it is tiny and unread, if it has any."""
    biases = np.asarray(g.spec(bias).value)
    assert y is not None
    unread = is_tiny(biases.ravel()) & _unread_channels(g, y, biases.size)
    if not unread.any():
        return None
    return g.constant(np.where(unread.reshape(biases.shape), np.float32(0), biases))


def _unread_channels(g: Editor, value: Value, count: int) -> Array:
    """Which of the `count` channels of `value` reach nothing but faint weights."""
    unread = np.full(count, not g.is_output(value))
    for reader in g.consumers(value):
        x, *others = reader.inputs
        if not is_fusable(reader) or x is not value or any(other is value for other in others):
            return np.zeros(count, bool)
        if reader.op in _GENTLE and reader.outputs[0]:
            unread &= _unread_channels(g, reader.outputs[0], count)
        elif reader.op in ("Conv", _FUSED_CONV) and (w := g.spec(others[0]).value) is not None:
            groups = reader.attributes.get("group", 1)
            by_channel = np.abs(w).reshape(groups, len(w) // groups, w.shape[1], -1)
            largest = by_channel.max((1, 3), initial=0).ravel()
            unread &= largest < _FAINT if len(largest) == count else False
        else:
            return np.zeros(count, bool)
    return unread
