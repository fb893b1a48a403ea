"""The short-time Fourier transform of an audio front end."""

from __future__ import annotations

import numpy as np

from ms_dispatch.codegen.targets.portable.lowering import call, coder
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.operators.signal.fourier import framing, roots_of_unity
from ms_dispatch.program import Tensor


@coder("STFT", "float32")
def lower_stft(
    ctx: LoweringContext,
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    frames, length, step = map(int, framing(signal, frame_step, window, frame_length))
    signal, y = ctx.dense(signal), ctx.output()
    parts = signal.shape[2] if signal.ndim == 3 else 1
    fields = {
        "signals": signal.shape[0],
        "frames": frames,
        "length": length,
        "bins": y.shape[2],
        "parts": parts,
        "signal_step": signal.strides[0],
        "frame_step": step * parts if frames > 1 else 0,
    }
    inputs = [signal, window and ctx.dense(window), ctx.constant(roots_of_unity(length))]
    call(ctx, "stft_f32", "Spectrogram", fields, inputs, [y, ctx.allocate(np.float32, (length, 2))])
    return y
