"""What becomes of compiled code when it is registered."""

from __future__ import annotations

from collections.abc import Callable

from ms_dispatch.dispatch import OpEntry
from ms_dispatch.dispatch.declarations import Declarations
from ms_dispatch.errors import RegistrationError
from ms_dispatch.foreign.kernels import ForeignCode, takes_tensors
from ms_dispatch.foreign.ufuncs import ufunc_kernel


def as_kernel(
    op: OpEntry, code: Callable[..., object], declared: Declarations
) -> tuple[Callable[..., object], Declarations]:
    """What runs `code`, a ForeignCode or a ufunc, as a kernel of `op`, and all that holds of it."""
    if not isinstance(code, ForeignCode):
        return ufunc_kernel(op, code, declared)
    if op.shape is None:
        raise RegistrationError(
            f"{code.__name__} is native code, so {op.key} needs a shape rule: see msd.op(shape=)"
        )
    if not takes_tensors(declared):
        raise RegistrationError(f"{code.__name__} is native code, and cannot take packed arrays")
    kernel, declared = code.kernel_for(op, declared)
    return kernel, declared._replace(native=True)
