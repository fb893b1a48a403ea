"""A Program's inputs, and the symbols that are read from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeGuard

import numpy as np

from ms_dispatch.errors import Error
from ms_dispatch.graph import Assumptions, Constant, Dim, Real, Spec, learn
from ms_dispatch.graph.dims import MAX_DIM, simplify
from ms_dispatch.graph.dtypes import is_numeric
from ms_dispatch.graph.elements import Array
from ms_dispatch.program.memory import BufferKind
from ms_dispatch.program.padding import Padding
from ms_dispatch.program.tasks import Binding
from ms_dispatch.program.tensors import Buffer, ObjectSlot, Tensor, dense_strides

#: The most elements of an input that a plan may depend on one by one.
MAX_REVEALED = 256
#: Some exporters give every open axis such a name. Were an image's sides to share its symbol, the
#: plan that is made at load, for a square, would serve no other shape.
_NAMELESS = ("?", "-1", "None")


def is_numeric_array(argument: object) -> TypeGuard[Array]:
    return isinstance(argument, np.ndarray) and is_numeric(argument.dtype)


class NeedsRealInputs(Error):
    """Made-up inputs cannot be planned for, since their elements matter."""


class Inputs:
    """Describes the arguments of one call in symbols, so that its plan serves others too.

    No plan may depend on the elements of `opaque` ones.
    """

    def __init__(self, made_up: bool = False, opaque: bool = False) -> None:
        self.made_up, self._opaque = made_up, opaque
        self.assumptions = Assumptions()
        self.operands: list[Tensor | ObjectSlot] = []
        self.bindings: list[Binding] = []
        #: The buffers of the inputs that are a decoder's past keys or values.
        self.caches: set[Buffer] = set()
        self._named: dict[tuple[str, int, int], Dim] = {}
        #: By the id of its spec, each array whose elements no symbol stands for yet.
        self._hidden: dict[int, tuple[Spec, int, Array]] = {}

    def add(
        self,
        argument: object,
        name: str = "",
        declared: Sequence[int | str | None] | None = None,
        is_cache: bool = False,
    ) -> Spec | None:
        """Appends an input and returns its spec, or None for anything but a numeric array.

        A size stays fixed where `declared` gives it. Axes of one name and size share a symbol.
        A size of 0 stays fixed too, but for a cache's length: a prompt's plan serves the next step.
        """
        if not is_numeric_array(argument):
            self.operands.append(ObjectSlot())
            return None
        if declared is None or len(declared) != argument.ndim:
            declared = [None] * argument.ndim
        growing_axis = argument.ndim - 2 if is_cache else None
        shape = [
            self._dim(name, axis, size, label, least=0 if axis == growing_axis else 1)
            for axis, (size, label) in enumerate(zip(argument.shape, declared, strict=True))
        ]
        spec = Spec(argument.dtype.newbyteorder("="), shape)
        self._hidden[id(spec)] = (spec, len(self.operands), argument)
        buffer = Buffer(BufferKind.INPUT, spec.size * spec.dtype.itemsize)
        if is_cache:
            self.caches.add(buffer)
        self.operands.append(Tensor(buffer, spec.dtype, spec.shape, dense_strides(spec.shape)))
        return spec

    def settle(self) -> None:
        """Restates the inputs' shapes with what guards have shown of their symbols."""
        for index, operand in enumerate(self.operands):
            if isinstance(operand, Tensor):
                shape = tuple(map(simplify, operand.shape))
                self.operands[index] = operand.view(shape, dense_strides(shape))

    def holds(self, spec: object) -> bool:
        """Whether `spec` is that of an input whose elements are at hand, but not known."""
        return not self._opaque and id(spec) in self._hidden

    def reveal(self, spec: Spec, as_symbols: bool = False) -> bool:
        """Makes the elements of a small input known in its spec. Tells whether that worked.

        Integers become symbols, and so do float32 and float64 with `as_symbols`. Anything else
        becomes a constant, under a guard on its bits.
        """
        if not self.holds(spec):
            return False
        if self.made_up:
            raise NeedsRealInputs
        _, index, array = self._hidden[id(spec)]
        if array.size > MAX_REVEALED or array.itemsize > 8:
            return False
        spec.shape = tuple(map(int, spec.shape))
        array = np.array(array, spec.dtype, order="C")
        is_integer = array.dtype.kind in "iu" and array.dtype != np.uint64
        numbers = (
            array
            if is_integer
            else array.view("i8" if array.itemsize == 8 else f"u{array.itemsize}")
        )
        symbols = []
        for element, number in enumerate(numbers.ravel().tolist()):
            symbols.append(self.assumptions.integer(f"input{index}[{element}]", number))
            self.bindings.append(Binding(symbols[-1].symbol, index, element=element))
        if as_symbols:
            real = Real.of_float32_bits if array.itemsize == 4 else Real
            learn(spec, reals=tuple(map(real, symbols)))
            # It stays hidden, as another rule may yet ask for the numbers themselves.
            return True
        del self._hidden[id(spec)]
        if is_integer and symbols:
            learn(spec, items=np.array(symbols, object).reshape(array.shape))
        else:
            for symbol in symbols:
                int(symbol)
            learn(spec, constant=Constant(array))
        return True

    def count_tokens(self, spec: Spec, padding: Padding) -> Dim:
        """A symbol for the number of tokens that a held input marks, counted before each run."""
        _, index, marks = self._hidden[id(spec)]
        count = self.assumptions.size("tokens", int(padding.spans(marks)[:, 1].sum()))
        self.bindings.append(Binding(count.symbol, index, padding=padding))
        return count

    def _dim(self, name: str, axis: int, size: int, label: int | str | None, least: int) -> Dim:
        if size == label or not least <= size <= MAX_DIM:
            return size
        key = (label, size, axis if label in _NAMELESS else -1) if isinstance(label, str) else None
        if key in self._named:
            return self._named[key]
        symbol = self.assumptions.size(key[0] if key else f"{name}_{axis}", size, least)
        self.bindings.append(Binding(symbol.symbol, len(self.operands), axis=axis))
        if key:
            self._named[key] = symbol
        return symbol
