"""Keeps the activations of a float16 network in float32, from one layer to the next.

A layer's kernel computes in float32. Rounding its result at once would cost two passes, and would
part it from the bias, normalisation and activation that fuse with it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ms_dispatch.graph import Node, Spec, Value, constant_of
from ms_dispatch.graph.dtypes import number_of
from ms_dispatch.operators.definition import Builder, Operator
from ms_dispatch.operators.rules import as_tuple

_HALF, _SINGLE = np.dtype(np.float16), np.dtype(np.float32)

#: With constant weights, these start a stretch in float32.
_LAYERS = {"Conv", "ConvTranspose", "Gemm", "GRU", "LSTM", "MatMul", "RNN"}
#: These carry it on, as pointwise ops do. Any other op reads its input rounded.
_CARRIERS = _LAYERS | {
    "Attention", "AveragePool", "BatchNormalization", "Concat", "DepthToSpace", "Einsum", "Expand",
    "Flatten", "Gather", "GlobalAveragePool", "GlobalMaxPool", "GroupNormalization",
    "InstanceNormalization", "LayerNormalization", "LogSoftmax", "MaxPool", "Pad", "ReduceL2",
    "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "Reshape", "Resize", "RMSNormalization",
    "Slice", "Softmax", "SpaceToDepth", "Split", "Squeeze", "Transpose", "Unsqueeze",
}  # fmt: skip


class Unrounded:
    """The float32 values that float16 ones were rounded from. A rounding nobody reads is dead."""

    def __init__(self) -> None:
        self._sources: dict[Value | None, Value] = {}

    def forget(self) -> None:
        self._sources.clear()

    def restate(
        self, g: Builder, definition: Operator, node: Node, specs: Sequence[Spec]
    ) -> tuple[Value, ...] | None:
        """The outputs of the node done in float32, or None where it stays as it is."""
        follows = not self._sources.keys().isdisjoint(node.inputs)
        if follows and node.op == "Cast":
            (x,) = node.inputs
            if specs[0].dtype == _HALF:
                return as_tuple(x)
            return as_tuple(g.add("Cast", self._sources[x], **node.attributes))
        carries = follows and (node.op in _CARRIERS or definition.formula is not None)
        if not (carries or _is_half_layer(node)):
            return None
        inputs = [self._widened(g, value) for value in node.inputs]
        results = as_tuple(g.add(node.op, *inputs, **node.attributes))
        return tuple(
            self._rounded(g, result) if spec.dtype == _HALF else result
            for result, spec in zip(results, specs, strict=False)
        )

    def _widened(self, g: Builder, value: Value | None) -> Value | None:
        if not _is_half(value):
            return value
        return self._sources.get(value) or g.add("Cast", value, to=number_of(_SINGLE))

    def _rounded(self, g: Builder, value: Value) -> Value:
        result: Value = g.add("Cast", value, to=number_of(_HALF))
        self._sources[result] = value
        return result


def _is_half(value: Value | None) -> bool:
    return bool(value and value.spec and value.spec.dtype == _HALF)


def _is_half_layer(node: Node) -> bool:
    weights = node.inputs[1] if node.op in _LAYERS else None
    return bool(weights and constant_of(weights.spec) and _is_half(weights))
