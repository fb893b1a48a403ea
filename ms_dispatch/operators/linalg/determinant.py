"""Det."""

from __future__ import annotations

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Spec, describe
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.opdef.widening import require_float, widened


def _det_shape(x: Shaped) -> Spec:
    require_float(x)
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ShapeError(f"square matrices are needed, not {describe(x.shape)}")
    return Spec(x.dtype, x.shape[:-2])


@operator("Det", shape=_det_shape)
def det(x: Array) -> Array:
    """The determinant of each matrix."""
    _det_shape(x)
    with np.errstate(all="ignore"):
        return np.asarray(np.linalg.det(widened(x))).astype(x.dtype)
