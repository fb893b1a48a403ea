"""Follows an index, such as a token's position, from a node's inputs to its outputs and back."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from ms_dispatch import operators
from ms_dispatch.fusion.editor import Editor, is_fusable
from ms_dispatch.fusion.subgraph import RESHAPES, spec_of
from ms_dispatch.graph import Dim, Node, Shape, Value, same, same_shape
from ms_dispatch.graph.dims import simplify
from ms_dispatch.opdef.rules import NeedsValue, ints

#: Stands for the axis of an output where a node sums or normalises over an input's axis.
CONTRACTED = -1
GEMM, INTEGER_PRODUCT = "ms_dispatch::FusedGemm", "ms_dispatch::IntegerMatMul"
PRODUCTS = ("MatMul", GEMM, INTEGER_PRODUCT, "ms_dispatch::PackedMatMul")
FUSED_ATTENTION = "ms_dispatch::FusedAttention"
ATTENTIONS = ("Attention", FUSED_ATTENTION)
NORMS = ("LayerNormalization", "RMSNormalization")
REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2")

#: For each input of a node: which axis of the outputs each of its axes becomes.
AxisMaps = list[dict[int, int]]


class Factor:
    """An index of `size` values within an axis, where it steps over `inner` elements at a time."""

    __slots__ = ("axis", "inner", "size")

    def __init__(self, axis: int, size: Dim, inner: Dim = 1) -> None:
        self.axis, self.size, self.inner = axis, size, inner

    def matches(self, other: Factor | None) -> bool:
        return other is not None and self.axis == other.axis and same(self.inner, other.inner)

    def lies_outside(self, other: Factor) -> bool:
        """Whether one of its steps passes over all of the other's."""
        if self.axis != other.axis:
            return self.axis < other.axis
        return _quotient(self.inner, other.inner * other.size) is not None

    def at(self, axis: int) -> Factor:
        return Factor(axis, self.size, self.inner)

    def stride(self, shape: Shape) -> Dim:
        return self.inner * math.prod(shape[self.axis + 1 :])

    def is_whole(self, shape: Shape) -> bool:
        return same(shape[self.axis], self.size)


def is_pointwise(op: str) -> bool:
    definition = operators.load(op)
    return bool(definition and definition.formula)


def resized(shape: Shape, sizes: Iterable[tuple[Factor | None, Dim]]) -> list[Dim]:
    """The shape in which those factors have other sizes."""
    dims = list(shape)
    for factor, size in sizes:
        if factor is not None:
            dims[factor.axis] = dims[factor.axis] // factor.size * size
    return dims


def restated(g: Editor, node: Node, inputs: Sequence[Value | None], shape: Sequence[Dim]) -> Any:
    """Adds the node anew, for inputs of other sizes that give its first output this shape."""
    if node.op in RESHAPES:
        return g.add("Reshape", inputs[0], list(shape), allowzero=1)
    if node.op == "Expand":
        return g.add("Expand", inputs[0], list(shape))
    return g.add(node.op, *inputs, **node.attributes)


class Flow:
    """The indices along which a node's results do not depend on each other.

    There are none for an op that is not known here, and for a node that a user's kernel runs.
    """

    def __init__(self, node: Node) -> None:
        self._node, self._is_reshape = node, node.op in RESHAPES and is_fusable(node)
        try:
            maps = _axis_maps(node) if is_fusable(node) and not self._is_reshape else []
        except NeedsValue:
            maps = []
        self._maps: AxisMaps = [*maps, *[{}] * len(node.inputs)][: len(node.inputs)]

    def forward(self, position: int, factor: Factor) -> Factor | None:
        """What a factor of that input becomes. Its axis may be CONTRACTED."""
        if self._is_reshape and position == 0:
            return _regrouped(factor, self._node.inputs[0], self._node.outputs[0])
        axis = self._maps[position].get(factor.axis)
        return None if axis is None else factor.at(axis)

    def backward(self, factor: Factor | None) -> list[Factor | None]:
        """Where a factor of the outputs lies in each input; None where one is broadcast."""
        found: list[Factor | None] = [None] * len(self._maps)
        if factor is not None and self._is_reshape:
            found[0] = _regrouped(factor, self._node.outputs[0], self._node.inputs[0])
        for position, axes in enumerate(self._maps):
            for axis, target in axes.items():
                if factor is not None and target == factor.axis:
                    found[position] = factor.at(axis)
        return found


