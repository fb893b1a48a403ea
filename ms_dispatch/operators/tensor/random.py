"""Ops that draw random numbers.

A `seed` fixes the sequence. An eager call gives its start; a node of a session goes on from where
its last run stopped.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.graph import Array, Dim, Spec
from ms_dispatch.graph.dtypes import dtype_of
from ms_dispatch.graph.seeds import Seed, stream_of
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.lines import ANY_LAYOUT
from ms_dispatch.opdef.definition import Builder, operator
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.opdef.widening import at_least_float32, cast, is_float, widened
from ms_dispatch.program import Tensor

_FLOAT, _INT32 = 1, 6


def _bits(shape: Sequence[Dim], seed: float | None) -> Array:
    """SplitMix64's numbers, as kernels/tensor/random.c makes them."""
    count = int(prod(shape))
    key, first = stream_of(seed, native=False).take(count)
    bits = np.arange(first + 1, first + count + 1, dtype=np.uint64) * 0x9E3779B97F4A7C15 + key
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return np.asarray(bits ^ (bits >> 31)).reshape([int(dim) for dim in shape])


def _uniform(shape: Sequence[Dim], seed: float | None) -> Array:
    return np.asarray((_bits(shape, seed) >> 11) * 2.0**-53)


def _normal(shape: Sequence[Dim], seed: float | None) -> Array:
    bits = _bits(shape, seed)
    radius = np.sqrt(-2 * np.log1p((bits >> 40) * -(2.0**-24)))
    return np.asarray(radius * np.cos((bits & 0xFFFFFF) * (2 * np.pi * 2.0**-24)))


def _drawn_shape(
    x: Shaped | None = None, *, shape: Sequence[Dim] = (), dtype: int | None = None, **_: Any
) -> Spec:
    """The rule of the ops that take `shape`, and of those that are like `x`."""
    result = x.dtype if dtype is None and x is not None else dtype_of(dtype or _FLOAT)
    if not is_float(result):
        raise InputError(f"random numbers are floats, not {result}")
    return Spec(result, shape if x is None else x.shape)


