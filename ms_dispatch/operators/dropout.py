"""Dropout, which changes nothing unless a model is in training mode."""

from __future__ import annotations

from typing import Any

import numpy as np

from ms_dispatch.graph import Spec, Value
from ms_dispatch.operators.definition import Array, Builder, constant, operator


def _dropout_shape(
    data: Spec, *controls: Spec | None, seed: int | None = None, num_outputs: int = 1
) -> tuple[Spec, ...]:
    return (Spec(data.dtype, data.shape), Spec(np.bool_, data.shape))[:num_outputs]


def _drops(ratio: Any, training_mode: Any) -> bool:
    training = training_mode is not None and bool(constant(training_mode).item())
    return training and (ratio is None or constant(ratio).item() != 0)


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
    if _drops(ratio, training_mode):
        share = 0.5 if ratio is None else ratio.item()
        mask = np.asarray(np.random.default_rng(seed).random(data.shape) >= share)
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
def _skip_dropout(
    g: Builder,
    data: Value,
    ratio: Value | None = None,
    training_mode: Value | None = None,
    *,
    seed: int | None = None,
    num_outputs: int = 1,
) -> Value | tuple[Value, Value] | None:
    if _drops(ratio and ratio.spec, training_mode and training_mode.spec):
        return None
    if num_outputs == 1:
        return data
    return data, g.add("Expand", np.array(True), g.add("Shape", data))
