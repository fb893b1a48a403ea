"""A linked plan as plain values, and its Program back from those.

Linking takes longer than all the rest of a warm start, so the linker's tables are kept too, by
columns. Where a column holds what is alive, it has positions in a list of recipes instead.
"""

from __future__ import annotations

import dataclasses
import marshal
import weakref
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ms_dispatch.dispatch.places import precision_of
from ms_dispatch.graph import Array, Constant
from ms_dispatch.program import (
    Call,
    Deferred,
    KernelRef,
    NativeCall,
    Program,
    Provider,
    PythonCall,
    Tensor,
    WeightKey,
)
from ms_dispatch.program.encoding import decode, encode
from ms_dispatch.program.inputs import is_numeric_array
from ms_dispatch.program.kernels import OBJECT_LIBRARY
from ms_dispatch.runtime.cache.entry import Route, StoredPlan
from ms_dispatch.runtime.cache.files import digest_of
from ms_dispatch.runtime.cache.key import key_of
from ms_dispatch.runtime.externals import Externals, Plan
from ms_dispatch.runtime.image import Image
from ms_dispatch.storage.weights import WeightStore, sources

#: The fields of an Image that the process which loads it supplies.
_SUPPLIED = ("plan", "continuations", "reporter", "threads", "guard_bytes")
_PLAIN = frozenset((int, bool, str, type(None)))
#: By its id, the digest of each weight that is alive. Plans share most of theirs.
_digests: dict[int, tuple[bytes, weakref.ref[Array]]] = {}


class _Bound:
    """The kernel on objects that a step calls."""

    def __init__(self, step: int, kernel: Any) -> None:
        self.step, self.kernel = step, kernel


class _NeedsLinking(Exception):
    """An Image holds something for which there is no recipe."""


def flatten(
    image: Image, route: Route, arguments: Sequence[object] | None
) -> tuple[StoredPlan, dict[bytes, memoryview]]:
    """The plan that was made for these arguments, or for made-up ones, and its weights.

    Raises UnsupportedError where it needs what only this process has.
    """
    program, externals = image.plan
    text, keys = encode(program, externals.objects)
    arrays = [externals.weights[key].array for key in keys]
    numbers: dict[int, int] = {}
    weights = [
        (
            _digest(x),
            precision_of(x.dtype),
            x.shape,
            numbers.setdefault(source, len(numbers)),
            layout,
            part,
        )
        for x, (source, layout, part) in zip(arrays, keys, strict=True)
    ]
    try:
        tables = marshal.dumps(_Tables(image, [digest for digest, *_ in weights]).flattened())
    except _NeedsLinking:
        tables = b""
    goes_on = bool(image.continuations)
    plan = {
        "name": key_of(route, digest_of(text), weights),
        "route": route,
        "weights": weights,
        "program": text,
        "tables": tables,
        "continuations": len(image.continuations),
        "handovers": handovers(program),
        "example": _example(program, arguments) if goes_on and arguments is not None else None,
    }
    size = len(marshal.dumps(plan))
    return {**plan, "size": size}, {_digest(x): _bytes_of(x) for x in arrays}


def restore(stored: StoredPlan, arrays: Sequence[Array]) -> Plan:
    """Sources get new numbers, as the old ones may be in use here."""
    numbers = defaultdict[int, int](sources.__next__)
    keys = [WeightKey(numbers[source], *rest) for _, _, _, source, *rest in stored["weights"]]
    program, objects = decode(stored["program"], keys)
    weights = WeightStore(zip(keys, map(Constant, arrays), strict=True))
    return Plan(program, Externals(weights, objects))


def handovers(program: Program) -> list[object]:
    """What a Program gives to each of its continuations."""
    return [
        (
            task.action.continuation,
            task.provenance.nodes,
            [
                (precision_of(x.dtype), x.ndim) if isinstance(x, Tensor) else None
                for x in task.inputs
            ],
        )
        for task in program.tasks
        if isinstance(task.action, Deferred | Call)
    ]


