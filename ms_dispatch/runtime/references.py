"""How a plan calls an op's Python side. It imports little, as a warm start may need it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import numpy as np

from ms_dispatch.errors import Error, KernelError

#: A function of `native.objects`, and the settings that it takes before the inputs.
Binding = tuple[Callable[..., object], *tuple[object, ...]]


def bound_reference(
    reference: Callable[..., object], attributes: Mapping[str, object]
) -> Callable[..., object]:
    """A reference as a function of its inputs. One that has a `prepare` step takes that now."""
    if hasattr(reference, "prepare"):
        return functools.partial(_run_reference, reference.prepare(**attributes))
    return functools.partial(_run_reference, reference, **attributes)


def _run_reference(
    reference: Callable[..., object], /, *inputs: object, **attributes: object
) -> object:
    try:
        with np.errstate(all="ignore"):
            return reference(*inputs, **attributes)
    except Error:
        raise
    except Exception as error:
        raise KernelError(f"{type(error).__name__}: {error}") from error


def bound_object_kernel(
    bind: Callable[..., Binding], reference: Callable[..., object], attributes: Mapping[str, object]
) -> Callable[..., object]:
    """The same for a compiled kernel. What it declines goes to the reference, which says why."""
    from ms_dispatch.native import objects

    otherwise = functools.cache(lambda: bound_reference(reference, attributes))
    kernel, *settings = bind(objects, **attributes)
    return objects.Attempt(kernel, tuple(settings), lambda *inputs: otherwise()(*inputs))
