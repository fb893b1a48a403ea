"""Lowers a node to a call of a plain C function."""

from __future__ import annotations

import enum
import numbers
from collections.abc import Mapping, Sequence

import numpy as np

from ms_dispatch import native, operators
from ms_dispatch.dispatch import OpEntry
from ms_dispatch.dispatch.declarations import Declarations
from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.foreign import kernels
from ms_dispatch.foreign.arguments import Argument, Kind, disagreement, written_results
from ms_dispatch.foreign.functions import CFunction
from ms_dispatch.graph import Dim, hint
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.opdef.rules import broadcast_shapes, frozen
from ms_dispatch.program import NativeCall, Task, Tensor

Inputs = Sequence[Tensor | None]


class Source(enum.IntEnum):
    """Where an argument comes from, as csrc/python/c_function.cpp numbers it."""

    INTEGER = 0
    REAL = 1
    DATA = 2
    INTEGER_INPUT = 3
    DOUBLE_INPUT = 4
    FLOAT_INPUT = 5


class FunctionCall:
    """How one registration gives a C function its arguments."""

    def __init__(
        self,
        op: OpEntry,
        declared: Declarations,
        function: CFunction,
        arguments: Sequence[Argument],
        owner: object,
    ) -> None:
        self._op, self._declared, self._function = op, declared, function
        self._arguments, self._owner = arguments, owner
        self._named = {argument.name for argument in arguments}
        self._positions = {name: at for at, name in enumerate(op.parameters.positional)}
        by_value = {each.name for each in arguments if each.kind is Kind.NUMBER}
        #: The positional parameters that are numbers.
        self.numbers = [at for name, at in self._positions.items() if name in by_value]
        definition = operators.load(op.key) if op.builtin else None
        self._is_pointwise = definition is not None and definition.formula is not None

    @property
    def takes_everything(self) -> bool:
        """Whether the function is given all that a call of the op can hold."""
        parameters = self._op.parameters
        is_open = parameters.takes_any_count or parameters.takes_any_keyword
        return self._named.issuperset(parameters.names) and not is_open

    def serves(self, /, *inputs: object, **attributes: object) -> bool:
        """Whether the call leaves at its default all that the function is not given."""
        parameters = self._op.parameters
        passed = {at for name, at in self._positions.items() if name in self._named}
        return all(x is None or at in passed for at, x in enumerate(inputs)) and all(
            name in self._named
            or (name in parameters.defaults and frozen(value) == frozen(parameters.defaults[name]))
            for name, value in attributes.items()
        )

    def lower(
        self, ctx: LoweringContext, /, *given: Tensor | None, **attributes: object
    ) -> tuple[Tensor, ...]:
        name, written = self._function.name, len(written_results(self._arguments))
        if not self.serves(*given, **attributes):
            raise InputError(f"the call has an input or attribute that {name} is not given")
        if len(ctx.specs) != written or None in ctx.specs:
            raise ShapeError(f"{name} writes {written} results, not {len(ctx.specs)}")
        arrays = [None if at in self.numbers else x for at, x in enumerate(given)]
        kernels.check_precisions(self._op, self._declared, arrays)
        outputs = kernels.dense_outputs(ctx, self._declared)
        stretched = self._stretched(given, outputs[0], attributes)
        inputs = kernels.dense_inputs(ctx, self._op, self._declared, stretched)
        params: list[Dim] = [self._function.address]
        for argument in self._arguments:
            source, value = self._value(argument, inputs, outputs, attributes)
            params += [int(source), value]
        kernel = ctx.builder.externals.pointer(name, native.C_FUNCTION_KERNEL, self._owner)
        ctx.emit(Task(NativeCall(kernel, tuple(params)), inputs, outputs, ctx.provenance))
        return outputs

    def _stretched(self, inputs: Inputs, out: Tensor, attributes: Mapping[str, object]) -> Inputs:
        """Broadcasts the inputs that a loop over one size would read beyond."""
        if self._is_pointwise:
            return [x and x.broadcast_to(out.shape) for x in inputs]
        sizes = [each for each in self._arguments if each.kind in (Kind.SIZE, Kind.DIM)]
        if len(sizes) != 1 or sizes[0].kind is not Kind.SIZE:
            return inputs
        counted = out if sizes[0].result is not None else self._input(sizes[0].name, inputs)
        stretched = list(inputs)
        for at, x in enumerate(inputs):
            if x is None or counted is None or at in self.numbers or x.size >= counted.size:
                continue
            try:
                fits = broadcast_shapes(x.shape, counted.shape) == counted.shape
            except ShapeError:
                fits = False
            if fits:
                stretched[at] = x.broadcast_to(counted.shape)
            else:
                self._ask_reference(inputs, attributes)
        return stretched

    def _ask_reference(self, inputs: Inputs, attributes: Mapping[str, object]) -> None:
        """Only the op can tell a table, which may be short, from a mistake."""
        ones = [x and np.ones([*map(hint, x.shape)], x.dtype) for x in inputs]
        try:
            with np.errstate(all="ignore"):
                self._op.function(*ones, **attributes)
        except ValueError as error:
            raise ShapeError(f"its reference refuses these shapes: {error}") from None

    def _input(self, name: str, inputs: Inputs) -> Tensor | None:
        position = self._positions.get(name, len(inputs))
        return inputs[position] if position < len(inputs) else None

    def _value(
        self,
        argument: Argument,
        inputs: Inputs,
        outputs: Sequence[Tensor],
        attributes: Mapping[str, object],
    ) -> tuple[Source, Dim]:
        name, result = argument.name, argument.result
        tensor = self._input(name, inputs) if result is None else outputs[result]
        if argument.kind is Kind.USER_DATA:
            return Source.INTEGER, self._function.user_data or 0
        if argument.kind is Kind.NUMBER:
            if tensor is not None:
                return _read_from(argument, tensor), self._positions[name]
            return _constant(argument, attributes.get(name, self._op.parameters.defaults.get(name)))
        if tensor is None:
            if self._op.parameters.defaults.get(name, "required") is not None:
                raise InputError(f"{name} must be given, as an array")
            return Source.INTEGER, 0
        if argument.kind is not Kind.DATA:
            return Source.INTEGER, _extent(argument, tensor)
        if problem := disagreement(argument, tensor.dtype):
            raise InputError(problem)
        return Source.DATA, self._positions[name] if result is None else len(inputs) + result


