"""A native kernel as a function of arrays: its lowering makes a Program of one node."""

from __future__ import annotations

import copy
import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ms_dispatch import native, runtime, storage
from ms_dispatch.dispatch.locks import cached_property
from ms_dispatch.dispatch.out import copy_out
from ms_dispatch.errors import InputError
from ms_dispatch.graph import Constant, Node, Spec, Value, constant_of, constant_spec, items_of
from ms_dispatch.graph.limits import checked
from ms_dispatch.operators.lowering import Assembly, Lowering
from ms_dispatch.operators.rules import NeedsValue, as_tuple, errors_naming, frozen
from ms_dispatch.program import Provenance, Tensor
from ms_dispatch.program.inputs import Inputs
from ms_dispatch.storage.packed import as_constant

if TYPE_CHECKING:
    from ms_dispatch.operators.definition import NativeVariants, Operator

#: How many sets of attributes a kernel keeps Programs for.
_MOST_FUNCTIONS = 256

#: What stands at one position of a call: True for an array, a packed constant, or nothing.
Slot = bool | Constant


class EagerKernel:
    """Runs the Programs that `plan` gives, and keeps them for each set of attributes."""

    def __init__(self, operator: Operator) -> None:
        self.operator = operator
        self._functions: dict[Hashable, runtime.Function] = {}

    def __call__(self, *arguments: Any, out: Any = None, **keywords: Any) -> Any:
        inputs, attributes = self.operator.signature.normalized(arguments, keywords)
        function, passed = self.compiled(inputs, attributes)
        arrays = [np.asarray(inputs[position]) for position in passed]
        results = function.run(arrays, None, out if type(out) is np.ndarray else None)
        if out is not None:
            return copy_out(self.operator.key, tuple(results), out)
        return results[0] if len(results) == 1 else tuple(results)

    def compiled(
        self, inputs: Sequence[Any], attributes: dict[str, Any]
    ) -> tuple[runtime.Function, list[int]]:
        """The function for such calls, and the positions of the inputs that it takes.

        It has the attributes and any packed inputs built in.
        """
        slots = tuple(
            [as_constant(x) if isinstance(x, storage.Packed) else x is not None for x in inputs]
        )
        key = (self, slots, frozen(attributes))
        weights = next((slot for slot in slots if isinstance(slot, Constant)), None)
        if weights is not None:
            # Kept with the weights, so that it goes when they do.
            function = weights.derive(key, lambda: self._function(slots, attributes))
        else:
            function = self._functions.get(key) or self._remember(key, slots, attributes)
        return function, [position for position, slot in enumerate(slots) if slot is True]

    def plan(
        self, slots: Sequence[Slot], attributes: dict[str, Any], arguments: Sequence[Any]
    ) -> runtime.Plan:
        """The Program of a call whose `arguments` fill the slots that are True."""
        raise NotImplementedError

    def _remember(
        self, key: Hashable, slots: Sequence[Slot], attributes: dict[str, Any]
    ) -> runtime.Function:
        if len(self._functions) >= _MOST_FUNCTIONS:
            self._functions.clear()
        function = self._functions[key] = self._function(slots, attributes)
        return function

    def _function(self, slots: Sequence[Slot], attributes: dict[str, Any]) -> runtime.Function:
        self.operator.signature.check([slot or None for slot in slots], attributes)
        return runtime.Function(functools.partial(self.plan, slots, copy.deepcopy(attributes)))


class NativeKernel(EagerKernel):
    """What is registered for a lowering at one precision and ISA level."""

    def __init__(
        self, operator: Operator, variants: NativeVariants, precision: str, level: str
    ) -> None:
        super().__init__(operator)
        self.lower, self.level = variants.lower, level
        #: The CPU features that it needs, as in "avx2" or "avx512+vnni".
        self.requirements = "+".join(filter(None, (level, variants.extension)))
        self.name = f"{variants.stem}[{self.requirements}]"
        self._variants, self._precision = variants, precision

    @cached_property
    def elementwise(self) -> tuple[int, tuple[int, ...], np.dtype[Any], int] | None:
        """How the dispatcher may call the C kernel itself, on arrays of one shape."""
        describe = self._variants.elementwise
        direct = describe and self._precision != "any" and describe(np.dtype(self._precision))
        if not direct:
            return None
        name, params, dtype, arity = direct
        return native.kernel_address(name, self.level), tuple(params), np.dtype(dtype), arity

    def plan(
        self, slots: Sequence[Slot], attributes: dict[str, Any], arguments: Sequence[Any]
    ) -> runtime.Plan:
        key, inputs = self.operator.key, Inputs()
        given = iter(arguments)
        specs = [self._spec(inputs, slot, given) for slot in slots]
        assembly = Assembly(inputs, storage.formats)
        with errors_naming(key):
            results = self._infer(inputs, specs, attributes)
            values = [spec and Value(spec=spec) for spec in specs]
            node = Node(key, values, [Value(spec=spec) for spec in results], attributes)
            provenance = Provenance(self.name, None, key, (), "called eagerly")
            task = Lowering(assembly, node, self.level, provenance)
            operands = iter(inputs.operands)
            tensors = [
                spec and _tensor(assembly, spec, next(operands) if slot is True else None)
                for slot, spec in zip(slots, specs, strict=True)
            ]
            outputs = as_tuple(self.lower(task, *tensors, **attributes))[: len(results)]
        return assembly.finish([task.hand_over(tensor) for tensor in outputs])

    def _spec(self, inputs: Inputs, slot: Slot, arguments: Iterator[Any]) -> Spec | None:
        if slot is not True:
            return constant_spec(slot) if slot else None
        spec = inputs.add(next(arguments), f"x{len(inputs.operands)}")
        if spec is None:
            raise InputError(f"the native kernels of {self.operator.key} take numeric arrays only")
        return spec

    def _infer(
        self, inputs: Inputs, specs: Sequence[Spec | None], attributes: dict[str, Any]
    ) -> tuple[Spec, ...]:
        assert self.operator.shape is not None
        while True:
            try:
                results = as_tuple(self.operator.shape(*specs, **attributes))
            except NeedsValue as need:
                if inputs.reveal(need.spec, need.as_symbols):
                    continue
                raise InputError("an input that decides the result's shape is too long") from None
            return tuple(map(checked, results))


def _tensor(assembly: Assembly, spec: Spec, operand: Any) -> Tensor:
    if constant := constant_of(spec):
        return assembly.constant(constant)
    tensor: Tensor = replace(operand, items=items_of(spec))
    return tensor
