"""Calls of ops, built-in or a user's, inside a traced function."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np

from ms_dispatch import dispatch, operators, storage
from ms_dispatch.storage.packed import as_constant
from ms_dispatch.tracing.sizes import Size, dims_of
from ms_dispatch.tracing.trace import Interruption, current
from ms_dispatch.tracing.tracer import Tracer, lift, tracers_in, traces, write_out


@traces("op")
def _call_op(op: dispatch.Op, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """A node where the op's shape rule can tell its outputs, and else a call between Programs."""
    keywords = dict(keywords or {})
    entry = dispatch.entry_of(op)
    definition = operators.load(entry.key)
    is_builtin = definition is not None and definition.publish() is entry
    out = keywords.pop("out", None) if is_builtin else None
    result = None
    if entry.shape is not None and dispatch.find_op(entry.key) is entry:
        if definition is not None and is_builtin:
            result = _builtin_node(definition, arguments, keywords)
        else:
            result = _user_node(op, arguments, keywords)
    if result is None:
        answers = current().answers
        if not answers:
            raise Interruption(op, (arguments, keywords))
        result = answers.pop(0)
    return result if out is None else write_out(result, out)


def call_builtin(key: str, *arguments: Any) -> Any:
    """Unlike `node`, this also serves where only a run can tell the result's shape."""
    definition = operators.load(key)
    assert definition is not None
    return _call_op(definition.publish().public, arguments, {})


def _builtin_node(definition: operators.Operator, arguments: Any, keywords: dict[str, Any]) -> Any:
    # A later trace repeats this one's nodes, so a random draw must not be one of them.
    if not definition.pure:
        return None
    signature = definition.signature
    named = {name: keywords[name] for name in signature.inputs if name in keywords}
    attributes = {name: value for name, value in keywords.items() if name not in named}
    inputs = [_operand(x) for x in signature.by_position(arguments, named)]
    return _add(definition.key, inputs, attributes)


def _user_node(op: dispatch.Op, arguments: Any, keywords: dict[str, Any]) -> Any:
    bound = inspect.signature(op).bind(*arguments, **keywords)
    if not all(x is None or isinstance(x, (Tracer, np.ndarray)) for x in bound.args):
        return None
    return _add(str(op), [_operand(x) for x in bound.args], bound.kwargs)


def _operand(given: Any) -> Any:
    if isinstance(given, storage.Packed):
        return current().builder.constant(as_constant(given))
    if isinstance(given, (Tracer, np.ndarray)) or tracers_in(given):
        return lift(given).value
    if isinstance(given, (list, tuple)) and any(isinstance(x, Size) for x in given):
        return dims_of(given)
    return given.dim if isinstance(given, Size) else given


def _add(key: str, inputs: list[Any], attributes: dict[str, Any]) -> Any:
    if tracers_in(attributes):
        return None
    plain = {name: int(x) if isinstance(x, Size) else x for name, x in attributes.items()}
    result = current().add(key, *inputs, **plain)
    values = result if isinstance(result, tuple) else (result,)
    if any(value.spec is None for value in values):
        return None
    return tuple(map(Tracer, values)) if isinstance(result, tuple) else Tracer(result)
