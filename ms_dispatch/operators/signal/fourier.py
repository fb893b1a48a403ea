"""Fourier transforms. A last axis of 1 holds real numbers, and one of 2 complex numbers."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Constant, Dim, Spec, describe, hint
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.lines import ANY_LAYOUT, split_around
from ms_dispatch.opdef.definition import Builder, operator
from ms_dispatch.opdef.rules import NeedsValue, Shaped, normalize_axis
from ms_dispatch.opdef.scalars import scalar
from ms_dispatch.opdef.widening import require_float, widen_halves, widened
from ms_dispatch.program import Tensor

#: The kernel's scratch grows with the length, and its time with the length's largest prime
#: factor. Beyond these, NumPy's transform is the better one.
_LONGEST, _LARGEST_FACTOR = 1 << 16, 1 << 8


def _check_signal(x: Shaped) -> None:
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise ShapeError(f"a signal ends in an axis of 1 or 2, but this is {describe(x.shape)}")


def _as_complex(x: Array) -> Array:
    """The numbers of a signal, in at least single precision."""
    require_float(x)
    parts = np.ascontiguousarray(x, np.float64 if x.dtype.itemsize == 8 else np.float32)
    return (parts.view(f"c{2 * parts.itemsize}") if x.shape[-1] == 2 else parts)[..., 0]


def _as_pairs(numbers: Array, dtype: Any) -> Array:
    with np.errstate(all="ignore"):
        return np.stack([numbers.real, numbers.imag], -1).astype(dtype)


def _suits_kernel(length: Dim) -> bool:
    if length > _LONGEST:
        return False
    rest = int(length)
    for factor in range(2, _LARGEST_FACTOR):
        while rest % factor == 0:
            rest //= factor
    return rest == 1


@functools.lru_cache(maxsize=32)
def roots_of_unity(length: int, precision: str = "float32") -> Constant:
    """Only the angle from the nearest quarter turn is rounded, so those turns are exact."""
    quarters, rest = np.divmod(4 * np.arange(length) + length // 2, length)
    near = np.exp(-0.5j * np.pi * (rest - length // 2) / length)
    return Constant(_as_pairs(near * np.array([1, -1j, -1, 1j])[quarters % 4], precision))


def dft_extent(x: Shaped, dft_length: Any, axis: Any, is_half_spectrum: Any) -> tuple[int, Dim]:
    """The axis of a DFT, and its length."""
    _check_signal(x)
    along = normalize_axis(-2 if axis is None else scalar(axis, "axis"), x.ndim)
    if along == x.ndim - 1:
        raise ShapeError("the last axis holds the parts of a number, and cannot be transformed")
    if dft_length is not None:
        length = scalar(dft_length, "dft_length")
    else:
        length = 2 * (x.shape[along] - 1) if is_half_spectrum else x.shape[along]
    if length < 1:
        raise ShapeError(f"a transform cannot have the length {int(length)}")
    return along, length


def _dft_shape(
    x: Spec,
    dft_length: Shaped | None = None,
    axis: Shaped | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Spec:
    along, length = dft_extent(x, dft_length, axis, inverse and onesided)
    shape = [*x.shape[:-1], 1 if inverse and onesided else 2]
    shape[along] = length // 2 + 1 if onesided and not inverse else length
    return Spec(x.dtype, shape)


@operator("DFT", shape=_dft_shape, operands=(1, 2))
def dft(
    x: Array,
    dft_length: Array | None = None,
    axis: Array | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Array:
    """The transform along `axis`. A `onesided` spectrum is the first half of a real signal's."""
    along, length = dft_extent(x, dft_length, axis, inverse and onesided)
    numbers, length = _as_complex(x), int(length)
    if inverse and onesided:
        return np.fft.irfft(numbers, length, along)[..., None].astype(x.dtype)
    result = np.fft.ifft(numbers, length, along) if inverse else np.fft.fft(numbers, length, along)
    return _as_pairs(result.take(range(length // 2 + 1), along) if onesided else result, x.dtype)


@dft.upgrade(before=20)
def _dft_17(g: Builder, x: Any, dft_length: Any = None, *, axis: int = 1, **others: Any) -> Any:
    return g.add("DFT", x, dft_length, g.constant(axis, np.int64), **others)


def _dft_suits_kernel(
    x: Any, dft_length: Any = None, axis: Any = None, *, inverse: int = 0, onesided: int = 0
) -> bool:
    try:
        return _suits_kernel(dft_extent(x, dft_length, axis, inverse and onesided)[1])
    except (NeedsValue, ShapeError):
        return False


@dft.native("float32", "float64", when=_dft_suits_kernel, layouts=ANY_LAYOUT)
def lower_dft(
    ctx: LoweringContext,
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    along, length = dft_extent(x, dft_length, axis, inverse and onesided)
    y = ctx.output(0)
    signals, spectra = (
        ctx.reshape(t, (*split_around(t.shape[:-1], along, along), t.shape[-1])).transposed(
            (0, 2, 1, 3)
        )
        for t in (x, y)
    )
    roots = ctx.constant(roots_of_unity(int(length), x.dtype.name))
    params = (int(inverse), int(inverse and onesided))
    ctx.call(f"fourier_f{8 * x.dtype.itemsize}", [signals, roots], [spectra], params)
    return y


widen_halves(dft)


def framing(
    signal: Shaped, frame_step: Any, window: Shaped | None, frame_length: Any
) -> tuple[Dim, Dim, Dim]:
    """The number of frames, their length, and the step from one to the next."""
    if signal.ndim != 2:
        _check_signal(signal)
    step = scalar(frame_step, "frame_step")
    if frame_length is not None:
        length = scalar(frame_length, "frame_length")
    else:
        length = signal.shape[1] if window is None else window.size
    if signal.ndim > 3 or step < 1 or not 1 <= length <= signal.shape[1]:
        sizes = f"{hint(length)} samples every {hint(step)}"
        raise ShapeError(f"a signal of {describe(signal.shape)} has no frames of {sizes}")
    if window is not None and tuple(window.shape) != (length,):
        raise ShapeError(f"a window of {describe(window.shape)} does not fit the frames")
    return (signal.shape[1] - length) // step + 1, length, step


def _stft_shape(
    signal: Spec,
    frame_step: Spec,
    window: Shaped | None = None,
    frame_length: Shaped | None = None,
    *,
    onesided: int = 1,
) -> Spec:
    frames, length, _ = framing(signal, frame_step, window, frame_length)
    return Spec(signal.dtype, (signal.shape[0], frames, length // 2 + 1 if onesided else length, 2))


@operator("STFT", shape=_stft_shape, operands=(1, 3))
def stft(
    signal: Array,
    frame_step: Array,
    window: Array | None = None,
    frame_length: Array | None = None,
    *,
    onesided: int = 1,
) -> Array:
    """The transforms of a signal's windowed frames, as (batch, frames, bins, 2).

    A real signal may lack its last axis, as in PyTorch's exports.
    """
    _, length, step = map(int, framing(signal, frame_step, window, frame_length))
    numbers = _as_complex(signal[..., None] if signal.ndim == 2 else signal)
    frames = np.lib.stride_tricks.sliding_window_view(numbers, length, 1)[:, ::step]
    spectra = np.fft.fft(frames if window is None else frames * widened(window))
    return _as_pairs(spectra[..., : length // 2 + 1] if onesided else spectra, signal.dtype)


def _stft_suits_kernel(
    signal: Any, frame_step: Any, window: Any = None, frame_length: Any = None, **_: Any
) -> bool:
    try:
        return _suits_kernel(framing(signal, frame_step, window, frame_length)[1])
    except (NeedsValue, ShapeError):
        return False


@stft.native("float32", when=_stft_suits_kernel, layouts=ANY_LAYOUT)
def lower_stft(
    ctx: LoweringContext,
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    count, length, step = framing(signal, frame_step, window, frame_length)
    signal = ctx.reshape(signal, (*signal.shape, 1)) if signal.ndim == 2 else signal
    (batch, _, parts), (per_item, per_sample, per_part) = signal.shape, signal.strides
    frames = signal.view(
        (batch, count, length, parts), (per_item, per_sample * step, per_sample, per_part)
    )
    # A frame's real parts lie together, and then its imaginary parts: most models take them apart.
    y, roots = ctx.output(0, order=(0, 1, 3, 2)), ctx.constant(roots_of_unity(int(length)))
    ctx.call("fourier_f32", [frames, roots, window and ctx.dense(window)], [y], (0, 0))
    return y
