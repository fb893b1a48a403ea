"""Looks elements up in a list that an op has as an attribute."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from ms_dispatch.errors import InputError
from ms_dispatch.graph import Array, Value
from ms_dispatch.opdef.definition import Builder
from ms_dispatch.operators.ml import _ml as ml

_NAN = object()
#: Keys are searched for as float64, which tells integers apart up to here.
_MAX_EXACT = 2**53
#: Integer keys index a table, unless that would be this many times as long as they are.
_MAX_SPREAD = 8


class Vocabulary:
    """Keys by position. Of equal keys the last counts, and a NaN finds any NaN."""

    def __init__(self, keys: Sequence[Hashable]) -> None:
        self._sample = keys[0] if len(keys) else None
        self.has_strings = isinstance(self._sample, str)
        self.index = {key if key == key else _NAN: at for at, key in enumerate(keys)}

    def positions(self, x: Array) -> Array:
        """Where each element of `x` is, or -1."""
        if self.index and self.has_strings != (x.dtype.kind in "OUT"):
            raise InputError(f"{x.dtype} cannot be looked up among keys such as {self._sample!r}")
        find = self.index.get
        found = [find(item if item == item else _NAN, -1) for item in x.ravel().tolist()]
        return np.array(found, np.intp).reshape(x.shape)


class Translation(Vocabulary):
    """A value for each key, and a default for all else."""

    def __init__(
        self,
        keys: Sequence[Hashable],
        values: Sequence[object] | Array,
        default: object,
        dtype: DTypeLike,
    ) -> None:
        if len(keys) != len(values):
            raise InputError(f"there are {len(keys)} keys and {len(values)} values")
        super().__init__(keys)
        self._table = np.array([*values, default], dtype)
        #: As `native.objects.translate` takes them.
        self.settings = self.index, self.has_strings, self._table

    def __call__(self, x: Array) -> Array:
        return self._table[self.positions(x).ravel()].reshape(x.shape)

    def as_nodes(self, g: Builder, x: Value) -> Value | None:
        """The same as ops on arrays, where the keys and `x` are numbers."""
        numbers = {key: at for key, at in self.index.items() if key is not _NAN}
        if self.has_strings or not numbers or ml.spec_of(x).dtype.kind not in "if":
            return None
        keys, places = np.array([*numbers]), np.array([*numbers.values()])
        if keys.dtype.kind == "i" and not -_MAX_EXACT < keys.min() <= keys.max() < _MAX_EXACT:
            return None
        are_integers = keys.dtype.kind == ml.spec_of(x).dtype.kind == "i"
        if are_integers and np.ptp(keys) < _MAX_SPREAD * len(keys):
            return self._indexed(g, ml.cast(g, x, np.int64), keys, places)
        return self._searched(g, ml.cast(g, x, np.float64), keys.astype(np.float64), places)

    def _indexed(self, g: Builder, x: Value, keys: Array, places: Array) -> Value:
        before, beyond = int(keys.min()) - 1, int(keys.max()) + 1
        spread = np.full(beyond + 1 - before, -1)
        spread[keys - before] = places
        at = g.add("Sub", g.add("Min", g.add("Max", x, before), beyond), before)
        return g.add("Gather", self._table[spread], at)

    def _searched(self, g: Builder, x: Value, keys: Array, places: Array) -> Value:
        order = np.argsort(keys)
        at = g.add("ms_dispatch::SearchSorted", keys[order], x)
        is_found = g.add("Equal", g.add("Gather", np.append(keys[order], np.nan), at), x)
        place = g.add("Where", is_found, g.add("Gather", np.append(places[order], -1), at), -1)
        if _NAN in self.index:
            place = g.add("Where", g.add("IsNaN", x), np.array(self.index[_NAN]), place)
        return g.add("Gather", self._table, place)
