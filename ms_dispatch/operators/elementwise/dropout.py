"""Dropout, which changes nothing unless a model is in training mode."""

from __future__ import annotations

from typing import Any

import numpy as np

from ms_dispatch.errors import InputError
from ms_dispatch.graph import Array, Spec, Value
from ms_dispatch.graph.dtypes import number_of
from ms_dispatch.opdef.definition import Builder, operator
from ms_dispatch.opdef.rules import constant
from ms_dispatch.operators.tensor.random import random_uniform_like

_FLOAT = number_of(np.dtype(np.float32))


def _dropout_shape(
    data: Spec, *controls: Spec | None, seed: int | None = None, num_outputs: int = 1
) -> tuple[Spec, ...]:
    return (Spec(data.dtype, data.shape), Spec(np.bool_, data.shape))[:num_outputs]


def _dropped_share(ratio: Any, training_mode: Any) -> float:
    if training_mode is None or not constant(training_mode).item():
        return 0.0
    share = 0.5 if ratio is None else float(constant(ratio).item())
    if not 0 <= share < 1:
        raise InputError(f"the ratio must be at least 0 and below 1, not {share}")
    return share


@operator("Dropout", shape=_dropout_shape, operands=(1, 2), pure=False)
def dropout(
    data: Array,
    ratio: Array | None = None,
    training_mode: Array | None = None,
    *,
    seed: int | None = None,
    num_outputs: int = 1,
) -> Array | tuple[Array, Array]:
    """The data unchanged and a mask of ones; in training mode, a random share is zeroed."""
    mask = np.ones(data.shape, np.bool_)
    if share := _dropped_share(ratio, training_mode):
        mask = np.asarray(random_uniform_like(data, dtype=_FLOAT, seed=seed) >= share)
        data = np.asarray(data * mask / (1 - share)).astype(data.dtype)
    return (data, mask) if num_outputs > 1 else data


@dropout.upgrade(before=10)
def _dropout_7(g: Builder, data: Value, *, ratio: float = 0.5, num_outputs: int = 1) -> Any:
    """The mask had the type of the data."""
    if num_outputs == 1:
        return g.add("Dropout", data)
    result, mask = g.add("Dropout", data, num_outputs=2)
    return result, g.add("CastLike", mask, data)


@dropout.upgrade(before=12)
def _dropout_10(g: Builder, data: Value, *, ratio: float = 0.5, num_outputs: int = 1) -> Any:
    return g.add("Dropout", data, **({"num_outputs": 2} if num_outputs > 1 else {}))


@dropout.expansion
def _expand_dropout(
    g: Builder,
    data: Value,
    ratio: Value | None = None,
    training_mode: Value | None = None,
    *,
    seed: int | None = None,
    num_outputs: int = 1,
) -> Value | tuple[Value, Value] | None:
    if share := _dropped_share(ratio and ratio.spec, training_mode and training_mode.spec):
        if data.spec is None or data.spec.dtype not in (np.float32, np.float64):
            return None
        draws = g.add("RandomUniformLike", data, dtype=_FLOAT, seed=seed)
        mask = g.add("GreaterOrEqual", draws, share)
        kept = g.add("Div", g.add("Mul", data, g.add("CastLike", mask, data)), 1 - share)
        return (kept, mask) if num_outputs > 1 else kept
    if num_outputs == 1:
        return data
    return data, g.add("Expand", np.array(True), g.add("Shape", data))
