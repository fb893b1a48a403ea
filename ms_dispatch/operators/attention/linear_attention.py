"""LinearAttention: a recurrence over a matrix of state for each head."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.graph import Array, Shape, Spec, describe
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.opdef.widening import require_float, widened

_RULES = ("linear", "gated", "delta", "gated_delta")


@dataclass(frozen=True, kw_only=True, slots=True)
class _Options:
    """The attributes of LinearAttention."""

    kv_num_heads: int
    q_num_heads: int
    chunk_size: int = 64
    scale: float = 0.0
    update_rule: str = "gated_delta"
    v_num_heads: int = 0

    def heads(self) -> tuple[int, int]:
        """How many heads the state has, and how many the output."""
        queries, keys, values = self.q_num_heads, self.kv_num_heads, self.v_num_heads
        fits = min(queries, keys) > 0 and values >= 0 and (values or queries) % keys == 0
        if not fits or (values and queries != keys):
            raise ShapeError(f"{queries} query, {keys} key and {values} value heads do not fit")
        return values or keys, values or queries


def _require(name: str, given: Shaped | None, *shapes: Shape) -> None:
    if given is not None and tuple(given.shape) not in shapes:
        raise ShapeError(f"{name} must be {describe(shapes[0])}, not {describe(given.shape)}")


def _linear_attention_shape(
    query: Shaped,
    key: Shaped,
    value: Shaped,
    past_state: Shaped | None = None,
    decay: Shaped | None = None,
    beta: Shaped | None = None,
    *,
    num_outputs: int = 2,
    **attributes: Any,
) -> tuple[Spec, ...]:
    require_float(query)
    options = _Options(**attributes)
    rule, (heads, output_heads) = options.update_rule, options.heads()
    if rule not in _RULES:
        raise InputError(f"the update rule {rule!r} is none of {_RULES}")
    if ("gated" in rule, "delta" in rule) != (decay is not None, beta is not None):
        raise InputError(f"gated rules take decay and delta rules take beta; this one is {rule!r}")
    if query.ndim != 3 or value.ndim != 3:
        raise ShapeError(f"rank 3 is needed, not {describe(query.shape, value.shape)}")
    *tokens, packed = query.shape
    depth, width = packed // options.q_num_heads, value.shape[2] // heads
    state = (tokens[0], heads, depth, width)
    _require("query", query, (*tokens, options.q_num_heads * depth))
    _require("key", key, (*tokens, options.kv_num_heads * depth))
    _require("value", value, (*tokens, heads * width))
    _require("past_state", past_state, state)
    _require("decay", decay, (*tokens, heads), (*tokens, heads * depth))
    _require("beta", beta, (*tokens, heads), (*tokens, 1))
    dtype = (query if past_state is None else past_state).dtype
    y = Spec(query.dtype, (*tokens, output_heads * width))
    return (y, Spec(dtype, state), Spec(dtype, (*tokens, *state[1:])))[: max(num_outputs, 2)]


def _in_heads(x: Array, heads: int, wanted: int) -> Array:
    """[batch, tokens, wanted, width] in float64, with each of the `heads` repeated."""
    return np.repeat(
        widened(x).reshape(*x.shape[:2], heads, x.shape[2] // heads), wanted // heads, 2
    )


@operator("LinearAttention", shape=_linear_attention_shape)
def linear_attention(
    query: Array,
    key: Array,
    value: Array,
    past_state: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    *,
    num_outputs: int = 2,
    **attributes: Any,
) -> tuple[Array, ...]:
    """Each token's output and the last state; then every token's state, on request."""
    inputs, options = (query, key, value, past_state, decay, beta), _Options(**attributes)
    specs: Any = _linear_attention_shape(*inputs, num_outputs=num_outputs, **attributes)
    heads, output_heads = options.heads()
    q = _in_heads(query, options.q_num_heads, output_heads)
    k, v = _in_heads(key, options.kv_num_heads, heads), _in_heads(value, heads, heads)
    fading = None if decay is None else _in_heads(decay, heads, heads)
    y, *history = (np.empty(spec.shape, spec.dtype) for spec in (specs[0], *specs[2:]))
    state = np.zeros(specs[1].shape) if past_state is None else widened(past_state)
    scale = options.scale or 1 / math.sqrt(max(q.shape[3], 1))
    with np.errstate(all="ignore"):
        for token in range(query.shape[1]):
            update = v[:, token, :, None, :]
            if fading is not None:
                state = state * np.exp(fading[:, token, :, :, None])
            if beta is not None:
                rate = widened(beta[:, token, :, None, None])
                update = rate * (update - k[:, token, :, None, :] @ state)
            state = state + k[:, token, :, :, None] * update
            read = q[:, token, :, None, :] @ np.repeat(state, output_heads // heads, axis=1)
            y[:, token] = scale * read.reshape(len(y), y.shape[2])
            for states in history:
                states[:, token] = state
        return y, state.astype(specs[1].dtype), *history
