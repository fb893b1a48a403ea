"""The form of Programs on disk: JSON rows, each of which builds one object from earlier ones.

A row is the name of a kind, and then the object's parts. A part is a number, a string, a truth or
null, or else the position of an earlier row in a list of its own. So objects stay shared, nothing
nests, and only the kinds listed here can be built.
"""

from __future__ import annotations

import dataclasses
import json
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, get_args

import numpy as np

from ms_dispatch.dispatch import Place
from ms_dispatch.dispatch.places import dtype_of
from ms_dispatch.errors import UnsupportedError
from ms_dispatch.graph import Assumptions, Declaration, Expr, Guard, Symbol
from ms_dispatch.graph.assumptions import Relation
from ms_dispatch.graph.atoms import Application, Operation
from ms_dispatch.graph.elements import Array, frozen_array
from ms_dispatch.program.kernels import (
    OBJECT_LIBRARY,
    REFERENCE_LIBRARY,
    RUNTIME_LIBRARY,
    KernelRef,
    Provider,
)
from ms_dispatch.program.padding import Padding
from ms_dispatch.program.tasks import Action, Binding, Program, Provenance, Task, describe
from ms_dispatch.program.tensors import Buffer, BufferKind, ObjectSlot, Tensor, WeightKey

_RECORDS = (
    Program,
    Task,
    Binding,
    Padding,
    Guard,
    Declaration,
    Buffer,
    Tensor,
    ObjectSlot,
    *get_args(Action),
)
#: The attributes that are the arguments of each class, in order.
_FIELDS: dict[type, list[str]] = {
    **{kind: [field.name for field in dataclasses.fields(kind)] for kind in _RECORDS},
    **{kind: [*kind._fields] for kind in (KernelRef, Provenance)},
    **{kind: ["value"] for kind in (BufferKind, Provider, Relation, Operation)},
    Symbol: ["name", "hint", "low", "high"],
    Application: ["operation", "left", "right", "hint", "low", "high"],
}
_FIELDS[Tensor].remove("items")  # Only lowerings read it.
#: The kinds whose identity means nothing, so that equal ones can share a row.
_VALUES = (tuple, float, dict, np.dtype)
_PYTHON_LIBRARIES = (RUNTIME_LIBRARY, REFERENCE_LIBRARY, OBJECT_LIBRARY)
_LITERALS = frozenset((int, bool, str, type(None)))


def encode(program: Program, objects: Sequence[object]) -> tuple[bytes, list[WeightKey]]:
    """A Program and its constant objects as text, and the weights that it names by position.

    Raises UnsupportedError for anything that only this process has, such as a Python callback.
    """
    writer = _Writer()
    for task in program.tasks:
        try:
            writer.add(task)
        except UnsupportedError as error:
            raise UnsupportedError(f"{describe(task)}: {error}") from None
    writer.add([program, *objects])
    return json.dumps(writer.rows, separators=(",", ":")).encode(), list(writer.weights)


def decode(text: bytes, weights: Sequence[WeightKey]) -> tuple[Program, list[object]]:
    """What `encode` was given, with these weights.

    The rows are trusted as code is: whoever keeps them must notice damage, and another build.
    """
    builders, built = _builders(weights), list[Any]()
    for kind, *parts in json.loads(text):
        built.append(builders[kind](*[built[x[0]] if type(x) is list else x for x in parts]))
    program, *objects = built[-1]
    return program, objects


def _builders(weights: Sequence[WeightKey]) -> dict[str, Callable[..., object]]:
    assumptions = Assumptions()
    return {
        **{kind.__name__: kind for kind in _FIELDS},
        "tuple": lambda *items: items,
        "list": lambda *items: list(items),
        "dict": lambda *pairs: dict(pairs),
        "float": lambda digits: struct.unpack("<d", bytes.fromhex(digits))[0],
        "bytes": bytes.fromhex,
        "dtype": dtype_of,
        "ndarray": _array,
        "scalar": lambda array: array[()],
        # A Place checks its names when it is called, and this process may not have a user's.
        "Place": lambda *names: tuple.__new__(Place, names),
        "WeightKey": weights.__getitem__,
        "Expr": lambda *terms: Expr({tuple(sorted(m)): c for m, c in terms}, assumptions),
    }


