"""Gives a model's free dimensions the sizes that a session's options name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ms_dispatch.graph import Value
from ms_dispatch.importer import Model
from ms_dispatch.ort.errors import InvalidArgument

Dim = int | str | None


def fix_dimensions(
    model: Model, by_name: Mapping[str, int], by_denotation: Mapping[str, int]
) -> None:
    """Changes what the inputs declare, and the outputs' dims of the same names.

    The denotations are in lower case.
    """
    fixed: dict[Dim, int] = {}
    for value in model.graph.inputs:
        shape, denotations = list(_shape_of(value)), model.denotations.get(value.name)
        for axis, dim in enumerate(shape):
            named = by_name.get(dim) if isinstance(dim, str) else dim
            denoted = by_denotation.get(denotations[axis].lower()) if denotations else None
            if named is not None and denoted is not None and named != denoted:
                raise InvalidArgument(
                    f"axis {axis} of input {value.name!r} cannot be both {named} and {denoted}"
                )
            size = denoted if named is None else named
            if size is not None:
                shape[axis] = fixed[dim] = size
        _declare_shape(value, shape)
    fixed.pop(None, None)
    for value in model.graph.outputs:
        if value not in model.graph.inputs:
            _declare_shape(value, [fixed.get(dim, dim) for dim in _shape_of(value)])


def _shape_of(value: Value) -> tuple[Dim, ...]:
    return (value.declared and value.declared.shape) or ()


def _declare_shape(value: Value, shape: list[Dim]) -> None:
    if value.declared and shape:
        value.declared = replace(value.declared, shape=tuple(shape))
