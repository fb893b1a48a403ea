"""Ops whose attributes are tables or patterns, which a session works through only once."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ms_dispatch.opdef.definition import Operator, operator


def prepared(key: str) -> Callable[[Callable[..., Callable[[Any], Any]]], Operator]:
    """Defines an op of one input from `prepare(**attributes)`, which gives a function of it.

    The reference does both steps. A plan finds the first as the reference's `prepare`.
    """

    def define(prepare: Callable[..., Callable[[Any], Any]]) -> Operator:
        @functools.wraps(prepare)
        def reference(x: Any, **attributes: Any) -> Any:
            return prepare(**attributes)(x)

        data = inspect.Parameter("x", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation="Array")
        signature = inspect.Signature([data, *inspect.signature(prepare).parameters.values()])
        vars(reference).update(__signature__=signature, prepare=prepare)
        return operator(key, shape=None)(reference)

    return define
