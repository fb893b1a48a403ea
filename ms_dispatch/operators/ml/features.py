"""The ops of ai.onnx.ml that prepare features and label results. A map is a dict."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.graph import Array, Value
from ms_dispatch.opdef.definition import Builder, operator
from ms_dispatch.opdef.prepared import prepared
from ms_dispatch.operators.ml import _ml as ml
from ms_dispatch.operators.ml._ml import ml_op
from ms_dispatch.runtime.references import Binding

_NORMS = {"MAX": "ReduceMax", "L1": "ReduceL1", "L2": "ReduceL2"}
_NO_INDEX = np.array(2**62)
_CAST_TARGETS = {"TO_FLOAT": "float32", "TO_INT64": "int64", "TO_STRING": "object"}


def _per_feature(x: Value, values: Sequence[float], dtype: Any) -> Array:
    """One value for all features, or one for each."""
    shape = ml.spec_of(x).shape
    if len(values) != 1 and (not shape or shape[-1] != len(values)):
        raise ShapeError(f"there are {len(values)} values for another number of features")
    return np.array(values[0] if len(values) == 1 else values, dtype)


@ml_op("ai.onnx.ml::Scaler")
def scaler(
    g: Builder, x: Value, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)
) -> Value:
    dtype = np.float64 if ml.spec_of(x).dtype == np.float64 else np.float32
    centred = g.add("Sub", ml.cast(g, x, dtype), _per_feature(x, offset, dtype))
    return ml.cast(g, g.add("Mul", centred, _per_feature(x, scale, dtype)), np.float32)


@ml_op("ai.onnx.ml::Normalizer")
def normalizer(g: Builder, x: Value, *, norm: str = "MAX") -> Value:
    """A row whose norm is 0 stays as it is."""
    if norm not in _NORMS:
        raise InputError(f"the norm {norm!r} is none of {list(_NORMS)}")
    x = ml.cast(g, x, np.float32)
    size = g.add(_NORMS[norm], x, np.array([-1]))
    return g.add("Where", g.add("Equal", size, 0.0), x, g.add("Div", x, size))


@ml_op("ai.onnx.ml::Binarizer")
def binarizer(g: Builder, x: Value, *, threshold: float = 0.0) -> Value:
    dtype = ml.spec_of(x).dtype
    real = x if dtype.kind == "f" else ml.cast(g, x, np.float64)
    return ml.cast(g, g.add("Greater", real, float(threshold)), dtype)


@ml_op("ai.onnx.ml::Imputer")
def imputer(
    g: Builder,
    x: Value,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    dtype = ml.spec_of(x).dtype
    values = imputed_value_floats if dtype.kind == "f" else imputed_value_int64s
    replaced = replaced_value_float if dtype.kind == "f" else replaced_value_int64
    missing = g.add("IsNaN", x) if np.isnan(replaced) else g.add("Equal", x, replaced)
    return g.add("Where", missing, _per_feature(x, values, dtype), x)


@operator("ai.onnx.ml::ArrayFeatureExtractor", shape=None, operands=(1,))
def array_feature_extractor(x: Array, y: Array) -> Array:
    if x.ndim == 0:
        raise ShapeError("a scalar has no features")
    if np.any((y < 0) | (y >= x.shape[-1])):
        raise InputError(f"an index is out of range for {x.shape[-1]} features")
    return np.atleast_2d(x)[..., y.ravel()]


@array_feature_extractor.expansion
def _gather_features(g: Builder, x: Value, y: Value) -> Value | None:
    if x.spec is None or y.spec is None or not x.spec.ndim or x.spec.dtype.hasobject:
        return None
    if x.spec.ndim == 1:
        x = g.add("Unsqueeze", x, np.array([0]))
    if y.spec.value is not None:
        indices = y.spec.value.ravel()
        return None if np.any(indices < 0) else g.add("Gather", x, indices, axis=-1)
    # Gather would count a negative index from the end, so it gets one that is beyond the end.
    y = g.add("Reshape", ml.cast(g, y, np.int64), [y.spec.size], allowzero=1)
    return g.add("Gather", x, g.add("Where", g.add("Less", y, 0), _NO_INDEX, y), axis=-1)


@array_feature_extractor.on_objects("object")
def _bind_take_features(objects: ModuleType) -> Binding:
    return (objects.take_features,)


@operator("ai.onnx.ml::FeatureVectorizer", shape=None)
def feature_vectorizer(*inputs: Array, inputdimensions: Sequence[int]) -> Array:
    """Each input is cut, or padded with zeros, to its width."""
    blocks = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        block = np.atleast_2d(x)
        block = block.reshape(len(block), int(np.prod(block.shape[1:])))[:, :width]
        blocks.append(np.pad(block.astype(np.float32), [(0, 0), (0, width - block.shape[1])]))
    return np.concatenate(blocks, axis=1)


@feature_vectorizer.expansion
def _join_features(g: Builder, *inputs: Value, inputdimensions: Sequence[int]) -> Value | None:
    if len(inputs) != len(inputdimensions) or min(inputdimensions, default=-1) < 0:
        return None
    blocks = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        block = g.add("Flatten", ml.cast(g, x, np.float32), axis=int(ml.spec_of(x).ndim > 1))
        missing = width - int(ml.spec_of(block).shape[1])
        blocks.append(g.add("Pad", block, np.array([0, 0, 0, missing])) if missing else block)
    return g.add("Concat", *blocks, axis=1)


@prepared("ai.onnx.ml::DictVectorizer")
def dict_vectorizer(
    *, int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = ()
) -> Callable[[Mapping[Any, Any]], Array]:
    """An empty map, which has no values to take the type from, gives float32."""
    keys = string_vocabulary or int64_vocabulary
    columns: dict[object, list[int]] = {}
    for column, key in enumerate(keys):
        columns.setdefault(key, []).append(column)

    def vectorized(x: Mapping[Any, Any]) -> Array:
        sample = next(iter(x.values()), np.float32(0))
        if isinstance(sample, str):
            row = np.full((1, len(keys)), "", object)
        else:
            row = np.zeros((1, len(keys)), np.asarray(sample).dtype)
        for key, value in x.items():
            for column in columns.get(key, ()):
                row[0, column] = value
        return row

    return vectorized


@dict_vectorizer.on_objects()
def _bind_vectorize(
    objects: ModuleType,
    *,
    int64_vocabulary: Sequence[int] = (),
    string_vocabulary: Sequence[str] = (),
) -> Binding:
    keys = string_vocabulary or int64_vocabulary
    return objects.vectorize, {key: column for column, key in enumerate(keys)}, len(keys)


def _cast_target(cast_to: str, map_form: str) -> str:
    if cast_to not in _CAST_TARGETS or map_form not in ("DENSE", "SPARSE"):
        raise InputError(f"cannot cast a {map_form!r} map {cast_to!r}")
    return _CAST_TARGETS[cast_to]


@operator("ai.onnx.ml::CastMap", shape=None)
def cast_map(
    x: Mapping[int, Any], *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Array:
    dtype = _cast_target(cast_to, map_form)
    keys = sorted(x) if map_form == "DENSE" else range(max_map)
    values = [x.get(key, "0") for key in keys]
    if cast_to == "TO_STRING":
        return np.array([[v if isinstance(v, str) else f"{v:f}" for v in values]], object)
    return np.array([list(map(float, values))]).astype(dtype)


@cast_map.on_objects()
def _bind_cast_map(
    objects: ModuleType, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Binding:
    dtype = _cast_target(cast_to, map_form)
    if map_form == "DENSE":
        return objects.cast_dense_map, dtype
    return objects.cast_sparse_map, dtype, max_map


@operator("ai.onnx.ml::ZipMap", shape=None)
def zip_map(
    x: Array, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> list[dict[Any, float]]:
    labels = classlabels_strings or classlabels_int64s
    if x.ndim not in (1, 2) or x.shape[-1] != len(labels):
        raise ShapeError(f"scores of shape {x.shape} do not fit {len(labels)} labels")
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(x).tolist()]


@zip_map.on_objects()
def _bind_zip_map(
    objects: ModuleType,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
) -> Binding:
    labels = tuple(classlabels_strings or classlabels_int64s)
    return objects.zip_map, labels, dict.fromkeys(labels)
