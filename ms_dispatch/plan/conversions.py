"""The ops whose kernels carry a value from one Place to another.

A kernel of these takes one array. It converts from the Place that it declares for input 0 to the
one that it declares for output 0; either defaults to the kernel's own. If it has a parameter
`to`, that is given the Place which is wanted.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ms_dispatch import storage
from ms_dispatch.dispatch import KernelEntry, Op, Place, define_builtin, entry_of
from ms_dispatch.dispatch.declarations import Declarations
from ms_dispatch.dispatch.places import ARRAY_LAYOUTS, dtype_of, is_floating

__all__ = ["calib", "io_copy", "layout"]

NHWC = (0, 2, 3, 1)


def _conversion(reference: Callable[..., Any]) -> Op:
    return define_builtin(f"ms_dispatch::{reference.__name__}", reference, None).public


@_conversion
def io_copy(x: Any, *, to: Place) -> Any:
    """Moves an array to another target. A kernel that leaves the host may keep its argument."""
    return np.array(x)


@_conversion
def calib(x: Any, *, to: Place) -> Any:
    """Changes an array's precision."""
    return np.asarray(x).astype(dtype_of(to.precision))


@_conversion
def layout(x: Any, *, to: Place) -> Any:
    """Changes how an array lies in memory."""
    x = np.asarray(x)
    if to.layout not in ARRAY_LAYOUTS:
        return storage.pack(x, to.layout)
    if to.layout == "nhwc" and x.ndim == len(NHWC):
        return x.transpose(NHWC).copy().transpose(np.argsort(NHWC))
    return x.copy()


def _between_floats(x: Any, *, to: Place) -> bool:
    """To or from integers takes a scale, which only a user's kernel can know."""
    return is_floating(x.dtype.name) and is_floating(to.precision)


def _builtin_kernel(op: Op, name: str, when: Callable[..., bool] | None = None) -> KernelEntry:
    entry = entry_of(op)
    declared = Declarations(Place("cpu"), name, priority=-100, when=when, builtin=True)
    return entry.add(entry.function, declared, entry.reference.source)


# In a Program these two are native tasks wherever they can be: a Cast, and a strided copy.
cast = _builtin_kernel(calib, "cast", when=_between_floats)
copy = _builtin_kernel(layout, "copy")
