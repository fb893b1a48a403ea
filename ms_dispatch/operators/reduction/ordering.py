"""Sorts and partitions that leave elements in the very order that NumPy does, and so call it."""

from __future__ import annotations

from typing import Any

import numpy as np

from ms_dispatch.graph import Array, Spec
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import Shaped, normalize_axis


def _values_shape(x: Shaped, *others: Any, axis: int = -1, **attributes: int) -> Spec:
    normalize_axis(axis, x.ndim)
    return Spec(x.dtype, x.shape)


def _indices_shape(x: Shaped, *others: Any, axis: int = -1, **attributes: int) -> Spec:
    return Spec(np.int64, _values_shape(x, axis=axis).shape)


@operator("ms_dispatch::Sort", shape=_values_shape)
def sort(x: Array, *, axis: int = -1) -> Array:
    """The elements in rising order along `axis`, with NaN last."""
    return np.sort(x, axis)


@operator("ms_dispatch::ArgSort", shape=_indices_shape)
def arg_sort(x: Array, *, axis: int = -1, stable: int = 0) -> Array:
    """The indices that sort `x`. Unless it is `stable`, the order of ties depends on the CPU."""
    return x.argsort(axis, stable=bool(stable))


@operator("ms_dispatch::Partition", shape=_values_shape, operands=(1,))
def partition(x: Array, places: Array, *, axis: int = -1) -> Array:
    """The elements, with those at `places` where a sort would put them and the lesser before."""
    return np.partition(x, places, axis)


@operator("ms_dispatch::ArgPartition", shape=_indices_shape, operands=(1,))
def arg_partition(x: Array, places: Array, *, axis: int = -1) -> Array:
    """The indices that partition `x`."""
    return x.argpartition(places, axis)
