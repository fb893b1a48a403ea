"""Runs Programs, and has the runtime kernels that their copies, jumps and streams are made of.

The names outside `__all__` are for the packages built on this one.
"""

from typing import TYPE_CHECKING

from ms_dispatch.errors import OutOfMemory as OutOfMemory
from ms_dispatch.errors import Terminated as Terminated
from ms_dispatch.lazy import lazy_exports
from ms_dispatch.native._native import MachineCode as MachineCode
from ms_dispatch.native._native import NamedCall as NamedCall
from ms_dispatch.native._native import RunControl as RunControl
from ms_dispatch.native._native import Transaction as Transaction

if TYPE_CHECKING:
    from ms_dispatch.runtime.builtin import create, kernels, register
    from ms_dispatch.runtime.externals import Externals as Externals
    from ms_dispatch.runtime.externals import Plan as Plan
    from ms_dispatch.runtime.function import Function as Function
    from ms_dispatch.runtime.kernel import RuntimeKernel, RuntimeNode
    from ms_dispatch.runtime.profile import Profile as Profile
    from ms_dispatch.runtime.profiler import Profiler as Profiler
    from ms_dispatch.runtime.stream import Stream as Stream

__all__ = ["RuntimeKernel", "RuntimeNode", "create", "kernels", "register"]

__getattr__ = lazy_exports(
    __name__,
    Externals="externals",
    Plan="externals",
    Function="function",
    RuntimeKernel="kernel",
    RuntimeNode="kernel",
    create="builtin",
    kernels="builtin",
    register="builtin",
    Profile="profile",
    Profiler="profiler",
    Stream="stream",
)
