"""Sequences, which are lists of arrays, and optionals, which are their content or None."""

from __future__ import annotations

from typing import Any

import numpy as np

from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.graph import Array
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import ints, normalize_axis


def _position(position: Array, length: int, last: int) -> int:
    """A position from -length to `last`, counted from the front."""
    if position.size != 1:
        raise ShapeError(f"a position is one integer, not {position.size}")
    index = int(ints(position)[0])
    if not -length <= index <= last:
        raise InputError(f"position {index} is out of range for a sequence of length {length}")
    return index + length if index < 0 else index


def _one_type(sequence: list[Array]) -> list[Array]:
    dtypes = {str(item.dtype) for item in sequence}
    if len(dtypes) > 1:
        raise InputError(f"a sequence holds one element type, not {sorted(dtypes)}")
    return sequence


@operator("SequenceEmpty", shape=None)
def sequence_empty(*, dtype: int = 1) -> list[Array]:
    return []


@operator("SequenceConstruct", shape=None)
def sequence_construct(*inputs: Array) -> list[Array]:
    return _one_type([np.array(item) for item in inputs])


@operator("SequenceInsert", shape=None, operands=(2,))
def sequence_insert(
    input_sequence: list[Array], tensor: Array, position: Array | None = None
) -> list[Array]:
    length = len(input_sequence)
    index = length if position is None else _position(position, length, length)
    _one_type([*input_sequence[:1], tensor])
    return [*input_sequence[:index], np.array(tensor), *input_sequence[index:]]


@operator("SequenceErase", shape=None, operands=(1,))
def sequence_erase(input_sequence: list[Array], position: Array | None = None) -> list[Array]:
    length = len(input_sequence)
    index = _position(np.array(-1) if position is None else position, length, length - 1)
    return [*input_sequence[:index], *input_sequence[index + 1 :]]


@operator("SequenceAt", shape=None, operands=(1,))
def sequence_at(input_sequence: list[Array], position: Array) -> Array:
    length = len(input_sequence)
    return input_sequence[_position(position, length, length - 1)].copy()


@operator("SequenceLength", shape=None)
def sequence_length(input_sequence: list[Array]) -> Array:
    return np.array(len(input_sequence), np.int64)


@operator("ConcatFromSequence", shape=None)
def concat_from_sequence(input_sequence: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    if not input_sequence:
        raise ShapeError("an empty sequence cannot be concatenated")
    axis = normalize_axis(axis, input_sequence[0].ndim + bool(new_axis))
    return np.stack(input_sequence, axis) if new_axis else np.concatenate(input_sequence, axis)


@operator("SplitToSequence", shape=None, operands=(1,))
def split_to_sequence(
    input: Array, split: Array | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Array]:
    axis = normalize_axis(axis, input.ndim)
    length = input.shape[axis]
    if split is None:
        sizes = [1] * length
    elif split.ndim == 0:
        step = int(ints(split)[0])
        if step <= 0:
            raise ShapeError(f"pieces must have a positive size, not {step}")
        sizes = [min(step, length - start) for start in range(0, length, step)]
    else:
        sizes = [int(size) for size in ints(split)]
        if sum(sizes) != length or min(sizes, default=0) < 0:
            raise ShapeError(f"the sizes {sizes} do not divide an axis of {length}")
    pieces = np.split(input, np.cumsum(sizes)[:-1], axis) if sizes else []
    if split is None and not keepdims:
        pieces = [piece.squeeze(axis) for piece in pieces]
    return [piece.copy() for piece in pieces]


@operator("Optional", shape=None)
def optional(input: Any = None, *, type: Any = None) -> Any:
    return input


@operator("OptionalHasElement", shape=None)
def optional_has_element(input: Any = None) -> Array:
    return np.array(input is not None)


@operator("OptionalGetElement", shape=None)
def optional_get_element(input: Any = None) -> Any:
    if input is None:
        raise InputError("the optional is empty")
    return input
