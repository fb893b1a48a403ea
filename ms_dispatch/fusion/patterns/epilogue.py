"""Moves scales, biases, residuals and activations into the product or convolution before them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ms_dispatch.fusion.editor import Editor
from ms_dispatch.fusion.patterns._affine import (
    Affine,
    Precision,
    is_finite,
    may_pass_residual,
    precision_of_sums,
    scales_exactly,
)
from ms_dispatch.fusion.patterns._scalars import operand_orders
from ms_dispatch.fusion.rewriting import Stage, rewrite
from ms_dispatch.fusion.subgraph import RESHAPES
from ms_dispatch.graph import Array, Dim, Node, Shape, Value, constant_of, same, same_shape
from ms_dispatch.lowering.epilogue import RELU, UNCHANGED, Activation, Epilogue

GEMM = "ms_dispatch::FusedGemm"
_CONV_TRANSPOSE = "ms_dispatch::FusedConvTranspose"
_PACKED = "ms_dispatch::PackedMatMul"
#: The ops whose inputs start (x, weights, scale, bias, residual), and the axis of their channels.
_CHANNEL_AXES = {GEMM: -1, _PACKED: -1, "ms_dispatch::FusedConv": 1, _CONV_TRANSPOSE: 1}
#: An epilogue reaches through up to `_MAX_VIEWS` of these.
_VIEWS = (*RESHAPES, "Transpose")
_MAX_VIEWS = 4
_FLOAT32 = np.dtype(np.float32)


class _Fused(NamedTuple):
    """A node that has an epilogue, and the views between it and the value that was asked for."""

    op: str
    operands: tuple[Any, Any]
    attributes: dict[str, Any]
    views: tuple[Node, ...]
    channels: Dim
    #: Where the channels are after the views; None where they are no axis of their own.
    axis: int | None
    epilogue: Epilogue
    #: Those after the residual.
    further_inputs: tuple[Any, ...]
    scale: Any = None
    bias: Any = None
    residual: Any = None

    @property
    def precision(self) -> Precision:
        if self.op == _PACKED:
            return Precision.UNKNOWN
        weights = self.operands[1].spec
        if self.op == GEMM:
            axis = -2 if self.attributes.get("transB") else -1
        else:
            axis = 1 if self.op == _CONV_TRANSPOSE else 0
        return precision_of_sums(constant_of(weights), axis)

    def build(self, g: Editor) -> Any:
        attributes = {**self.attributes, "epilogue": self.epilogue}
        addends = self.scale, self.bias, self.residual
        y = g.add(self.op, *self.operands, *addends, *self.further_inputs, **attributes)
        for view in self.views:
            y = g.add(view.op, y, *view.inputs[1:], **view.attributes)
        return y


def _find(g: Editor, value: Any) -> _Fused | None:
    """The float32 product or convolution that `value` shows, where nothing else reads it."""
    views: list[Node] = []
    while len(views) < _MAX_VIEWS and (view := g.sole_producer(value, *_VIEWS)):
        views.insert(0, view)
        value = view.inputs[0]
    node = g.sole_producer(value, "MatMul", *_CHANNEL_AXES)
    if node is None or value.spec.dtype != _FLOAT32:
        return None
    if node.op != _PACKED and g.spec(node.inputs[1]).ndim < 2:
        return None
    op = GEMM if node.op == "MatMul" else node.op
    axis: int | None = _CHANNEL_AXES[op] % value.spec.ndim
    for view in views:
        axis = None if axis is None else _axis_after(g, view, axis)
    x, weights, *addends = node.inputs
    epilogue = node.attributes.get("epilogue", UNCHANGED)
    return _Fused(
        op,
        (x, weights),
        node.attributes,
        tuple(views),
        value.spec.shape[_CHANNEL_AXES[op]],
        axis,
        epilogue,
        tuple(addends[3:]),
        *addends[:3],
    )


def _permutation(g: Editor, transpose: Node) -> list[int]:
    rank = g.spec(transpose.inputs[0]).ndim
    return [axis % rank for axis in transpose.attributes.get("perm") or range(rank)[::-1]]


def _axis_after(g: Editor, view: Node, axis: int) -> int | None:
    if view.op == "Transpose":
        return _permutation(g, view).index(axis)
    before, after = g.spec(view.inputs[0]).shape, g.spec(view.outputs[0]).shape
    inner = math.prod(before[axis + 1 :])
    for at, dim in enumerate(after):
        if same(dim, before[axis]) and same(math.prod(after[at + 1 :]), inner):
            return at
    return None


def _before_views(g: Editor, fused: _Fused, value: Any) -> Any:
    """`value`, which has the shape that the views give, in the shape that they take."""
    for view in reversed(fused.views):
        if view.op == "Transpose":
            value = g.add(
                "Transpose", value, perm=tuple(np.argsort(_permutation(g, view)).tolist())
            )
        else:
            value = g.add("Reshape", value, list(g.spec(view.inputs[0]).shape), allowzero=1)
    return value


def _along_channels(fused: _Fused, value: Any, shape: Shape) -> Array | None:
    """A constant as one number, or as one for each channel, if it is either."""
    spec = value.spec
    if constant_of(spec) is None:
        return None
    wide = [axis for axis, dim in enumerate(spec.shape, len(shape) - spec.ndim) if not same(dim, 1)]
    if wide not in ([], [fused.axis]):
        return None
    return np.asarray(spec.value, np.float64).reshape(-1 if wide else ())


def _affine_of(fused: _Fused) -> Affine | None:
    """The scale and the bias, where they are constant and no activation or gain follows."""
    specs = [value and value.spec for value in (fused.scale, fused.bias)]
    if fused.epilogue != UNCHANGED or not isinstance(fused.channels, int):
        return None
    if not all(spec is None or constant_of(spec) for spec in specs):
        return None
    return Affine(fused.precision, *(spec and spec.value for spec in specs))


def _then(affine: Affine, factor: Array | None, addend: Array | None) -> Affine | None:
    """`affine * factor + addend`, for kernels that do not round between the two."""
    scaled = affine if factor is None else affine.times(factor)
    if scaled is None or addend is None:
        return scaled
    is_exact = scaled.scale is None or scales_exactly(scaled.scale)
    return scaled.plus(addend) if is_exact or scaled.precision is Precision.ROUNDED else None


def _with_scale_and_bias(
    fused: _Fused, factor: Array | None, addend: Array | None
) -> _Fused | None:
    if fused.residual and not (
        factor is None and addend is not None and may_pass_residual(addend, fused.precision)
    ):
        return None
    affine = _affine_of(fused)
    affine = affine and _then(affine, factor, addend)
    if affine is None or (fused.op not in (GEMM, _PACKED) and not affine.may_join_sums):
        return None
    scale, bias = (
        None if each is None else np.full(int(fused.channels), each, np.float32)
        for each in (affine.scale, affine.bias)
    )
    return fused._replace(scale=scale, bias=bias)


def _with_gain_and_offset(
    fused: _Fused, factor: Array | None, addend: Array | None
) -> _Fused | None:
    """An activation's result is exact where it saturates, so an offset is never merged."""
    first = fused.epilogue
    if any(each is not None and each.ndim for each in (factor, addend)):
        return None
    if first.offset and (addend is not None or factor is None or not scales_exactly(factor)):
        return None
    gain = None if first.gain == 1 else np.asarray(first.gain, np.float32)
    offset = np.asarray(first.offset, np.float32) if first.offset else None
    merged = _then(Affine(fused.precision, gain, offset), factor, addend)
    if merged is None:
        return None
    # Adding -0 leaves the sign of a zero as the multiplication alone would.
    epilogue = first._replace(
        gain=1.0 if merged.scale is None else float(merged.scale),
        offset=-0.0 if merged.bias is None else float(merged.bias),
    )
    for level in _saturated_levels(first):
        with np.errstate(all="ignore"):
            want = level * np.float32(first.gain) + np.float32(first.offset)
            want = want if factor is None else np.float32(float(want) * factor)
            want = want if addend is None else want + np.float32(addend)
            rounded_once = np.float32(float(level) * epilogue.gain + epilogue.offset)
            rounded_twice = level * np.float32(epilogue.gain) + np.float32(epilogue.offset)
        if not want == rounded_once == rounded_twice:
            return None
    return fused._replace(epilogue=epilogue)


