"""The ops of ai.onnx.ml that look each element up among keys."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from ms_dispatch.errors import InputError
from ms_dispatch.graph import Array, Value
from ms_dispatch.opdef.definition import Builder
from ms_dispatch.opdef.prepared import prepared
from ms_dispatch.operators.ml import _ml as ml
from ms_dispatch.operators.ml.vocabulary import Translation, Vocabulary
from ms_dispatch.runtime.references import Binding


@prepared("ai.onnx.ml::OneHotEncoder")
def one_hot_encoder(
    *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Callable[[Array], Array]:
    categories = cats_strings or cats_int64s
    vocabulary = Vocabulary(categories)

    def encoded(x: Array) -> Array:
        found = vocabulary.positions(x.astype(np.int64) if x.dtype.kind == "f" else x).ravel()
        known = np.flatnonzero(found >= 0)
        if not zeros and len(known) < len(found):
            raise InputError(f"{x.ravel()[found < 0].tolist()[0]!r} is not among the categories")
        y = np.zeros((*x.shape, len(categories)), np.float32)
        y.put(known * len(categories) + found[known], 1)
        return y

    return encoded


@one_hot_encoder.expansion
def _compare_with_categories(
    g: Builder, x: Value, *, cats_int64s: Sequence[int] = (), zeros: int = 1, **_: object
) -> Value | None:
    """Where an unknown category is an error, a kernel that can name it is left to run."""
    is_distinct = 0 < len(cats_int64s) == len(set(cats_int64s))
    if not (zeros and is_distinct and ml.spec_of(x).dtype.kind in "if"):
        return None
    column = g.add("Unsqueeze", ml.cast(g, x, np.int64), np.array([-1]))
    return ml.cast(g, g.add("Equal", column, np.array(cats_int64s, np.int64)), np.float32)


@one_hot_encoder.on_objects()
def _bind_one_hot(
    objects: ModuleType,
    *,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
    zeros: int = 1,
) -> Binding:
    categories = cats_strings or cats_int64s
    return objects.one_hot, Vocabulary(categories).index, bool(cats_strings), len(categories), zeros


class _TwoWayTranslation:
    def __init__(self, to_strings: Translation, to_integers: Translation) -> None:
        self.to_strings, self.to_integers = to_strings, to_integers

    def __call__(self, x: Array) -> Array:
        return self.to_strings(x) if x.dtype.kind in "iu" else self.to_integers(x)


@prepared("ai.onnx.ml::CategoryMapper")
def category_mapper(
    *,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> _TwoWayTranslation:
    return _TwoWayTranslation(
        Translation(cats_int64s, cats_strings, default_string, object),
        Translation(cats_strings, cats_int64s, default_int64, np.int64),
    )


@category_mapper.on_objects()
def _bind_map_categories(objects: ModuleType, **attributes: Any) -> Binding:
    both: _TwoWayTranslation = vars(category_mapper.reference)["prepare"](**attributes)
    otherwise = functools.partial(objects.translate, *both.to_strings.settings)
    return (objects.Attempt(objects.translate, both.to_integers.settings, otherwise),)


@prepared("ai.onnx.ml::LabelEncoder")
def label_encoder(
    *,
    keys_floats: Sequence[float] = (),
    keys_int64s: Sequence[int] = (),
    keys_strings: Sequence[str] = (),
    keys_tensor: Array | None = None,
    values_floats: Sequence[float] = (),
    values_int64s: Sequence[int] = (),
    values_strings: Sequence[str] = (),
    values_tensor: Array | None = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Array | None = None,
) -> Translation:
    keys = keys_floats or keys_int64s or keys_strings
    values = values_tensor
    if values is None:
        dtype = np.float32 if values_floats else np.int64 if values_int64s else object
        values = np.array(values_floats or values_int64s or values_strings, dtype)
    defaults = {"f": default_float, "O": default_string}
    default = defaults.get(values.dtype.kind, default_int64)
    return Translation(
        keys if keys_tensor is None else keys_tensor.tolist(),
        values,
        default if default_tensor is None else default_tensor.item(),
        values.dtype,
    )


_translation_of: Callable[..., Translation] = vars(label_encoder.reference)["prepare"]


@label_encoder.expansion
def _look_up_numbers(g: Builder, x: Value, **attributes: Any) -> Value | None:
    return _translation_of(**attributes).as_nodes(g, x)


@label_encoder.on_objects()
def _bind_translate(objects: ModuleType, **attributes: Any) -> Binding:
    return objects.translate, *_translation_of(**attributes).settings


@label_encoder.upgrade(before=2)
def _label_encoder_1(
    g: Builder, x: Value, *, classes_strings: Sequence[str] = (), **defaults: Any
) -> Value:
    indices = tuple(range(len(classes_strings)))
    op = "ai.onnx.ml::CategoryMapper"
    return g.add(op, x, cats_strings=classes_strings, cats_int64s=indices, **defaults)
