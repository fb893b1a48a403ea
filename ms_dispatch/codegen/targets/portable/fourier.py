"""The Fourier transforms and the filters of an audio front end."""

from __future__ import annotations

import numpy as np

from ms_dispatch.codegen.spelling import c_type, wrapped
from ms_dispatch.codegen.targets.portable.lowering import REALS, coder, loop, starts, whole
from ms_dispatch.graph import Dim
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.operators.signal.correlation import leading_zeros
from ms_dispatch.operators.signal.fourier import dft_extent, framing, roots_of_unity
from ms_dispatch.program import Tensor


def _transform(
    ctx: LoweringContext,
    x: Tensor,
    y: Tensor,
    axis: int,
    length: Dim,
    window: Tensor | None = None,
    **direction: bool,
) -> None:
    """Along an axis of tensors whose last one has the parts of a number, side by side."""
    fields = {"length": length, **{name: int(flag) for name, flag in direction.items()}}
    fields |= {"samples": x.shape[axis], "x_parts": x.shape[-1], "x_step": x.strides[axis]}
    fields |= {"bins": y.shape[axis], "y_parts": y.shape[-1], "y_step": y.strides[axis]}
    roots = ctx.constant(roots_of_unity(int(length), x.dtype.name))
    tables = [whole(ctx.dense(each)) for each in (window, roots) if each]
    x, y = (starts(starts(each, axis), each.ndim - 1) for each in (x, y))
    pointers = [f"&${at}" for at in range(len(tables) + 3)]
    if window is None:
        pointers.insert(1, "NULL")
    lines = [
        "static const Fourier line = {",
        *wrapped(f".{name} = {value}" for name, value in fields.items()),
        "};",
        f"fourier_{c_type(x.dtype)}(&line, {', '.join(pointers)});",
    ]
    outputs = [y, whole(ctx.allocate(x.dtype, (length, 2)))]
    loop(ctx, "\n".join(lines), [x, *tables], outputs, templates=["fourier"])


@coder("STFT", *REALS)
def lower_stft(
    ctx: LoweringContext,
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    count, length, step = map(int, framing(signal, frame_step, window, frame_length))
    signal, y = ctx.dense(signal), ctx.output()
    parts = signal.shape[2] if signal.ndim == 3 else 1
    strides = (signal.strides[0], step * parts if count > 1 else 0, parts, 1)
    frames = signal.view((signal.shape[0], count, length, parts), strides)
    _transform(ctx, frames, y, 2, length, window)
    return y


@coder("DFT", *REALS)
def lower_dft(
    ctx: LoweringContext,
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    is_mirrored, y = bool(inverse and onesided), ctx.output()
    along, length = dft_extent(x, dft_length, axis, is_mirrored)
    x = x if x.shape[-1] == 1 or x.strides[-1] == 1 else ctx.dense(x)
    _transform(ctx, x, y, along, length, is_inverse=bool(inverse), is_mirrored=is_mirrored)
    return y


@coder("ms_dispatch::Correlate", *REALS, "int32", "int64")
def lower_correlate(
    ctx: LoweringContext, signal: Tensor, taps: Tensor, *, mode: str = "valid"
) -> Tensor:
    y, length, count = ctx.output(), signal.shape[0], taps.shape[0]
    lead = leading_zeros(count, mode)
    kind = c_type(y.dtype if y.dtype.kind == "f" else np.dtype(f"u{y.dtype.itemsize}"))
    body = f"""
        for (int32_t i = 0; i < {y.size}; i++) {{
          const int32_t first = i - {lead};
          {kind} sum = 0;
          for (int32_t k = first < 0 ? -first : 0; k < {count} && first + k < {length}; k++) {{
            sum += ({kind})(&$0)[(first + k) * {signal.strides[0]}] * (&$1)[k * {taps.strides[0]}];
          }}
          (&$2)[i] = sum;
        }}"""
    loop(ctx, body, [whole(signal), whole(taps)], [whole(y)], macs=y.size * count)
    return y
