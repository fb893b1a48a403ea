"""Inputs that hold one number."""

from __future__ import annotations

from typing import Any

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Dim
from ms_dispatch.operators.rules import constant, ints


def scalar(source: Any, name: str) -> Dim:
    """The one element of a Spec, Tensor or array, as a dim. A float is rounded towards zero."""
    if source.size != 1:
        raise ShapeError(f"{name} must have one element, not {int(source.size)}")
    return ints(source)[0] if source.dtype.kind in "iu" else int(constant(source).item())
