"""A layer together with the DequantizeLinear and QuantizeLinear nodes round it. Exports make it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ms_dispatch import operators
from ms_dispatch.graph import Array, Spec
from ms_dispatch.opdef.definition import operator

STEPPED = "ms_dispatch::FusedSteps"


class Steps(NamedTuple):
    """Integers of `dtype` that stand for `(x - zero) * scale`, and lie from `low` to `high`."""

    dtype: str
    scale: float
    zero: int
    low: int
    high: int


def _stepped_shape(
    *inputs: Spec | None, origin: str, sources: Sequence[Steps], target: Steps, **attributes: Any
) -> Spec:
    reals = [x and Spec(np.float32, x.shape) for x in inputs[: len(sources)]]
    rule = operators.definition(origin).shape
    assert rule is not None
    result: Any = rule(*reals, *inputs[len(sources) :], **attributes)
    return Spec(target.dtype, (result[0] if isinstance(result, tuple) else result).shape)


@operator("ms_dispatch::FusedSteps", shape=_stepped_shape, operands=(1, 2))
def stepped(*inputs: Any, origin: str, sources: Any, target: Any, **attributes: Any) -> Array:
    """The op `origin` as `target`, on what its first inputs stand for as `sources`."""
    reals = [
        (x.astype(np.float64) - steps.zero) * steps.scale
        for x, steps in zip(inputs, sources, strict=False)
    ]
    others = [
        x.astype(np.float64) if x is not None and x.dtype.kind == "f" else x
        for x in inputs[len(sources) :]
    ]
    real = operators.definition(origin)(*reals, *others, **attributes)
    codes = np.rint(real / target.scale) + target.zero
    return np.asarray(np.clip(codes, target.low, target.high)).astype(target.dtype)
