"""The names of the ops that have a formula."""

from __future__ import annotations

import importlib

from ms_dispatch.operators.definition import DEFINED

for _family in ("pointwise", "activations", "cast"):
    importlib.import_module(f"ms_dispatch.operators.{_family}")

POINTWISE_OPS = frozenset(key for key, operator in list(DEFINED.items()) if operator.formula)
#: Their inputs must have one shape.
RIGID_OPS = frozenset(("SwiGLU", "GeGLU"))
