"""Einsum, which a graph takes apart into transposes, reductions and matrix products."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from math import prod
from typing import Any

import numpy as np

from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.graph import Array, Dim, Shape, Spec, constant_of, hint, same_shape
from ms_dispatch.opdef.definition import Builder, operator
from ms_dispatch.opdef.rules import broadcast_shapes
from ms_dispatch.opdef.widening import at_least_float32, cast, is_float, is_half

#: An axis is labelled by its letter, or by its distance from the end of an ellipsis.
Label = str | int
Labels = tuple[Label, ...]

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")
#: Only so many factors are searched for the next pair, which bounds the time to plan.
_MAX_COMPARED = 8


def _labels(term: str, dotted: int) -> Labels:
    match = _TERM.fullmatch(term)
    if match is None:
        raise ShapeError(f"{term!r} is not a term of an Einsum equation")
    return (*match[1], *range(dotted if match[2] else 0, 0, -1), *match[3])


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    """The labels of each input's axes, and those of the output's."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks):
        raise ShapeError(f"{equation!r} has {len(terms)} terms for {len(ranks)} inputs")
    inputs = []
    for term, rank in zip(terms, ranks, strict=True):
        inputs.append(_labels(term, rank - len(term.replace("...", ""))))
        if len(inputs[-1]) != rank:
            raise ShapeError(f"the term {term!r} does not fit an input of rank {rank}")
    counts = Counter(label for labels in inputs for label in labels)
    if not arrow:
        once = (label for label in counts if isinstance(label, str) and counts[label] == 1)
        right = "..." + "".join(sorted(once))
    output = _labels(right, sum(isinstance(label, int) for label in counts))
    if len(set(output)) != len(output) or not counts.keys() >= set(output):
        raise ShapeError(f"the output of {equation!r} repeats an axis, or names an unknown one")
    return inputs, output


def _sizes(labelled: Sequence[Labels], shapes: Sequence[Shape]) -> dict[Label, Dim]:
    """The size of each label. Between inputs, a size of 1 broadcasts."""
    sizes: dict[Label, Dim] = {}
    for labels, shape in zip(labelled, shapes, strict=True):
        for label, dim in zip(labels, shape, strict=True):
            if dim != shape[labels.index(label)]:
                raise ShapeError(
                    f"the axes of one input that are labelled {label!r} differ in size"
                )
            (sizes[label],) = broadcast_shapes((sizes.get(label, 1),), (dim,))
    return sizes


def _einsum_shape(*inputs: Any, equation: str) -> Spec:
    labelled, output = _parse(equation, [x.ndim for x in inputs])
    if any(x.dtype != inputs[0].dtype for x in inputs):
        raise InputError("its inputs must be of one type")
    sizes = _sizes(labelled, [x.shape for x in inputs])
    return Spec(inputs[0].dtype, [sizes[label] for label in output])


@operator("Einsum", shape=_einsum_shape)
def einsum(*inputs: Array, equation: str) -> Array:
    """The sum of products that `equation` spells in Einstein's notation."""
    dtype = _einsum_shape(*inputs, equation=equation).dtype
    labelled, output = _parse(equation, [x.ndim for x in inputs])
    numbers: dict[Label, int] = {}
    arguments: list[Any] = []
    for x, labels in zip(inputs, labelled, strict=True):
        arguments.append(x.astype(np.float32) if is_half(dtype) else x)
        arguments.append([numbers.setdefault(label, len(numbers)) for label in labels])
    with np.errstate(all="ignore"):
        y = np.einsum(*arguments, [numbers[label] for label in output], optimize=len(inputs) > 2)
    return np.asarray(y).astype(dtype, copy=False)


