"""What the models of the ai.onnx.ml domain share. Each is a formula over ONNX's other ops."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ms_dispatch import operators
from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.graph import Array, Constant, Spec, Value, constant_spec
from ms_dispatch.graph.dtypes import number_of
from ms_dispatch.opdef.definition import Builder, Operator, operator
from ms_dispatch.opdef.rules import as_tuple

#: In the order of their numbers in TreeEnsemble.
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
#: Scores below this count as absent in SOFTMAX_ZERO.
_NEARLY_ZERO = 1e-7
#: The constant of Winitzki's approximation of erf's inverse, which onnxruntime's PROBIT uses.
_WINITZKI = 0.147


class _Evaluator:
    """A Builder that runs each op's reference at once."""

    def add(self, op: str, /, *inputs: Any, **attributes: Any) -> Value:
        definition = operators.load(op)
        assert definition is not None
        arrays = [_array(x) if isinstance(x, Value) else x for x in inputs]
        arguments, attributes = definition.signature.normalized(arrays, attributes)
        with np.errstate(all="ignore"):
            return self.constant(definition(*arguments, **attributes))

    def constant(self, content: Any, dtype: DTypeLike | None = None) -> Value:
        array = content if isinstance(content, Constant) else np.asarray(content, dtype)
        return Value(spec=constant_spec(array))


def _array(value: Value) -> Array:
    array = spec_of(value).value
    assert array is not None
    return array


def ml_op(key: str) -> Callable[[Callable[..., Any]], Operator]:
    """Defines an op from `formula(g, x, **attributes)`, its expansion and its reference in one."""

    def define(formula: Callable[..., Any]) -> Operator:
        @functools.wraps(formula)
        def reference(x: Array, **attributes: Any) -> Any:
            g = _Evaluator()
            results = [_array(y).copy() for y in as_tuple(formula(g, g.constant(x), **attributes))]
            return results[0] if len(results) == 1 else tuple(results)

        signature = inspect.signature(formula)
        parameters = list(signature.parameters.values())[1:]
        vars(reference)["__signature__"] = signature.replace(parameters=parameters)
        definition = operator(key, shape=None)(reference)
        definition.expansion(formula)
        return definition

    return define


def spec_of(x: Value) -> Spec:
    if x.spec is None:
        raise InputError("a tensor of numbers is needed")
    return x.spec


def cast(g: Builder, x: Value, dtype: DTypeLike) -> Value:
    return x if spec_of(x).dtype == dtype else g.add("Cast", x, to=number_of(dtype))


def rows(g: Builder, x: Value, dtype: DTypeLike) -> Value:
    """`x` as a matrix of that dtype with one sample in each row."""
    if spec_of(x).ndim not in (1, 2):
        raise ShapeError(f"samples must have rank 1 or 2, not {spec_of(x).ndim}")
    return cast(g, x if spec_of(x).ndim == 2 else g.add("Unsqueeze", x, np.array([0])), dtype)


def transform(g: Builder, scores: Value, name: str) -> Value:
    """A `post_transform`, on each row."""
    if name == "NONE":
        return scores
    if name == "LOGISTIC":
        return g.add("Sigmoid", scores)
    if name == "SOFTMAX":
        return g.add("Softmax", scores, axis=1)
    if name == "SOFTMAX_ZERO":
        present = g.add("Greater", g.add("Abs", scores), _NEARLY_ZERO)
        lowest = np.array(-np.inf, spec_of(scores).dtype)
        return g.add("Softmax", g.add("Where", present, scores, lowest), axis=1)
    if name == "PROBIT":
        centred = g.add("Sub", g.add("Mul", scores, 2.0), 1.0)
        log = g.add("Log", g.add("Mul", g.add("Sub", 1.0, centred), g.add("Add", centred, 1.0)))
        v = g.add("Add", g.add("Mul", log, 0.5), 2 / (np.pi * _WINITZKI))
        root = g.add("Sqrt", g.add("Sub", g.add("Mul", v, v), g.add("Div", log, _WINITZKI)))
        size = g.add("Sqrt", g.add("Mul", g.add("Sub", root, v), 2.0))
        return g.add("Mul", g.add("Sign", centred), size)
    raise InputError(f"the post_transform {name!r} is none of {TRANSFORMS}")


def class_labels(integers: Sequence[int], strings: Sequence[str]) -> Array:
    if bool(len(integers)) == bool(len(strings)):
        raise InputError("class labels must be given either as integers or as strings")
    return np.array(strings, object) if len(strings) else np.array(integers, np.int64)


def best_label(g: Builder, scores: Value, labels: Array) -> Value:
    """For each row, the label of its first highest score."""
    if spec_of(scores).shape[1] != len(labels):
        raise ShapeError(f"there are {len(labels)} labels for another number of classes")
    best: Value = g.add("ArgMax", scores, axis=1, keepdims=0)
    if np.array_equal(labels, np.arange(len(labels))):
        return best
    return g.add("Gather", labels, best)


def both_classes(g: Builder, score: Value, *, is_probability: bool) -> Value:
    """Two columns from the one score of a binary classifier, which is its second class's."""
    other = g.add("Sub", 1.0, score) if is_probability else g.add("Neg", score)
    return g.add("Concat", other, score, axis=1)
