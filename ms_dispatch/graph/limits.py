"""The largest tensors that a plan may hold."""

from __future__ import annotations

from math import prod

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph.dims import hint, simplify
from ms_dispatch.graph.spec import Spec

MAX_RANK = 32
MAX_TENSOR_BYTES = 1 << 40


def checked(spec: object) -> Spec:
    """A fresh copy of what a shape rule gave. Refuses a tensor that cannot exist."""
    if not isinstance(spec, Spec):
        raise ShapeError(f"its shape rule gave {spec!r}, not a Spec")
    shape = tuple(map(simplify, spec.shape))
    sizes = tuple(map(hint, shape))
    if len(shape) > MAX_RANK:
        raise ShapeError(f"a tensor of rank {len(shape)} is beyond the limit of {MAX_RANK}")
    if not all(dim >= 0 for dim in shape):
        raise ShapeError(f"an output would have the shape {sizes}")
    if prod(filter(None, sizes)) * spec.dtype.itemsize > MAX_TENSOR_BYTES:
        raise ShapeError(f"a {spec.dtype} tensor of shape {sizes} is beyond the limit of 1 TiB")
    return Spec(spec.dtype, shape)
