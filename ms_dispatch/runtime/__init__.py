"""Runs Programs, and has the runtime kernels that their copies, jumps and streams are made of.

The names outside `__all__` are for the packages built on this one.
"""

from typing import TYPE_CHECKING

from ms_dispatch.lazy import lazy_exports
from ms_dispatch.native._native import MachineCode as MachineCode
from ms_dispatch.native._native import NamedCall as NamedCall
from ms_dispatch.native._native import RunControl as RunControl
from ms_dispatch.native._native import Transaction as Transaction
from ms_dispatch.runtime import builtin as _builtin  # noqa: F401
from ms_dispatch.runtime.externals import Externals as Externals
from ms_dispatch.runtime.externals import Plan as Plan
from ms_dispatch.runtime.function import Function as Function
from ms_dispatch.runtime.kernel import RuntimeKernel, RuntimeNode, create, kernels, register
from ms_dispatch.runtime.reporter import OutOfMemory as OutOfMemory
from ms_dispatch.runtime.reporter import Terminated as Terminated

if TYPE_CHECKING:
    from ms_dispatch.runtime.profile import Profile as Profile
    from ms_dispatch.runtime.profiler import Profiler as Profiler
    from ms_dispatch.runtime.stream import Stream as Stream

__all__ = ["RuntimeKernel", "RuntimeNode", "create", "kernels", "register"]

__getattr__ = lazy_exports(__name__, Profile="profile", Profiler="profiler", Stream="stream")
