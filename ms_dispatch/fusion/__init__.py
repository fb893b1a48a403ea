"""Fusion: rewrites, clustering, and the builders that turn a cluster into one kernel."""

from ms_dispatch.fusion.compiled import CompilingBuilder, use_compiler
from ms_dispatch.fusion.pipeline import fuse
from ms_dispatch.fusion.registry import GraphKernelBuilder, builder, builders, register
from ms_dispatch.fusion.subgraph import Subgraph

__all__ = [
    "CompilingBuilder",
    "GraphKernelBuilder",
    "Subgraph",
    "builder",
    "builders",
    "fuse",
    "register",
    "use_compiler",
]
