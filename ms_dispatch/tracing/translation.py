"""Calls the translation of one of NumPy's functions, or of an array's method."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ms_dispatch.tracing.table import METHODS, TRACED, VIEWING, Translation, traces
from ms_dispatch.tracing.trace import refuse
from ms_dispatch.tracing.tracer import Tracer, lift, write_out

_signature = functools.cache(inspect.signature)


def name_of(function: object) -> str:
    module = (getattr(function, "__module__", None) or "").partition("._")[0]
    name = getattr(function, "__qualname__", None) or type(function).__name__
    return name if module in ("", "builtins") else f"{module}.{name}"


@traces("function")
def call_function(
    function: Callable[..., object], arguments: Sequence[object], keywords: Mapping[str, object]
) -> Any:
    """What the function gives. Unless that may be a view, it shares its memory with nothing."""
    if function not in TRACED:
        refuse(f"{name_of(function)} is not compiled")
    result = _translate(name_of(function), TRACED[function], *arguments, **keywords)
    is_shared = TRACED[function] in VIEWING or keywords.get("out") is not None
    if is_shared or not isinstance(result, Tracer):
        return result
    return result.duplicate()


@traces("method")
def call_method(name: str, /, *arguments: object, **keywords: object) -> Any:
    """The array comes first among the arguments."""
    return _translate(f"ndarray.{name}", METHODS[name], *arguments, **keywords)


def _translate(name: str, translation: Translation, /, *arguments: Any, **keywords: Any) -> Any:
    """Calls a translation. A parameter that it declares a Tracer gets one, whatever is given.

    Unless it takes `out=` itself, that is done for it.
    """
    signature = _signature(translation)
    out = None if "out" in signature.parameters else keywords.pop("out", None)
    try:
        bound = signature.bind(*arguments, **keywords)
    except TypeError as error:
        refuse(f"{name} is not compiled with these arguments ({error})")
    for parameter, given in bound.arguments.items():
        if signature.parameters[parameter].annotation == "Tracer":
            bound.arguments[parameter] = lift(given)
    result = translation(*bound.args, **bound.kwargs)
    if out is None:
        return result
    if not isinstance(out, Tracer) or out.dtype != result.dtype or out.dims != result.dims:
        refuse(f"{name} is compiled only with an out= of its result's dtype and shape")
    return write_out(result, out)
