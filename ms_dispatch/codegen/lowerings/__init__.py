"""The kernels of the portable and Cortex-M targets. Importing this registers them.

They call the functions of csrc/embedded or describe plain loops, keep their weights unpadded, and
ask for next to no scratch.
"""

from ms_dispatch.codegen.lowerings import (
    attention,
    conversions,
    indexing,
    integer,
    products,
    recurrent,
    rows,
    windows,
)

__all__ = [
    "attention",
    "conversions",
    "indexing",
    "integer",
    "products",
    "recurrent",
    "rows",
    "windows",
]
