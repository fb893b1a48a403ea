"""Constant folding, by an op's reference."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from math import prod
from typing import Any

import numpy as np

from ms_dispatch.graph import Constant, Node, Spec, constant_of, constant_spec
from ms_dispatch.operators.definition import Operator
from ms_dispatch.operators.rules import as_tuple, frozen

#: A result may always be this large, and else at most `_MOST_GROWTH` times its inputs.
MOST_FOLDED_BYTES = 16 << 20
_MOST_GROWTH = 8
#: Results of larger constants are remembered, so that all plans share them and their packed forms.
_SMALL_BYTES = 256


def fold(definition: Operator, node: Node, results: Sequence[Spec] | None) -> list[Spec] | None:
    """The node's outputs as constants, or None where it must run. `results` are their specs."""
    constants: list[Constant | None] = []
    for value in node.inputs:
        constant = value and constant_of(value.spec)
        if value is not None and constant is None:
            return None
        constants.append(constant)
    given = [constant for constant in constants if constant is not None]
    if not definition.pure or results is None or not _is_modest(results, given):
        return None

    def compute() -> list[Constant]:
        arrays = [constant and constant.array for constant in constants]
        with np.errstate(all="ignore"):
            outputs = as_tuple(definition.reference(*arrays, **node.attributes))
        return [_constant_for(np.asarray(output), given) for output in outputs[: len(results)]]

    largest = max(given, key=_bytes, default=None)
    if largest is None or _bytes(largest) <= _SMALL_BYTES:
        folded = compute()
    else:
        key = (node.op, frozen(node.attributes), *(_identity(c, largest) for c in constants))
        folded = largest.derive(key, compute)
    return [constant_spec(constant) for constant in folded]


def _bytes(array: Constant | Spec) -> Any:
    return prod(array.shape) * array.dtype.itemsize


def _is_modest(results: Sequence[Spec], inputs: Sequence[Constant]) -> bool:
    size = sum(map(_bytes, results))
    return bool(size <= max(MOST_FOLDED_BYTES, _MOST_GROWTH * sum(map(_bytes, inputs))))


def _identity(constant: Constant | None, largest: Constant) -> Hashable:
    if constant is None or constant is largest:
        return constant is None
    return frozen(constant.array) if _bytes(constant) <= _SMALL_BYTES else constant


def _constant_for(array: np.ndarray[Any, Any], inputs: Sequence[Constant]) -> Constant:
    """An input that comes through unchanged stays the same constant."""
    for constant in inputs:
        if constant.holds(array):
            return constant
    return Constant(array)
