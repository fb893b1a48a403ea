"""Registries, ops and kernels, and the rules by which a call finds its kernel.

Users hold an `Op` or a `Kernel`; the packages built on this one work with the entries behind them.
"""

from ms_dispatch.dispatch import providers
from ms_dispatch.dispatch.catalog import all_ops, define_builtin, find_op, lookup, op
from ms_dispatch.dispatch.entries import KernelEntry, OpEntry, entry_of
from ms_dispatch.dispatch.kernel import Kernel
from ms_dispatch.dispatch.operation import Op
from ms_dispatch.dispatch.places import Place, register_layout
from ms_dispatch.dispatch.ranking import Verdict, rank_kernels
from ms_dispatch.dispatch.registry import Handle, Registry, snapshot_of
from ms_dispatch.dispatch.scope import current_places, set_default_places, use
from ms_dispatch.dispatch.traits import register_target

__all__ = [
    "Handle",
    "Kernel",
    "KernelEntry",
    "Op",
    "OpEntry",
    "Place",
    "Registry",
    "Verdict",
    "all_ops",
    "current_places",
    "define_builtin",
    "entry_of",
    "find_op",
    "lookup",
    "op",
    "providers",
    "rank_kernels",
    "register_layout",
    "register_target",
    "set_default_places",
    "snapshot_of",
    "use",
]
