"""Runs Programs, and has the runtime kernels that their copies, jumps and streams are made of."""

from ms_dispatch.native._native import NamedCall, RunControl
from ms_dispatch.runtime import builtin as _builtin  # noqa: F401
from ms_dispatch.runtime.function import Function
from ms_dispatch.runtime.kernel import RuntimeKernel, RuntimeNode, create, kernels, register
from ms_dispatch.runtime.profile import Profile
from ms_dispatch.runtime.profiler import Profiler
from ms_dispatch.runtime.reporter import OutOfMemory, Terminated
from ms_dispatch.runtime.stream import Stream
from ms_dispatch.runtime.threads import default_threads

__all__ = [
    "Function",
    "NamedCall",
    "OutOfMemory",
    "Profile",
    "Profiler",
    "RunControl",
    "RuntimeKernel",
    "RuntimeNode",
    "Stream",
    "Terminated",
    "create",
    "default_threads",
    "kernels",
    "register",
]
