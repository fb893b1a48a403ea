"""Operator coders, which print a model as standalone C."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from ms_dispatch.lazy import lazy_exports as _lazy_exports

if _TYPE_CHECKING:
    from ms_dispatch.codegen.public import (
        Context,
        OperatorCoder,
        coders,
        export_c,
        register,
        register_target,
    )

__all__ = ["Context", "OperatorCoder", "coders", "export_c", "register", "register_target"]
# A captured loop is printed without the export targets, which load most of the ops.
__getattr__ = _lazy_exports(__name__, **dict.fromkeys(__all__, "public"))
