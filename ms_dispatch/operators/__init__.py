"""The built-in ops. A module of a family is imported when one of its ops is first needed."""

from __future__ import annotations

import importlib

from ms_dispatch.dispatch.forks import lock_held_across_forks
from ms_dispatch.opdef.definition import DEFINED, Operator
from ms_dispatch.operators import (
    attention,
    contrib,
    conv,
    elementwise,
    image,
    linalg,
    ml,
    norm,
    objects,
    quantized,
    recurrent,
    reduction,
    signal,
    tensor,
)  # fmt: skip

_FAMILIES = (
    *(attention, contrib, conv, elementwise, image, linalg, ml, norm, objects, quantized),
    *(recurrent, reduction, signal, tensor),
)
#: The module that defines each op.
MODULES = {
    key: f"{family.__name__}.{module}"
    for family in _FAMILIES
    for module, keys in family.OPS.items()
    for key in keys.split()
}
#: A plan asks for an op several times for each node.
_published: dict[str, Operator] = {}
_lock = lock_held_across_forks()


def load(key: str) -> Operator | None:
    """The built-in op of that name, with its kernels registered, or None."""
    if key in _published or key not in MODULES:
        return _published.get(key)
    with _lock:
        operator = definition(key)
        operator.publish()
        if operator.is_published:
            _published[key] = operator
        return operator


def definition(key: str) -> Operator:
    """The built-in op of that name. This registers no kernel."""
    with _lock:
        if key not in DEFINED:
            importlib.import_module(MODULES[key])
        return DEFINED[key]


def definitions() -> list[Operator]:
    """Every built-in op, sorted by name. This registers no kernel."""
    return [definition(key) for key in sorted(MODULES)]


def load_all() -> list[Operator]:
    """Every built-in op, sorted by name, with its kernels registered."""
    return [operator for key in sorted(MODULES) if (operator := load(key))]
