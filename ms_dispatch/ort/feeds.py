"""Checks what a user feeds, and turns it into what a Program takes."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ms_dispatch.graph import Array, Declaration, Value
from ms_dispatch.graph.dtypes import dtype_named, is_numeric
from ms_dispatch.graph.limits import MAX_RANK
from ms_dispatch.ort.errors import InvalidArgument, MissingInput

_STRING_KINDS = "OUST"
_NUMPYS_OWN = 1
_MAX_NAMES_LISTED = 12


class Wrapper:
    """The base of OrtValue, which a program that feeds arrays need not load."""

    __slots__ = ()

    def _unwrapped(self) -> Any:
        raise NotImplementedError


def unwrap(value: Any) -> Any:
    """What an OrtValue holds, as a run takes it; anything else as it is."""
    return value._unwrapped() if isinstance(value, Wrapper) else value


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    """A message about a name that is none of the model's inputs or outputs."""
    import difflib

    known = list(known)
    if len(known) > _MAX_NAMES_LISTED:
        nearest = difflib.get_close_matches(str(name), known)
        return f"the model has no {kind} {name!r}; the nearest are {nearest}"
    return f"the model has no {kind} {name!r}; it has {known}"


def prepare(inputs: Sequence[Value], feeds: Mapping[str, Any]) -> list[Any]:
    """One argument for each input: numbers as contiguous arrays, and None for an empty optional."""
    if not isinstance(feeds, Mapping):
        raise InvalidArgument(f"feeds are a dict of names to arrays, not a {type(feeds).__name__}")
    declarations = {value.name: value.declared or Declaration() for value in inputs}
    for name, value in feeds.items():
        if name not in declarations and value is not None:
            raise InvalidArgument(unknown_name("input", name, declarations))
    require_all(inputs, feeds)
    return [_argument(name, feeds.get(name), declared) for name, declared in declarations.items()]


def require_all(inputs: Sequence[Value], fed: Collection[str]) -> None:
    """Raises unless each input is fed or is optional."""
    missing = [
        value.name for value in inputs if value.name not in fed and not _is_optional(value.declared)
    ]
    if missing:
        raise InvalidArgument(f"Required inputs ({missing}) are missing from the feed {list(fed)}")


def _is_optional(declared: Declaration | None) -> bool:
    return declared is not None and declared.type_name.startswith("optional(")


def _argument(name: str, value: Any, declared: Declaration) -> Any:
    if value is None and not _is_optional(declared):
        raise MissingInput(f"input {name!r}: got None, and it is not optional")
    try:
        if declared.dtype is None:
            argument = _convert(value, declared.type_name)
        else:
            argument = _tensor(unwrap(value), declared.dtype)
        # onnxruntime takes any shape for a scalar, and clients count on that.
        if declared.shape and isinstance(argument, np.ndarray):
            _check_shape(argument.shape, declared.shape)
    except InvalidArgument as error:
        raise InvalidArgument(f"input {name!r}: {error}") from None
    return argument


def _check_shape(shape: tuple[int, ...], declared: tuple[int | str | None, ...]) -> None:
    if len(shape) != len(declared):
        problem = f"rank {len(shape)} where {len(declared)} is expected"
    else:
        for axis, (size, dim) in enumerate(zip(shape, declared, strict=True)):
            if isinstance(dim, int) and size != dim:
                problem = f"size {size} on axis {axis} where {dim} is expected"
                break
        else:
            return
    raise InvalidArgument(f"got {problem}: the shape {list(shape)} does not fit {list(declared)}")


def _convert(value: Any, type_name: str) -> Any:
    """`value` as a value of a type such as "seq(tensor(float))"."""
    value = unwrap(value)
    kind, _, inner = type_name.removesuffix(")").partition("(")
    if kind == "tensor":
        return _tensor(value, dtype_named(inner))
    if kind == "optional":
        return None if value is None else _convert(value, inner)
    if kind == "seq" and isinstance(value, list | tuple):
        return [_convert(item, inner) for item in value]
    if kind == "map" and isinstance(value, list) and len(value) == 1:
        value = value[0]
    if kind == "map" and isinstance(value, Mapping):
        key_name, _, item_name = inner.partition(",")
        keys = _tensor(list(value), dtype_named(key_name)).tolist()
        return dict(zip(keys, _convert(list(value.values()), item_name), strict=True))
    if not kind:
        return _tensor(value, None)
    raise InvalidArgument(f"got a {type(value).__name__} where {type_name} is expected")


