"""DLPack in the forms that NumPy lacks: bare capsules, older producers, bfloat16 and float8.

NumPy still makes and consumes each capsule, and so owns the memory. For a type that it does not
know, it is shown unsigned integers of the same width.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from ms_dispatch.graph.dtypes import dtype_named, onnx_name
from ms_dispatch.graph.elements import Array
from ms_dispatch.ort.errors import NotExportable, RuntimeException, WrongType

_UNSIGNED = 1
_READ_ONLY_FLAG = 1
_NUMPY_READS_VERSIONED = np.lib.NumpyVersion(np.__version__) >= "2.1.0"
_HOST_DEVICE = (1, 0)
_LEGACY, _VERSIONED = b"dltensor", b"dltensor_versioned"
#: DLPack's code and width for each of ONNX's types that NumPy cannot exchange.
_EXTRA_TYPES = {
    "bfloat16": (4, 16),
    "float8e4m3fn": (10, 8),
    "float8e4m3fnuz": (11, 8),
    "float8e5m2": (12, 8),
    "float8e5m2fnuz": (13, 8),
    "float8e8m0": (14, 8),
}
_EXTRA_NAMES = {code: name for name, code in _EXTRA_TYPES.items()}

_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """The start of a DLTensor, with which a DLManagedTensor begins."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _VersionedTensor(ctypes.Structure):
    """The start of a DLManagedTensorVersioned."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


class _Producer:
    """Hands NumPy a capsule that is already made."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: object) -> object:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _HOST_DEVICE


class _Writable:
    """Shows an array's memory to NumPy as writable, and keeps it alive."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self.__array_interface__ = {**array.__array_interface__, "data": (array.ctypes.data, False)}


def import_array(source: object) -> Array:
    """An array on the memory of a producer, or of a capsule, which this uses up."""
    capsule = _capsule_of(source)
    tensor, flags = _contents(capsule)
    code = tensor.code
    name = _EXTRA_NAMES.get((code, tensor.bits))
    if name:
        tensor.code = _UNSIGNED
    try:
        array: Array = np.from_dlpack(_Producer(capsule))  # type: ignore[arg-type]
    except (BufferError, RuntimeError) as error:
        tensor.code = code
        raise RuntimeException(f"this DLPack tensor cannot be read: {error}") from None
    # A legacy capsule cannot say that it is read-only, so NumPy assumes that it is.
    if not array.flags.writeable and not flags & _READ_ONLY_FLAG:
        array = np.asarray(_Writable(array))
    return array.view(dtype_named(name)) if name else array


def export_array(array: Array, **options: Any) -> object:
    """A capsule on the array's memory. The options are those of `__dlpack__`."""
    extra = _EXTRA_TYPES.get(onnx_name(array.dtype))
    shown = array.view(f"u{array.itemsize}") if extra else array
    try:
        capsule = shown.__dlpack__(**options)
    except BufferError as error:
        raise NotExportable(f"DLPack cannot carry this tensor of {array.dtype}: {error}") from None
    if extra:
        tensor, _ = _contents(capsule)
        tensor.code = extra[0]
    return capsule


def _capsule_of(source: object) -> object:
    export = getattr(source, "__dlpack__", None)
    if export is None:
        return source
    try:
        return export(max_version=(1, 1)) if _NUMPY_READS_VERSIONED else export()
    except TypeError:  # This is how the protocol tells a producer from before version 1.
        return export()


def _contents(capsule: object) -> tuple[_Tensor, int]:
    """The tensor in a capsule, where it lies, and its flags."""
    if _is_capsule(capsule, _LEGACY):
        return _Tensor.from_address(_capsule_pointer(capsule, _LEGACY)), 0
    if not _is_capsule(capsule, _VERSIONED):
        raise WrongType(
            f"expected a DLPack producer or an unused capsule, not a {type(capsule).__name__}"
        )
    managed = _VersionedTensor.from_address(_capsule_pointer(capsule, _VERSIONED))
    if managed.major != 1:
        raise RuntimeException(f"version {managed.major} of DLPack is not supported")
    return managed.tensor, managed.flags
