"""The form of Programs on disk: JSON rows, each of which builds one object from earlier ones.

A row is the name of a kind, and then the object's parts. A part is a number, a string, a truth or
null, or else the position of an earlier row in a list of its own. So objects stay shared, nothing
nests, and only the kinds listed here can be built.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import struct
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, get_args

import numpy as np

from ms_dispatch.dispatch import Place
from ms_dispatch.dispatch.places import dtype_of, precision_of
from ms_dispatch.errors import UnsupportedError
from ms_dispatch.graph import Assumptions, Declaration, Expr, Guard, Symbol
from ms_dispatch.graph.assumptions import Relation
from ms_dispatch.graph.atoms import Application, Operation
from ms_dispatch.graph.elements import Array, frozen_array
from ms_dispatch.program._rows import RowWriter
from ms_dispatch.program.kernels import (
    OBJECT_LIBRARY,
    REFERENCE_LIBRARY,
    RUNTIME_LIBRARY,
    KernelRef,
    Provider,
)
from ms_dispatch.program.memory import BufferKind, WeightKey
from ms_dispatch.program.padding import Padding
from ms_dispatch.program.tasks import (
    Action,
    Binding,
    NativeCall,
    Program,
    Provenance,
    Task,
    describe,
)
from ms_dispatch.program.tensors import Buffer, ObjectSlot, Tensor

_RECORDS = (
    Program,
    Task,
    Binding,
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
    **{kind: [*kind._fields] for kind in (KernelRef, Padding, Provenance)},
    **{kind: ["value"] for kind in (BufferKind, Provider, Relation, Operation)},
    Symbol: ["name", "hint", "low", "high"],
    Application: ["operation", "left", "right", "hint", "low", "high"],
}
_FIELDS[Tensor].remove("items")  # Only lowerings read it.
#: For the kinds that a Program has many of, what gives all those attributes at once.
_PARTS: dict[type, Callable[[Any], Sequence[object]]] = {
    kind: attrgetter(*_FIELDS[kind]) for kind in (Task, NativeCall, Provenance, Buffer, Tensor)
}
#: Of the others, the kinds whose identity means nothing, so that equal ones can share a row.
_VALUES = (tuple, float, dict, np.dtype, Expr)
_PYTHON_LIBRARIES = (RUNTIME_LIBRARY, REFERENCE_LIBRARY, OBJECT_LIBRARY)


def encode(program: Program, objects: Sequence[object]) -> tuple[bytes, list[WeightKey]]:
    """A Program and its constant objects as text, and the weights that it names by position.

    Raises UnsupportedError for anything that only this process has, such as a Python callback.
    """
    weights: dict[WeightKey, int] = {}
    writer = RowWriter(functools.partial(_take_apart, weights), _PARTS, _VALUES)
    for task in program.tasks:
        try:
            writer.add(task)
        except UnsupportedError as error:
            raise UnsupportedError(f"{describe(task)}: {error}") from None
    writer.add([program, *objects])
    return writer.text(), list(weights)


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


def _take_apart(weights: dict[WeightKey, int], item: object) -> tuple[str, list[object]]:
    kind = type(item).__name__
    if (names := _FIELDS.get(type(item))) is not None:
        _refuse_what_is_alive(item)
        return kind, [getattr(item, name) for name in names]
    parts: list[object] = []
    if isinstance(item, WeightKey):
        parts.append(weights.setdefault(item, len(weights)))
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
        kind, parts = "dtype", [precision_of(item)]
    elif isinstance(item, Sequence) and not isinstance(item, str):
        kind, parts = "tuple", list(item)
    else:
        raise UnsupportedError(f"a Program that holds a {kind} cannot be written")
    return kind, parts


def _refuse_what_is_alive(item: object) -> None:
    if item is BufferKind.SHARED:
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
