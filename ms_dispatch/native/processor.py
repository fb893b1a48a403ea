"""Tells one kind of CPU from another."""

from __future__ import annotations

import functools

from ms_dispatch import system
from ms_dispatch.native.tables import cpu_features


@functools.cache
def cpu_name() -> str:
    """The processor's model, and those of its features that kernels may use."""
    return f"{system.cpu_model()} [{' '.join(sorted(cpu_features()))}]"
