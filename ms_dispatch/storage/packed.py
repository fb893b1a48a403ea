"""An array in a layout, with what is needed to get it back."""

from __future__ import annotations

from functools import partial
from math import prod
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from ms_dispatch.errors import InputError
from ms_dispatch.graph import Constant
from ms_dispatch.storage.layout import DEFAULT_BLOCK, Array, Layout, expanded_shape, find_layout

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

_LARGEST_BLOCK = 65536


class Packed:
    """`data` holds the elements of an array of `shape` in `layout`; `np.asarray` undoes that.

    `data` is read-only, since ops keep what they derive from it for later calls.
    """

    __slots__ = ("__weakref__", "_constant", "_unpack", "block", "data", "layout", "shape")

    def __init__(
        self, data: Array, layout: str, shape: tuple[int, ...], block: int = DEFAULT_BLOCK
    ) -> None:
        self._fill(data, layout, find_layout(layout), shape, block)

    def _fill(
        self, data: Array, name: str, layout: Layout, shape: tuple[int, ...], block: int
    ) -> None:
        self.data = data.view()
        self.data.flags.writeable = False
        self.layout, self.shape, self.block = name, tuple(shape), block
        self._unpack = partial(layout.unpack, self.data, self.shape, block)
        self._constant: Constant | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.data.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise InputError(f"an array packed as {self.layout} cannot be unpacked without a copy")
        return np.asarray(self._unpack(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return Packed, (self.data, self.layout, self.shape, self.block)

    def __repr__(self) -> str:
        return f"Packed({self.dtype}, {self.shape}, layout={self.layout!r})"


def as_constant(packed: Packed) -> Constant:
    """The unpacked array as a weight, which remembers the forms that kernels need it in."""
    if packed._constant is None:
        packed._constant = Constant(packed._unpack())
        packed._constant.release(packed._unpack)
    return packed._constant


def pack(
    array: ArrayLike, layout: str, block: int = DEFAULT_BLOCK, *, expand_dims: str = ""
) -> Packed:
    """A copy of `array` in `layout`, after `expand_dims` has given it the layout's rank."""
    arrangement = find_layout(layout)
    if not isinstance(block, Integral) or not 1 <= int(block) <= _LARGEST_BLOCK:
        raise InputError(f"a block is an integer from 1 to {_LARGEST_BLOCK}, not {block!r}")
    plain = np.asarray(array)
    plain = plain.reshape(expanded_shape(plain.shape, expand_dims))
    return pack_as(layout, arrangement, plain, int(block))


def pack_as(name: str, layout: Layout, array: ArrayLike, block: int = DEFAULT_BLOCK) -> Packed:
    """As `pack`, for whoever has found the layout: it may have been removed since."""
    plain, packed = np.asarray(array), Packed.__new__(Packed)
    try:
        packed._fill(layout.pack(plain, block), name, layout, plain.shape, block)
    except InputError as error:
        raise InputError(f"cannot pack as {name}: {error}") from None
    return packed
