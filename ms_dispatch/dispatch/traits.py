"""What dispatch sees of an argument: where it lives, its precision and its layout."""

from __future__ import annotations

import array as typed_arrays
import collections
import enum
import functools
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ms_dispatch.dispatch.places import dtype_of, precision_of
from ms_dispatch.dispatch.registry import Handle, WatchedRegistry
from ms_dispatch.errors import InputError, RegistrationError

_DLPACK_HOST_DEVICES = (1, 3)  # plain and pinned memory
_CONTIGUOUS, _STRIDED = ("contiguous",), ("strided",)
#: Other sequences and mappings may compute their items, so they are not searched for arrays.
_CONTAINERS: tuple[type[Collection[object]], ...] = (
    *(list, tuple, dict, collections.deque, collections.UserList, collections.UserDict),
    *(types.MappingProxyType, type({}.values())),
)
_PLAIN_TYPES = frozenset({bool, int, float, complex, str, bytes, type(None)})
_ARRAY_PROTOCOLS = (
    *("__array__", "__array_interface__", "__array_struct__", "__array_function__"),
    *("__array_namespace__", "__cuda_array_interface__", "__arrow_c_array__"),
)


class ArrayKind(enum.StrEnum):
    """What kind of object holds an array."""

    NDARRAY = "ndarray"
    #: Byte-swapped, misaligned, or of a subclass with semantics of its own.
    IRREGULAR = "irregular"
    PACKED = "packed"
    #: Another library's array in host memory.
    DLPACK = "dlpack"
    #: Another library's array elsewhere.
    DEVICE = "device"
    #: Any other holder of typed numbers, such as a pandas Series or a sparse matrix.
    ARRAY_LIKE = "array-like"
    #: A list, tuple or dict with arrays in it, at any depth.
    CONTAINER = "container"
    #: A NumPy scalar in a container.
    SCALAR = "scalar"
    #: A description of an array that the planner can give any layout.
    SPEC = "spec"


class Traits(NamedTuple):
    """All that the choice of a kernel may depend on, but for `when` and pins."""

    kind: ArrayKind
    precision: str
    layouts: tuple[str, ...]
    ndim: int
    #: The registered targets whose own array type this is.
    targets: tuple[str, ...] = ()
    #: The different kinds of array in a container.
    items: tuple[Traits, ...] = ()

    def __str__(self) -> str:
        if self.items:
            return f"container of {' and '.join(dict.fromkeys(map(str, self.items)))}"
        if self.kind is ArrayKind.ARRAY_LIKE:
            return f"{self.precision} array-like"
        return f"{self.precision} {'/'.join(self.layouts)}".strip()


class Target(NamedTuple):
    """A target whose kernels take and give arrays of their own type."""

    array_type: type
    describe: Callable[[Any], tuple[Any, str]] | None


targets = WatchedRegistry("targets", ("name",))


def register_target(
    name: str, array_type: type, describe: Callable[[Any], tuple[Any, str]] | None = None
) -> Handle:
    """Says that the kernels of target `name` take and give `array_type`, not ndarrays.

    Give `np.ndarray` for a target that works on the host's arrays, and so needs no io_copy.
    `describe(array)` gives an array's precision and layout. Without it, they are read from a
    `.dtype` that ends in a NumPy name, and from `.is_contiguous()` or `.flags` if there is one.
    """
    if not isinstance(name, str) or name in ("cpu", "reference", "any", ""):
        raise RegistrationError(f"{name!r} cannot name a target with its own array type")
    if not isinstance(array_type, type):
        raise RegistrationError(f"the arrays of target {name!r} need a class, not {array_type!r}")
    if describe is not None and not callable(describe):
        raise RegistrationError(f"describe= must be a function of an array, not {describe!r}")
    return targets.add(name, Target(array_type, describe))


def describe(argument: Any) -> Traits | None:
    """The traits of an array, or of a container of arrays; None for anything else."""
    if type(argument) in _PLAIN_TYPES:
        return None
    traits = _of_array(argument)
    if traits is None and _abilities_of(argument).is_container:
        return _of_container(tuple(dict.fromkeys(_arrays_in(argument))))
    return traits


def describe_attribute(value: Any) -> Traits | None:
    """As `describe`, for what is given by keyword: NumPy scalars are mere numbers there."""
    traits = None if isinstance(value, np.generic) else describe(value)
    if traits is None or traits.kind is not ArrayKind.CONTAINER:
        return traits
    return _of_container(tuple(item for item in traits.items if item.kind is not ArrayKind.SCALAR))


def _of_container(items: tuple[Traits, ...]) -> Traits | None:
    if not items:
        return None
    precision = "/".join(sorted({item.precision for item in items}))
    return Traits(ArrayKind.CONTAINER, precision, (), 0, items=items)


def _arrays_in(outermost: Collection[object]) -> Iterator[Traits]:
    containers, seen = [outermost], {id(outermost)}
    for container in containers:
        items = list(container.values() if isinstance(container, Mapping) else container)
        if _PLAIN_TYPES.issuperset(map(type, items)):
            continue
        for item in items:
            if type(item) in _PLAIN_TYPES:
                continue
            if traits := _of_array(item):
                is_scalar = isinstance(item, np.generic)
                yield traits._replace(kind=ArrayKind.SCALAR) if is_scalar else traits
            elif isinstance(item, _CONTAINERS) and id(item) not in seen:
                seen.add(id(item))
                containers.append(item)


