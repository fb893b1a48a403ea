"""The names of the ops that have a formula."""

from __future__ import annotations

from ms_dispatch.opdef.definition import DEFINED
from ms_dispatch.operators.elementwise import activations, cast, pointwise  # noqa: F401

POINTWISE_OPS = frozenset(key for key, operator in list(DEFINED.items()) if operator.formula)
#: Their inputs must have one shape.
RIGID_OPS = frozenset(("SwiGLU", "GeGLU"))
