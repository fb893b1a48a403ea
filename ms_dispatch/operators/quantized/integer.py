"""What the integer convolution and matrix product share.

Both take `(x, w, x_zero, w_zero, scale, bias, y_zero)` and sum `(x - x_zero) * (w - w_zero)` in
int32. What they give depends on the inputs that are present:

- no scale: those sums;
- no `y_zero`: `sums * scale + bias` in float32;
- else: `(sums + bias) * scale`, rounded, plus `y_zero`, in that one's type. The bias is int32.

The attributes `low` and `high` then bound the result.
"""

from __future__ import annotations

from math import inf, prod
from typing import Any, NamedTuple

import numpy as np

from ms_dispatch.errors import InputError
from ms_dispatch.graph import Array, Dim, same
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.window import WindowAxis
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.program import Tensor

BYTE_TYPES = ("int8", "uint8")
#: The inputs that the precision of a kernel says nothing about: all but the first.
PARAMETERS = (1, 2, 3, 4, 5, 6)

_POINT = WindowAxis(1)


def require_bytes(x: Shaped, zero: Shaped | None) -> None:
    if x.dtype.name not in BYTE_TYPES:
        raise InputError(f"the data must be int8 or uint8, not {x.dtype}")
    if zero is not None and zero.dtype != x.dtype:
        raise InputError(f"{x.dtype} data has a zero point of {zero.dtype}")


def result_dtype(scale: Any, y_zero: Shaped | None) -> np.dtype[Any]:
    if scale is None:
        return np.dtype(np.int32)
    return np.dtype(np.float32 if y_zero is None else y_zero.dtype)


def bounds_within(dtype: np.dtype[Any], low: float, high: float) -> tuple[float, float]:
    """`low` and `high`, no wider than a result of that type can be."""
    if dtype.name not in BYTE_TYPES:
        return float(low), float(high)
    limits = np.iinfo(dtype)
    return float(max(low, limits.min)), float(min(high, limits.max))


def rounded(steps: Array, zero: Any, dtype: Any, low: float = -inf, high: float = inf) -> Array:
    """`steps` from `zero` as the nearest int8 or uint8 within the bounds."""
    values = np.rint(steps).astype(np.float64) + zero
    return np.asarray(np.clip(values, *bounds_within(np.dtype(dtype), low, high))).astype(dtype)


def centred(x: Array, zero: Array | int | None) -> Array:
    """`x - zero` in float64, where sums of products are exact and fast."""
    return x.astype(np.float64) - (0 if zero is None else zero)


def finished(
    sums: Array,
    scale: Array | None,
    bias: Array | None,
    y_zero: Array | None,
    low: float,
    high: float,
) -> Array:
    """The result for exact sums; `scale` and `bias` broadcast against them."""
    total = np.asarray(sums).astype(np.int64).astype(np.int32)
    if scale is None:
        return total
    if y_zero is None:
        real = total.astype(np.float32) * scale + (np.float32(0) if bias is None else bias)
        return np.asarray(np.clip(real, np.float32(low), np.float32(high)))
    total = total if bias is None else np.asarray(total + bias)
    return rounded(total.astype(np.float32) * scale, y_zero, y_zero.dtype, low, high)


class Product(NamedTuple):
    """An integer convolution as every target's kernels see it.

    `x` and `y` are [image, group, row, column, channel], with adjacent channels and evenly spaced
    pixels in `y`. `w` is [group, filter, row, column, channel]. `w_zero`, `scale` and `bias` are
    [group, filter].
    """

    x: Tensor
    w: Tensor
    y: Tensor
    x_zero: Tensor | None
    w_zero: Tensor | None
    scale: Tensor | None
    bias: Tensor | None
    y_zero: Tensor | None
    low: float
    high: float
    rows: WindowAxis = _POINT
    columns: WindowAxis = _POINT
    #: For the host alone: bytes that lie as `y` does, and the params with which they are added.
    residual: Tensor | None = None
    residual_params: tuple[float, ...] = ()

    @property
    def macs(self) -> Dim:
        return self.y.size * prod(self.w.shape[2:])

    @property
    def has_fixed_weights(self) -> bool:
        return self.w.is_constant and (self.w_zero is None or self.w_zero.is_constant)

    @property
    def is_depthwise(self) -> bool:
        """Whether each group has one channel and one filter, known before the run."""
        groups, filters, _, _, channels = self.w.shape
        adjacent = same(self.x.strides[1], 1) and same(self.y.strides[1], 1)
        return self.has_fixed_weights and adjacent and groups > 1 and filters == channels == 1

    def centred_taps(self, w: Array) -> Array:
        """The weights of a depthwise convolution, less their zero points, as [tap, channel]."""
        zero = self.w_zero and self.w_zero.value
        return centred(w.reshape(len(w), -1), zero).T


def per_filter(
    ctx: LoweringContext, tensor: Tensor | None, groups: Dim, filters: Dim, shared: bool = False
) -> Tensor | None:
    """One number, or one a filter, as [group, filter]. All groups have the same if `shared`."""
    if tensor is None:
        return None
    if same(tensor.size, 1):
        return tensor.view((groups, filters), (0, 0))
    return ctx.dense(tensor).view((groups, filters), (0 if shared else filters, 1))


def as_int8(w: Array) -> Array:
    """uint8 weights lowered by 128, and int8 ones as they are."""
    return w if w.dtype == np.int8 else (w ^ 0x80).view(np.int8)
