"""Makes other calls from an example: in another precision, size or arrangement."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ms_dispatch.dispatch.comparison import Array
from ms_dispatch.dispatch.entries import KernelEntry
from ms_dispatch.dispatch.matching import wanted_place
from ms_dispatch.dispatch.places import ANY, dtype_of, is_floating
from ms_dispatch.dispatch.signatures import Arguments, Keywords, Slot

#: Nothing, less than a vector, whole vectors, and just past one of each width or an unrolled loop.
_SIZES = (0, 1, 2, 3, 7, 9, 17, 33, 64, 65, 129)
#: No array grows beyond this many elements, or twice the example's.
_MAX_ELEMENTS = 1 << 16


class Example(NamedTuple):
    """The arguments and the attributes of a call."""

    arguments: Arguments
    attributes: Keywords

    def mapped(self, change: Callable[[Slot, Array], Any]) -> Example:
        """With each array replaced, those in lists, tuples and dicts included."""

        def visit(slot: Slot, value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(visit(slot, item) for item in value)
            if type(value) is dict:
                return {key: visit(slot, item) for key, item in value.items()}
            if isinstance(value, np.generic) and isinstance(slot, int):
                return change(slot, np.asarray(value))[()]
            return change(slot, value) if type(value) is np.ndarray else value

        return Example(
            [visit(slot, value) for slot, value in enumerate(self.arguments)],
            {name: visit(name, value) for name, value in self.attributes.items()},
        )

    def shapes(self) -> list[tuple[int, ...]]:
        found: list[tuple[int, ...]] = []

        def note(slot: Slot, array: Array) -> Array:
            found.append(array.shape)
            return array

        self.mapped(note)
        return found


def in_precision_of(kernel: KernelEntry, example: Example) -> Example:
    """With each array of numbers in the dtype that the kernel asks of it."""

    def cast(slot: Slot, array: Array) -> Array:
        precision = wanted_place(kernel, slot).precision
        is_attribute = kernel.op.builtin and isinstance(slot, str)
        if precision == ANY or is_attribute or array.dtype.kind in "OSU":
            return array
        dtype = dtype_of(precision)
        with np.errstate(all="ignore"):
            return (array.real if dtype.kind != "c" else array).astype(dtype, copy=False)

    return example.mapped(cast)


def resizings(example: Example) -> Iterator[tuple[int, int, Example]]:
    """Each size in the example, another, and the example with all axes of that size changed.

    Elements are dropped or repeated, so they keep their range and their order.
    """
    shapes = example.shapes()
    limit = max([_MAX_ELEMENTS, *(2 * math.prod(shape) for shape in shapes)])
    for old in sorted({size for shape in shapes for size in shape} - {0}, reverse=True):
        for new in sorted({*_SIZES, old - 1, old + 1} - {old}):
            if all(math.prod(new if n == old else n for n in shape) <= limit for shape in shapes):
                yield old, new, _resized(example, old, new)


def _resized(example: Example, old: int, new: int) -> Example:
    indices = np.arange(new) * old // max(new, old)

    def resize(slot: Slot, array: Array) -> Array:
        for axis, size in enumerate(array.shape):
            if size == old:
                array = array.take(indices, axis)
        return array

    return example.mapped(resize)


def nudged(example: Example, seed: int) -> Example:
    """With each float a few roundings further from zero."""
    random = np.random.default_rng(seed)

    def nudge(slot: Slot, array: Array) -> Array:
        if array.dtype.kind != "c" and not is_floating(array.dtype.name):
            return array
        with np.errstate(all="ignore"):
            steps = random.integers(0, 4, array.shape) * np.spacing(np.abs(array)) * np.sign(array)
            return np.where(np.isfinite(steps), array + steps, array).astype(array.dtype)

    return example.mapped(nudge)


def _strided(array: Array) -> Array:
    roomy = np.zeros((*array.shape[:-1], 2 * array.shape[-1] + 1), array.dtype)
    view = roomy[..., 1::2]
    view[...] = array
    return view


def _channels_last(array: Array) -> Array:
    if array.ndim != 4:
        return array.copy()
    return array.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)


_ARRANGEMENTS: dict[str, Callable[[Array], Array]] = {
    "contiguous": np.ascontiguousarray,
    "Fortran-ordered": np.asfortranarray,
    "strided": _strided,
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "channels-last": _channels_last,
}


def arrangements(arguments: Arguments) -> Iterator[tuple[str, list[Any]]]:
    """The arguments as given, and then with each other arrangement of their elements."""

    def strides(values: Sequence[Any]) -> list[Any]:
        return [value.strides for value in values if isinstance(value, np.ndarray)]

    yield "", list(arguments)
    seen = [strides(arguments)]
    for name, arrange in _ARRANGEMENTS.items():
        arranged = [arrange(x) if type(x) is np.ndarray and x.ndim else x for x in arguments]
        if strides(arranged) not in seen:
            seen.append(strides(arranged))
            yield name, arranged
