"""A kernel dispatcher, and the inference runtime built on it."""

from __future__ import annotations

from ms_dispatch.errors import DispatchError, Error

__all__ = ["DispatchError", "Error"]
__version__ = "0.1.0"