def _example(program: Program, arguments: Sequence[object]) -> list[object]:
    """Enough of the arguments to plan the same again: no elements but those that the plan read."""
    read = {binding.input for binding in program.bindings if binding.element is not None}
    return [
        (precision_of(x.dtype), x.shape, x.tobytes() if at in read else b"")
        if is_numeric_array(x)
        else None
        for at, x in enumerate(arguments)
    ]


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _digest(array: Array) -> bytes:
    identity, known = id(array), _digests
    if identity not in known:
        watch = weakref.ref(array, lambda _: known.pop(identity, None))
        known[identity] = digest_of(_bytes_of(array)), watch
    return known[identity][0]


class _Tables:
    def __init__(self, image: Image, weights: Sequence[bytes]) -> None:
        self._image = image
        self._weights = {digest: at for at, digest in enumerate(weights)}
        self._continuations = {id(each): at for at, each in enumerate(image.continuations)}
        self._recipes: dict[tuple[object, ...], int] = {}

    def flattened(self) -> tuple[Any, ...]:
        """The recipes; the fields that are plain; and the columns of those that are tables."""
        plain, tables = {}, {}
        for field in dataclasses.fields(self._image):
            value = self._steps() if field.name == "steps" else getattr(self._image, field.name)
            if field.name in _SUPPLIED:
                continue
            if isinstance(value, list) and value and isinstance(value[0], tuple):
                tables[field.name] = list(map(self._column, zip(*value, strict=True)))
            else:
                plain[field.name] = _plain(value)
        return list(self._recipes), plain, tables

    def _steps(self) -> list[tuple[object, ...]]:
        """With each kernel in place of its address or its function, which end a row."""
        rows: list[tuple[object, ...]] = []
        for row, task in zip(self._image.steps, self._image.plan.program.tasks, strict=True):
            if isinstance(task.action, NativeCall):
                if task.action.attributes:
                    raise _NeedsLinking
                rows.append((*row[:-2], task.action.kernel, list))
                continue
            if isinstance(task.action, PythonCall):
                if task.action.kernel.library != OBJECT_LIBRARY:
                    raise _NeedsLinking
                row = row._replace(subject=_Bound(len(rows), row.subject))
            elif row.kernel_address:
                raise _NeedsLinking
            rows.append(row)
        return rows

    def _column(self, cells: tuple[object, ...]) -> tuple[bool, object]:
        """Whether it holds recipes, and its cells."""
        try:
            return False, _plain(cells)
        except _NeedsLinking:
            distinct = {id(cell): cell for cell in cells}
            positions = {
                identity: self._recipes.setdefault(self._recipe(cell), len(self._recipes))
                for identity, cell in distinct.items()
            }
            return True, [positions[id(cell)] for cell in cells]

    def _recipe(self, cell: object) -> tuple[object, ...]:
        if isinstance(cell, np.dtype):
            return "dtype", str(cell)
        if isinstance(cell, np.ndarray) and _digest(cell) in self._weights:
            return "weight", self._weights[_digest(cell)]
        if id(cell) in self._continuations:
            return "continuation", self._continuations[id(cell)]
        if cell is list:
            return ("no attributes",)
        if isinstance(cell, _Bound):
            from ms_dispatch.runtime.cache import bindings

            with suppress(ValueError):
                return "objects", cell.step, bindings.stored(cell.kernel)
        if isinstance(cell, KernelRef):
            if cell.provider is Provider.BUILT_IN:
                return "kernel", cell.name, cell.cpu_features
            raise _NeedsLinking
        return "plain", _plain(cell)


def _plain(value: object) -> object:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, (int, np.integer)):
        return int(value)
    if isinstance(value, (list, tuple)):
        return tuple(value if _PLAIN.issuperset(map(type, value)) else map(_plain, value))
    raise _NeedsLinking