def _tensor(value: Any, dtype: np.dtype[Any] | None) -> Array:
    """An array must have the dtype already; Python and NumPy numbers are converted to it."""
    if type(value) is list and dtype is not None and dtype.kind in "iu":
        rows = _integer_rows(value, dtype)
        if rows is not None:
            return rows
    is_literal = isinstance(value, list | tuple | range | int | float | complex | np.generic)
    array = _as_array(value, dtype)
    if array.ndim > MAX_RANK:
        raise InvalidArgument(f"got rank {array.ndim}, beyond the limit of {MAX_RANK}")
    if dtype is None:
        is_text = array.dtype.kind in _STRING_KINDS
        dtype = np.dtype(object) if is_text else array.dtype.newbyteorder("=")
        if not dtype.hasobject and not is_numeric(dtype):
            raise InvalidArgument(f"ONNX has no element type for {dtype}")
    if dtype.hasobject:
        return _strings(array)
    if is_literal and array.dtype != dtype:
        return _numbers(value, array, dtype)
    if array.dtype != dtype and (array.dtype.isnative or array.dtype.newbyteorder() != dtype):
        came = array.dtype if array.ndim or array.dtype != object else type(array.item()).__name__
        raise InvalidArgument(f"got {came} where {dtype} is expected")
    return np.require(array, dtype, ["C", "A", "E"])


def _integer_rows(value: list[Any], dtype: np.dtype[Any]) -> Array | None:
    """Equally long lists of integers that fit, such as a batch of tokens, faster than by NumPy."""
    import array

    items = array.array(dtype.char)
    try:
        for row in value:
            items.fromlist(row)
    except (TypeError, OverflowError):
        return None
    if not items or len(set(map(len, value))) > 1:
        return None
    return np.frombuffer(items, dtype).reshape(len(value), -1)


def _as_array(value: Any, dtype: np.dtype[Any] | None) -> Array:
    try:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            if dtype is not None and dtype.isbuiltin == _NUMPYS_OWN:
                return np.from_dlpack(value)
            from ms_dispatch.ort.dlpack import import_array

            return import_array(value)
        # NumPy's own string types would drop trailing NULs, and turn numbers into text.
        keeps_objects = dtype is not None and dtype.hasobject and not isinstance(value, np.ndarray)
        return np.asarray(value, object if keeps_objects else None)
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise InvalidArgument(f"a {type(value).__name__} that is no array: {error}") from None


def _strings(array: Array) -> Array:
    """Other scalars among strings, such as the NaN in a gap of a column, are spelled out."""
    if array.dtype.kind not in _STRING_KINDS:
        raise InvalidArgument(f"got {array.dtype} where strings are expected")
    items = array.ravel().tolist()
    for at, item in enumerate(items):
        if isinstance(item, bytes):
            items[at] = item.decode(errors="surrogateescape")
        elif isinstance(item, str):
            continue
        elif isinstance(item, Collection):
            raise InvalidArgument(f"got {type(item).__name__} where strings are expected")
        else:
            items[at] = str(item)
    return np.array(items, object).reshape(array.shape)


def _numbers(value: Any, array: Array, dtype: np.dtype[Any]) -> Array:
    """Rounds floats to a float type. Nothing else may change its value."""
    kind, is_integral = array.dtype.kind, dtype.kind == "b" or "int" in dtype.name
    if kind == "O" or (kind == "f" and is_integral):
        # NumPy makes objects, or floats, of integers that no one type of its own holds.
        exact = np.asarray(value, object)
        if all(isinstance(item, int | np.integer) for item in exact.flat):
            array, kind = exact, "i"
    allowed = "biu" if is_integral else "biufVc" if dtype.kind == "c" else "biufV"
    if array.size and kind not in allowed:
        came = {"f": "floats", "c": "complex numbers", "U": "strings"}.get(kind, "other objects")
        raise InvalidArgument(f"got {came} where {dtype} is expected")
    try:
        with np.errstate(over="ignore"):
            converted = array.astype(dtype, order="C")
    except OverflowError:
        raise InvalidArgument(f"got an integer that does not fit {dtype}") from None
    if is_integral and not np.array_equal(converted, array):
        raise InvalidArgument(f"got {array[converted != array][0]}, which does not fit {dtype}")
    return converted
