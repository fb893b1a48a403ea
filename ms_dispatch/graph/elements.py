"""The elements of a constant, which are either kept or worked out again when they are needed."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]


class Elements:
    """A read-only array, with the step that made it from the `sources` where there is one.

    A constant owns what is derived from it, so a step refers to its sources' Elements and not to
    the constants: that would be a cycle, and keep a dropped session's weights until a collection.
    """

    __slots__ = ("_array", "_compute", "_is_intermediate", "_last", "_sources")

    def __init__(
        self,
        array: Array,
        compute: Callable[..., Array] | None = None,
        sources: Sequence[Elements] = (),
    ) -> None:
        self._array: Array | None = array
        self._last: weakref.ref[Array] | None = weakref.ref(array)
        self._compute, self._sources = compute, tuple(sources)
        #: Whether only further steps have read it so far.
        self._is_intermediate = compute is not None

    @property
    def at_hand(self) -> Array | None:
        """The array, if anything still holds it."""
        last = self._last
        return None if last is None else last()

    def read(self) -> Array:
        """The array. The result of a step is kept from now on, as the plan itself uses it."""
        array = self._array
        if array is None:
            array = self._rebuild()
        if self._is_intermediate:
            self._array, self._is_intermediate = array, False
        return array

    def consume(self) -> Array:
        """The array, for a further step. An intermediate result is not kept after that."""
        array = self._rebuild()
        if self._is_intermediate:
            self._array = None
        return array

    def release(self, restore: Callable[[], Array]) -> None:
        """Lets go of the array for good: `restore` rebuilds it for each read."""
        self._compute, self._sources = restore, ()
        self._array, self._last, self._is_intermediate = None, None, False

    def _rebuild(self) -> Array:
        """Repeats each missing step once, and holds a result only until its last reader has run."""
        if (array := self.at_hand) is not None:
            return array
        arrays, steps = self._missing_steps()
        readers = Counter(source for step in steps for source in step._sources)
        for step in steps:
            assert step._compute is not None
            arrays[step] = frozen_array(step._compute(*(arrays[each] for each in step._sources)))
            step._last = weakref.ref(arrays[step])
            for source in step._sources:
                readers[source] -= 1
                if not readers[source]:
                    del arrays[source]
        return arrays[self]

    def _missing_steps(self) -> tuple[dict[Elements, Array], list[Elements]]:
        """The arrays to start from, and the steps in order. A chain can be as long as a graph."""
        arrays: dict[Elements, Array] = {}
        steps: dict[Elements, None] = {}
        pending = [self]
        while pending:
            top = pending[-1]
            array = top.at_hand
            waiting = [each for each in top._sources if each not in arrays and each not in steps]
            if array is not None:
                arrays[pending.pop()] = array
            elif waiting:
                pending += waiting
            else:
                steps[pending.pop()] = None
        return arrays, list(steps)


def frozen_array(array: Array) -> Array:
    """A read-only view of `array`, or of a copy that is C-contiguous, aligned and native."""
    array = np.asarray(array, order="C")
    if not (array.dtype.isnative and array.flags.aligned):
        array = array.astype(array.dtype.newbyteorder("="))
    array = array.view()
    array.flags.writeable = False
    return array
