"""Reads the QuantizeLinear and DequantizeLinear nodes round an op, and the ops between."""

from __future__ import annotations

from math import inf
from typing import Any, NamedTuple

import numpy as np

from ms_dispatch import operators
from ms_dispatch.fusion.editor import Editor
from ms_dispatch.graph import Array, Node, Value, constant_of
from ms_dispatch.graph.dtypes import number_of
from ms_dispatch.opdef.rules import reduced_axes

_BYTES = (np.dtype(np.int8), np.dtype(np.uint8))


class Quantized(NamedTuple):
    """8-bit data with constant, positive scales: one, or one for each index along `axis`."""

    data: Value
    scales: Array
    zeros: Array
    axis: int | None

    @property
    def scale(self) -> float:
        return float(self.scales.item())

    @property
    def zero(self) -> int:
        return int(self.zeros.item())

    def dequantized(self, g: Editor, data: Value) -> Value:
        """Other data of the same per-tensor quantisation, as real numbers."""
        result: Value = g.add("DequantizeLinear", data, self.scales, self.zeros)
        return result

    def bounds(self, low: float, high: float) -> dict[str, float]:
        """Real bounds as attributes of an op whose result is quantised so."""
        limits = np.iinfo(self.zeros.dtype)
        with np.errstate(over="ignore"):
            steps = np.rint(np.array([low, high], np.float32) / self.scales) + self.zero
        return dict(zip(("low", "high"), steps.clip(limits.min, limits.max).tolist(), strict=True))

    def as_target(self, low: float = -inf, high: float = inf) -> dict[str, Any]:
        """The attributes of an integer layer whose result is quantised so."""
        return {"to": number_of(self.zeros.dtype), "y_zero": self.zero, **self.bounds(low, high)}


def input_at(node: Node, index: int) -> Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def _quantized(g: Editor, node: Node, data: Value | None, real: Value | None) -> Quantized | None:
    spec, zero = g.spec(data), input_at(node, 2)
    scales = g.spec(node.inputs[1]).value
    is_plain = not node.attributes.get("block_size") and node.attributes.get("precision", 0) < 2
    if scales is None or spec.dtype not in _BYTES or not is_plain:
        return None
    zeros = np.zeros(scales.shape, spec.dtype) if zero is None else g.spec(zero).value
    in_float32 = g.spec(real).dtype == scales.dtype == np.float32
    if zeros is None or not in_float32 or not ((scales > 1e-30) & (scales < 1e30)).all():
        return None
    assert data is not None
    if scales.size == 1:
        return Quantized(data, scales.reshape(()), zeros.reshape(()), None)
    return Quantized(data, scales, zeros, node.attributes.get("axis", 1) % spec.ndim)


def source_of(g: Editor, value: Value | None, axis: int | None = None) -> Quantized | None:
    """What `value` is dequantised from, if that is quantised per tensor, or along `axis`."""
    found = any_source_of(g, value)
    return found if found and found.axis in (None, axis) else None


def any_source_of(g: Editor, value: Value | None) -> Quantized | None:
    node = g.producer(value, "DequantizeLinear")
    return node and _quantized(g, node, node.inputs[0], value)


def target_of(g: Editor, quantize: Node) -> Quantized | None:
    """What a QuantizeLinear node writes, if it quantises per tensor."""
    found = _quantized(g, quantize, quantize.outputs[0], quantize.inputs[0])
    return found if found and found.axis is None else None


def known_value(g: Editor, value: Value | None) -> Array | None:
    """The elements of a constant, or of a dequantised one."""
    if value is None or value.spec is None:
        return None
    if constant_of(value.spec) is not None:
        return value.spec.value
    node = g.producer(value, "DequantizeLinear")
    if node is None or not all(each is None or constant_of(g.spec(each)) for each in node.inputs):
        return None
    return evaluate(node, [each and g.spec(each).value for each in node.inputs])


def evaluate(node: Node, inputs: list[Any]) -> Array:
    """What a built-in node's reference gives for other inputs."""
    with np.errstate(all="ignore"):
        return np.asarray(operators.definition(node.op)(*inputs, **node.attributes))


def clamp_bounds(g: Editor, node: Node) -> tuple[float, float] | None:
    """The bounds of a Relu, or of a Clip where they are constant and in order."""
    if node.op == "Relu":
        return 0.0, inf
    given = [input_at(node, 1), input_at(node, 2)]
    low, high = (
        default if value is None else g.scalar(value)
        for value, default in zip(given, (-inf, inf), strict=True)
    )
    return None if low is None or high is None or not low <= high else (low, high)


def pooling_order(g: Editor, mean: Node) -> tuple[int, ...] | None:
    """A mean over all axes but two is a global pool, in the order that has those two first."""
    rank, axes = g.spec(mean.inputs[0]).ndim, input_at(mean, 1)
    if axes is None:
        return None
    pooled = reduced_axes(rank, g.spec(axes))
    kept = [axis for axis in range(rank) if axis not in pooled]
    return (*kept, *pooled) if len(kept) == 2 and pooled else None


def makes_new_values(movement: Node) -> bool:
    """Whether it is a Resize that blends elements, or fills in what lies beyond a crop.

    Such a one cannot move to the quantised side of a DequantizeLinear.
    """
    return movement.op == "Resize" and (
        movement.attributes.get("mode", "nearest") != "nearest"
        or movement.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    )
