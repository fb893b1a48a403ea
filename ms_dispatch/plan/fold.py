"""Constant folding, by an op's reference."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from ms_dispatch.graph import Array, Constant, Node, Spec, constant_of, constant_spec
from ms_dispatch.opdef.definition import Operator
from ms_dispatch.opdef.rules import as_tuple, frozen

#: A result may always be this large, and else at most `_MAX_GROWTH` times its inputs.
MAX_FOLDED_BYTES = 16 << 20
_MAX_GROWTH = 8
#: Results of larger constants are remembered, so that all plans share them and their packed forms.
_SMALL_BYTES = 256
_RECENT_INPUTS = 4


class Folder:
    """Folds the nodes of one plan. The intermediate results of a chain of nodes are not kept."""

    def __init__(self) -> None:
        #: The next few nodes are the likeliest to read an intermediate result again.
        self._recent: deque[Array] = deque(maxlen=_RECENT_INPUTS)
        #: What had to be worked out a second time is held while planning lasts.
        self._rebuilt: list[Array] = []

    def fold(
        self, definition: Operator, node: Node, results: Sequence[Spec] | None
    ) -> list[Spec] | None:
        """The node's outputs as constants, or None where it must run. `results` are their specs."""
        constants: list[Constant | None] = []
        for value in node.inputs:
            constant = value and constant_of(value.spec)
            if value is not None and constant is None:
                return None
            constants.append(constant)
        given = [constant for constant in constants if constant is not None]
        if not definition.pure or results is None or not is_modest(results, given):
            return None
        present = [constant is not None for constant in constants]
        evaluate = partial(_evaluate, definition, node.attributes, present)

        def compute() -> list[Constant]:
            outputs = evaluate(*map(self._consume, given))[: len(results)]
            return [_constant_for(array, given, evaluate, at) for at, array in enumerate(outputs)]

        largest = max(given, key=_bytes, default=None)
        if largest is None or _bytes(largest) <= _SMALL_BYTES:
            folded = compute()
        else:
            key = (node.op, frozen(node.attributes), *(_identity(c, largest) for c in constants))
            folded = largest.derive(key, compute)
        return [constant_spec(constant) for constant in folded]

    def _consume(self, constant: Constant) -> Array:
        if _bytes(constant) <= _SMALL_BYTES:
            return constant.array
        was_at_hand = constant.elements.at_hand is not None
        array = constant.elements.consume()
        (self._recent if was_at_hand else self._rebuilt).append(array)
        return array


def _evaluate(
    definition: Operator, attributes: Mapping[str, Any], present: Sequence[bool], *arrays: Array
) -> list[Array]:
    """The reference's results for the inputs that are `present`."""
    remaining = iter(arrays)
    inputs = [next(remaining) if is_present else None for is_present in present]
    with np.errstate(all="ignore"):
        return [np.asarray(each) for each in as_tuple(definition.reference(*inputs, **attributes))]


def _bytes(array: Constant | Spec) -> Any:
    return prod(array.shape) * array.dtype.itemsize


def is_modest(results: Sequence[Spec], inputs: Sequence[Constant | Spec]) -> bool:
    """Whether results are small enough to be kept."""
    size = sum(map(_bytes, results))
    return bool(size <= max(MAX_FOLDED_BYTES, _MAX_GROWTH * sum(map(_bytes, inputs))))


def _identity(constant: Constant | None, largest: Constant) -> Hashable:
    if constant is None or constant is largest:
        return constant is None
    return frozen(constant.array) if _bytes(constant) <= _SMALL_BYTES else constant


def _constant_for(
    array: Array, inputs: Sequence[Constant], evaluate: Callable[..., list[Array]], output: int
) -> Constant:
    """An input that comes through unchanged stays the same constant."""
    for constant in inputs:
        if constant.holds(array):
            return constant
    if array.nbytes <= _SMALL_BYTES:
        # A view would keep all of an intermediate result.
        return Constant(array.copy())
    return Constant(array, lambda *arrays: evaluate(*arrays)[output], inputs)
