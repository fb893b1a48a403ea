"""The registry of layouts, and the masks that give a tensor the rank that a layout needs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from ms_dispatch import dispatch
from ms_dispatch.dispatch.registry import WatchedRegistry
from ms_dispatch.errors import InputError, RegistrationError

Array = np.ndarray[Any, Any]
Size = TypeVar("Size")

DEFAULT_BLOCK = 16

layouts = WatchedRegistry("layouts", ("name",))


class Layout(Hashable, Protocol):
    """One way to arrange an array's elements in memory."""

    def pack(self, array: Array, block: int) -> Array:
        """The elements in this layout, in memory of their own."""

    def unpack(self, data: Array, shape: tuple[int, ...], block: int) -> Array:
        """The array of that shape from which `pack` made `data`."""


class _FunctionLayout(NamedTuple):
    packer: Callable[[Array, int], Array]
    unpacker: Callable[[Array, tuple[int, ...], int], Array]

    def pack(self, array: Array, block: int) -> Array:
        return np.array(self.packer(array, block), order="C")

    def unpack(self, data: Array, shape: tuple[int, ...], block: int) -> Array:
        return np.array(self.unpacker(data, shape, block), order="C").reshape(shape)


def register_layout(
    name: str,
    pack: Callable[[Array, int], Array],
    unpack: Callable[[Array, tuple[int, ...], int], Array],
) -> dispatch.Handle:
    """Adds a layout, given `pack(array, block)` and its inverse `unpack(data, shape, block)`.

    Returns the registration, whose `remove` undoes this.
    """
    if not (isinstance(name, str) and name and callable(pack) and callable(unpack)):
        raise RegistrationError("a layout needs a name, a pack function and an unpack function")
    if name in ("any", "strided"):
        raise RegistrationError(f"{name!r} means something else in a Place, so it names no layout")
    dispatch.register_layout(name)
    return layouts.add(name, _FunctionLayout(pack, unpack))


def find_layout(name: str, registry: dispatch.Registry = layouts) -> Layout:
    """The newest layout of that name, now or in a snapshot."""
    found = registry.lookup(name) if isinstance(name, str) else ()
    if not found:
        known = ", ".join(sorted(str(key[0]) for key in registry))
        raise InputError(f"there is no layout {name!r}; the layouts are {known}")
    layout: Layout = found[0]
    return layout


def is_mask(mask: object) -> bool:
    return isinstance(mask, str) and set(mask) <= {"0", "1"}


def expanded_shape(shape: Sequence[Size], mask: str) -> tuple[Size | int, ...]:
    """`shape` under an `expand_dims` mask, where 1 inserts an axis and 0 takes the next."""
    if not is_mask(mask):
        raise InputError(f"expand_dims is a string of 0s and 1s, not {mask!r}")
    if not mask:
        return tuple(shape)
    if mask.count("0") != len(shape):
        raise InputError(
            f"expand_dims {mask!r} needs one 0 for each axis of an array of rank {len(shape)}"
        )
    sizes = iter(shape)
    return tuple(1 if digit == "1" else next(sizes) for digit in mask)
