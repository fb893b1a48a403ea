"""The linear models and support vector machines of ai.onnx.ml."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.graph import Array, Spec, Value
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.opdef.definition import Builder, operator
from ms_dispatch.operators.ml import _ml as ml
from ms_dispatch.operators.ml._ml import ml_op
from ms_dispatch.program import Tensor

#: libsvm's constants, on which its probabilities depend.
_LEAST_PROBABILITY, _COUPLING_TOLERANCE, _COUPLING_ROUNDS = 1e-7, 0.005, 100


def _matrix(values: Sequence[float], rows: int, dtype: type) -> Array:
    if rows < 1 or not len(values) or len(values) % rows:
        raise InputError(f"{len(values)} coefficients do not make {rows} rows")
    return np.array(values, dtype).reshape(rows, -1)


def _affine(
    g: Builder, x: Value, coefficients: Sequence[float], outputs: int, bias: Sequence[float]
) -> Value:
    weights = _matrix(coefficients, outputs, np.float32)
    offsets = np.array(bias, np.float32) if len(bias) else None
    return g.add("Gemm", ml.rows(g, x, np.float32), weights, offsets, transB=1)


@ml_op("ai.onnx.ml::LinearRegressor")
def linear_regressor(
    g: Builder,
    x: Value,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Value:
    return ml.transform(g, _affine(g, x, coefficients, targets, intercepts), post_transform)


@ml_op("ai.onnx.ml::LinearClassifier")
def linear_classifier(
    g: Builder,
    x: Value,
    *,
    coefficients: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    intercepts: Sequence[float] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Value, Value]:
    labels = ml.class_labels(classlabels_ints, classlabels_strings)
    outputs = len(intercepts) or len(coefficients) // int(ml.spec_of(x).shape[-1])
    scores = _affine(g, x, coefficients, outputs, intercepts)
    if (outputs, len(labels)) != (1, 2):
        return ml.best_label(g, scores, labels), ml.transform(g, scores, post_transform)
    margins = ml.both_classes(g, scores, is_probability=False)
    if post_transform == "NONE":
        return ml.best_label(g, margins, labels), ml.both_classes(g, scores, is_probability=True)
    return ml.best_label(g, margins, labels), ml.transform(g, margins, post_transform)


def _decisions(
    g: Builder,
    x: Value,
    vectors: Sequence[float],
    weights: Array,
    bias: Sequence[float],
    kernel_type: str,
    kernel_params: Sequence[float],
) -> Value:
    """`kernel(x, vectors) @ weights + bias`, in float64 as distances come from a difference."""
    x, support = ml.rows(g, x, np.float64), _matrix(vectors, len(weights), np.float64)
    gamma, coef0, degree = kernel_params or (0.0, 0.0, 0.0)
    if kernel_type == "LINEAR":
        similarity, weights = x, support.T @ weights
    elif kernel_type == "RBF":
        own = g.add("ReduceSumSquare", x, np.array([1]))
        partial = g.add("Gemm", x, -2 * support.T, np.square(support).sum(axis=1))
        similarity = g.add("Exp", g.add("Mul", g.add("Add", partial, own), -gamma))
    elif kernel_type in ("POLY", "SIGMOID"):
        inner = g.add("Gemm", x, gamma * support.T, np.array([coef0]))
        similarity = g.add("Pow", inner, degree) if kernel_type == "POLY" else g.add("Tanh", inner)
    else:
        raise InputError(f"the kernel_type {kernel_type!r} is none of LINEAR, POLY, RBF, SIGMOID")
    return ml.cast(g, g.add("Gemm", similarity, weights, np.array(bias, np.float64)), np.float32)


@ml_op("ai.onnx.ml::SVMRegressor")
def svm_regressor(
    g: Builder,
    x: Value,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: Sequence[float] = (),
) -> Value:
    if n_supports:
        weights = _matrix(coefficients, n_supports, np.float64)
        scores = _decisions(g, x, support_vectors, weights, rho[:1], kernel_type, kernel_params)
    else:
        scores = _affine(g, x, coefficients, 1, rho[:1])
    if one_class:
        inside, outside = np.array(1, np.float32), np.array(-1, np.float32)
        return g.add("Where", g.add("Greater", scores, 0.0), inside, outside)
    return ml.transform(g, scores, post_transform)


@ml_op("ai.onnx.ml::SVMClassifier")
def svm_classifier(
    g: Builder,
    x: Value,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
) -> tuple[Value, Value]:
    """With support vectors, each pair of classes has a decision and casts a vote."""
    labels = ml.class_labels(classlabels_ints, classlabels_strings)
    classes = len(labels)
    if not any(vectors_per_class):
        scores = _affine(g, x, coefficients, classes, rho[:1])
        return ml.best_label(g, scores, labels), ml.transform(g, scores, post_transform)

    duals = _matrix(coefficients, classes - 1, np.float64)
    if len(rho) != classes * (classes - 1) // 2 or sum(vectors_per_class) != duals.shape[1]:
        raise InputError(f"rho or vectors_per_class does not fit {classes} classes")
    owner = np.arange(classes).repeat(vectors_per_class)
    first, second = np.array(list(combinations(range(classes), 2))).T
    weights = (owner == first[:, None]) * duals[second - 1]
    weights += (owner == second[:, None]) * duals[first]
    scores = _decisions(g, x, support_vectors, weights.T, rho, kernel_type, kernel_params)

    ballots = np.eye(classes, dtype=np.float32)
    first_wins = ml.cast(g, g.add("Greater", scores, 0.0), np.float32)
    votes = g.add("Gemm", first_wins, ballots[first] - ballots[second], ballots[second].sum(axis=0))
    if len(prob_a):
        slopes, offsets = -np.array(prob_a, np.float32), -np.array(prob_b, np.float32)
        pairwise = g.add("Sigmoid", g.add("Add", g.add("Mul", scores, slopes), offsets))
        scores = g.add("ms_dispatch::CouplePairs", pairwise, classes=classes)
    elif classes == 2:
        scores = ml.both_classes(g, scores, is_probability=False)
    return ml.best_label(g, votes, labels), ml.transform(g, scores, post_transform)


def _couple_pairs_shape(pairwise: Spec, *, classes: int) -> Spec:
    if classes < 2 or pairwise.ndim != 2 or pairwise.shape[1] != classes * (classes - 1) // 2:
        raise ShapeError(f"rows with a probability for each pair of {classes} classes are needed")
    return Spec(pairwise.dtype, (pairwise.shape[0], classes))


@operator("ms_dispatch::CouplePairs", shape=_couple_pairs_shape)
def couple_pairs(pairwise: Array, *, classes: int) -> Array:
    """Class probabilities from those of each pair, by the iteration of Wu, Lin and Weng."""
    first, second = np.triu_indices(classes, 1)
    beats = np.zeros((len(pairwise), classes, classes))
    beats[:, first, second] = pairwise.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    beats[:, second, first] = 1 - beats[:, first, second]
    # The probabilities p minimise p'Qp.
    q = -beats * beats.transpose(0, 2, 1)
    q[:, range(classes), range(classes)] = np.square(beats).sum(axis=1)
    p = np.full((len(pairwise), classes), 1 / classes)

    def residual() -> Array:
        gradient = np.einsum("nij,nj->ni", q, p)
        return np.asarray((p * gradient).sum(axis=1, keepdims=True) - gradient)

    for _ in range(_COUPLING_ROUNDS):
        unsettled = np.abs(residual()).max(axis=1) >= _COUPLING_TOLERANCE / classes
        if not unsettled.any():
            break
        for at in range(classes):
            p[:, at] += unsettled * residual()[:, at] / q[:, at, at]
            p /= p.sum(axis=1, keepdims=True)
    return p.astype(pairwise.dtype)


@couple_pairs.native("float32")
def lower_couple_pairs(ctx: LoweringContext, pairwise: Tensor, *, classes: int) -> Tensor:
    y = ctx.output(0)
    ctx.call("couple_pairs_f32", [ctx.dense(pairwise)], [y])
    return y
