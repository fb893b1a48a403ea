"""A close bound on attention's scores, for masks that subtract as little as 10,000.

A normalised token has a length of at most the root of its size. If queries and keys are affine in
one, each head's largest singular value bounds them, whatever the input is.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ms_dispatch import operators
from ms_dispatch.fusion.axes import GEMM, NORMS, picked_index
from ms_dispatch.fusion.editor import Editor
from ms_dispatch.fusion.padding.attention import Attention
from ms_dispatch.fusion.subgraph import RESHAPES, spec_of
from ms_dispatch.graph import Array, Node, Value, constant_of, hint, same, same_shape
from ms_dispatch.lowering.epilogue import UNCHANGED
from ms_dispatch.opdef.rules import as_tuple

_SELECTIONS = ("Transpose", "Split", "Slice", "Gather")
_AFFINE = (*RESHAPES, *_SELECTIONS, "Add", "Mul", "Div")

#: The shape of a value for a batch of one token, or None where that is not fixed.
TokenShape = Callable[[Value], list[int] | None]


class _Projection(NamedTuple):
    """`normalised @ weights + bias`, and which of those columns each element of a token is."""

    weights: Array
    bias: Array
    columns: Array


def largest_product(g: Editor, attention: Attention, token_shape: TokenShape) -> float:
    """A bound on that of a query and a key, or NaN."""
    q, k = attention.node.inputs[:2]
    of_q = _lengths(g, q, -1, token_shape)
    of_k = _lengths(g, k, -2 if attention.has_transposed_keys else -1, token_shape)
    if of_q is None or of_k is None:
        return math.nan
    is_paired = same_shape(spec_of(q).shape[:-2], spec_of(k).shape[:-2])
    if is_paired and spec_of(q).ndim == 4 and len(of_q) == len(of_k) == hint(spec_of(q).shape[1]):
        return float((of_q * of_k).max())
    return float(of_q.max() * of_k.max())


def _lengths(g: Editor, x: Value | None, depth_axis: int, token_shape: TokenShape) -> Array | None:
    """For each head, a bound on the Euclidean length of its vectors."""
    found = _projection(g, x, token_shape)
    if found is None:
        return None
    heads = np.moveaxis(found.columns, depth_axis, -1).reshape(-1, found.columns.shape[depth_axis])
    lengths = []
    for columns in heads:
        weights = found.weights[:, columns].astype(np.float64)
        gram = weights.T @ weights
        # No eigenvalue exceeds the Frobenius norm, and that of a high power comes close.
        singular_value = np.linalg.norm(np.linalg.matrix_power(gram, 4)) ** (1 / 8)
        offset = np.linalg.norm(found.bias[columns])
        lengths.append(singular_value * math.sqrt(len(weights)) + offset)
    return np.array(lengths)


def _array(value: Value | None) -> Array | None:
    constant = value and constant_of(value.spec)
    return constant.array if constant else None


def _projection(g: Editor, x: Value | None, token_shape: TokenShape) -> _Projection | None:
    node, shape = g.producer(x), x and token_shape(x)
    if x is None or node is None or shape is None:
        return None
    if node.op in ("MatMul", GEMM):
        return _of_product(g, node, shape)
    if node.op not in _AFFINE:
        return None
    is_swapped = node.op in ("Add", "Mul") and constant_of(spec_of(node.inputs[0]))
    source, *others = node.inputs[::-1] if is_swapped else node.inputs
    arrays: list[Any] = [*map(_array, others)]
    is_constant = all(array is not None for array in arrays)
    found = _projection(g, source, token_shape) if is_constant or node.op in RESHAPES else None
    if found is None:
        return None
    weights, bias, columns = found
    is_view = node.op in RESHAPES or _picks_a_token(node, columns)
    if is_view and columns.size == math.prod(shape):
        columns = columns.reshape(shape)
    elif node.op in _SELECTIONS and not _cuts_tokens(node, columns):
        results = as_tuple(operators.definition(node.op)(columns, *arrays, **node.attributes))
        columns = results[node.outputs.index(x)]
    elif node.op == "Add" and _has_one_for_each(arrays[0], columns):
        bias = bias.copy()
        bias[columns.ravel()] += arrays[0].ravel()
    elif node.op in ("Mul", "Div") and (number := g.scalar(others[0])):
        factor = number if node.op == "Mul" else 1 / number
        weights, bias = weights * factor, bias * factor
    else:
        return None
    return _Projection(weights, bias, columns) if list(columns.shape) == shape else None


def _has_one_for_each(addend: Array, columns: Array) -> bool:
    return addend.shape == columns.shape[-1:] == (columns.size,) == np.unique(columns).shape


def _picks_a_token(node: Node, columns: Array) -> bool:
    pick = picked_index(node)
    return pick is not None and columns.shape[pick[0]] == 1


def _cuts_tokens(node: Node, columns: Array) -> bool:
    """Whether it may select along an axis that a batch of one token has lost."""
    before, after = spec_of(node.inputs[0]).shape, spec_of(node.outputs[0]).shape
    axis = node.attributes.get("axis", 0)
    if node.op == "Slice":
        cut = [at for at, pair in enumerate(zip(before, after, strict=True)) if not same(*pair)]
    else:
        cut = [] if node.op == "Transpose" else [axis]
    return not all(same(before[at], columns.shape[at]) for at in cut)


def _of_product(g: Editor, node: Node, shape: list[int]) -> _Projection | None:
    x, matrix, scale, addend, residual = (*node.inputs, None, None, None)[:5]
    weights, bias = _array(matrix), _array(addend) if addend else np.zeros(shape[-1])
    if weights is None or bias is None or weights.ndim != 2 or math.prod(shape) != shape[-1]:
        return None
    if scale or residual or node.attributes.get("epilogue", UNCHANGED) != UNCHANGED:
        return None
    weights = weights.T if node.attributes.get("transB") else weights
    while (view := g.producer(x)) and _keeps_rows(view):
        x = view.inputs[0]
    norm = g.producer(x, *NORMS)
    if norm is None or norm.outputs[0] is not x:
        return None
    gain = _array(norm.inputs[1])
    shift = _array(norm.inputs[2]) if any(norm.inputs[2:]) else np.zeros(len(weights))
    is_of_rows = norm.attributes.get("axis", -1) in (-1, spec_of(x).ndim - 1)
    if gain is None or shift is None or not is_of_rows:
        return None
    if not gain.shape == shift.shape == weights.shape[:1]:
        return None
    bias = bias + shift.astype(weights.dtype) @ weights
    return _Projection(gain[:, None] * weights, bias, np.arange(shape[-1]).reshape(shape))


def _keeps_rows(node: Node) -> bool:
    """Whether each row of its result is a row of its input."""
    if node.op not in (*RESHAPES, "Transpose", "Slice", "Gather"):
        return False
    before, after = spec_of(node.inputs[0]), spec_of(node.outputs[0])
    if not (before.ndim and after.ndim and same(before.shape[-1], after.shape[-1])):
        return False
    if node.op == "Transpose":
        return (node.attributes.get("perm") or (0,))[-1] in (-1, before.ndim - 1)
    pick = picked_index(node)
    return node.op in RESHAPES or (pick is not None and pick[0] != before.ndim - 1)
