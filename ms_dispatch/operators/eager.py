"""A native kernel as a function of arrays: its lowering makes a Program of one node."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ms_dispatch import native
from ms_dispatch.errors import InputError
from ms_dispatch.graph import Node, Spec, Value
from ms_dispatch.operators.lowering import Assembly, Lowering
from ms_dispatch.operators.rules import NeedsValue, as_tuple, errors_naming, frozen
from ms_dispatch.program import Program, Provenance, Tensor
from ms_dispatch.program.inputs import Inputs

if TYPE_CHECKING:
    from ms_dispatch.operators.definition import NativeVariants, Operator
    from ms_dispatch.runtime import Function

#: How many sets of attributes a kernel keeps Programs for.
_MOST_FUNCTIONS = 256


class NativeKernel:
    """What is registered for a lowering at one precision and ISA level."""

    def __init__(
        self, operator: Operator, variants: NativeVariants, precision: str, level: str
    ) -> None:
        self.operator, self.lower, self.level = operator, variants.lower, level
        self._variants, self._precision = variants, precision
        self._functions: dict[Hashable, Function] = {}
        #: Lets tests run eager calls with guard bytes around every buffer.
        self.function_options: dict[str, Any] = {}

    @functools.cached_property
    def elementwise(self) -> tuple[int, tuple[int, ...], np.dtype[Any], int] | None:
        """How the dispatcher may call the C kernel itself, on arrays of one shape."""
        describe = self._variants.elementwise
        direct = describe and self._precision != "any" and describe(np.dtype(self._precision))
        if not direct:
            return None
        name, params, dtype, arity = direct
        return native.kernel_address(name, self.level), tuple(params), np.dtype(dtype), arity

    def __call__(self, *arguments: Any, out: Any = None, **keywords: Any) -> Any:
        inputs, attributes = self.operator.signature.normalized(arguments, keywords)
        present = tuple([x is not None for x in inputs])
        key = (present, frozen(attributes)) if attributes else present
        function = self._functions.get(key)
        if function is None:
            function = self._function_for(key, present, attributes)
        results = function(*[x for x in inputs if x is not None])
        if out is not None:
            return self._copy_out(results, out)
        return results[0] if len(results) == 1 else tuple(results)

    def _function_for(
        self, key: Hashable, present: tuple[bool, ...], attributes: dict[str, Any]
    ) -> Function:
        from ms_dispatch.runtime import Function

        if len(self._functions) >= _MOST_FUNCTIONS:
            self._functions.clear()
        function = Function(functools.partial(self.plan, present, attributes))
        self._functions[key] = function
        return function

    def plan(
        self, present: Sequence[bool], attributes: dict[str, Any], arguments: Sequence[Any]
    ) -> Program:
        """The Program for a call whose inputs are `arguments`, with gaps where not `present`."""
        from ms_dispatch import storage

        key, inputs = self.operator.key, Inputs()
        assembly = Assembly(inputs, storage.formats)
        given = iter(arguments)
        specs = [
            inputs.add(next(given), f"x{at}") if is_given else None
            for at, is_given in enumerate(present)
        ]
        if any(is_given and spec is None for is_given, spec in zip(present, specs, strict=True)):
            raise InputError(f"the native kernels of {key} take numeric arrays only")
        with errors_naming(key):
            results = self._infer(inputs, specs, attributes)
            node = Node(key, [spec and Value(spec=spec) for spec in specs], [], attributes)
            node.outputs = [Value(spec=spec) for spec in results]
            provenance = Provenance(f"{key}[{self.level}]", None, key, (), "called eagerly")
            task = Lowering(assembly, node, self.level, provenance)
            operands = iter(inputs.operands)
            tensors = [
                spec and _with_known_elements(assembly, spec, next(operands)) for spec in specs
            ]
            outputs = as_tuple(self.lower(task, *tensors, **attributes))[: len(results)]
        return assembly.finish([task.hand_over(tensor) for tensor in outputs])

    def _infer(
        self, inputs: Inputs, specs: Sequence[Spec | None], attributes: dict[str, Any]
    ) -> tuple[Spec, ...]:
        assert self.operator.shape is not None
        while True:
            try:
                return as_tuple(self.operator.shape(*specs, **attributes))
            except NeedsValue as need:
                if not inputs.reveal(need.spec):
                    raise InputError(
                        "an input that decides the result's shape is too long"
                    ) from None

    def _copy_out(self, results: list[Any], out: Any) -> Any:
        targets = as_tuple(out)
        if len(targets) != len(results):
            raise InputError(f"{self.operator.key} has {len(results)} results, not {len(targets)}")
        for result, target in zip(results, targets, strict=True):
            fits = isinstance(target, np.ndarray) and target.flags.writeable
            if not (
                fits
                and target.shape == result.shape
                and np.can_cast(result.dtype, target.dtype, "same_kind")
            ):
                raise InputError(
                    f"out= of {self.operator.key} must be a writeable array "
                    f"of {result.dtype} and shape {result.shape}"
                )
            target[...] = result
        return out


def _with_known_elements(assembly: Assembly, spec: Spec, operand: Any) -> Tensor:
    if spec.constant is not None:
        return assembly.constant(spec.constant)
    tensor: Tensor = replace(operand, items=spec.items)
    return tensor