def _array(dtype: np.dtype[Any], shape: tuple[int, ...], elements: bytes | list[object]) -> Array:
    if isinstance(elements, bytes):
        return np.frombuffer(elements, dtype).reshape(shape)
    return frozen_array(np.array(elements, object).reshape(shape))


class _Writer:
    def __init__(self) -> None:
        self.rows: list[list[object]] = []
        self.weights: dict[WeightKey, int] = {}
        #: By its id, what refers to each object's row.
        self._references: dict[int, tuple[int]] = {}
        #: Every object that was met, so that its id stays its own.
        self._held: list[object] = []
        self._shared: dict[Hashable, tuple[int]] = {}

    def add(self, root: object) -> None:
        """Works with a stack, as buffers and dims can lie on each other as deep as a graph is."""
        references = self._references
        pending = [self._begin(root)]
        while pending:
            item, row, parts = pending[-1]
            for part in parts:
                if type(part) in _LITERALS:
                    row.append(part)
                elif known := references.get(id(part)) or self._known_dim(part):
                    row.append(known)
                else:
                    pending.append(self._begin(part))
                    break
            else:
                pending.pop()
                reference = references[id(item)] = self._finish(item, row)
                if pending:
                    pending[-1][1].append(reference)

    def _known_dim(self, part: object) -> tuple[int] | None:
        return self._shared.get((Expr, part.key)) if type(part) is Expr else None

    def _begin(self, item: object) -> tuple[object, list[object], Iterator[object]]:
        self._held.append(item)
        if type(item) is tuple:
            return item, ["tuple"], iter(item)
        kind, parts = self._take_apart(item)
        return item, [kind], iter(parts)

    def _finish(self, item: object, row: list[object]) -> tuple[int]:
        new = reference = (len(self.rows),)
        if type(item) is Expr:
            self._shared[Expr, item.key] = new
        elif isinstance(item, _VALUES):
            # True equals 1, so the types count too.
            reference = self._shared.setdefault((*row, *map(type, row)), new)
        if reference is new:
            self.rows.append(row)
        return reference

    def _take_apart(self, item: object) -> tuple[str, list[object]]:
        _refuse_what_is_alive(item)
        kind, parts = type(item).__name__, list[object]()
        if type(item) in _FIELDS:
            parts += [getattr(item, name) for name in _FIELDS[type(item)]]
        elif isinstance(item, WeightKey):
            parts.append(self.weights.setdefault(item, len(self.weights)))
        elif isinstance(item, Place):
            parts += item
        elif isinstance(item, tuple | list):
            kind, parts = "list" if isinstance(item, list) else "tuple", list(item)
        elif isinstance(item, dict | Expr):
            parts += (item.terms if isinstance(item, Expr) else item).items()
        elif isinstance(item, np.generic):
            kind, parts = "scalar", [np.asarray(item)]
        elif isinstance(item, np.ndarray):
            elements = item.ravel().tolist() if item.dtype.hasobject else item.tobytes()
            parts += item.dtype, item.shape, elements
        elif type(item) is float:
            kind, parts = "float", [struct.pack("<d", item).hex()]
        elif isinstance(item, bytes):
            parts.append(item.hex())
        elif isinstance(item, np.dtype):
            kind, parts = "dtype", [str(item)]
        elif isinstance(item, Sequence) and not isinstance(item, str):
            kind, parts = "tuple", list(item)
        else:
            raise UnsupportedError(f"a Program that holds a {kind} cannot be written")
        return kind, parts


def _refuse_what_is_alive(item: object) -> None:
    if isinstance(item, Buffer) and item.kind is BufferKind.SHARED:
        what = "memory that its runs share"
    elif not isinstance(item, KernelRef):
        return
    elif item.provider is Provider.POINTER:
        what = "a function pointer as a kernel"
    elif item.provider is Provider.PYTHON and item.library not in _PYTHON_LIBRARIES:
        what = "a Python function as a kernel"
    else:
        return
    raise UnsupportedError(f"a Program with {what} cannot be written, as no other process has it")
