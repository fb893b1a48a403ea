"""Fusion: rewrites, clustering, and the builders that turn a cluster into one kernel."""

from ms_dispatch.fusion.compiled import CompilingBuilder, use_compiler
from ms_dispatch.fusion.pipeline import fuse as fuse
from ms_dispatch.fusion.registry import GraphKernelBuilder, builder, builders, register
from ms_dispatch.fusion.subgraph import Subgraph

__all__ = [
    "CompilingBuilder",
    "GraphKernelBuilder",
    "Subgraph",
    "builder",
    "builders",
    "register",
    "use_compiler",
]
