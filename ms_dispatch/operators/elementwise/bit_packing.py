"""Pack and Unpack: small codes in the bits of storage words, least significant first."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.graph import Array, Dim, Spec, ceil_div
from ms_dispatch.graph.dtypes import dtype_of
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import Shaped, normalize_axis
from ms_dispatch.opdef.scalars import scalar

_UINT8 = 2


@dataclass(frozen=True, slots=True)
class Code:
    """Each `group_size` codes are the digits of one number in base `radix`."""

    radix: int
    group_size: int

    @classmethod
    def of(
        cls, bits: int | None = None, radix: int | None = None, group_size: int | None = None
    ) -> Code:
        if bits is not None and radix is None and group_size is None and 1 <= bits <= 8:
            return cls(2**bits, 1)
        base, digits = radix or 0, group_size or 0
        if bits is None and 2 <= base <= 256 and 0 < digits < 64 and base**digits < 2**63:
            return cls(base, digits)
        raise ShapeError("either bits from 1 to 8, or a radix and a group_size that fit int64")

    @property
    def width(self) -> int:
        """The bits of one group."""
        return int(self.radix**self.group_size - 1).bit_length()

    @property
    def place_values(self) -> Array:
        return np.array([self.radix**place for place in range(self.group_size)], np.int64)

    def words(self, count: Dim, dtype: np.dtype[Any]) -> Dim:
        if dtype not in (np.uint8, np.uint32):
            raise InputError(f"storage words are uint8 or uint32, not {dtype}")
        return ceil_div(ceil_div(count, self.group_size) * self.width, 8 * dtype.itemsize)


def _resized(x: Shaped, axis: int, size: Dim, dtype: Any) -> Spec:
    return Spec(dtype, (*x.shape[:axis], size, *x.shape[axis + 1 :]))


def _padded(rows: Array, length: Dim) -> Array:
    return np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, int(length) - rows.shape[-1])])


def _pack_shape(x: Shaped, *, axis: int = -1, output_type: int = _UINT8, **spelling: Any) -> Spec:
    axis, dtype = normalize_axis(axis, x.ndim), dtype_of(output_type)
    return _resized(x, axis, Code.of(**spelling).words(x.shape[axis], dtype), dtype)


@operator("Pack", shape=_pack_shape)
def pack(
    x: Array,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    output_type: int = _UINT8,
    radix: int | None = None,
) -> Array:
    """The codes along `axis` in as few words as hold them."""
    code, dtype = Code.of(bits, radix, group_size), dtype_of(output_type)
    rows = np.moveaxis(x, normalize_axis(axis, x.ndim), -1)
    *others, count = rows.shape
    groups = int(ceil_div(count, code.group_size))
    digits = _padded(rows, groups * code.group_size).reshape(*others, groups, code.group_size)
    stream = ((digits @ code.place_values)[..., None] >> np.arange(code.width)) & 1
    stream = stream.astype(np.uint8).reshape(*others, groups * code.width)
    octets = np.packbits(stream, -1, bitorder="little")
    octets = np.ascontiguousarray(_padded(octets, code.words(count, dtype) * dtype.itemsize))
    return np.moveaxis(octets.view(dtype.newbyteorder("<")).astype(dtype), -1, axis)


def _unpack_shape(x: Shaped, count: Any, *, axis: int = -1, **spelling: Any) -> Spec:
    axis, codes = normalize_axis(axis, x.ndim), scalar(count, "count")
    if codes < 0 or Code.of(**spelling).words(codes, x.dtype) != x.shape[axis]:
        raise ShapeError(f"{int(x.shape[axis])} words do not hold exactly {int(codes)} codes")
    return _resized(x, axis, codes, np.uint8)


@operator("Unpack", shape=_unpack_shape, operands=(1,))
def unpack(
    x: Array,
    count: Array,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    radix: int | None = None,
) -> Array:
    """The `count` codes that Pack put in the words along `axis`."""
    _unpack_shape(x, count, axis=axis, bits=bits, radix=radix, group_size=group_size)
    code, codes = Code.of(bits, radix, group_size), int(count.item())
    words = np.ascontiguousarray(np.moveaxis(x, axis, -1), x.dtype.newbyteorder("<"))
    others, groups = words.shape[:-1], int(ceil_div(codes, code.group_size))
    stream = np.unpackbits(words.view(np.uint8), -1, bitorder="little")[..., : groups * code.width]
    numbers = stream.reshape(*others, groups, code.width) @ (1 << np.arange(code.width))
    digits = (numbers[..., None] // code.place_values % code.radix).astype(np.uint8)
    return np.moveaxis(digits.reshape(*others, groups * code.group_size)[..., :codes], -1, axis)
