"""The names of the ops that have a formula."""

from __future__ import annotations

from ms_dispatch.operators import activations, cast, pointwise  # noqa: F401
from ms_dispatch.operators.definition import DEFINED

POINTWISE_OPS = frozenset(key for key, operator in list(DEFINED.items()) if operator.formula)
#: Their inputs must have one shape.
RIGID_OPS = frozenset(("SwiGLU", "GeGLU"))
