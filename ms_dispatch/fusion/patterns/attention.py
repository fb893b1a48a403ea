"""Finds attention that is written out as two matrix products round a masked softmax."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ms_dispatch.fusion.editor import Editor
from ms_dispatch.fusion.patterns._scalars import operand_orders, unscaled
from ms_dispatch.fusion.rewriting import Stage, rewrite
from ms_dispatch.graph import Node, Shape, Value, same, same_shape

_MAX_AXES = 4
#: These swap the last two of those axes, and the middle two.
_SWAP, _HEADS_SECOND = (0, 1, 3, 2), (0, 2, 1, 3)
#: A scale of the scores this near to 1 is an ordinary float32, even times those of the operands.
_MAX_SCALE = 1e9
#: Moving an operand's scale past the product changes where the sums overflow and underflow.
_MAX_MOVED_SCALE = 2.0**8
#: With fewer queries or keys, a Softmax and a product are much the quicker apart.
_MIN_WEIGHED = 32


class _Scores(NamedTuple):
    """`where(keep, q @ k * scale, fill) + bias`."""

    q: Any
    k: Any
    scale: float
    product_shape: Shape
    keep: Any = None
    #: Whether `keep` is true where a score is dropped instead.
    is_inverted: bool = False
    fill: float = -math.inf
    bias: Any = None
    #: The shape of the scores where the masks meet them.
    masked_shape: Shape | None = None


def _before_regrouping(g: Editor, value: Any) -> Any:
    """Looks through Reshapes that only split or join batches and heads."""
    while reshape := g.sole_producer(value, "Reshape"):
        if not same_shape(g.spec(reshape.inputs[0]).shape[-2:], value.spec.shape[-2:]):
            break
        value = reshape.inputs[0]
    return value


def _product(g: Editor, value: Any) -> _Scores | None:
    value, outer = unscaled(g, _before_regrouping(g, value), _MAX_SCALE)
    node = g.sole_producer(_before_regrouping(g, value), "MatMul")
    if node is None or min(g.spec(x).ndim for x in node.inputs) < 2:
        return None
    (q, of_q), (k, of_k) = (unscaled(g, x, _MAX_MOVED_SCALE) for x in node.inputs)
    return _Scores(q, k, outer * of_q * of_k, g.spec(node.outputs[0]).shape)


def _filled(g: Editor, value: Any) -> _Scores | None:
    """A product, some of whose scores a Where may replace by a number."""
    value = _before_regrouping(g, value)
    where = g.sole_producer(value, "Where")
    if where is None:
        return _product(g, value)
    keep, if_true, if_false = where.inputs
    is_inverted = g.scalar(if_true) is not None
    x, fill = (if_false, g.scalar(if_true)) if is_inverted else (if_true, g.scalar(if_false))
    shape = value.spec.shape
    scores = _product(g, x) if fill is not None and same_shape(g.spec(x).shape, shape) else None
    return scores and scores._replace(
        keep=keep, is_inverted=is_inverted, fill=fill, masked_shape=shape
    )


def _biased(g: Editor, value: Any) -> _Scores | None:
    value = _before_regrouping(g, value)
    add, shape = g.sole_producer(value, "Add"), value.spec.shape
    if add is None:
        return _filled(g, value)
    for x, bias in operand_orders(add):
        scores = _filled(g, x) if same_shape(x.spec.shape, shape) else None
        if scores and same_shape(scores.masked_shape or shape, shape):
            return scores._replace(bias=bias, masked_shape=shape)
    return None


def _softmax_behind(g: Editor, weights: Any) -> tuple[Node | None, bool]:
    """The Softmax that gives `weights`, and whether a Where between them turns NaN into zero."""
    where = g.sole_producer(weights, "Where")
    if where is None:
        return g.sole_producer(weights, "Softmax"), False
    condition, zero, kept = where.inputs
    is_nan = g.sole_producer(condition, "IsNaN")
    if not is_nan or is_nan.inputs[0] is not kept or g.scalar(zero) != 0:
        return None, False
    is_private = kept is not None and g.uses(kept) == 2
    fits = is_private and same_shape(g.spec(kept).shape, weights.spec.shape)
    return (g.producer(kept, "Softmax") if fits else None), True


def _regrouped(g: Editor, x: Any, batch: Shape) -> Any:
    shape = (*batch, *x.spec.shape[-2:])
    return x if same_shape(x.spec.shape, shape) else g.add("Reshape", x, list(shape), allowzero=1)


def _transposed_from(g: Editor, x: Any, perm: tuple[int, ...]) -> Any:
    node = g.producer(x, "Transpose")
    return node.inputs[0] if node and tuple(node.attributes.get("perm", ())) == perm else None


def _before_joining(g: Editor, x: Any) -> Any:
    """Looks through heads that were joined and split again, as for MultiHeadAttention."""
    source = _transposed_from(g, x, _HEADS_SECOND)
    while reshape := g.producer(source, "Reshape"):
        source = reshape.inputs[0]
    source = _transposed_from(g, source, _HEADS_SECOND)
    return source if source and same_shape(source.spec.shape, x.spec.shape) else x


def _before_repeating(g: Editor, x: Any) -> tuple[Any, int]:
    """The heads that an Expand and a Reshape repeat to give `x`, and how often they do."""
    reshape = g.producer(_before_joining(g, x), "Reshape")
    expand = reshape and g.producer(reshape.inputs[0], "Expand")
    if expand is None or x.spec.ndim != _MAX_AXES or g.spec(expand.outputs[0]).ndim != 5:
        return x, 1
    batch, heads, group, *rest = g.spec(expand.outputs[0]).shape
    is_repeat = same_shape(g.spec(expand.inputs[0]).shape, (batch, heads, 1, *rest))
    if not (is_repeat and same_shape(x.spec.shape, (batch, heads * group, *rest))):
        return x, 1
    if not isinstance(group, int) or group < 1:
        return x, 1
    source, shape = expand.inputs[0], (batch, heads, *rest)
    unsqueeze = g.producer(source, "Unsqueeze", "Reshape")
    if unsqueeze and same_shape(g.spec(unsqueeze.inputs[0]).shape, shape):
        return unsqueeze.inputs[0], group
    return g.add("Reshape", source, list(shape), allowzero=1), group


def _shared_heads(g: Editor, k: Any, v: Any) -> tuple[Any, Any, int] | None:
    """Transposed keys, and values, before their heads were repeated; and how often that was."""
    unswapped = _transposed_from(g, k, _SWAP)
    k, group = _before_repeating(g, unswapped or k)
    v, of_values = _before_repeating(g, v)
    if group == 1 or group != of_values:
        return None
    return g.add("Transpose", k, perm=_SWAP) if unswapped else k, v, group


@rewrite("Attention", stage=Stage.STRUCTURE, priority=10)
def share_repeated_heads(g: Editor, node: Node) -> Value | None:
    q, k, v, *others = node.inputs
    (k, group), (v, of_values) = _before_repeating(g, k), _before_repeating(g, v)
    if group == 1 or group != of_values or any(others[1:3]) or len(node.outputs) > 1:
        return None
    result: Value = g.add("Attention", q, k, v, *others, **node.attributes)
    return result


@rewrite("MatMul", stage=Stage.STRUCTURE, priority=10)
def fuse_attention(g: Editor, node: Node) -> Value | None:
    weights, v = node.inputs
    y = g.spec(node.outputs[0])
    if weights is v or y.dtype != np.float32 or min(g.spec(x).ndim for x in node.inputs) < 2:
        return None
    softmax, zeroes_nan = _softmax_behind(g, _before_regrouping(g, weights))
    if softmax is None:
        return None
    logits = g.spec(softmax.inputs[0])
    is_over_keys = softmax.attributes.get("axis", -1) in (-1, logits.ndim - 1)
    scores = _biased(g, softmax.inputs[0]) if is_over_keys else None
    if scores is None or not same_shape(g.spec(weights).shape[:-1], y.shape[:-1]):
        return None
    batch, operands = (scores.masked_shape or y.shape)[:-2], [scores.q, scores.k, v]
    if len(batch) + 2 > _MAX_AXES:
        return None
    if not (same_shape(batch, y.shape[:-2]) and same_shape(batch, scores.product_shape[:-2])):
        # Heads were regrouped on the way, which a Reshape can follow only if none is shared.
        counts = [math.prod(g.spec(x).shape[:-2]) for x in operands]
        if not all(same(count, math.prod(batch)) for count in counts):
            return None
        operands = [_regrouped(g, x, batch) for x in operands]
    keep = g.add("Not", scores.keep) if scores.is_inverted else scores.keep
    attributes = {"scale": scores.scale, "fill": scores.fill, "zeroes_nan": zeroes_nan}
    if shared := _shared_heads(g, *operands[1:]):
        *operands[1:], attributes["group"] = shared
    result = g.add("ms_dispatch::FusedAttention", *operands, keep, scores.bias, **attributes)
    return _regrouped(g, result, y.shape[:-2])


def _agree(first: Shape, second: Shape) -> bool:
    """As `same_shape`, but two open sizes may be equal under a guard, as after a Reshape by -1."""
    return len(first) == len(second) and all(
        isinstance(a, int) == isinstance(b, int) and a == b
        for a, b in zip(first, second, strict=True)
    )


def _window_masks(g: Editor, logits: Any, shape: Shape) -> tuple[Any, list[Any]]:
    """The scores, and the masks that are added to them as [images, windows, heads, ...]."""
    value, masks = _before_regrouping(g, logits), []
    while value.spec.ndim == _MAX_AXES + 1 and same_shape(value.spec.shape[2:], shape[1:]):
        add = g.sole_producer(value, "Add")
        for x, mask in operand_orders(add) if add else ():
            is_shared = mask.spec.ndim <= _MAX_AXES or same(mask.spec.shape[0], 1)
            if is_shared and same_shape(x.spec.shape, value.spec.shape) and g.uses(x) == 1:
                value = x
                masks.append(mask)
                break
        else:
            break
    return value, masks


def _one_mask(g: Editor, masks: list[Any]) -> Any:
    """Their sum, as [windows, heads, queries, keys]. Only masks that cannot cancel are added."""
    first, *others = masks
    values = (mask.spec.value for mask in masks)
    if any(other is not first for other in others) and not all(
        value is not None and (value <= 0).all() for value in values
    ):
        return None
    for other in others:
        first = g.add("Add", first, other)
    shape = (*[1] * _MAX_AXES, *first.spec.shape)[-_MAX_AXES:]
    return g.add("Reshape", first, list(shape), allowzero=1)


@rewrite("MatMul", stage=Stage.STRUCTURE, priority=9)
def fuse_windowed_attention(g: Editor, node: Node) -> Value | None:
    """Shifted windows each have a mask, which is added while the batch is split into images."""
    weights, v = node.inputs
    shape, y = g.spec(weights).shape, g.spec(node.outputs[0])
    logits = _logits_behind(g, node)
    if logits is None or y.ndim != _MAX_AXES or not same_shape(g.spec(logits).shape, shape):
        return None
    unmasked, masks = _window_masks(g, logits, shape)
    scores = _biased(g, unmasked) if masks else None
    if scores is None or scores.keep is not None:
        return None
    shapes = [g.spec(x).shape[:-2] for x in (scores.q, scores.k)]
    if not all(_agree(each, shape[:2]) for each in (*shapes, (scores.masked_shape or shape)[:-2])):
        return None
    mask = _one_mask(g, masks)
    operands = scores.q, scores.k, v, mask, scores.bias
    return mask and g.add("ms_dispatch::WindowedAttention", *operands, scale=scores.scale)


@rewrite("MatMul", stage=Stage.EPILOGUE)
def fuse_softmax_product(g: Editor, node: Node) -> Value | None:
    """For attention whose scores are of no known form. Faint weights would slow a plain product."""
    weights, v = node.inputs
    logits, shape = _logits_behind(g, node), g.spec(weights).shape
    if logits is None or g.spec(v).value is not None:
        return None
    if any(isinstance(size, int) and size < _MIN_WEIGHED for size in shape[-2:]):
        return None
    batch = shape[:-2] if len(shape) <= _MAX_AXES else (math.prod(shape[:-3]), shape[-3])
    operands = (_regrouped(g, x, batch) for x in (logits, v))
    return _regrouped(g, g.add("ms_dispatch::SoftmaxProduct", *operands), shape[:-2])


def _logits_behind(g: Editor, node: Node) -> Any:
    """The input of the Softmax whose rows, and nothing else, weigh a batch of float32 values."""
    weights, v = map(g.spec, node.inputs)
    softmax = g.sole_producer(_before_regrouping(g, node.inputs[0]), "Softmax")
    if softmax is None or node.inputs[0] is node.inputs[1] or v.dtype != np.float32:
        return None
    last = g.spec(softmax.inputs[0]).ndim - 1
    is_batch = weights.ndim > 2 and _agree(weights.shape[:-2], v.shape[:-2])
    return (
        softmax.inputs[0] if is_batch and softmax.attributes.get("axis", -1) in (-1, last) else None
    )
