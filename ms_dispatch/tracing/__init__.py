"""Compiles Python functions of NumPy arrays, by interpreting them over abstract values."""

from ms_dispatch.tracing.captured import capture

__all__ = ["capture"]
