"""TopK and NonMaxSuppression."""

from __future__ import annotations

from itertools import product
from typing import Any

import numpy as np

from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.graph import Array, Dim, Spec, describe, maximum, minimum
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.lines import ANY_LAYOUT, REALS, as_lines, dense_lines
from ms_dispatch.opdef.definition import Builder, operator
from ms_dispatch.opdef.rules import Shaped, normalize_axis
from ms_dispatch.opdef.scalars import scalar
from ms_dispatch.opdef.widening import cast, is_half, widened
from ms_dispatch.program import Tensor


def _best_first(x: Array, axis: int = -1) -> Array:
    """The indices from the greatest element down: NaN first, and equal ones in their own order."""
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


def _top_k_shape(
    x: Shaped, k: Shaped, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Spec, Spec]:
    axis, count = normalize_axis(axis, x.ndim), scalar(k, "k")
    if not 0 <= count <= x.shape[axis]:
        raise ShapeError(f"k is {int(count)}, but the axis has {int(x.shape[axis])} elements")
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    return Spec(x.dtype, shape), Spec(np.int64, shape)


@operator("TopK", shape=_top_k_shape, operands=(1,))
def top_k(
    x: Array, k: Array, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Array, Array]:
    """The `k` greatest or least elements along `axis` and their indices, always sorted."""
    count = int(_top_k_shape(x, k, axis=axis)[0].shape[axis])
    wide = widened(x)
    order = _best_first(wide, axis) if largest else np.argsort(wide, axis, kind="stable")
    indices = order.take(np.arange(count), axis).astype(np.int64)
    return np.take_along_axis(x, indices, axis), indices


top_k.promote(before=10, attributes=("k",))


@top_k.expansion
def _top_k_through_float32(g: Builder, x: Any, k: Any, **attributes: Any) -> Any:
    if not is_half(x.spec.dtype):
        return None
    values, indices = g.add("TopK", cast(g, x, np.float32), k, **attributes)
    return cast(g, values, x.spec.dtype), indices


@top_k.native(*REALS, layouts=ANY_LAYOUT)
def lower_top_k(
    ctx: LoweringContext, x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, ...]:
    axis, order = normalize_axis(axis, x.ndim), x.order
    specs = _top_k_shape(x, k, axis=axis)
    results = tuple(ctx.allocate(spec.dtype, spec.shape, order) for spec in specs)
    lines = as_lines(ctx, x.transposed(order), order.index(axis), order.index(axis))
    ctx.call("top_k", [lines], [dense_lines(ctx, y, order, axis) for y in results], (int(largest),))
    return results


def _most_per_class(boxes: Shaped, scores: Shaped, limit: Any, *thresholds: Any) -> Dim:
    """How many boxes one class can keep, after checking the shapes."""
    fits = boxes.ndim == scores.ndim == 3 and tuple(boxes.shape) == (*scores.shape[::2], 4)
    if not fits:
        raise ShapeError(f"the boxes and the scores, {describe(boxes.shape, scores.shape)}, clash")
    if any(each is not None and each.size != 1 for each in thresholds):
        raise ShapeError("a threshold must have one element")
    wanted = 0 if limit is None else scalar(limit, "max_output_boxes_per_class")
    return maximum(minimum(wanted, boxes.shape[1]), 0)


def _keep_apart(low: Array, high: Array, candidates: Array, most: int, limit: Any) -> list[int]:
    """Takes each candidate in turn, and drops the later ones that overlap it too much."""
    areas, kept = (high - low).prod(1), list[int]()
    while candidates.size and len(kept) < most:
        best, others = candidates[0], candidates[1:]
        sides = np.minimum(high[best], high[others]) - np.maximum(low[best], low[others])
        shared = sides.prod(1)
        overlaps = (sides > 0).all(1) & (shared / (areas[best] + areas[others] - shared) > limit)
        kept.append(int(best))
        candidates = others[~overlaps]
    return kept


@operator("NonMaxSuppression", shape=None, operands=(2,))
def non_max_suppression(
    boxes: Array,
    scores: Array,
    max_output_boxes_per_class: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Array:
    """Rows of (batch, class, box), for the boxes that no better one of their class overlaps."""
    most = _most_per_class(
        boxes, scores, max_output_boxes_per_class, iou_threshold, score_threshold
    )
    limit = 0 if iou_threshold is None else iou_threshold.ravel()[0]
    if not 0 <= limit <= 1:
        raise InputError("iou_threshold must be between 0 and 1")
    first, second, selected = boxes[..., :2], boxes[..., 2:], list[tuple[int, int, int]]()
    with np.errstate(all="ignore"):
        if center_point_box:
            low, high = first - second / 2, first + second / 2
        else:
            low, high = np.minimum(first, second), np.maximum(first, second)
        for batch, kind in product(range(scores.shape[0]), range(scores.shape[1])):
            candidates = _best_first(scores[batch, kind])
            if score_threshold is not None:
                candidates = candidates[
                    scores[batch, kind, candidates] > score_threshold.ravel()[0]
                ]
            kept = _keep_apart(low[batch], high[batch], candidates, int(most), limit)
            selected += [(batch, kind, box) for box in kept]
    return np.array(selected, np.int64).reshape(-1, 3)


@non_max_suppression.expansion
def _expand_non_max_suppression(g: Builder, *inputs: Any, center_point_box: int = 0) -> Any:
    # Where only a run can tell the limit, this makes the whole node wait for it.
    _most_per_class(*(x and x.spec for x in inputs))
    padded, count = g.add("ms_dispatch::SelectBoxes", *inputs, center_point_box=center_point_box)
    return g.add("Slice", padded, [0], count, [0])


non_max_suppression.expand_eagerly("float32")


def _select_boxes_shape(
    boxes: Shaped,
    scores: Shaped,
    limit: Shaped | None = None,
    *thresholds: Any,
    center_point_box: int = 0,
) -> tuple[Spec, Spec]:
    most = _most_per_class(boxes, scores, limit, *thresholds)
    return Spec(np.int64, (scores.shape[0] * scores.shape[1] * most, 3)), Spec(np.int64, (1,))


@operator("ms_dispatch::SelectBoxes", shape=_select_boxes_shape, operands=(2,))
def select_boxes(*inputs: Any, center_point_box: int = 0) -> tuple[Array, Array]:
    """NonMaxSuppression with room for every box that it might keep, and the number that it did.

    The rows beyond that number hold anything.
    """
    selected = non_max_suppression(*inputs, center_point_box=center_point_box)
    padded = np.zeros([int(dim) for dim in _select_boxes_shape(*inputs)[0].shape], np.int64)
    padded[: len(selected)] = selected
    return padded, np.array([len(selected)], np.int64)


@select_boxes.native("float32", layouts=ANY_LAYOUT)
def lower_select_boxes(
    ctx: LoweringContext,
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor | None = None,
    *thresholds: Tensor | None,
    center_point_box: int = 0,
) -> tuple[Tensor, Tensor]:
    results = ctx.output(0), ctx.output(1)
    params = (int(center_point_box), _most_per_class(boxes, scores, limit))
    ctx.call("non_max_suppression", [boxes, scores, *thresholds], results, params)
    return results
