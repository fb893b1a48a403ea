"""The ops of ai.onnx.ml that prepare features and label results. A map is a dict."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.graph import Value
from ms_dispatch.opdef.definition import Array, Builder, operator
from ms_dispatch.opdef.prepared import prepared
from ms_dispatch.operators.ml import _ml as ml
from ms_dispatch.operators.ml._ml import ml_op
from ms_dispatch.operators.ml.vocabulary import Vocabulary
from ms_dispatch.runtime import references

_NORMS = {"MAX": "ReduceMax", "L1": "ReduceL1", "L2": "ReduceL2"}
_CAST_TARGETS = {"TO_FLOAT": np.float32, "TO_INT64": np.int64, "TO_STRING": object}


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
def _extract_constant_features(g: Builder, x: Value, y: Value) -> Value | None:
    if x.spec is None or x.spec.ndim < 2 or y.spec is None or y.spec.value is None:
        return None
    return None if np.any(y.spec.value < 0) else g.add("Gather", x, y.spec.value.ravel(), axis=-1)


@operator("ai.onnx.ml::FeatureVectorizer", shape=None)
def feature_vectorizer(*inputs: Array, inputdimensions: Sequence[int]) -> Array:
    """Each input is cut, or padded with zeros, to its width."""
    blocks = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        block = np.atleast_2d(x)
        block = block.reshape(len(block), int(np.prod(block.shape[1:])))[:, :width]
        blocks.append(np.pad(block.astype(np.float32), [(0, 0), (0, width - block.shape[1])]))
    return np.concatenate(blocks, axis=1)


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


def _translator(
    keys: Sequence[Any], values: Any, default: Any, dtype: Any
) -> Callable[[Array], Array]:
    if len(keys) != len(values):
        raise InputError(f"there are {len(keys)} keys and {len(values)} values")
    vocabulary, table = Vocabulary(keys), np.array([*values, default], dtype)
    return lambda x: table[vocabulary.positions(x).ravel()].reshape(x.shape)


@prepared("ai.onnx.ml::CategoryMapper")
def category_mapper(
    *,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Callable[[Array], Array]:
    to_strings = _translator(cats_int64s, cats_strings, default_string, object)
    to_integers = _translator(cats_strings, cats_int64s, default_int64, np.int64)
    return lambda x: to_strings(x) if x.dtype.kind in "iu" else to_integers(x)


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
) -> Callable[[Array], Array]:
    keys = keys_floats or keys_int64s or keys_strings
    values = values_tensor
    if values is None:
        dtype = np.float32 if values_floats else np.int64 if values_int64s else object
        values = np.array(values_floats or values_int64s or values_strings, dtype)
    defaults = {"f": default_float, "O": default_string}
    default = defaults.get(values.dtype.kind, default_int64)
    return _translator(
        keys if keys_tensor is None else keys_tensor.tolist(),
        values,
        default if default_tensor is None else default_tensor.item(),
        values.dtype,
    )


@label_encoder.upgrade(before=2)
def _label_encoder_1(
    g: Builder, x: Value, *, classes_strings: Sequence[str] = (), **defaults: Any
) -> Value:
    indices = tuple(range(len(classes_strings)))
    op = "ai.onnx.ml::CategoryMapper"
    return g.add(op, x, cats_strings=classes_strings, cats_int64s=indices, **defaults)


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


@operator("ai.onnx.ml::CastMap", shape=None)
def cast_map(
    x: Mapping[int, Any], *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Array:
    if cast_to not in _CAST_TARGETS or map_form not in ("DENSE", "SPARSE"):
        raise InputError(f"cannot cast a {map_form!r} map {cast_to!r}")
    keys = sorted(x) if map_form == "DENSE" else range(max_map)
    values = [x.get(key, "0") for key in keys]
    if cast_to == "TO_STRING":
        return np.array([[v if isinstance(v, str) else f"{v:f}" for v in values]], object)
    return np.array([list(map(float, values))]).astype(_CAST_TARGETS[cast_to])


zip_map = operator("ai.onnx.ml::ZipMap", shape=None)(references.zip_map)
