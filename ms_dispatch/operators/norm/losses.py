"""Classification losses."""

from __future__ import annotations

from typing import Any

import numpy as np

from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.graph import Array, Spec, describe
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.opdef.widening import widened
from ms_dispatch.operators.norm.softmax import log_softmax


def _loss_shape(
    scores: Shaped,
    target: Shaped,
    weight: Shaped | None = None,
    *,
    reduction: str = "mean",
    **_: Any,
) -> Spec:
    if reduction not in ("none", "sum", "mean"):
        raise ShapeError(f"{reduction!r} is not a reduction")
    if scores.ndim < 2 or tuple(target.shape) != (scores.shape[0], *scores.shape[2:]):
        raise ShapeError(
            f"the scores and the labels, {describe(scores.shape, target.shape)}, clash"
        )
    if weight is not None and tuple(weight.shape) != (scores.shape[1],):
        raise ShapeError("the weights need one element for each class")
    return Spec(scores.dtype, target.shape if reduction == "none" else ())


@operator("NegativeLogLikelihoodLoss", shape=_loss_shape, operands=(1,))
def negative_log_likelihood_loss(
    x: Array,
    target: Array,
    weight: Array | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Array:
    """Minus the log-probability of each target class. A mean is divided by the weights' sum."""
    _loss_shape(x, target, weight, reduction=reduction)
    counts = np.full(target.shape, True) if ignore_index is None else target != ignore_index
    classes = np.where(counts, target, 0)
    if ((classes < 0) | (classes >= x.shape[1])).any():
        raise InputError(f"a label is out of range for {x.shape[1]} classes")
    weights = np.where(counts, 1.0 if weight is None else widened(weight)[classes], 0)
    with np.errstate(all="ignore"):
        picked = widened(np.take_along_axis(x, classes[:, None], 1)[:, 0])
        losses = np.where(counts, -picked * weights, 0)
        if reduction != "none":
            losses = losses.sum() / (weights.sum() if reduction == "mean" else 1)
        return np.asarray(losses).astype(x.dtype)


def _cross_entropy_shape(
    scores: Spec, *others: Any, num_outputs: int = 1, **attributes: Any
) -> tuple[Spec, ...]:
    loss = _loss_shape(scores, *others, **attributes)
    return (loss, Spec(scores.dtype, scores.shape))[:num_outputs]


@operator("SoftmaxCrossEntropyLoss", shape=_cross_entropy_shape, operands=(1,))
def softmax_cross_entropy_loss(
    scores: Array,
    labels: Array,
    weights: Array | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
    num_outputs: int = 1,
) -> Any:
    """NegativeLogLikelihoodLoss of the scores' LogSoftmax, which is the second output."""
    log_prob = log_softmax(widened(scores), axis=1)
    loss = negative_log_likelihood_loss(
        log_prob, labels, weights, ignore_index=ignore_index, reduction=reduction
    ).astype(scores.dtype)
    return loss if num_outputs == 1 else (loss, log_prob.astype(scores.dtype))
