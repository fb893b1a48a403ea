"""Fusion: rewrites, clustering, and the builders that turn a cluster into one kernel."""

from ms_dispatch.fusion.pipeline import fuse
from ms_dispatch.fusion.registry import builders

__all__ = ["builders", "fuse"]