def _of_array(argument: Any) -> Traits | None:
    if isinstance(argument, np.ndarray):
        return _of_ndarray(argument)
    if isinstance(argument, np.generic):
        if isinstance(argument, str | bytes):
            return None
        return Traits(ArrayKind.NDARRAY, precision_of(argument.dtype), _CONTIGUOUS, 0)
    if is_packed(argument):
        precision = precision_of(argument.data.dtype)
        return Traits(ArrayKind.PACKED, precision, (argument.layout,), len(argument.shape))
    return _of_foreign(argument) or _of_array_like(argument)


def is_packed(argument: Any) -> bool:
    return (
        isinstance(getattr(argument, "layout", None), str)
        and hasattr(argument, "__array__")
        # A pandas Series has an attribute for each of its labels.
        and hasattr(getattr(argument, "data", None), "dtype")
    )


def describe_spec(spec: Any) -> Traits | None:
    dtype = getattr(spec, "dtype", None)
    return None if dtype is None else Traits(ArrayKind.SPEC, precision_of(dtype), (), spec.ndim)


def is_foreign(array: object) -> bool:
    """Whether it is another library's array, which NumPy may view through DLPack."""
    return hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray)


def as_ndarray(array: object) -> np.ndarray[Any, Any]:
    """An ndarray takes no detour, as NumPy 2.0 cannot pass a read-only one through DLPack."""
    return host_view(array) if is_foreign(array) else np.asarray(array)


def host_view(array: Any) -> np.ndarray[Any, Any]:
    """Another library's array as an ndarray, with no copy."""
    try:
        return np.from_dlpack(array)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"cannot view a {type(array).__name__} as an ndarray: {error}") from None


def _of_ndarray(array: np.ndarray[Any, Any]) -> Traits:
    flags = array.flags
    layouts: tuple[str, ...] = _CONTIGUOUS if flags.c_contiguous else ()
    if array.ndim == 4 and np.asarray(array).transpose(0, 2, 3, 1).flags.c_contiguous:
        layouts += ("nhwc",)
    is_regular = flags.aligned and array.dtype.isnative and type(array) in (np.ndarray, np.memmap)
    kind = ArrayKind.NDARRAY if is_regular else ArrayKind.IRREGULAR
    return Traits(kind, precision_of(array.dtype), layouts or _STRIDED, array.ndim)


def _of_foreign(argument: Any) -> Traits | None:
    owners = {
        str(name): target
        for (name,) in targets
        for target in targets.lookup(name)[:1]
        if isinstance(argument, target.array_type)
    }
    has_dlpack = _abilities_of(argument).has_dlpack
    if not owners and not has_dlpack:
        return None
    reader = next((target.describe for target in owners.values() if target.describe), None)
    viewed = _viewed(argument) if has_dlpack else None
    if viewed and not reader:
        kind = ArrayKind.DLPACK if viewed.kind is ArrayKind.NDARRAY else ArrayKind.DEVICE
        return viewed._replace(kind=kind, targets=tuple(owners))
    precision, layout = (reader or _guess_place)(argument)
    kind = ArrayKind.DLPACK if viewed else ArrayKind.DEVICE
    ndim = len(getattr(argument, "shape", ()))
    return Traits(kind, _foreign_precision(precision), (layout,), ndim, tuple(owners))


def _of_array_like(argument: Any) -> Traits | None:
    abilities = _abilities_of(argument)
    if abilities.is_buffer:
        return Traits(ArrayKind.ARRAY_LIKE, _precision_of_buffer(memoryview(argument)), (), 0)
    # Sparse matrices have no protocol, and Specs have a dtype and a shape but no arithmetic.
    is_matrix = abilities.multiplies and hasattr(argument, "dtype") and hasattr(argument, "shape")
    has_interface = "__array_interface__" in getattr(argument, "__dict__", ())
    if abilities.has_array_protocol or is_matrix or has_interface:
        return Traits(ArrayKind.ARRAY_LIKE, _precision_by_name(argument), (), 0)
    return None


class _Abilities(NamedTuple):
    is_container: bool
    is_buffer: bool
    has_array_protocol: bool
    has_dlpack: bool
    multiplies: bool


def _abilities_of(argument: object) -> _Abilities:
    cls: type = type(argument)
    return _abilities_of_class(cls)


@functools.lru_cache(maxsize=256)
def _abilities_of_class(cls: type) -> _Abilities:
    """Remembered, as every call asks it of each unusual argument, such as a method's `self`."""
    return _Abilities(
        is_container=issubclass(cls, _CONTAINERS),
        is_buffer=issubclass(cls, typed_arrays.array | memoryview),
        has_array_protocol=any(hasattr(cls, name) for name in _ARRAY_PROTOCOLS),
        has_dlpack=hasattr(cls, "__dlpack_device__"),
        multiplies=hasattr(cls, "__mul__"),
    )


def _precision_of_buffer(buffer: memoryview) -> str:
    try:
        return precision_of(np.asarray(buffer).dtype)
    except (ValueError, NotImplementedError):
        return "unknown"


def _precision_by_name(array: Any) -> str:
    return str(getattr(array, "dtype", "unknown")).rpartition(".")[2]


def _viewed(array: Any) -> Traits | None:
    if array.__dlpack_device__()[0] not in _DLPACK_HOST_DEVICES:
        return None
    try:
        return _of_ndarray(host_view(array))
    except InputError:
        return None


def _guess_place(array: Any) -> tuple[Any, str]:
    if hasattr(array, "is_contiguous"):
        is_contiguous = array.is_contiguous()
    else:
        is_contiguous = getattr(getattr(array, "flags", None), "c_contiguous", True)
    return _precision_by_name(array), "contiguous" if is_contiguous else "strided"


def _foreign_precision(precision: Any) -> str:
    return precision if isinstance(precision, str) else precision_of(dtype_of(precision))
