"""Operator coders, which print a model as standalone C."""

from ms_dispatch.codegen.coder import OperatorCoder
from ms_dispatch.codegen.context import Context
from ms_dispatch.codegen.export import export_c
from ms_dispatch.codegen.registry import coders, register, register_target
from ms_dispatch.codegen.targets import cortex_m, host, portable  # noqa: F401

__all__ = ["Context", "OperatorCoder", "coders", "export_c", "register", "register_target"]
