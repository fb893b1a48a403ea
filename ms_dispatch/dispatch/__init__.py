"""Registries, ops and kernels, and the rules by which a call finds its kernel.

Users hold an `Op` or a `Kernel`; the packages built on this one work with the entries behind them.
"""

from typing import TYPE_CHECKING

# `forks` must stand guard before any thread starts to load the rest.
from ms_dispatch.dispatch import forks as forks
from ms_dispatch.dispatch import providers
from ms_dispatch.lazy import lazy_exports

if TYPE_CHECKING:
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

__getattr__ = lazy_exports(
    __name__,
    all_ops="catalog",
    define_builtin="catalog",
    find_op="catalog",
    lookup="catalog",
    op="catalog",
    KernelEntry="entries",
    OpEntry="entries",
    entry_of="entries",
    Kernel="kernel",
    Op="operation",
    Place="places",
    register_layout="places",
    Verdict="ranking",
    rank_kernels="ranking",
    Handle="registry",
    Registry="registry",
    snapshot_of="registry",
    current_places="scope",
    set_default_places="scope",
    use="scope",
    register_target="traits",
)