def _extent(argument: Argument, tensor: Tensor) -> Dim:
    if argument.kind is not Kind.DIM:
        return tensor.size if argument.kind is Kind.SIZE else tensor.ndim
    if not -tensor.ndim <= argument.axis < tensor.ndim:
        raise ShapeError(f"there is no {argument.text}: its rank is {tensor.ndim}")
    return tensor.shape[argument.axis]


def _constant(argument: Argument, value: object) -> tuple[Source, int]:
    dtype = argument.dtype
    assert dtype is not None
    if dtype.kind == "f" and isinstance(value, numbers.Real):
        return Source.REAL, int(np.array(value, dtype).view(f"i{dtype.itemsize}"))
    if dtype.kind != "f" and isinstance(value, numbers.Integral | np.bool_):
        low, high = (
            (0, 1) if dtype.kind == "b" else (np.iinfo(dtype.str).min, np.iinfo(dtype.str).max)
        )
        if low <= int(value) <= high:
            return Source.INTEGER, int(value)
    raise InputError(f"{argument.text} is {value!r}, which the function cannot take as {dtype}")


def _read_from(argument: Argument, tensor: Tensor) -> Source:
    """For a number that is given by position, and so may change from call to call."""
    dtype = argument.dtype
    assert dtype is not None
    if tensor.size == 1 and dtype.kind == "f" and tensor.dtype in ("int64", "float32", "float64"):
        return Source.FLOAT_INPUT if dtype.itemsize == 4 else Source.DOUBLE_INPUT
    if tensor.size == 1 and dtype == tensor.dtype == "int64":
        return Source.INTEGER_INPUT
    raise InputError(f"{argument.text} must be one number that the function can take as {dtype}")
