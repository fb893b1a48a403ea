"""The weight store: the arrays that a Program's constant buffers name by key."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping
from math import prod

from ms_dispatch.graph import Constant
from ms_dispatch.graph.elements import Array
from ms_dispatch.program import Buffer, BufferKind, WeightKey

#: The numbers of sources. Plans may share constants, so these are unique in the process.
sources = itertools.count()


class WeightStore(dict[WeightKey, Constant]):
    """The constants of one Program. A key means the same array in every store of a process."""

    def __init__(self, constants: Iterable[tuple[WeightKey, Constant]] = ()) -> None:
        super().__init__(constants)
        self._buffers: dict[WeightKey, Buffer] = {}

    def buffer(self, constant: Constant) -> Buffer:
        """The one buffer of a constant, whose value lowerings can see."""
        key, _ = _lineage(constant)
        if key not in self._buffers:
            size = prod(constant.shape) * constant.dtype.itemsize
            self[key], self._buffers[key] = (
                constant,
                Buffer(BufferKind.CONSTANT, size, constant, key),
            )
        return self._buffers[key]

    def hide_values(self) -> None:
        """Leaves the buffers with nothing but their keys, as a finished Program has them."""
        for buffer in self._buffers.values():
            buffer.constant = None


def in_layout(
    source: Constant, layout: str, arrange: Callable[[], Mapping[str, Array]], tag: Hashable = None
) -> Mapping[str, Constant]:
    """The parts of `source` in a layout, by name. All plans share what `arrange` gives once.

    `tag` tells apart layouts that are spelled alike, such as two registrations of one name.
    """

    def make() -> dict[str, Constant]:
        parts = {name: Constant(array) for name, array in arrange().items()}
        origin, taken = _lineage(source)
        path = "/".join(filter(None, (origin.layout, origin.part, layout)))
        while path in taken:
            path += "'"
        taken.add(path)
        for name, part in parts.items():
            _lineage(part, (WeightKey(origin.source, path, name), taken))
        return parts

    return source.derive((layout, tag), make)


def _lineage(
    constant: Constant, given: tuple[WeightKey, set[str]] | None = None
) -> tuple[WeightKey, set[str]]:
    """A constant's key, and the layouts that its source has. By default it is a source itself."""
    return constant.derive(WeightKey, lambda: given or (WeightKey(next(sources)), set()))
