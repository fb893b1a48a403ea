"""The registry of coders."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from ms_dispatch.codegen.coder import OperatorCoder
from ms_dispatch.codegen.nodes import ONNX_NAMES
from ms_dispatch.codegen.targets import PORTABLE
from ms_dispatch.dispatch import Registry
from ms_dispatch.errors import RegistrationError
from ms_dispatch.graph import Node

ANY = "any"

coders = Registry("coders", ("target", "precision", "op"))


Coder = TypeVar("Coder", bound=type[OperatorCoder])


def register(target: str, precision: Any, op: Any) -> Callable[[Coder], Coder]:
    """Registers an OperatorCoder subclass. The precision is that of the node's first input."""
    if not isinstance(target, str) or not target:
        raise RegistrationError(f"a coder's target is a name, not {target!r}")
    try:
        is_any = isinstance(precision, str) and precision == ANY
        key = (target, ANY if is_any else np.dtype(precision).name, str(op))
    except TypeError:
        raise RegistrationError(f'a precision is a dtype or "any", not {precision!r}') from None

    def add(coder: Coder) -> Coder:
        if not (isinstance(coder, type) and issubclass(coder, OperatorCoder)):
            raise RegistrationError(f"a coder is a subclass of OperatorCoder, not {coder!r}")
        if coder.layout not in ("contiguous", "nchw", "nhwc"):
            raise RegistrationError(
                f'a coder\'s layout is "contiguous" or "nhwc": {coder.layout!r}'
            )
        coders.add(key, coder)
        return coder

    return add


def precision_of(node: Node) -> str:
    """The type of the first input, or of the first output where there is none."""
    specs = (value.spec for value in (*node.inputs, *node.outputs) if value and value.spec)
    return next((spec.dtype.name for spec in specs), ANY)


def candidates(target: str, precision: str, op: str) -> Iterator[type[OperatorCoder]]:
    """The coders for a key, best first: the target's own, then the portable ones."""
    for each_target in dict.fromkeys((target, PORTABLE)):
        for each_op in (op, *ONNX_NAMES.get(op, ()), ANY):
            for each_precision in dict.fromkeys((precision, ANY)):
                yield from coders.lookup(each_target, each_precision, each_op)
