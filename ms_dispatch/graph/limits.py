"""The largest tensors that a plan may hold."""

from __future__ import annotations

from math import prod

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph.dims import hint
from ms_dispatch.graph.spec import Spec

MAX_RANK = 32
MAX_TENSOR_BYTES = 1 << 40


def check_spec(spec: Spec) -> None:
    """Refuses a tensor beyond the limits, at the sizes being planned for."""
    if spec.ndim > MAX_RANK:
        raise ShapeError(f"a tensor of rank {spec.ndim} is beyond the limit of {MAX_RANK}")
    sizes = tuple(map(hint, spec.shape))
    if prod(filter(None, sizes)) * spec.dtype.itemsize > MAX_TENSOR_BYTES:
        raise ShapeError(f"a {spec.dtype} tensor of shape {sizes} is beyond the limit of 1 TiB")
