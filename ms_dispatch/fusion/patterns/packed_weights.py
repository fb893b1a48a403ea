"""Keeps weights narrow where a model widens them only to multiply by them or look them up."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ms_dispatch.fusion.editor import Editor, is_pinned
from ms_dispatch.fusion.rewriting import Stage, rewrite
from ms_dispatch.graph import Constant, Node, Value, constant_of, same_shape
from ms_dispatch.opdef.widening import cast, is_half, is_worth_keeping_narrow

if TYPE_CHECKING:
    from ms_dispatch.storage.code_panels import Coding

_PRODUCT, _GATHER = "ms_dispatch::PackedMatMul", "ms_dispatch::PackedGather"


class _Narrow(NamedTuple):
    """A constant matrix before it was widened."""

    coding: Coding
    weights: Value
    scales: Value | None = None
    zeros: Value | None = None


def _narrow_form(g: Editor, value: Value | None, by_rows: bool) -> _Narrow | None:
    """What a float32 matrix was made of. `by_rows` says that its first axis is the depth."""
    while node := g.builtin_writer(value, "Cast", "Transpose", "DequantizeLinear"):
        value, source = node.inputs[0], g.spec(node.inputs[0])
        if not is_worth_keeping_narrow(source):
            return None
        # Most casts are of something else, and so are spared this import.
        from ms_dispatch.storage.code_panels import Codes, Coding

        depth, columns = map(int, source.shape[:: 1 if by_rows else -1])
        if node.op == "Transpose":
            by_rows ^= (node.attributes.get("perm") or (1, 0))[0] % 2 == 1
        elif node.op == "DequantizeLinear":
            return _dequantized(g, node, Coding(Codes.FLOATS, 0, depth, columns, depth, by_rows))
        elif not is_half(source.dtype) or g.spec(node.outputs[0]).dtype != np.float32:
            return None
        elif value and constant_of(source):
            return _Narrow(Coding(Codes.FLOATS, 16, depth, columns, depth, by_rows), value)
    return None


def _dequantized(g: Editor, node: Node, shape: Coding) -> _Narrow | None:
    """Blocks must lie along the depth, and channels across it."""
    from ms_dispatch.storage.code_panels import INTEGER_CODES

    weights, scales, zeros = (*node.inputs, None)[:3]
    kind = INTEGER_CODES.get(g.spec(weights).dtype.name)
    if not (weights and kind and all(constant_of(g.spec(x)) for x in node.inputs if x)):
        return None
    block = node.attributes.get("block_size", 0)
    along_depth = node.attributes.get("axis", 1) % 2 == (0 if shape.by_rows else 1)
    if g.spec(scales).size == 1:
        block = 0
    elif along_depth != bool(block):
        return None
    coding = shape._replace(codes=kind[0], bits=kind[1], block=block or shape.depth)
    return _Narrow(coding, weights, scales, zeros)


@rewrite("MatMul", "Gemm", stage=Stage.QUANTIZED, priority=-10)
def multiply_by_narrow_weights(g: Editor, node: Node) -> Value | None:
    (x, matrix, addend), attributes = (*node.inputs, None)[:3], node.attributes
    if g.spec(x).dtype != np.float32 or is_pinned(node) or constant_of(g.spec(x)):
        return None
    narrow = _narrow_form(g, matrix, by_rows=not attributes.get("transB"))
    if narrow is None:
        return None
    columns = narrow.coding.columns
    alpha, beta = attributes.get("alpha", 1.0), attributes.get("beta", 1.0)
    x = g.add("Transpose", x) if attributes.get("transA") else x
    scale = None if alpha == 1 else np.full(columns, alpha, np.float32)
    if addend is not None and beta != 1:
        addend = g.add("Mul", addend, float(beta)) if beta else None
    is_bias = addend is not None and same_shape(g.spec(addend).shape, (columns,))
    addends = (addend, None) if is_bias else (None, addend)
    inputs = (x, narrow.weights, scale, *addends, narrow.scales, narrow.zeros)
    result: Value = g.add(_PRODUCT, *inputs, coding=narrow.coding, origin=node.op)
    return result


@rewrite("Gather", stage=Stage.QUANTIZED, priority=-10)
def gather_from_narrow_table(g: Editor, node: Node) -> Value | None:
    """Each row has its own scales. The indices go through a Gather, which checks them."""
    table, indices = node.inputs
    narrow = _narrow_form(g, table, by_rows=False) if not node.attributes.get("axis") else None
    if narrow is None or narrow.scales is None or narrow.coding.by_rows:
        return None
    if g.spec(narrow.scales).size != narrow.coding.scale_count:
        return None
    rows = g.add("Gather", np.arange(narrow.coding.columns, dtype=np.int64), indices, axis=0)
    y = g.add(_GATHER, narrow.weights, rows, narrow.scales, narrow.zeros, coding=narrow.coding)
    result: Value = cast(g, y, g.spec(table).dtype)
    return result


def _becomes_alias(copy: Constant | None, original: Constant | None) -> bool:
    """Whether both hold the same bytes. If so, `copy` lets go of its own."""
    if copy is None or original is None or copy is original:
        return copy is original

    def compare() -> bool:
        mine, theirs = (each.array.reshape(-1).view(np.uint8) for each in (copy, original))
        is_same = copy.dtype == original.dtype and np.array_equal(mine, theirs)
        if is_same:
            copy.release(original.elements.read)
        return is_same

    return copy.derive(("same as", weakref.ref(original)), compare)


@rewrite(_GATHER, stage=Stage.MERGE)
def share_table_with_product(g: Editor, node: Node) -> Value | None:
    """A language model's embedding is often the weights of its logits, in another shape."""
    table, indices, *parts = (*node.inputs, None)[:4]
    for product in g.nodes:
        if product.op != _PRODUCT or product.attributes["coding"] != node.attributes["coding"]:
            continue
        _, weights, _, _, _, scales, zeros, groups = (*product.inputs, *[None] * 6)[:8]
        pairs: Any = zip((table, *parts), (weights, scales, zeros), strict=True)
        if groups is None and all(
            _becomes_alias(*(value and constant_of(value.spec) for value in pair)) for pair in pairs
        ):
            result: Value = g.add(_GATHER, weights, indices, scales, zeros, **node.attributes)
            return result
    return None
