"""Fusion: rewrites, clustering, and the builders that turn a cluster into one kernel."""

import typing as _typing

from ms_dispatch.fusion import captured_loops as _captured_loops  # noqa: F401
from ms_dispatch.fusion import interpreted as _interpreted  # noqa: F401
from ms_dispatch.fusion.pipeline import fuse as fuse
from ms_dispatch.fusion.registry import GraphKernelBuilder, builder, builders, register
from ms_dispatch.fusion.subgraph import Subgraph
from ms_dispatch.lazy import lazy_exports as _lazy_exports

if _typing.TYPE_CHECKING:
    from ms_dispatch.fusion.compiled import CompilingBuilder, use_compiler
    from ms_dispatch.fusion.every_rewrite import rewrites

__all__ = [
    "CompilingBuilder",
    "GraphKernelBuilder",
    "Subgraph",
    "builder",
    "builders",
    "register",
    "rewrites",
    "use_compiler",
]
__getattr__ = _lazy_exports(
    __name__, CompilingBuilder="compiled", rewrites="every_rewrite", use_compiler="compiled"
)