def _quotient(a: Dim, b: Dim) -> Dim | None:
    """a / b, where that is whole at every size."""
    a, b = simplify(a), simplify(b)
    if isinstance(b, int) and b == 0:
        return None
    whole = a // b
    return whole if same(whole * b, a) else None


def _regrouped(factor: Factor, before: Value | None, after: Value | None) -> Factor | None:
    stride, shape = factor.stride(spec_of(before).shape), spec_of(after).shape
    step: Dim = 1
    for axis in reversed(range(len(shape))):
        if (inner := _quotient(stride, step)) is None:
            return None
        if _quotient(shape[axis], inner * factor.size) is not None:
            return Factor(axis, factor.size, inner)
        step = step * shape[axis]
    return None


def _aligned(value: Value | None, targets: Sequence[int | None]) -> dict[int, int]:
    """Pairs the last axes with the last targets, but for those that are broadcast."""
    shape = spec_of(value).shape if value else ()
    pairs = zip(reversed(range(len(shape))), reversed(targets), strict=False)
    return {axis: to for axis, to in pairs if to is not None and not same(shape[axis], 1)}


def _all_but(rank: int, axes: Iterable[Dim], target: int | None = None) -> list[int | None]:
    others = {int(axis) % rank for axis in axes}
    return [target if axis in others else axis for axis in range(rank)]


def sliced_axes(node: Node) -> Shape:
    _, starts, _, axes, *_ = (*node.inputs, None)
    return ints(spec_of(axes)) if axes else tuple(range(len(ints(spec_of(starts)))))


def _axis_maps(node: Node) -> AxisMaps:
    if not (node.inputs and node.reads_only_arrays and node.outputs[0] and node.outputs[0].spec):
        return []
    op, x, axis = node.op, node.inputs[0], node.attributes.get("axis")
    rank = spec_of(node.outputs[0]).ndim
    targets: Sequence[int | None] = range(rank)
    if is_pointwise(op):
        return [_aligned(value, targets) for value in node.inputs]
    if op in PRODUCTS:
        return _of_product(node, rank)
    if op in ATTENTIONS:
        return _of_attention(node, rank)
    if op == "Gather":
        first, count = (axis or 0) % spec_of(x).ndim, spec_of(node.inputs[1]).ndim
        data = _aligned(x, [*targets[:first], None, *targets[first + count :]])
        return [data, _aligned(node.inputs[1], targets[first : first + count])]
    if op == "ms_dispatch::PackedGather":
        return [{}, _aligned(node.inputs[1], targets[:-1])]
    if not rank and op not in REDUCTIONS:
        return []
    if op == "Transpose":
        perm = [axis % rank for axis in node.attributes.get("perm") or range(rank)[::-1]]
        return [_aligned(x, [*map(perm.index, range(rank))])]
    if op == "Expand":
        return [_aligned(x, targets)]
    if op in ("QuantizeLinear", "DequantizeLinear") and same(spec_of(node.inputs[1]).size, 1):
        return [_aligned(x, targets)]
    if op in NORMS:
        rows = _all_but(rank, range((-1 if axis is None else axis) % rank, rank))
        return [_aligned(value, rows) for value in node.inputs]
    if op in ("Softmax", "LogSoftmax"):
        return [_aligned(x, _all_but(rank, [-1 if axis is None else axis], CONTRACTED))]
    if op == "Concat":
        return [_aligned(value, _all_but(rank, [axis or 0])) for value in node.inputs]
    if op in ("Split", "Slice"):
        return [_aligned(x, _all_but(rank, sliced_axes(node) if op == "Slice" else [axis or 0]))]
    if op == "GatherElements":
        # The indices may be fewer than the data along any axis.
        pairs = zip(*(spec_of(value).shape for value in node.inputs), strict=True)
        uneven = [at for at, (a, b) in enumerate(pairs) if not same(a, b)]
        data = _aligned(x, _all_but(rank, [axis or 0, *uneven]))
        return [data, _aligned(node.inputs[1], _all_but(rank, set(uneven) - {(axis or 0) % rank}))]
    if op in REDUCTIONS and len(node.inputs) > 1 and node.inputs[1] and spec_of(x).ndim:
        return _of_reduction(node, ints(spec_of(node.inputs[1])))
    return []


