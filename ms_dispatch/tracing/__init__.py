"""Captures functions of NumPy arrays into the pipeline that models take."""

from ms_dispatch.tracing.captured import capture

__all__ = ["capture"]
