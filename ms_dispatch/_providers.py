"""The dispatcher's `Providers`: its only way to the code that is built on it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from types import FrameType

    import numpy as np

    from ms_dispatch.dispatch import KernelEntry, OpEntry
    from ms_dispatch.dispatch.declarations import Declarations
    from ms_dispatch.dispatch.providers import Runner, SampleCall
    from ms_dispatch.graph import Spec
    from ms_dispatch.graph.elements import Array
    from ms_dispatch.opdef.kernels import EagerKernel

DEFAULT_DOMAIN = "ai.onnx"


def load_op(key: str) -> None:
    from ms_dispatch import operators

    operators.load(key)


def load_all_ops() -> None:
    from ms_dispatch import operators

    operators.load_all()


def op_keys() -> Collection[str]:
    from ms_dispatch import operators

    return operators.MODULES


def reference(key: str) -> Callable[..., object]:
    from ms_dispatch import operators

    return operators.definition(key).reference


def object_kernel(key: str, attributes: Mapping[str, object]) -> Callable[..., object]:
    from ms_dispatch import operators

    kernel = operators.definition(key).object_kernel
    assert kernel is not None
    return kernel.bound(attributes)


def load_layouts() -> None:
    import ms_dispatch.storage  # noqa: F401


def operand_names(key: str, which: str) -> Sequence[str]:
    from ms_dispatch.importer import standard

    return standard.operand_names(key, which)


def newest_version(key: str) -> int | None:
    from ms_dispatch.importer import standard

    return standard.newest_version(key)


def sample_calls(op: OpEntry) -> Iterable[SampleCall]:
    from ms_dispatch.operators.samples import cases_for

    return cases_for(op)


def cpu_name() -> str:
    from ms_dispatch.native import processor

    return processor.cpu_name()


def release() -> str:
    return str(sys.modules[__package__].__version__)


def spec(dtype: np.dtype[np.generic], shape: Sequence[int]) -> Spec:
    from ms_dispatch import graph

    return graph.Spec(dtype, shape)


def constant_spec(array: Array) -> Spec:
    from ms_dispatch import graph

    return graph.constant_spec(array)


def eager_runner(op: OpEntry, kernel: EagerKernel) -> Runner:
    from ms_dispatch import eager

    return eager.KernelRunner(op, kernel)


def reduce_op(op: OpEntry, caller: FrameType | None) -> str | tuple[object, ...]:
    from ms_dispatch.dispatch import pickling

    return pickling.reduce_op(op, caller)


def reduce_kernel(kernel: KernelEntry, caller: FrameType | None) -> tuple[object, ...]:
    from ms_dispatch.dispatch import pickling

    return pickling.reduce_kernel(kernel, caller)


def foreign_kernel(
    op: OpEntry, code: Callable[..., Any], declared: Declarations
) -> tuple[Callable[..., Any], Declarations]:
    from ms_dispatch import foreign

    return foreign.as_kernel(op, code, declared)
