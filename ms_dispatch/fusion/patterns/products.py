"""Rewrites of matrix products: Gemm's parts, lookups in disguise, and products of one input."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ms_dispatch.fusion.editor import Editor, is_fusable, is_pinned
from ms_dispatch.fusion.patterns._affine import is_finite
from ms_dispatch.fusion.patterns._scalars import operand_orders
from ms_dispatch.fusion.patterns.epilogue import GEMM
from ms_dispatch.fusion.rewriting import Stage, rewrite
from ms_dispatch.graph import Array, Constant, Node, Value, constant_of, hint, same, same_shape
from ms_dispatch.lowering.epilogue import UNCHANGED
from ms_dispatch.operators.linalg.matmul import transpose_matrices

_INDEX_TYPES = (np.int32, np.int64)
#: The pointwise ops that are worked out on a table's rows rather than on the rows picked from it.
_ON_TABLES = ("Add", "Sub", "Mul", "Div", "Relu", "Gelu", "Tanh", "Sigmoid", "Swish")
_MAX_TABLE_ELEMENTS = 1 << 18


@rewrite("Gemm", stage=Stage.STRUCTURE)
def open_gemm(g: Editor, node: Node) -> Value | None:
    """Restates alpha, beta and C as the epilogue that later arithmetic can join."""
    (a, b, c), attributes = (*node.inputs, None)[:3], node.attributes
    alpha, beta = attributes.get("alpha", 1.0), attributes.get("beta", 1.0)
    columns = g.spec(node.outputs[0]).shape[-1]
    if (alpha != 1 and not isinstance(columns, int)) or (
        attributes.get("transA") and is_pinned(node)
    ):
        return None
    a = transpose_matrices(g, a) if attributes.get("transA") else a
    scale = None if alpha == 1 else np.full(int(columns), alpha, np.float32)
    if c is not None and beta != 1:
        c = g.add("Mul", c, float(beta)) if beta else None
    is_bias = c is not None and same_shape(g.spec(c).shape, (columns,))
    addends = (c, None) if is_bias else (None, c)
    transposed = int(bool(attributes.get("transB")))
    return g.add(GEMM, a, b, scale, *addends, transB=transposed, origin="Gemm")


def _compared_with_classes(g: Editor, hot: Any) -> Any:
    """The indices, where `hot` is `indices[..., None] == arange(classes)` as numbers."""
    cast = g.sole_producer(hot, "Cast")
    equal = cast and g.sole_producer(cast.inputs[0], "Equal")
    *leading, classes = hot.spec.shape
    for indices, numbers in operand_orders(equal) if equal else ():
        if (
            constant_of(numbers.spec)
            and indices.spec.dtype in _INDEX_TYPES
            and same_shape(indices.spec.shape, (*leading, 1))
            and same(numbers.spec.shape[-1] if numbers.spec.ndim else 0, classes)
            and np.array_equal(numbers.spec.value.ravel(), np.arange(classes))
        ):
            return g.add("Squeeze", indices, [-1])
    return None


def _one_hot_indices(g: Editor, hot: Any) -> Any:
    """The indices, counted from the front, where `hot` is their OneHot of zeros and ones."""
    node = g.sole_producer(hot, "OneHot")
    if node is None or node.attributes.get("axis", -1) not in (-1, hot.spec.ndim - 1):
        return None
    indices, _, values = node.inputs
    levels = g.spec(values).value
    if g.spec(indices).dtype not in _INDEX_TYPES or levels is None or list(levels.flat) != [0, 1]:
        return None
    wrapped = g.add("Add", indices, hot.spec.shape[-1])
    return g.add("Where", g.add("Less", indices, 0), wrapped, indices)


@rewrite("MatMul", stage=Stage.STRUCTURE)
def one_hot_product_as_gather(g: Editor, node: Node) -> Value | None:
    """An index that names no class picks an added row of zeros."""
    hot, weights = node.inputs[0], constant_of(g.spec(node.inputs[1]))
    if weights is None or len(weights.shape) != 2:
        return None
    indices = _compared_with_classes(g, hot) or _one_hot_indices(g, hot)
    # Zero times a weight that is not finite is NaN, in every row of the product.
    if indices is None or not is_finite(weights):
        return None
    table = weights.derive("zero row", lambda: Constant(np.pad(weights.array, [(0, 1), (0, 0)])))
    classes = weights.shape[0]
    beyond = g.constant(classes, indices.spec.dtype)
    rows = g.add("Where", g.add("Less", indices, 0), beyond, g.add("Min", indices, beyond))
    return g.add("Gather", g.constant(table), rows, axis=0)


@rewrite(*_ON_TABLES, stage=Stage.STRUCTURE, priority=10)
def compute_on_table(g: Editor, node: Node) -> Value | None:
    """`f(table[indices])` is `f(table)[indices]`, and that folds."""
    if "Gather" not in g.ops:
        return None
    variable = [value for value in node.inputs if not constant_of(g.spec(value))]
    gather = g.sole_producer(variable[0], "Gather") if len(variable) == 1 else None
    if gather is None or gather.attributes.get("axis", 0) != 0:
        return None
    (table, indices), picked = gather.inputs, g.spec(variable[0])
    rows = g.spec(table)
    if not constant_of(rows) or rows.ndim != 2 or hint(rows.size) > _MAX_TABLE_ELEMENTS:
        return None
    others = [g.spec(value) for value in node.inputs if value is not variable[0]]
    if rows.dtype.kind != "f" or any(dim != 1 for x in others for dim in x.shape[:-1]):
        return None
    if not same_shape(picked.shape, g.spec(node.outputs[0]).shape):
        return None
    inputs = [table if x is variable[0] else g.add("Reshape", x, [-1]) for x in node.inputs]
    return g.add("Gather", g.add(node.op, *inputs, **node.attributes), indices, axis=0)


def _merge_key(g: Editor, node: Node) -> Hashable:
    """Equal for products that one wider product can replace, and None for one that none can."""
    if node.op not in ("MatMul", GEMM) or not is_fusable(node):
        return None
    x, weights, scale, bias, residual = (*node.inputs, None, None, None)[:5]
    matrix = g.spec(weights)
    if residual or is_pinned(node) or matrix.ndim != 2 or matrix.dtype != np.float32:
        return None
    if not all(constant_of(g.spec(value)) for value in (weights, scale, bias) if value):
        return None
    defaults = {"transB": 0, "epilogue": UNCHANGED, "origin": "MatMul"}
    return x, tuple((defaults | node.attributes).items())


def _part(joined: Constant, axis: int, start: int, end: int) -> Array:
    return joined.array[start:end] if axis == 0 else joined.array[:, start:end]


def _joined_weights(parts: Sequence[Constant], axis: int) -> Constant:
    """The parts side by side. They let go of their own elements, so that none is held twice."""

    def join() -> Constant:
        joined = Constant(np.concatenate([part.array for part in parts], axis))
        edges = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
        for part, (start, end) in zip(parts, itertools.pairwise(edges), strict=True):
            part.release(functools.partial(_part, joined, axis, start, end))
        return joined

    return parts[0].derive(("joined", axis, *parts[1:]), join)


def _joined_vectors(
    g: Editor, nodes: Sequence[Node], widths: Sequence[int], position: int, neutral: float
) -> Array | None:
    given = [(*node.inputs, None, None)[position] for node in nodes]
    if not any(given):
        return None
    parts: list[Any] = [
        g.spec(value).value if value else np.full(width, neutral, np.float32)
        for value, width in zip(given, widths, strict=True)
    ]
    return np.concatenate(parts)


@rewrite("MatMul", GEMM, stage=Stage.MERGE)
def merge_products_of_one_input(g: Editor, node: Node) -> Value | None:
    """Queries, keys and values become one product, and their results views of it."""
    key: Any = _merge_key(g, node)
    if key is None or key in g.memo:
        return None
    g.memo[key] = None
    x, attributes = key[0], dict(key[1])
    others = (each for each in g.consumers(x) if each is not node and _merge_key(g, each) == key)
    nodes = [node, *others]
    weights: list[Any] = [constant_of(g.spec(each.inputs[1])) for each in nodes]
    if len(nodes) == 1 or len(set(weights)) < len(weights):
        return None
    widths = [int(g.spec(each.outputs[0]).shape[-1]) for each in nodes]
    joined = g.constant(_joined_weights(weights, 0 if attributes["transB"] else 1))
    scale, bias = _joined_vectors(g, nodes, widths, 2, 1), _joined_vectors(g, nodes, widths, 3, 0)
    y = g.add(GEMM, x, joined, scale, bias, **attributes)
    edges = itertools.pairwise(itertools.accumulate(widths, initial=0))
    first, *rest = (g.add("Slice", y, [start], [end], [-1]) for start, end in edges)
    for each, result in zip(nodes[1:], rest, strict=True):
        assert each.outputs[0] is not None
        g.replace(each.outputs[0], result)
    return first