@operator("RandomNormal", shape=_drawn_shape, pure=False)
def random_normal(
    *,
    shape: Sequence[int],
    dtype: int = _FLOAT,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Array:
    """Normally distributed numbers, whose standard deviation is `scale`."""
    return np.asarray(_normal(shape, seed) * scale + mean, _drawn_shape(dtype=dtype).dtype)


@operator("RandomNormalLike", shape=_drawn_shape, pure=False)
def random_normal_like(
    x: Array,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Array:
    """RandomNormal in the shape of `x`, and by default of its type."""
    return np.asarray(_normal(x.shape, seed) * scale + mean, _drawn_shape(x, dtype=dtype).dtype)


@operator("RandomUniform", shape=_drawn_shape, pure=False)
def random_uniform(
    *,
    shape: Sequence[int],
    dtype: int = _FLOAT,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Array:
    """Numbers spread evenly between `low` and `high`."""
    return np.asarray(_uniform(shape, seed) * (high - low) + low, _drawn_shape(dtype=dtype).dtype)


@operator("RandomUniformLike", shape=_drawn_shape, pure=False)
def random_uniform_like(
    x: Array,
    *,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Array:
    """RandomUniform in the shape of `x`, and by default of its type."""
    result = _drawn_shape(x, dtype=dtype).dtype
    return np.asarray(_uniform(x.shape, seed) * (high - low) + low, result)


def _draws_float32(x: Shaped | None = None, *, dtype: int | None = None, **_: Any) -> bool:
    return dtype == _FLOAT or (dtype is None and (x is None or x.dtype == np.float32))


def _emit_draw(
    ctx: LoweringContext, is_normal: bool, offset: float, scale: float, seed: float | None
) -> Tensor:
    y, advances = ctx.output(0), seed is None or isinstance(seed, Seed)
    state = stream_of(seed, native=True).state
    stream = ctx.shared(state) if advances else ctx.constant(state)
    params = (int(is_normal), int(advances), float(offset), float(scale))
    ctx.call("random_f32", [stream], [y], params)
    return y


@random_normal.native("any", when=_draws_float32)
@random_normal_like.native("any", when=_draws_float32, layouts=ANY_LAYOUT)
def lower_random_normal(
    ctx: LoweringContext, *_: Tensor, mean: float = 0, scale: float = 1, seed: Any = None, **__: Any
) -> Tensor:
    return _emit_draw(ctx, True, mean, scale, seed)


@random_uniform.native("any", when=_draws_float32)
@random_uniform_like.native("any", when=_draws_float32, layouts=ANY_LAYOUT)
def lower_random_uniform(
    ctx: LoweringContext, *_: Tensor, low: float = 0, high: float = 1, seed: Any = None, **__: Any
) -> Tensor:
    return _emit_draw(ctx, False, low, high - low, seed)


def _bernoulli_shape(x: Spec, *, dtype: int | None = None, seed: float | None = None) -> Spec:
    return Spec(x.dtype if dtype is None else dtype_of(dtype), x.shape)


@operator("Bernoulli", shape=_bernoulli_shape, pure=False)
def bernoulli(x: Array, *, dtype: int | None = None, seed: float | None = None) -> Array:
    """One with the probability `x`, and else zero."""
    hits = np.asarray(_uniform(x.shape, seed) < widened(x))
    return hits.astype(x.dtype if dtype is None else dtype_of(dtype))


@bernoulli.expansion
def _expand_bernoulli(g: Builder, x: Any, *, dtype: int | None = None, seed: Any = None) -> Any:
    chance = at_least_float32(g, x)
    draws = cast(g, g.add("RandomUniformLike", x, dtype=_FLOAT, seed=seed), chance.spec.dtype)
    return cast(g, g.add("Less", draws, chance), _bernoulli_shape(x.spec, dtype=dtype).dtype)


def _multinomial_shape(x: Shaped, *, dtype: int = _INT32, sample_size: int = 1, **_: Any) -> Spec:
    if x.ndim != 2 or x.shape[1] < 1 or sample_size < 0:
        raise ShapeError("scores of (batch, classes) and a sample_size of at least 0 are needed")
    return Spec(dtype_of(dtype), (x.shape[0], sample_size))


@operator("Multinomial", shape=_multinomial_shape, pure=False)
def multinomial(
    x: Array, *, dtype: int = _INT32, sample_size: int = 1, seed: float | None = None
) -> Array:
    """For each row of scores, classes drawn with the probabilities that are their softmax."""
    spec, scores = _multinomial_shape(x, dtype=dtype, sample_size=sample_size), widened(x)
    with np.errstate(all="ignore"):
        totals = np.exp(scores - scores.max(1, keepdims=True)).cumsum(1)
    draws = _uniform(spec.shape, seed) * totals[:, -1:]
    return np.asarray((totals[:, None, :-1] <= draws[:, :, None]).sum(2), spec.dtype)


@multinomial.expansion
def _expand_multinomial(
    g: Builder, x: Any, *, dtype: int = _INT32, sample_size: int = 1, seed: Any = None
) -> Any:
    spec = _multinomial_shape(x.spec, dtype=dtype, sample_size=sample_size)
    chances = cast(g, g.add("Softmax", at_least_float32(g, x)), np.float32)
    totals = g.add("Unsqueeze", g.add("CumSum", chances, 1), [1])
    classes = x.spec.shape[1]
    bounds, whole = (g.add("Slice", totals, [a], [b], [2]) for a, b in ((0, -1), (-1, classes)))
    like = g.add("Expand", whole, [*spec.shape, 1])
    draws = g.add("Mul", g.add("RandomUniformLike", like, seed=seed), whole)
    passed = cast(g, g.add("LessOrEqual", bounds, draws), spec.dtype)
    return g.add("ReduceSum", passed, [2], keepdims=0)