def _of_product(node: Node, rank: int) -> AxisMaps:
    a, b, *others = node.inputs
    rows = [*range(rank - 1)]
    if spec_of(a).ndim < 2 or (node.op == "MatMul" and spec_of(b).ndim < 2):
        return []
    if node.op == "MatMul":
        return [_aligned(a, [*rows, CONTRACTED]), _aligned(b, [*rows[:-1], CONTRACTED, rank - 1])]
    if node.op == INTEGER_PRODUCT:
        zero = others[0] if others else None
        if spec_of(b).ndim != 2 or (zero and not same(spec_of(zero).size, 1)):
            return []
        return [_aligned(a, [*rows, None])]
    if (node.op == GEMM and spec_of(b).ndim != 2) or spec_of(a).ndim != rank:
        return []
    return [_aligned(a, [*rows, None]), {}, *(_aligned(x, [*rows, None]) for x in others[:3])]


def _of_attention(node: Node, rank: int) -> AxisMaps:
    q, k, v, *masks = node.inputs
    batch: list[int | None] = [*range(rank - 2)]
    query: int | None = rank - 2
    keys = [CONTRACTED, None]
    if node.op == FUSED_ATTENTION:
        keys.reverse()
    elif not _is_plain_attention(node):
        return []
    # Heads may be shared in groups, which no factor describes.
    if rank == 4 and not same(spec_of(q).shape[-3:][0], spec_of(k).shape[-3:][0]):
        batch[1] = None
    return [
        _aligned(q, [*batch, query, None]),
        _aligned(k, [*batch, *keys]),
        _aligned(v, [*batch, CONTRACTED, None]),
        *(_aligned(mask, [*batch, query, CONTRACTED]) for mask in masks),
    ]


def _is_plain_attention(node: Node) -> bool:
    """Whether an Attention has its heads apart, and no cache, window or mask of fewer keys."""
    q, k, _, mask, *others = (*node.inputs, None)
    if spec_of(q).ndim != 4 or len(node.outputs) > 1 or any(others):
        return False
    if mask and not same_shape(spec_of(mask).shape[-1:], spec_of(k).shape[2:3]):
        return False
    return all(node.attributes.get(f"{side}_window_size", -1) == -1 for side in ("left", "right"))


def _of_reduction(node: Node, axes: Shape) -> AxisMaps:
    rank = spec_of(node.inputs[0]).ndim
    targets = _all_but(rank, axes, CONTRACTED if len(axes) == 1 else None)
    if not node.attributes.get("keepdims", 1):
        kept = [axis for axis in targets if axis not in (None, CONTRACTED)]
        targets = [kept.index(axis) if axis in kept else axis for axis in targets]
    return [_aligned(node.inputs[0], targets)] if axes else []


def picked_index(node: Node) -> tuple[int, Dim] | None:
    """The axis and the index, where a Gather or a Slice takes one known index and all else."""
    if node.op not in ("Gather", "Slice") or not is_fusable(node):
        return None
    x, y = spec_of(node.inputs[0]), spec_of(node.outputs[0])
    try:
        if node.op == "Slice":
            axes = sliced_axes(node)
        elif same((indices := spec_of(node.inputs[1])).size, 1) and indices.ndim < 2:
            axes = (node.attributes.get("axis", 0),)
        else:
            return None
        if len(axes) != 1:
            return None
        axis, (index,) = int(axes[0]) % x.ndim, ints(spec_of(node.inputs[1]))
    except NeedsValue:
        return None
    is_single = node.op == "Gather" or same(y.shape[axis], 1)
    return (axis, index) if is_single and not same(x.shape[axis], 1) else None
