"""Makes kernels of other people's compiled code: C functions, ufuncs and extension modules."""

from ms_dispatch.foreign.adapting import as_kernel
from ms_dispatch.foreign.pointers import from_pointer

__all__ = ["as_kernel", "from_pointer"]
