"""Runs Programs, and builds their control flow out of runtime kernels."""

from ms_dispatch.native._native import NamedCall, RunControl
from ms_dispatch.runtime.function import Function
from ms_dispatch.runtime.reporter import OutOfMemory, Terminated

__all__ = ["Function", "NamedCall", "OutOfMemory", "RunControl", "Terminated"]
