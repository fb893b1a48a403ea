"""Calls on which `msd.check` tries the kernels of a built-in op."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ms_dispatch import operators
from ms_dispatch.dispatch import OpEntry
from ms_dispatch.dispatch.matching import as_seen_by
from ms_dispatch.dispatch.places import ANY, dtype_of
from ms_dispatch.errors import InputError
from ms_dispatch.operators import object_samples
from ms_dispatch.operators.sample_recipes import RECIPES, Case, Draw, Recipe, call

#: What stands in for a kernel of any precision: a type of each width.
_WIDTHS = ("float32", "int64", "float16", "uint8")


def cases_for(op: OpEntry) -> list[Case]:
    """Arguments and attributes that the reference accepts, in each precision that has a kernel."""
    definition = operators.load(op.key)
    if definition is None or not definition.pure:
        return []  # Its reference has no one right answer to give.
    on_objects = [object_samples.CASES[op.key]] if definition.object_kernel else []
    if on_objects and definition.shape is None:
        return on_objects
    others = (each for each in op.kernels if each.function is not definition.object_kernel)
    named = {kernel.place.precision for kernel in others if kernel is not op.reference}
    precisions = (named - {ANY}) | (set(_WIDTHS) if ANY in named else set()) or {"float32"}
    recipe = RECIPES.get(op.key) or _general_recipe(op)
    cases = [
        case
        for precision in sorted(precisions)
        for case in recipe(Draw(dtype_of(precision)))
        if _is_valid(op, case)
    ]
    if not cases and named:
        raise InputError(f"no cases can be generated for {op.key}; give check() its arguments")
    return cases + on_objects


def _is_valid(op: OpEntry, case: Case) -> bool:
    try:
        with np.errstate(all="ignore"):
            op.reference.callable(*as_seen_by(op.reference, case[0]), **case[1])
    except Exception:
        return False
    return True


def _general_recipe(op: OpEntry) -> Recipe:
    """For an op whose inputs broadcast, or that works along the axes of one input."""
    parameters = op.parameters
    required = [name for name in parameters.positional if name not in parameters.defaults]
    count = len(required) or (2 if parameters.takes_any_count else 0)

    def cases(x: Draw) -> Iterator[Case]:
        for shape in ((131,), (3, 37), (2, 3, 5, 7), (2, 5, 5)):
            yield call(*[x(*shape) for _ in range(count)])
        if count > 1:
            yield call(x(3, 1, 19), *[x(5, 1) for _ in range(count - 1)])
        if "axis" in parameters.keyword_only:
            for axis in (0, 1, -1):
                yield call(*[x(3, 5, 19) for _ in range(count)], axis=axis)
        if "axes" in parameters.positional:
            for axes in ([0], [1], [-1], [0, 2]):
                yield call(x(3, 5, 7), axes, keepdims=len(axes) % 2)

    return cases
