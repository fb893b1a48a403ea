"""OrtValue: onnxruntime's wrapper round an array, a sequence or an empty optional."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from ms_dispatch.errors import UnsupportedError
from ms_dispatch.graph import Array
from ms_dispatch.graph.dtypes import dtype_of, number_of, onnx_name
from ms_dispatch.graph.limits import MAX_RANK
from ms_dispatch.importer.bits import bits_of, pack_bits, stored_size, unpack_bits
from ms_dispatch.ort.environment import require_cpu
from ms_dispatch.ort.errors import (
    NotAnOrtValue,
    NotExportable,
    RuntimeException,
    WrongType,
    WrongValue,
)
from ms_dispatch.ort.feeds import Wrapper

if TYPE_CHECKING:
    from ms_dispatch.ort.memory import OrtMemoryInfo

_INTEGER_TYPES = (int, np.integer)


def as_dtype(element_type: Any) -> np.dtype[Any]:
    """onnxruntime takes a NumPy type or ONNX's number for it."""
    try:
        if isinstance(element_type, _INTEGER_TYPES):
            return dtype_of(int(element_type))
        return _onnx_dtype(np.dtype(element_type))
    except (TypeError, ValueError, UnsupportedError):
        raise RuntimeException(f"{element_type!r} is none of ONNX's element types") from None


@functools.lru_cache
def _onnx_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype_of(number_of(dtype))


