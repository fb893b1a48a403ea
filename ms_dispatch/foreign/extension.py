"""What compiled extension modules reach through `ms_dispatch/extension.h` and the .pxd.

A Cython module imports the class that is named after its ABI version, which is how one that was
built for another fails at import.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

import numpy as np

from ms_dispatch import native
from ms_dispatch.dispatch import Kernel, Op, OpEntry, entry_of
from ms_dispatch.dispatch.declarations import Declarations
from ms_dispatch.errors import DispatchError, InputError
from ms_dispatch.foreign.kernels import ForeignCode, abi_lowering, lowered_kernel
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.opdef.kernels import EagerKernel, NativeKernel
from ms_dispatch.program import KernelRef

_MARKER = "AbiVersion"


class AbiVersion1:
    """Stands for MSD_ABI_VERSION."""

    __slots__ = ()


def __getattr__(name: str) -> NoReturn:
    if name.startswith(_MARKER):
        _refuse_version(name.removeprefix(_MARKER))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _refuse_version(version: object) -> NoReturn:
    raise ImportError(
        f"this module was built for ABI version {version} of ms_dispatch, and the one that is "
        f"installed has version {native.ABI_VERSION}: build it again"
    )


def serve(version: int, function: str, arguments: tuple[object, ...]) -> object:
    """The one entry of the header's functions."""
    if version != native.ABI_VERSION:
        _refuse_version(version)
    return _FUNCTIONS[function](*arguments)


class DescribedKernel(ForeignCode):
    """A copy of an MsdKernel. Its functions are those of a module, which is never unloaded."""

    def __init__(self, descriptor: bytes, name: str | None) -> None:
        self._descriptor = np.frombuffer(descriptor, np.uint8).copy()
        self.__name__ = name or "native_kernel"

    def kernel_for(self, op: OpEntry, declared: Declarations) -> tuple[NativeKernel, Declarations]:
        lower = abi_lowering(op, declared, self._name_in, takes_strides=False)
        return lowered_kernel(op, declared.place, self.__name__, lower), declared

    def _name_in(self, ctx: LoweringContext) -> KernelRef:
        return ctx.builder.externals.pointer(self.__name__, self._descriptor.ctypes.data, self)


def resolve(
    subject: Op | Kernel, arguments: Sequence[object], attributes: Mapping[str, object] | None
) -> object:
    """A capsule of the MsdResolved for such a call. Each run gives new data for its ndarrays."""
    if not isinstance(subject, Op | Kernel) or not isinstance(arguments, tuple | list):
        raise InputError("resolve takes an op or a kernel, and a tuple of arguments")
    keywords = dict(attributes or {})
    kernel = entry_of(
        subject.resolve(*arguments, **keywords) if isinstance(subject, Op) else subject
    )
    if not isinstance(kernel.function, EagerKernel):
        raise DispatchError(f"{kernel} is written in Python, and cannot run without the GIL")
    inputs, keywords = kernel.function.signature.normalized(arguments, keywords)
    function, passed = kernel.function.runner.compiled(inputs, keywords)
    arrays = [at for at, argument in enumerate(arguments) if isinstance(argument, np.ndarray)]
    # Data that is kept must not change along with the caller's.
    values = [inputs[at] if at in arrays else np.array(inputs[at]) for at in passed]
    resolved = function.resolve(values, [passed.index(at) for at in arrays])
    if resolved is None:
        raise DispatchError(f"{kernel} needs Python for this call, and cannot run without the GIL")
    return resolved


_FUNCTIONS: dict[str, Callable[..., object]] = {
    "native_kernel": DescribedKernel,
    "resolve": resolve,
}
