"""Keeps the activations of a network of 16-bit floats in float32, from one layer to the next.

A layer's kernel computes in float32. Rounding its result at once would cost two passes, and would
part it from the bias, normalisation and activation that fuse with it. The arithmetic that leads up
to a layer is done in float32 too, as a norm's squares and a softmax's masked scores may pass the
range of float16. Arithmetic that reaches no layer is rounded at each step.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from ms_dispatch import operators
from ms_dispatch.graph import Node, Spec, Value, constant_of
from ms_dispatch.graph.dtypes import number_of
from ms_dispatch.opdef.definition import Builder, Operator
from ms_dispatch.opdef.rules import as_tuple
from ms_dispatch.opdef.widening import is_half, is_worth_keeping_narrow

_SINGLE = np.dtype(np.float32)

#: A model that casts the input of one of these to float32 gets it unrounded.
_NORMS = {
    "BatchNormalization", "GroupNormalization", "InstanceNormalization", "LayerNormalization",
    "LogSoftmax", "LpNormalization", "LRN", "MeanVarianceNormalization", "RMSNormalization",
    "SimplifiedLayerNormalization", "Softmax", "com.microsoft::SkipLayerNormalization",
    "com.microsoft::SkipSimplifiedLayerNormalization",
}  # fmt: skip
#: These layers read the inputs at some positions in 16 bits.
_NARROW_INPUTS = {
    "com.microsoft::MoE": (2, 4),
    "com.microsoft::QMoE": (3, 6, 11, 12),
    "ms_dispatch::PackedMatMul": (1, 5, 6),
}
#: The ops that sum or reduce. Each starts a segment in float32.
_LAYERS = _NORMS | {
    "Attention", "AveragePool", "Conv", "ConvTranspose", "Einsum", "Gemm", "GlobalAveragePool",
    "GlobalLpPool", "GlobalMaxPool", "GRU", "LSTM", "MatMul", "MaxPool", "ReduceL1", "ReduceL2",
    "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum",
    "ReduceSumSquare", "RNN", *_NARROW_INPUTS,
}  # fmt: skip
#: These carry it on, as pointwise ops do. Any other op reads its input rounded.
_CARRIERS = {
    "Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape", "Resize",
    "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze",
}  # fmt: skip


def widens_weights(node: Node, result: Spec) -> bool:
    """Whether it is a Cast of a 16-bit matrix to float32, which a product may do without."""
    source = node.inputs[0].spec if node.op == "Cast" and node.inputs[0] else None
    if source is None or result.dtype != _SINGLE or not is_half(source.dtype):
        return False
    return constant_of(source) is not None and is_worth_keeping_narrow(source)


class Unrounded:
    """The float32 values that 16-bit ones were rounded from. A rounding nobody reads is dead."""

    def __init__(self) -> None:
        self._sources: dict[Value | None, Value] = {}
        #: The nodes that gave a value in 16 bits, and can be done again in float32.
        self._writers: dict[Value | None, Node] = {}
        #: For a Cast to float32 of such a value, that value.
        self._before_cast: dict[Value | None, Value | None] = {}

    @property
    def is_empty(self) -> bool:
        """If so, what becomes of a node does not depend on those before it."""
        return not (self._sources or self._writers)

    def forget(self) -> None:
        self._sources, self._writers, self._before_cast = {}, {}, {}

    def discard(self, nodes: Iterable[Node]) -> None:
        """Forgets what these nodes compute, as they have left the graph."""
        gone = {value for node in nodes for value in node.writes()}
        self._sources = {half: wide for half, wide in self._sources.items() if wide not in gone}

    def note(self, node: Node) -> None:
        """Takes note of a node that has joined the graph as it is."""
        if node.op == "Cast":
            if node.inputs[0] in self._writers and _dtype(node.outputs[0]) == _SINGLE:
                self._before_cast[node.outputs[0]] = node.inputs[0]
        elif _is_half(node.outputs[0] if node.outputs else None) and self._can_be_redone(node):
            self._writers.update(dict.fromkeys(filter(_is_half, node.outputs), node))

    def restate(
        self, g: Builder, definition: Operator, node: Node, specs: Sequence[Spec]
    ) -> tuple[Value, ...] | None:
        """The outputs of the node done in float32, or None where it stays as it is."""
        follows = not self._sources.keys().isdisjoint(node.inputs)
        if follows and node.op == "Cast":
            (x,) = node.inputs
            if specs[0].dtype == _dtype(x):
                return as_tuple(x)
            return as_tuple(g.add("Cast", self._sources[x], **node.attributes))
        if node.op in _NORMS and node.inputs[0] in self._before_cast:
            x = self._widened(g, self._before_cast[node.inputs[0]])
            return as_tuple(g.add(node.op, x, *node.inputs[1:], **node.attributes))
        carries = follows and (node.op in _CARRIERS or definition.formula is not None)
        if not (carries or (node.op in _LAYERS and _has_wide_halves(node))):
            return None
        return tuple(
            self._rounded(g, result, spec) if is_half(spec.dtype) else result
            for result, spec in zip(self._in_float32(g, node), specs, strict=False)
        )

    def _can_be_redone(self, node: Node) -> bool:
        """Moving data changes none of it, so that counts only after arithmetic."""
        if node.choice is not None and node.choice.overrides:
            return False
        if node.op in _CARRIERS:
            return not self._writers.keys().isdisjoint(node.inputs)
        definition = operators.load(node.op)
        return bool(definition and definition.formula and any(map(_is_half, node.inputs)))

    def _in_float32(self, g: Builder, node: Node) -> tuple[Value, ...]:
        narrow = _NARROW_INPUTS.get(node.op, ())
        inputs = [x if at in narrow else self._widened(g, x) for at, x in enumerate(node.inputs)]
        return as_tuple(g.add(node.op, *inputs, **node.attributes))

    def _widened(self, g: Builder, value: Value | None) -> Value | None:
        if not _is_half(value):
            return value
        self._redo(g, value)
        return self._sources.get(value) or g.add("Cast", value, to=number_of(_SINGLE))

    def _redo(self, g: Builder, value: Value | None) -> None:
        """Repeats in float32 what led up to `value`. The chain may be too long to recurse on."""
        waiting = [value]
        while waiting:
            if not self._is_only_rounded(waiting[-1]):
                waiting.pop()
                continue
            node = self._writers[waiting[-1]]
            if earlier := [each for each in node.inputs if self._is_only_rounded(each)]:
                waiting += earlier
                continue
            results = zip(node.outputs, self._in_float32(g, node), strict=False)
            self._sources.update((half, wide) for half, wide in results if _is_half(half))

    def _is_only_rounded(self, value: Value | None) -> bool:
        return value in self._writers and value not in self._sources

    def _rounded(self, g: Builder, value: Value, spec: Spec) -> Value:
        result: Value = g.add("Cast", value, to=number_of(spec.dtype))
        self._sources[result] = value
        return result


def _dtype(value: Value | None) -> np.dtype[np.generic] | None:
    return value.spec.dtype if value and value.spec else None


def _is_half(value: Value | None) -> bool:
    return bool(value and value.spec and is_half(value.spec.dtype))


def _has_wide_halves(layer: Node) -> bool:
    """Whether it has an input of 16 bits that it reads in 32."""
    narrow = _NARROW_INPUTS.get(layer.op, ())
    return any(_is_half(x) for at, x in enumerate(layer.inputs) if at not in narrow)
