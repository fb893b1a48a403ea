"""Weights that stay as narrow as the model has them: how models code them, and their panels.

csrc/kernels/quantized/packed_matrix.h describes the panels.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

import numpy as np

from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.graph import Spec, describe
from ms_dispatch.graph.sub_bytes import join_bytes, split_bytes
from ms_dispatch.storage.builtin import LAYOUTS, PANEL
from ms_dispatch.storage.layout import Array

#: The kernels take blocks of a multiple of this many weights.
DEPTH_UNIT = 16

#: What the codes of bitsandbytes stand for. FP4's highest bit is its sign.
_FP4_SIZES = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


class Codes(enum.StrEnum):
    """How a model stores its weights."""

    #: Unsigned integers that fill bytes from the lowest bit up, as their zero points may too.
    BYTES = enum.auto()
    #: One integer to an element, and the zero points of the same type.
    SIGNED = enum.auto()
    UNSIGNED = enum.auto()
    #: Indices into a codebook, the first of a byte in its high half.
    FP4 = enum.auto()
    NF4 = enum.auto()
    #: Plain floats, with no scales.
    FLOATS = enum.auto()


#: The codes and the bits of each type of one integer to an element.
INTEGER_CODES = {
    f"{sign}int{bits}": (codes, bits)
    for sign, codes in (("", Codes.SIGNED), ("u", Codes.UNSIGNED))
    for bits in (2, 4, 8)
}


class Coding(NamedTuple):
    """How the weights of `matrices` matrices are given. A weight is `(code - zero) * scale`.

    Each column has its codes together, and then a scale for each `block` of them. With
    `by_rows` it is the other way round. A single scale or zero point serves every block.
    """

    codes: Codes
    bits: int
    depth: int
    columns: int
    block: int
    by_rows: bool = False
    matrices: int = 1
    #: Whether there is one block, and the zero points of neighbouring columns share their bytes.
    zeros_run_on: bool = False

    @property
    def blocks(self) -> int:
        return -(-self.depth // self.block)

    @property
    def suits_panels(self) -> bool:
        is_regular = self.blocks == 1 or self.block % DEPTH_UNIT == 0
        return is_regular and self.depth * self.columns * self.matrices > 0

    @property
    def codebook(self) -> Array | None:
        levels = {Codes.FP4: (*_FP4_SIZES, *-_FP4_SIZES), Codes.NF4: _NF4}.get(self.codes)
        return None if levels is None else np.array(levels, np.float32)

    @property
    def centre(self) -> int:
        """The zero point of the unsigned codes, where the model gives none."""
        return 1 << self.bits - 1 if self.codes in (Codes.BYTES, Codes.SIGNED) else 0

    @property
    def _per_element(self) -> int:
        return 8 // self.bits if self.codes in (Codes.BYTES, Codes.FP4, Codes.NF4) else 1

    def check(
        self, weights: Spec | Array, scales: Spec | Array | None, zeros: Spec | Array | None
    ) -> None:
        """Raises unless the parts have the sizes that the attributes say."""
        if self.depth < 0 or self.columns < 0:
            raise ShapeError(f"there is no matrix of {self.depth} by {self.columns} weights")
        lengths = [self.depth]
        if self._per_element > 1 or self.codes is Codes.BYTES:
            if weights.dtype != np.uint8:
                raise InputError(f"its weights must be uint8, not {weights.dtype}")
            lengths.append(self.blocks * self.block)
        self._check_size("weights", weights, *(-(-n // self._per_element) for n in lengths))
        if zeros is not None and self.zeros_run_on:
            wanted = (self.matrices, -(-self.columns // self._per_element))
            if zeros.dtype != np.uint8 or tuple(zeros.shape) != wanted:
                raise ShapeError(f"its zero points must be uint8 of the shape {describe(wanted)}")
            zeros = None
        for name, part in (("scales", scales), ("zero points", zeros)):
            if part is not None and (part.size != 1 or self.codes is Codes.BYTES):
                per_byte = self._per_element if part.dtype == np.uint8 else 1
                self._check_size(name, part, -(-self.blocks // per_byte))

    def _check_size(self, name: str, part: Spec | Array, *per_column: int) -> None:
        sizes = [self.matrices * self.columns * each for each in per_column]
        if not any(part.size == size for size in sizes):
            raise ShapeError(
                f"its {name} have the shape {describe(part.shape)}, but {self.depth} by "
                f"{self.columns} weights of {self.bits} bits in blocks of {self.block} "
                f"need {sizes[-1]} elements there"
            )

    def by_column(self, part: Array) -> Array:
        """A view of weights, scales or zero points as [matrix, column, the rest]."""
        if part.size == 1:
            return np.broadcast_to(part.reshape(()), (self.matrices, self.columns, 1))
        length = part.size // max(1, self.matrices * self.columns)
        if self.by_rows:
            return part.reshape(self.matrices, length, self.columns).swapaxes(1, 2)
        return part.reshape(self.matrices, self.columns, length)

    def as_given(self, by_column: Array) -> Array:
        """Undoes `by_column`, but for the shape."""
        return by_column.swapaxes(1, 2) if self.by_rows else by_column

    def unsigned(self, part: Array) -> Array:
        """Integer weights or zero points as [matrix, column, the rest], each a uint8."""
        given = self.by_column(part).view(np.uint8)
        if self.codes in (Codes.SIGNED, Codes.UNSIGNED):
            codes: Array = given ^ self.centre
            codes &= (1 << self.bits) - 1
            return codes
        return split_bytes(self._lowest_first(given), self.bits)

    def _lowest_first(self, given: Array) -> Array:
        return given if self.codes is Codes.BYTES else given << 4 | given >> 4

    @property
    def scale_count(self) -> int:
        return self.matrices * self.columns * self.blocks

    def scales_by_block(self, scales: Array) -> Array:
        return np.broadcast_to(self.by_column(scales), (self.matrices, self.columns, self.blocks))

    def zeros_by_block(self, zeros: Array) -> Array:
        """As uint8 or as float32."""
        if self.zeros_run_on:
            return split_bytes(zeros.reshape(self.matrices, -1), self.bits)[:, : self.columns, None]
        if "float" in zeros.dtype.name:
            return self.by_column(zeros).astype(np.float32)
        numbers = self.unsigned(zeros)[..., : self.blocks]
        return np.broadcast_to(numbers, (self.matrices, self.columns, self.blocks))

    def expanded(
        self,
        weights: Array,
        scales: Array | None,
        zeros: Array | None = None,
        groups: Array | None = None,
    ) -> Array:
        """The weights as float32, [matrix, column, depth]. `groups` gives each step's block."""
        if not self.columns:
            return np.zeros((self.matrices, 0, self.depth), np.float32)
        if scales is None:
            return self.by_column(weights).astype(np.float32)
        codes, codebook = self.unsigned(weights)[..., : self.depth], self.codebook
        levels = codes.astype(np.float32) if codebook is None else codebook[codes]
        owners = np.arange(self.depth) // self.block if groups is None else self._owners(groups)
        levels -= self.centre if zeros is None else self.zeros_by_block(zeros).take(owners, 2)
        with np.errstate(all="ignore"):
            levels *= self.scales_by_block(scales).astype(np.float32).take(owners, 2)
        return levels

    def _owners(self, groups: Array) -> Array:
        owners = groups.reshape(-1)[: self.depth]
        if len(owners) < self.depth or np.any((owners < 0) | (owners >= self.blocks)):
            raise InputError(f"g_idx must give each input feature one of {self.blocks} groups")
        return owners

    def sorted_by_group(self, groups: Array) -> tuple[Array, Array]:
        """An order of the depth in which no block mixes groups, and the group of each block.

        The order is padded with -1, and a large group takes several blocks.
        """
        owners, block = self._owners(groups), self.padded_block
        counts = np.bincount(owners, minlength=self.blocks)
        spans = -(-counts // block)
        shifts = (np.cumsum(spans) - spans) * block - (np.cumsum(counts) - counts)
        order = np.full(spans.sum() * block, -1, np.int32)
        order[np.arange(self.depth) + shifts.repeat(counts)] = np.argsort(owners, kind="stable")
        return order, np.arange(self.blocks).repeat(spans)

    @property
    def padded_block(self) -> int:
        block = min(self.block, self.depth)
        return block + -block % DEPTH_UNIT

    @property
    def panel_bits(self) -> int:
        """The width of a code in the panels."""
        return max(4, self.bits)

    def code_panels(self, weights: Array, order: Array | None) -> Array:
        if self.codes is Codes.FLOATS:
            return to_panels(self.by_column(weights))
        if self._is_in_panels_order(order):
            packed = self._lowest_first(self.by_column(weights))
        else:
            packed = self.unsigned(weights)
            packed = join_bytes(packed if order is None else packed.take(order, 2), self.panel_bits)
        depth = self.depth if order is None else len(order)
        length = (depth + -depth % DEPTH_UNIT) * self.panel_bits // 8
        if packed.shape[2] < length:
            packed = np.pad(packed, [(0, 0), (0, 0), (0, length - packed.shape[2])])
        if packed.shape[2] > length or not packed.flags.c_contiguous:
            packed = LAYOUTS["contiguous"].pack(packed[..., :length], PANEL)
        return to_panels(packed.view(np.uint32))

    def _is_in_panels_order(self, order: Array | None) -> bool:
        is_packed = self.codes not in (Codes.SIGNED, Codes.UNSIGNED)
        return is_packed and order is None and self.bits == self.panel_bits

    def has_padding(self, size: int) -> bool:
        """Whether weights of that size hold codes beyond the depth, which panels do not keep."""
        return size * self._per_element > self.matrices * self.columns * self.depth

    def restored(self, panels: Array, order: Array | None) -> Array:
        """The bytes of the weights that `code_panels` was given, if they had no padding."""
        lines = from_panels(panels, self.columns)
        if self.codes is Codes.FLOATS:
            return self.as_given(lines)
        packed = np.ascontiguousarray(lines).view(np.uint8)
        if self._is_in_panels_order(order):
            return self._lowest_first(packed[..., : self.depth // self._per_element])
        codes = split_bytes(packed, self.panel_bits)
        if order is not None:
            codes = codes.take(np.argsort(order)[-self.depth :], 2)
        codes = codes[..., : self.depth]
        if self.codes is Codes.BYTES:
            return join_bytes(codes, self.bits)
        return self.as_given(codes ^ self.centre)


def to_panels(by_column: Array) -> Array:
    """[matrix, column, line] as [matrix, panel, line, 16]."""
    return LAYOUTS["panels"].pack(by_column.swapaxes(1, 2), PANEL)


def from_panels(panels: Array, columns: int) -> Array:
    matrices, _, lines, _ = panels.shape
    return LAYOUTS["panels"].unpack(panels, (matrices, lines, columns), PANEL).swapaxes(1, 2)
