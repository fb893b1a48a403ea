"""How a plan calls an op's Python side. It imports little, as a warm start may need it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from ms_dispatch.errors import Error, KernelError, ShapeError

if TYPE_CHECKING:
    from ms_dispatch.graph import Array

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


def zip_map(
    x: Array, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> list[dict[Any, float]]:
    labels = classlabels_strings or classlabels_int64s
    if x.ndim not in (1, 2) or x.shape[-1] != len(labels):
        raise ShapeError(f"scores of shape {x.shape} do not fit {len(labels)} labels")
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(x).tolist()]


def bind_zip_map(
    objects: ModuleType,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
) -> Binding:
    labels = tuple(classlabels_strings or classlabels_int64s)
    return objects.zip_map, labels, dict.fromkeys(labels)


#: The compiled kernels, with their references, that a cached plan finds without loading the ops,
#: which would treble its start. ZipMap ends most classifiers.
AT_HAND = {"ai.onnx.ml::ZipMap": (bind_zip_map, zip_map)}
