"""ONNX's ops as functions of arrays, in snake case: `ops.add(a, b, out=c)`, `ops.softmax(x)`."""

from __future__ import annotations

import keyword as _keyword
import re as _re

from ms_dispatch import operators as _operators
from ms_dispatch.dispatch import Op as _Op

#: Words that ONNX capitalises as two, and NumPy users know as one.
_WORDS = {"MatMul": "Matmul", "IsNaN": "Isnan", "IsInf": "Isinf", "GLU": "Glu"}


def _snake_case(name: str) -> str:
    for onnx_word, word in _WORDS.items():
        name = name.replace(onnx_word, word)
    name = _re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()
    return f"{name}_" if _keyword.iskeyword(name) else name


def _by_name() -> dict[str, str]:
    return {_snake_case(op.key): op.key for op in _operators.load_all() if "::" not in op.key}


def __getattr__(name: str) -> _Op:
    found = None
    if not name.startswith("_") and name.islower():
        found = _operators.load(name.title().replace("_", ""))
        if found is None:
            # Where the words of a name part is a matter of taste: prelu, p_relu, top_k, topk.
            keys = {known.replace("_", ""): key for known, key in _by_name().items()}
            found = _operators.load(keys.get(name.replace("_", ""), name))
    if found is None:
        raise AttributeError(f"ms_dispatch.ops has no op {name!r}")
    op = globals()[name] = found.publish().public
    return op


def __dir__() -> list[str]:
    return sorted(_by_name())
