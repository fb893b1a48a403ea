"""The kernels that are registered for built-in ops, as functions of arrays."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ms_dispatch import native
from ms_dispatch.dispatch import OpEntry, providers
from ms_dispatch.dispatch.locks import cached_property
from ms_dispatch.dispatch.out import copy_out

if TYPE_CHECKING:
    from ms_dispatch.opdef.definition import NativeVariants, Operator


class EagerKernel:
    """Runs the Program that the planner makes of a call: by default, of the op's expansion."""

    def __init__(self, op: OpEntry, operator: Operator) -> None:
        self._op, self.operator = op, operator

    def __call__(self, *arguments: object, out: object = None, **keywords: object) -> object:
        inputs, attributes = self.operator.signature.normalized(arguments, keywords)
        function, passed = self.runner.compiled(inputs, attributes)
        arrays = [np.asarray(inputs[position]) for position in passed]
        results = function.run(arrays, None, out if type(out) is np.ndarray else None)
        if out is not None:
            return copy_out(self.operator.key, tuple(results), out)
        return results[0] if len(results) == 1 else tuple(results)

    @cached_property
    def runner(self) -> providers.Runner:
        return providers.installed.eager_runner(self._op, self)


class NativeKernel(EagerKernel):
    """What is registered for a lowering at one precision and ISA level."""

    def __init__(
        self, op: OpEntry, operator: Operator, variants: NativeVariants, precision: str, level: str
    ) -> None:
        super().__init__(op, operator)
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
