"""Calls of ops, built-in or a user's, as nodes that get the kernels which an eager call would."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ms_dispatch import dispatch, operators, storage
from ms_dispatch.graph import NodeOrigin, Value, constant_spec
from ms_dispatch.storage.packed import as_constant
from ms_dispatch.tracing import inference
from ms_dispatch.tracing._entry import Code
from ms_dispatch.tracing.outside import outside
from ms_dispatch.tracing.sizes import Size, dims_of
from ms_dispatch.tracing.trace import current, refuse
from ms_dispatch.tracing.tracer import Number, Tracer, is_symbolic, is_weak, lift, write_out


def call_op(op: dispatch.Op, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    entry, keywords = dispatch.entry_of(op), dict(keywords)
    definition = operators.load(entry.key)
    is_builtin = definition is not None and definition.publish() is entry
    _guard_kernels(entry)
    if entry.shape is None:
        refuse(f"the op {op} has no shape rule")
    if dispatch.find_op(entry.key) is not entry:
        refuse(f"the op {op} has been replaced by another of its name")
    out = keywords.pop("out", None) if is_builtin else None
    if definition is not None and is_builtin:
        if not definition.pure:
            refuse(f"the op {op} is random, or has effects")
        signature = definition.signature
        named = {name: keywords.pop(name) for name in signature.inputs if name in keywords}
        inputs = _builtin_inputs(definition, signature.by_position(arguments, named))
        rule = entry.shape
    else:
        bound = inspect.signature(op).bind(*arguments, **keywords)
        if not all(x is None or (isinstance(x, Tracer) and not x.is_scalar) for x in bound.args):
            refuse(f"the op {op} is given something other than arrays")
        inputs, keywords = [x if x is None else x.value for x in bound.args], bound.kwargs

        def rule(*specs: Any, **attributes: Any) -> Any:
            return entry.apply_rule(specs, attributes)

    attributes = {name: _attribute(given) for name, given in keywords.items()}
    specs = inference.infer(rule, inputs, attributes)
    values = inference.append(entry.key, inputs, specs, attributes, NodeOrigin.MODEL)
    results = tuple(Tracer(value).as_array() for value in values)
    result: Any = results[0] if len(results) == 1 else results
    if out is not None and (out.dtype != result.dtype or out.dims != result.dims):
        refuse("out= has another dtype or shape than the result")
    return result if out is None else write_out(result, out)


def _guard_kernels(entry: dispatch.OpEntry) -> None:
    """A kernel that is registered, removed or pinned later makes the function compile again."""
    guards = outside().guards
    for name in ("kernels", "pins"):
        found = guards.find(Code.ATTRIBUTE, guards.constant(entry), name)
        guards.check(Code.EQUAL, found, getattr(entry, name))


def _builtin_inputs(definition: operators.Operator, given: Sequence[Any]) -> list[Value | None]:
    """Numbers and lists take the dtype of the data, as in an eager call."""
    dtypes = [x.dtype if isinstance(x, Tracer | np.generic) else None for x in given]
    inputs: list[Value | None] = []
    for position, x in enumerate(given):
        if isinstance(x, storage.Packed):
            inputs.append(Value(spec=constant_spec(as_constant(x))))
            current().types[inputs[-1]] = inputs[-1].spec  # type: ignore[assignment, index, union-attr]
        elif isinstance(x, list | tuple) and all(type(item) in (int, Size) for item in x):
            dtype = definition.signature.data_dtype(dtypes, position)
            inputs.append(lift(Tracer(current().integers(dims_of(x))), dtype).value)
        elif is_weak(x) or isinstance(x, list | tuple):
            dtype = definition.signature.data_dtype(dtypes, position)
            if dtype is not None and dtype.kind in "biu" and lift(x).dtype.kind == "f":
                raise TypeError("a float is given for integer data")
            inputs.append(lift(x, dtype).value)
        else:
            inputs.append(None if x is None else lift(x).value)
    return inputs


def _attribute(given: Any) -> Any:
    """Attributes are constant, so a number that comes from outside is guarded."""
    if isinstance(given, list | tuple):
        return type(given)(map(_attribute, given))
    if isinstance(given, Size | Number):
        return int(given) if isinstance(given, Size) else given.tracer.__array__().item()
    if is_symbolic(given):
        return given.__array__()[()] if given.is_scalar else given.__array__()
    return given
