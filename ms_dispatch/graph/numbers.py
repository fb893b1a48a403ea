"""An attribute's list of numbers that is too long to be worth a Python object for each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from ms_dispatch.graph.elements import Array, frozen_array

Derived = TypeVar("Derived")


class Numbers(Sequence[Any]):
    """Reads and compares as the tuple of those numbers. NumPy takes it as the array."""

    def __init__(self, array: Array) -> None:
        self._array = frozen_array(array)
        self._derived: tuple[Sequence[object], Any] | None = None

    def derive(self, others: Sequence[object], compute: Callable[[], Derived]) -> Derived:
        """What `compute` made of this list and the `others`, kept while those are the same ones."""
        known = self._derived
        if known is None or [*map(id, known[0])] != [*map(id, others)]:
            known = self._derived = others, compute()
        result: Derived = known[1]
        return result

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        widest = np.float64 if self._array.dtype.kind == "f" else np.int64
        return np.array(self._array, dtype or widest, copy=copy)

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, index: Any) -> Any:
        found = self._array[index].tolist()
        return tuple(found) if isinstance(index, slice) else found

    def __iter__(self) -> Iterator[Any]:
        return iter(self._array.tolist())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple | Numbers) and tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return repr(tuple(self))