def _saturated_levels(epilogue: Epilogue) -> list[np.float32]:
    """The results that stand for whole ranges. There, `1 - relu6(x) / 6` is 0 and not -3e-8."""
    levels = {
        Activation.CLIP: (epilogue.alpha, epilogue.beta),
        Activation.SIGMOID: (1,),
        Activation.HARD_SIGMOID: (1,),
        Activation.TANH: (-1, 1),
    }
    return [np.float32(x) for x in levels.get(epilogue.activation, ()) if math.isfinite(x)]


def _as_affine(
    node: Node, is_first: bool, constant: Array
) -> tuple[Array | None, Array | None] | None:
    """The factor and the addend of arithmetic between a value and a constant."""
    if node.op == "Add":
        return None, constant
    if node.op == "Sub":
        return (None, -constant) if is_first else (np.array(-1.0), constant)
    if node.op == "Mul":
        return constant, None
    return (np.asarray(1 / constant), None) if is_first and constant.all() else None


def _is_first_bias(fused: _Fused, addend: Value) -> bool:
    """Whether a bare product can take it as it is, with nothing to merge and so no copy."""
    vector = constant_of(addend.spec)
    if vector is None or fused.op not in (GEMM, _PACKED) or fused.views:
        return False
    is_bare = not (fused.scale or fused.bias or fused.residual) and fused.epilogue == UNCHANGED
    return is_bare and same_shape(vector.shape, (fused.channels,)) and is_finite(vector)


