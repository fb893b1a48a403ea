"""What the names and numbers in a Program stand for in this process."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from ms_dispatch.program import KernelRef, ObjectSlot, Program, Provider, PythonCall
from ms_dispatch.storage.weights import WeightStore

#: Gives a plan that serves these arguments.
PlanFunction: TypeAlias = Callable[[Sequence[object]], "Plan"]


@dataclass(eq=False, repr=False)
class Externals:
    """All that is alive about one Program. Each method adds to it, and gives the Program's part."""

    weights: WeightStore = field(default_factory=WeightStore)
    #: What constant object slots hold.
    objects: list[object] = field(default_factory=list)
    functions: dict[KernelRef, Callable[..., object]] = field(default_factory=dict)
    addresses: dict[KernelRef, int] = field(default_factory=dict)
    #: What plans the Programs under each index that a deferred task or a body call holds.
    continuations: list[PlanFunction] = field(default_factory=list)

    def object_slot(self, content: object) -> ObjectSlot:
        self.objects.append(content)
        return ObjectSlot(len(self.objects) - 1)

    def python(self, function: Callable[..., object]) -> PythonCall:
        kernel = KernelRef(Provider.PYTHON, f"function {len(self.functions)}")
        self.functions[kernel] = function
        return PythonCall(kernel)

    def builtin(
        self, library: str, op: str, attributes: Mapping[str, object], bound: Callable[..., object]
    ) -> PythonCall:
        """`bound` is that library's kernel with those attributes, as any process can make it."""
        kernel = KernelRef(Provider.PYTHON, f"{op}#{len(self.functions)}", (), library)
        self.functions[kernel] = bound
        return PythonCall(kernel, attributes)

    def pointer(self, name: str, address: int, owner: object = None) -> KernelRef:
        """`address` is that of an MsdKernel. The plan keeps alive the `owner` of its code."""
        if owner is not None:
            self.objects.append(owner)
        kernel = KernelRef(Provider.POINTER, f"{name}#{len(self.addresses)}")
        self.addresses[kernel] = address
        return kernel

    def continuation(self, plan: PlanFunction) -> int:
        self.continuations.append(plan)
        return len(self.continuations) - 1


class Plan(NamedTuple):
    """A Program, with what it takes to link it."""

    program: Program
    externals: Externals
