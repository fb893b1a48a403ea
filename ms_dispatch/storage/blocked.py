"""Layouts that cut some axes into blocks and reorder the parts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from ms_dispatch import native
from ms_dispatch.errors import InputError
from ms_dispatch.program import merge_axes
from ms_dispatch.storage.layout import Array
from ms_dispatch.storage.memory import aligned_zeros


class Piece(NamedTuple):
    """A box of an array that is also a box of its split form, so one strided copy moves it."""

    in_array: tuple[slice, ...]
    in_split: tuple[slice, ...]


class Tiling(NamedTuple):
    """A blocked layout at one shape.

    The split form of an array has two axes, block and place in the block, for each blocked axis.
    It is `data.reshape(stored_shape).transpose(to_split)`.
    """

    shape: tuple[int, ...]
    #: The block size of each axis, or 0 where it is not blocked.
    blocks: tuple[int, ...]
    data_shape: tuple[int, ...]
    stored_shape: tuple[int, ...]
    to_split: tuple[int, ...]

    @property
    def is_padded(self) -> bool:
        return prod(self.data_shape) != prod(self.shape)

    def pieces(self) -> Iterator[Piece]:
        """Covers the array: along each blocked axis, the whole blocks and then what is left."""
        for parts in product(*map(_parts_of_axis, self.shape, self.blocks)):
            yield Piece(
                tuple(in_array for in_array, _ in parts),
                tuple(each for _, in_split in parts for each in in_split),
            )


def _parts_of_axis(size: int, block: int) -> list[tuple[slice, tuple[slice, ...]]]:
    if not block:
        return [(slice(0, size), (slice(0, size),))]
    whole, rest = divmod(size, block)
    parts: list[tuple[slice, tuple[slice, ...]]] = []
    if whole:
        parts.append((slice(0, whole * block), (slice(0, whole), slice(0, block))))
    if rest:
        parts.append((slice(whole * block, size), (slice(whole, whole + 1), slice(0, rest))))
    return parts


class BlockedLayout:
    """A layout spelled with one letter for each axis.

    `axes` names the array's axes. `stored` has a word for each axis of the packed data: a capital
    counts the blocks of an axis, and its small letter is then the place within one. `blocks` fixes
    block sizes; the others are the caller's. A leading "..." stands for any further axes.
    """

    def __init__(self, axes: str, stored: str, blocks: Mapping[str, int] | None = None) -> None:
        self._has_leading_axes = axes.startswith("...")
        self._axes = axes.removeprefix("...")
        self._words = stored.removeprefix("...").split()
        self._blocks = blocks or {}

    @property
    def rank(self) -> int | None:
        """The one rank that the layout takes, if it has one."""
        return None if self._has_leading_axes else len(self._axes)

    def tiling(self, shape: Sequence[int], block: int) -> Tiling:
        leading = len(shape) - len(self._axes)
        if leading < 0 or (leading and not self._has_leading_axes):
            least = " or more" if self._has_leading_axes else ""
            raise InputError(
                f"it takes an array of rank {len(self._axes)}{least}, not of shape {tuple(shape)}"
            )
        batch, letters = tuple(shape[:leading]), "".join(self._words)
        blocks = [0] * leading
        sizes: dict[str, int] = {}
        for axis, size in zip(self._axes, shape[leading:], strict=True):
            blocks.append(self._blocks.get(axis, block) if axis.upper() in letters else 0)
            if blocks[-1]:
                sizes[axis.upper()] = -(-size // blocks[-1])
            sizes[axis] = blocks[-1] or size
        return Tiling(
            shape=tuple(shape),
            blocks=tuple(blocks),
            data_shape=(*batch, *(prod(sizes[letter] for letter in word) for word in self._words)),
            stored_shape=(*batch, *(sizes[letter] for letter in letters)),
            to_split=(*range(leading), *(leading + letters.index(letter) for letter in sizes)),
        )

    def pack(self, array: Array, block: int) -> Array:
        tiling = self.tiling(array.shape, block)
        data = aligned_zeros(tiling.data_shape, array.dtype)
        for plain, packed in _matching_views(tiling, array, data):
            _copy(plain, packed)
        return data

    def unpack(self, data: Array, shape: tuple[int, ...], block: int) -> Array:
        array = np.empty(shape, data.dtype)
        for plain, packed in _matching_views(self.tiling(shape, block), array, data):
            _copy(packed, plain)
        return array


def _matching_views(tiling: Tiling, array: Array, data: Array) -> Iterator[tuple[Array, Array]]:
    split = data.reshape(tiling.stored_shape).transpose(tiling.to_split)
    for piece in tiling.pieces():
        packed = split[piece.in_split or ...]
        yield array[piece.in_array or ...].reshape(packed.shape), packed


def _copy(source: Array, into: Array) -> None:
    """Copies with the native kernel, unless the elements are objects or of an unusual width."""
    width = source.itemsize
    if (
        source.dtype.hasobject
        or width not in (1, 2, 4, 8)
        or any(s % width for s in source.strides)
    ):
        np.copyto(into, source)
        return
    order = sorted(range(into.ndim), key=lambda axis: -abs(into.strides[axis]))
    views = [array.view(f"u{width}").transpose(order) for array in (source, into)]
    shape, strides = merge_axes(views[0].shape, [view.strides for view in views])
    # The kernel walks its last two axes in squares, so the source's fastest should be one of them.
    axes = [*sorted(range(len(shape) - 1), key=lambda axis: -abs(int(strides[0][axis]))), -1]
    source, into = (view.reshape([*map(int, shape)] or [1]).transpose(axes) for view in views)
    native.call("copy", [source], [into])
