"""The runtime's own Python kernels. Any process has them, so a stored Program may name them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ms_dispatch import errors
from ms_dispatch.dispatch.places import dtype_of
from ms_dispatch.graph.elements import Array
from ms_dispatch.program import KernelRef, Provider, PythonCall
from ms_dispatch.program.kernels import RUNTIME_LIBRARY


def stack_items(
    items: Sequence[Array], item_shape: Sequence[int], *, dtype: str, axis: int, reverse: bool
) -> Array:
    """The items of a scan output as one array. The dtype and shape are for when there is none."""
    kinds = dict.fromkeys((item.dtype, item.shape) for item in items)
    if len(kinds) > 1:
        first, second, *_ = (f"{kind}{list(sizes)}" for kind, sizes in kinds)
        raise errors.ShapeError(f"the items of a scan output differ: {first}, then {second}")
    rank = 1 + (items[0].ndim if items else len(item_shape))
    if not -rank <= axis < rank:
        raise errors.ShapeError(f"axis {axis} is out of range for rank {rank}")
    if items:
        return np.stack(items[::-1] if reverse else items, axis)
    shape = list(map(int, item_shape))
    shape.insert(axis % rank, 0)
    return np.empty(shape, dtype_of(dtype))


def _fail(*, error: str, message: str) -> None:
    raise getattr(errors, error)(message)


def _named(name: str) -> KernelRef:
    return KernelRef(Provider.PYTHON, name, library=RUNTIME_LIBRARY)


FUNCTIONS: dict[KernelRef, Callable[..., object]] = {
    _named("new_list"): list,
    _named("append_item"): list.append,
    _named("stack_items"): stack_items,
    _named("fail"): _fail,
}


def call_of(name: str, /, **attributes: object) -> PythonCall:
    return PythonCall(_named(name), attributes)
