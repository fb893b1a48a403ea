"""CausalConvWithState: a depthwise convolution over a stream that arrives in chunks."""

from __future__ import annotations

from typing import Any

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Spec, describe
from ms_dispatch.opdef.definition import Builder, operator
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.opdef.widening import at_least_float32, cast, widened


def _causal_conv_shape(
    x: Shaped,
    weight: Shaped,
    bias: Shaped | None = None,
    past_state: Shaped | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Spec, Spec]:
    if activation not in ("none", "silu", "swish") or dilation < 1:
        raise ShapeError(f"the activation {activation!r} or the dilation {dilation} is not allowed")
    if x.ndim != 3 or tuple(weight.shape[:-1]) != (x.shape[1], 1) or weight.shape[2] < 1:
        raise ShapeError(f"the input and the weight, {describe(x.shape, weight.shape)}, clash")
    state = (*x.shape[:2], (weight.shape[2] - 1) * dilation)
    for given, shape in ((bias, x.shape[1:2]), (past_state, state)):
        if given is not None and tuple(given.shape) != tuple(shape):
            raise ShapeError(f"an input must be {describe(shape)}, not {describe(given.shape)}")
    return Spec(x.dtype, x.shape), Spec(x.dtype, state)


@operator("CausalConvWithState", shape=_causal_conv_shape)
def causal_conv_with_state(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    past_state: Array | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Array, Array]:
    """Convolves each channel of the history followed by `x`. Also gives the next history."""
    _, state = _causal_conv_shape(
        x, weight, bias, past_state, activation=activation, dilation=dilation
    )
    history = (
        np.zeros([int(dim) for dim in state.shape], x.dtype) if past_state is None else past_state
    )
    samples, length = np.concatenate([history, x], 2), x.shape[2]
    with np.errstate(all="ignore"):
        y = np.zeros(x.shape) + (0 if bias is None else widened(bias)[:, None])
        for tap in range(weight.shape[2]):
            y += widened(weight[:, :, tap]) * widened(samples[..., tap * dilation :][..., :length])
        y = y if activation == "none" else y / (1 + np.exp(-y))
        return y.astype(x.dtype), samples[..., length:]


@causal_conv_with_state.expansion
def _expand_causal_conv(
    g: Builder,
    x: Any,
    weight: Any,
    bias: Any = None,
    past_state: Any = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> Any:
    specs = (each and each.spec for each in (x, weight, bias, past_state))
    _, state = _causal_conv_shape(*specs, activation=activation, dilation=dilation)
    history = past_state or g.add("Expand", np.zeros((), state.dtype), list(state.shape))
    _, channels, length = x.spec.shape
    if length == 0:
        return x, history
    samples = g.add("Concat", history, x, axis=2)
    operands = (each and at_least_float32(g, each) for each in (samples, weight, bias))
    y = g.add("Conv", *operands, group=int(channels), dilations=(dilation,))
    y = y if activation == "none" else g.add("Swish", y)
    return cast(g, y, state.dtype), g.add(
        "Slice", samples, [length], [length + state.shape[2]], [2]
    )