def as_shape(shape: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise WrongType(f"a shape is a sequence of integers, not {shape!r}") from None
    is_too_large = len(sizes) > MAX_RANK or prod(filter(None, sizes)) > sys.maxsize // 16
    if is_too_large or (sizes and min(sizes) < 0):
        raise RuntimeException(f"no tensor can have the shape {list(sizes)}")
    return sizes


class NarrowTensor:
    """Elements of under 8 bits, packed in memory as ONNX packs them."""

    __slots__ = ("dtype", "memory", "shape")

    def __init__(self, memory: Array, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self.memory, self.dtype, self.shape = memory, dtype, shape

    def unpacked(self) -> Array:
        """A copy, which is read-only because a write to it would be lost."""
        array = unpack_bits(self.memory, self.dtype, prod(self.shape)).reshape(self.shape)
        array.flags.writeable = False
        return array


_TENSOR_TYPES = (np.ndarray, NarrowTensor)


def tensor_in(memory: Array, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array | NarrowTensor:
    """The tensor that these bytes hold."""
    if bits_of(dtype) < 8:
        return NarrowTensor(memory, dtype, shape)
    return np.ndarray(shape, dtype, memory)


class OrtValue(Wrapper):
    """A value that a session takes or gives. One made from an array shares its memory."""

    __slots__ = ("__weakref__", "_content")

    def __init__(self, ortvalue: Any, numpy_obj: Array | None = None) -> None:
        self._content: Any = ortvalue._content if isinstance(ortvalue, OrtValue) else ortvalue

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        require_cpu(device_type, device_id)
        if not hasattr(numpy_obj, "__array__"):
            raise RuntimeException(f"expected an array, not a {type(numpy_obj).__name__}")
        array = np.asarray(numpy_obj, order="C")
        as_dtype(array.dtype)
        return cls(array)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> OrtValue:
        """Reads the array's bits as another type of the same width, such as bfloat16.

        For a type of under 8 bits, the array has the tensor's shape, and its first bytes hold
        the packed elements.
        """
        if not isinstance(data, np.ndarray):
            raise WrongType(f"expected an array, not a {type(data).__name__}")
        dtype, array = as_dtype(onnx_element_type), np.asarray(data, order="C")
        if dtype.itemsize != array.itemsize or dtype.hasobject or array.dtype.hasobject:
            raise WrongValue(f"an array of {array.dtype} cannot be read as {dtype}")
        if array.dtype == dtype:
            return cls(array)
        memory = array.reshape(-1).view(np.uint8)[: stored_size(dtype, array.size)]
        return cls(tensor_in(memory, dtype, array.shape))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> OrtValue:
        """A tensor of zeros. `memory_info`, which is always the host's, overrules the device."""
        require_cpu(device_type if memory_info is None else memory_info.name, device_id)
        dtype, sizes = as_dtype(element_type), as_shape(shape)
        if dtype.hasobject:
            raise RuntimeException("a tensor of strings cannot be made from a shape")
        try:
            memory = np.zeros(stored_size(dtype, prod(sizes)), np.uint8)
        except MemoryError:
            raise RuntimeException(f"there is not enough memory for {dtype}{list(sizes)}") from None
        return cls(tensor_in(memory, dtype, sizes))

    @classmethod
    def from_dlpack(cls, data: Any) -> OrtValue:
        """Shares the memory of a DLPack producer, or of a capsule."""
        from ms_dispatch.ort.dlpack import import_array

        return cls(import_array(data))

    def to_dlpack(self) -> object:
        return self.__dlpack__()

    def numpy(self) -> Array:
        """The array itself, not a copy, unless its elements are packed."""
        tensor = self._tensor()
        return tensor.unpacked() if isinstance(tensor, NarrowTensor) else tensor

    def update_inplace(self, data: Array | OrtValue) -> None:
        if not hasattr(data, "__array__"):
            raise WrongType(f"data is an array or an OrtValue, not a {type(data).__name__}")
        source, target = np.asarray(data), self._tensor()
        if (source.dtype, source.size) != (target.dtype, prod(target.shape)):
            raise RuntimeException(
                f"{source.dtype}{list(source.shape)} does not fit {target.dtype}{self.shape()}"
            )
        self._store(source.reshape(target.shape))

    def shape(self) -> list[int]:
        return list(self._tensor().shape)

    def data_ptr(self) -> int:
        """The address of the elements, in the order and the packing that ONNX gives them."""
        tensor = self._tensor()
        if isinstance(tensor, NarrowTensor):
            return tensor.memory.ctypes.data
        if not tensor.flags.c_contiguous or bits_of(tensor.dtype) < 8:
            raise RuntimeException("this OrtValue shares an array with gaps between its elements")
        return tensor.ctypes.data

    def data_type(self) -> str:
        """Such as "tensor(float)"."""
        if self.is_tensor_sequence() and self._content:
            return f"seq({OrtValue(self._content[0]).data_type()})"
        return f"tensor({onnx_name(self._tensor().dtype)})"

    def element_type(self) -> int:
        return number_of(self._tensor().dtype)

    def tensor_size_in_bytes(self) -> int:
        tensor = self._tensor()
        return stored_size(tensor.dtype, prod(tensor.shape))

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, _TENSOR_TYPES)

    def is_tensor_sequence(self) -> bool:
        content = self._content
        return isinstance(content, list) and all(isinstance(x, np.ndarray) for x in content)

    def is_sparse_tensor(self) -> bool:
        return False

    def _tensor(self) -> Array | NarrowTensor:
        if not isinstance(self._content, _TENSOR_TYPES):
            raise RuntimeException("this OrtValue is not a tensor")
        return self._content

    def _unwrapped(self) -> Any:
        content = self._content
        return content.unpacked() if isinstance(content, NarrowTensor) else content

    def _store(self, source: Array) -> None:
        """Copies in an array of this tensor's type and shape."""
        target = self._tensor()
        if isinstance(target, NarrowTensor):
            source, target = pack_bits(source), target.memory
        if not target.flags.writeable:
            raise RuntimeException("this OrtValue's memory is read-only")
        target[...] = source

    def _get_c_value(self) -> OrtValue:
        """In onnxruntime this is the native object inside, which has the same methods."""
        return self

    _ortvalue = property(_get_c_value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        from ms_dispatch.ort.dlpack import export_array

        tensor = self._tensor()
        if isinstance(tensor, NarrowTensor):
            raise NotExportable(f"DLPack cannot carry this tensor of {tensor.dtype}")
        return export_array(tensor, **options)

    def __dlpack_device__(self) -> Any:
        return self.numpy().__dlpack_device__()


def wrap(result: Any) -> OrtValue:
    """A run's result as an OrtValue, packed if its elements are narrow."""
    if isinstance(result, np.ndarray) and bits_of(result.dtype) < 8:
        return OrtValue(NarrowTensor(pack_bits(result), result.dtype, result.shape))
    return OrtValue(result)


def require_ortvalue(value: object) -> OrtValue:
    if not isinstance(value, OrtValue):
        raise NotAnOrtValue(f"expected an OrtValue, not a {type(value).__name__}")
    return value


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    """Copies each tensor of `src` into the memory of its counterpart in `dst`."""
    if len(src) != len(dst):
        raise RuntimeException(f"{len(src)} tensors cannot be copied to {len(dst)}")
    for source, target in zip(src, dst, strict=True):
        require_ortvalue(target).update_inplace(require_ortvalue(source))
