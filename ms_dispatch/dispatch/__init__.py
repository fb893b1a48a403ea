"""Registries, ops and kernels, and the rules by which a call finds its kernel."""

from ms_dispatch.dispatch.catalog import all_ops, define_builtin, find_op, lookup, op
from ms_dispatch.dispatch.checking import check
from ms_dispatch.dispatch.kernel import Kernel
from ms_dispatch.dispatch.operation import Op
from ms_dispatch.dispatch.places import Place, register_layout
from ms_dispatch.dispatch.ranking import Verdict, rank_kernels
from ms_dispatch.dispatch.registry import Handle, Registry
from ms_dispatch.dispatch.scope import current_places, set_default_places, use
from ms_dispatch.dispatch.traits import register_target
from ms_dispatch.dispatch.tuning import Pin, tune

__all__ = [
    "Handle",
    "Kernel",
    "Op",
    "Pin",
    "Place",
    "Registry",
    "Verdict",
    "all_ops",
    "check",
    "current_places",
    "define_builtin",
    "find_op",
    "lookup",
    "op",
    "rank_kernels",
    "register_layout",
    "register_target",
    "set_default_places",
    "tune",
    "use",
]