@rewrite("Add", "Sub", "Mul", "Div", stage=Stage.EPILOGUE)
def absorb_arithmetic(g: Editor, node: Node) -> Value | None:
    shape = g.spec(node.outputs[0]).shape
    for y, other in operand_orders(node):
        fused = _find(g, y) if same_shape(y.spec.shape, shape) else None
        if fused is None:
            continue
        if node.op == "Add" and _is_first_bias(fused, other):
            return fused._replace(bias=other).build(g)
        constant = _along_channels(fused, other, shape)
        if constant is not None and np.isfinite(constant).all():
            steps = _as_affine(node, y is node.inputs[0], constant)
            if steps is None:
                return None
            merged = _with_scale_and_bias(fused, *steps) or _with_gain_and_offset(fused, *steps)
            return None if merged is None else merged.build(g)
        has_room = fused.residual is None and fused.epilogue == UNCHANGED
        if node.op == "Add" and has_room and same_shape(other.spec.shape, shape):
            return fused._replace(residual=_before_views(g, fused, other)).build(g)
    return None


def _clip(g: Editor, low: Value | None = None, high: Value | None = None) -> Epilogue | None:
    alpha = -math.inf if low is None else g.scalar(low)
    beta = math.inf if high is None else g.scalar(high)
    if alpha is None or beta is None or math.isnan(alpha) or math.isnan(beta):
        return None
    return Epilogue(Activation.CLIP, alpha, beta)


_ACTIVATIONS: dict[str, Any] = {
    "Relu": lambda: RELU,
    "LeakyRelu": lambda alpha=0.01: Epilogue(Activation.LEAKY_RELU, alpha),
    "Sigmoid": lambda: Epilogue(Activation.SIGMOID),
    "Tanh": lambda: Epilogue(Activation.TANH),
    "Gelu": lambda approximate="none": Epilogue(
        Activation.GELU_TANH if approximate == "tanh" else Activation.GELU
    ),
    "Swish": lambda alpha=1.0: Epilogue(Activation.SILU, alpha),
    "HardSigmoid": lambda alpha=0.2, beta=0.5: Epilogue(Activation.HARD_SIGMOID, alpha, beta),
    "HardSwish": lambda: Epilogue(Activation.HARD_SWISH, 1 / 6, 0.5),
}


def _activation(g: Editor, node: Node) -> tuple[Any, Epilogue | None]:
    """The node's data input, and the epilogue that does to it what the node does."""
    x, *others = node.inputs
    if node.op in _ACTIVATIONS:
        return x, _ACTIVATIONS[node.op](**node.attributes)
    if node.op == "Clip":
        return x, _clip(g, *others)
    if len(others) != 1:
        return x, None
    if node.op == "PRelu":
        slope = g.scalar(others[0])
        return x, None if slope is None else Epilogue(Activation.LEAKY_RELU, slope)
    x, bound = (others[0], x) if g.scalar(x) is not None else (x, others[0])
    return x, _clip(g, low=bound) if node.op == "Max" else _clip(g, high=bound)


@rewrite(*_ACTIVATIONS, "Clip", "PRelu", "Max", "Min", stage=Stage.EPILOGUE)
def absorb_activation(g: Editor, node: Node) -> Value | None:
    x, epilogue = _activation(g, node)
    fused = epilogue and _find(g, x)
    if not epilogue or not fused or not same_shape(x.spec.shape, g.spec(node.outputs[0]).shape):
        return None
    first = fused.epilogue
    if epilogue.activation is Activation.CLIP and first == Epilogue(
        Activation.CLIP, first.alpha, first.beta
    ):
        low, high = (min(max(x, epilogue.alpha), epilogue.beta) for x in (first.alpha, first.beta))
        epilogue = Epilogue(Activation.CLIP, low, high)
    elif first != UNCHANGED:
        return None
    return fused._replace(epilogue=epilogue).build(g)
