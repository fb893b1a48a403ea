"""OrtValue: onnxruntime's wrapper round an array, a sequence or an empty optional."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ms_dispatch.graph.dtypes import dtype_of, number_of, onnx_name
from ms_dispatch.ort.errors import InvalidArgument, RuntimeException

Array = np.ndarray[Any, Any]


def require_cpu(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise RuntimeException(f"memory can be on the 'cpu' alone, not on {device_type!r}")


def as_dtype(element_type: Any) -> np.dtype[Any]:
    """onnxruntime takes a NumPy type or ONNX's number for it."""
    return dtype_of(element_type) if isinstance(element_type, int) else np.dtype(element_type)


class OrtValue:
    """A value that a session takes or gives. One made from an array shares its memory."""

    __slots__ = ("_content",)

    def __init__(self, content: Any) -> None:
        self._content = content

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        require_cpu(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> OrtValue:
        """Reads the array's bits as another type of the same width, such as bfloat16."""
        dtype = dtype_of(onnx_element_type)
        if dtype.itemsize != data.itemsize or dtype.hasobject:
            raise InvalidArgument(f"an array of {data.dtype} cannot be read as {dtype}")
        return cls(np.asarray(data, order="C").view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        require_cpu(device_type)
        return cls(np.zeros(shape, as_dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any) -> OrtValue:
        return cls(np.from_dlpack(data))

    def numpy(self) -> Array:
        """The array itself, not a copy."""
        if not isinstance(self._content, np.ndarray):
            raise RuntimeException("this OrtValue is not a tensor")
        return self._content

    def update_inplace(self, data: Array | OrtValue) -> None:
        source, target = np.asarray(data), self.numpy()
        if (source.dtype, source.size) != (target.dtype, target.size):
            raise RuntimeException(
                f"{source.dtype}{list(source.shape)} does not fit {target.dtype}{self.shape()}"
            )
        target[...] = source.reshape(target.shape)

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def data_type(self) -> str:
        """Such as "tensor(float)"."""
        if self.is_tensor_sequence() and self._content:
            return f"seq({OrtValue(self._content[0]).data_type()})"
        return f"tensor({onnx_name(self.numpy().dtype)})"

    def element_type(self) -> int:
        return number_of(self.numpy().dtype)

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        content = self._content
        return isinstance(content, list) and all(isinstance(x, np.ndarray) for x in content)

    def is_sparse_tensor(self) -> bool:
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.numpy().__dlpack_device__()


def unwrap(value: Any) -> Any:
    """What an OrtValue holds; anything else as it is."""
    return value._content if isinstance(value, OrtValue) else value
