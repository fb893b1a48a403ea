"""Resize, an axis at a time."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ms_dispatch.codegen.spelling import c_type
from ms_dispatch.codegen.targets.portable.lowering import REALS, along, coder, compute, loop, starts
from ms_dispatch.graph import Array, Spec
from ms_dispatch.graph.formulas import Term, cast, where
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.operators.image import coordinates
from ms_dispatch.operators.image.resize import axis_resizes
from ms_dispatch.operators.quantized.integer import BYTE_TYPES
from ms_dispatch.program import Tensor


def _is_separable(
    x: Spec, *others: Spec | None, mode: str = "nearest", **attributes: object
) -> bool:
    crops = attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    blends = x.dtype.name in REALS or (mode == "linear" and x.dtype.name in BYTE_TYPES)
    return not crops and (mode == "nearest" or blends)


@coder("Resize", "any", when=_is_separable)
def lower_resize(
    ctx: LoweringContext,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    **attributes: Any,
) -> Tensor:
    """Resizes an axis at a time, from tables of the inputs that each output reads."""
    mapping = coordinates.Coordinates[coordinate_transformation_mode.upper()]
    dtype = x.dtype
    working = dtype if mode == "nearest" or dtype.kind == "f" else np.dtype(np.float32)
    for axis, change in axis_resizes(x, scales, sizes, mode=mode, **attributes).items():
        if change.is_identity:
            continue
        y = ctx.allocate(working, (*x.shape[:axis], change.outputs, *x.shape[axis + 1 :]), x.order)
        at, size = coordinates.source_coordinates(change, mapping, 0, 1), int(change.inputs)
        if y.size and mode == "nearest":
            rounding = coordinates.Rounding[nearest_mode.upper()]
            nearest = coordinates.nearest_inputs(at, rounding, size)
            offsets = along(ctx, (nearest * x.strides[axis]).astype(np.int32), axis, x.ndim)
            loop(ctx, "$2 = (&$0)[$1];", [starts(x, axis), offsets], [y])
        elif y.size:
            _blend(ctx, x, y, axis, _blending_matrix(at, change, mode, **attributes))
        x = y
    if x.dtype == dtype:
        return x
    return compute(ctx, partial(_rounded, dtype, bool(attributes.get("antialias"))), x)[0]


def _rounded(dtype: np.dtype[np.generic], to_nearest: bool, blend: Term) -> Term:
    """A blend of equal integers must not fall a rounding error short of them."""
    nudged = blend * (1 + 2**-20)
    return cast(where(blend < 0, nudged - 0.5, nudged + 0.5) if to_nearest else nudged, dtype)


def _blending_matrix(
    at: Array,
    change: coordinates.AxisResize,
    mode: str,
    *,
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    **others: object,
) -> Array:
    """The weight of each input in each output, as [output, input]."""
    weigh = partial(coordinates.cubic, a=cubic_coeff_a) if mode == "cubic" else coordinates.triangle
    width = max(1.0, 1 / float(change.ratio)) if antialias else 1.0
    units, radius = np.eye(int(change.inputs)), 2 if mode == "cubic" else 1
    return coordinates.filtered(units, at, weigh, radius, width, bool(exclude_outside)).T


def _blend(ctx: LoweringContext, x: Tensor, y: Tensor, axis: int, matrix: Array) -> None:
    taps = int((matrix != 0).sum(1).max())
    places = np.argsort(matrix == 0, axis=1, kind="stable")[:, :taps]
    weights = np.take_along_axis(matrix, places, 1).astype(y.dtype)
    tables = (places * int(x.strides[axis])).astype(np.int32), weights
    body = f"""
        {c_type(y.dtype)} sum = 0;
        for (int32_t k = 0; k < {taps}; k++) {{
          if ((&$2)[k] != 0) sum += (&$2)[k] * (&$0)[(&$1)[k]];
        }}
        $3 = sum;"""
    inputs = [starts(x, axis), *(along(ctx, table, axis, x.ndim) for table in tables)]
    loop(ctx, body, inputs, [y], macs=y.size * taps)
