"""Inputs that hold one number."""

from __future__ import annotations

from typing import Any

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Dim
from ms_dispatch.opdef.rules import ints


def scalar(source: Any, name: str) -> Dim:
    """The one element of an integer Spec, Tensor or array, as a dim."""
    if source.size != 1:
        raise ShapeError(f"{name} must have one element, not {int(source.size)}")
    return ints(source)[0]