@dataclass(frozen=True, slots=True)
class _Factor:
    """A Value of the graph, and the labels of its axes."""

    g: Builder
    value: Any
    labels: Labels

    def size(self, label: Label) -> Dim:
        dim: Dim = self.value.spec.shape[self.labels.index(label)]
        return dim

    def arranged(self, labels: Sequence[Label]) -> Any:
        """The Value with its axes in this order."""
        perm = tuple(map(self.labels.index, labels))
        return self.value if perm == tuple(sorted(perm)) else self._add("Transpose", perm=perm)

    def summed_but(self, wanted: set[Label]) -> _Factor:
        axes = [axis for axis, label in enumerate(self.labels) if label not in wanted]
        if not axes:
            return self
        labels = tuple(label for label in self.labels if label in wanted)
        return _Factor(self.g, self._add("ReduceSum", axes, keepdims=0), labels)

    def diagonal(self) -> _Factor:
        """The factor with each label once."""
        repeated = next((x for x in self.labels if self.labels.count(x) > 1), None)
        if repeated is None:
            return self
        pair = [axis for axis, label in enumerate(self.labels) if label == repeated][:2]
        others = [axis for axis in range(len(self.labels)) if axis not in pair]
        size, squares = self.size(repeated), self._add("Transpose", perm=(*others, *pair))
        flat = _reshaped(self.g, squares, [*squares.spec.shape[:-2], size * size])
        value = self.g.add("Slice", flat, [0], [size * size], [-1], [size + 1])
        labels = (*(self.labels[axis] for axis in others), repeated)
        return _Factor(self.g, value, labels).diagonal()

    def _add(self, op: str, *inputs: Any, **attributes: Any) -> Any:
        return self.g.add(op, self.value, *inputs, **attributes)


def _reshaped(g: Builder, x: Any, shape: Sequence[Dim]) -> Any:
    if same_shape(x.spec.shape, tuple(shape)):
        return x
    return g.add("Reshape", x, list(shape), allowzero=1)


def _contract(a: _Factor, b: _Factor, wanted: Labels) -> _Factor:
    """The product of two factors, summed over the labels that are not `wanted`.

    Axes are ordered as in `wanted` where they can be, so that patterns find a plain MatMul.
    """
    g = a.g
    inner = [x for x in a.labels if x in b.labels and x not in wanted and a.size(x) == b.size(x)]
    a, b = a.summed_but({*wanted, *inner}), b.summed_but({*wanted, *inner})
    batch = [label for label in wanted if label in a.labels and label in b.labels]
    free = [label for label in wanted if label not in batch and label in (*a.labels, *b.labels)]
    # Weights are packed only on the right.
    are_constant = [constant_of(factor.value.spec) is not None for factor in (a, b)]
    if are_constant[0] if any(are_constant) else free and free[0] in b.labels:
        a, b = b, a
    rows, columns = ([label for label in free if label in x.labels] for x in (a, b))
    left = _as_matrices(a, batch, rows, inner)
    right = _as_matrices(b, batch, inner, columns)
    product = g.add("MatMul" if inner else "Mul", left, right)
    shape = [*product.spec.shape[:-2], *map(a.size, rows), *map(b.size, columns)]
    return _Factor(g, _reshaped(g, product, shape), (*batch, *rows, *columns))


def _as_matrices(x: _Factor, batch: list[Label], rows: list[Label], columns: list[Label]) -> Any:
    shape = [*map(x.size, batch), prod(map(x.size, rows)), prod(map(x.size, columns))]
    return _reshaped(x.g, x.arranged([*batch, *rows, *columns]), shape)


def _wanted_of(factors: Sequence[_Factor], pair: tuple[int, int], output: Labels) -> Labels:
    """The labels that must outlast the product of a pair."""
    others = (label for at, x in enumerate(factors) if at not in pair for label in x.labels)
    return tuple(dict.fromkeys((*output, *others)))


def _cheapest_pair(factors: Sequence[_Factor], output: Labels) -> tuple[int, int]:
    """The greedy choice, by multiplications and the size of the result. The first among equals."""

    def cost(pair: tuple[int, int]) -> int:
        sizes = {x: hint(factors[at].size(x)) for at in pair for x in factors[at].labels}
        kept = sizes.keys() & _wanted_of(factors, pair, output)
        return prod(sizes.values()) + prod(sizes[label] for label in kept)

    return min(combinations(range(min(len(factors), _MAX_COMPARED)), 2), key=cost)


@einsum.expansion
def _expand_einsum(g: Builder, *inputs: Any, equation: str) -> Any:
    dtype = inputs[0].spec.dtype
    if len(inputs) > 1 and not is_float(dtype):
        return None
    labelled, output = _parse(equation, [x.spec.ndim for x in inputs])
    factors = [
        _Factor(g, at_least_float32(g, x), labels).diagonal()
        for x, labels in zip(inputs, labelled, strict=True)
    ]
    while len(factors) > 1:
        first, second = _cheapest_pair(factors, output)
        wanted = _wanted_of(factors, (first, second), output)
        factors[first] = _contract(factors[first], factors.pop(second), wanted)
    (result,) = factors
    return cast(g, result.summed_but(set(output)).arranged(output), dtype)


einsum.expand_eagerly("float32", "float64")
