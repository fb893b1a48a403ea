"""The planner: fold, pick, fuse, lower and lay out. A Graph goes in and a Program comes out."""

from ms_dispatch.plan.planner import Planner
from ms_dispatch.plan.snapshot import Snapshot

__all__ = ["Planner", "Snapshot"]
