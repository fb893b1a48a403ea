"""The steps of an LSTM with 8-bit weights, into which DynamicQuantizeLSTM is taken apart."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.graph import Array, Spec, describe
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.lines import ANY_LAYOUT
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.operators.linalg.gemm import with_dense_rows
from ms_dispatch.operators.quantized._integer_kernels import byte_panels, weight_zero
from ms_dispatch.operators.quantized.integer import centred, require_bytes
from ms_dispatch.operators.recurrent.recurrent import (
    Layer,
    emit_steps,
    has_native_activations,
    run_layer,
)
from ms_dispatch.program import Tensor

_layer = partial(Layer, op="LSTM", quantizes_state=True)


def _shapes(
    projected: Shaped, r: Shaped, scale: Shaped, zero: Shaped, *others: Any, **attributes: Any
) -> tuple[Spec, ...]:
    require_bytes(r, zero)
    if projected.dtype != np.float32 or scale.dtype != np.float32:
        raise InputError(f"it takes float32, not {projected.dtype} with scales of {scale.dtype}")
    if r.ndim != 3:
        raise ShapeError(f"R must be of rank 3, not {describe(r.shape)}")
    directions, hidden, width = r.shape
    if any(tuple(x.shape) not in ((directions, 1), (directions, width)) for x in (scale, zero)):
        raise ShapeError("R has one scale and zero point for each direction, or for each column")
    real = Spec(projected.dtype, (directions, width, hidden))
    specs = _layer(**attributes).shapes(projected, None, real, None, *others)
    if projected.shape[2] != directions * width:
        raise ShapeError(f"{describe(projected.shape)} does not hold every gate of each direction")
    return specs


@operator("ms_dispatch::IntegerLSTM", shape=_shapes, operands=(1, 2, 3, 4))
def integer_lstm(
    projected: Array,
    r: Array,
    r_scale: Array,
    r_zero: Array,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    p: Array | None = None,
    **attributes: Any,
) -> tuple[Array, ...]:
    """An LSTM that quantises the state of its whole batch afresh for each step's product.

    `projected` is X times W plus both biases, with the directions side by side. `r` is
    [direction, hidden, gate], and its scales and zero points are [direction, gate or 1].
    """
    others = sequence_lens, initial_h, initial_c, p
    _shapes(projected, r, r_scale, r_zero, *others, **attributes)
    real = (centred(r, r_zero[:, None]) * r_scale[:, None]).astype(np.float32)
    return run_layer(_layer(**attributes), projected, None, real.swapaxes(1, 2), None, *others)


def _lower(
    extension: str, ctx: LoweringContext, *inputs: Any, **attributes: Any
) -> tuple[Tensor, ...]:
    layer = _layer(**attributes)
    projected, r, scale, zero, *optional = inputs
    others = (*optional, *[None] * 4)[:4]
    directions, hidden, width = r.shape
    projected = with_dense_rows(ctx, projected).transposed(layer.batch_second)
    shape, strides = projected.shape[:2], projected.strides[:2]
    projected = projected.view((*shape, directions, width), (*strides, width, 1))
    w = ctx.reshape(r, (directions, 1, 1, hidden, width)).transposed((0, 4, 1, 2, 3))
    panels, sums = byte_panels(ctx, w)
    scale, zero = (ctx.dense(x).broadcast_to((directions, width)) for x in (scale, zero))
    weights = [panels, None, sums, scale, weight_zero(ctx, r, zero)]
    return emit_steps(ctx, layer, projected, weights, None, others, extension)


def _cost(extension: str, level: str, *inputs: Any, **attributes: Any) -> float:
    return 0.5 if extension else 1.0


for _extension in ("", "vnni", "dotprod"):
    integer_lstm.native(
        "float32",
        name="integer_lstm",
        layouts=ANY_LAYOUT,
        when=partial(has_native_activations, "LSTM"),
        cost=partial(_cost, _extension),
        reads={1: ("byte_panels",)},
        extension=_extension,
    )(partial(_lower, _extension))
