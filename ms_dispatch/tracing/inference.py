"""Adds nodes whose dtypes and dims follow from their ops' shape rules."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ms_dispatch import operators
from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Dim, Expr, NodeOrigin, Shape, Spec, Value, items_of, same, same_shape
from ms_dispatch.graph.assumptions import Relation
from ms_dispatch.graph.dims import MAX_DIM, describe, simplify
from ms_dispatch.graph.dtypes import number_of
from ms_dispatch.opdef.definition import Operator
from ms_dispatch.opdef.rules import NeedsValue, as_tuple, frozen, ints
from ms_dispatch.tracing.trace import INT64, current, refuse

#: Results of constants are worked out at once, up to this many elements.
_MAX_FOLDED = 4096
#: These fail on an index that is out of range.
_INDEXING = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")


def add(
    op: str, given: Sequence[object], attributes: Mapping[str, Any], dims: Shape | None = None
) -> tuple[Value, ...]:
    """The outputs of a built-in op. `dims`, if given, are those of every output."""
    definition = operators.load(op)
    if definition is None or definition.shape is None:
        refuse(f"the op {op} has no shape rule")
    inputs = as_values(definition, given)
    key = (op, *inputs, frozen(dict(attributes)), "inferred")
    return current().cached(key, lambda: _add(definition, inputs, attributes, dims))


def _add(
    definition: Operator, inputs: list[Value | None], attributes: Mapping[str, Any], dims: Any
) -> tuple[Value, ...]:
    trace = current()
    assert definition.shape is not None
    if dims is None and _has_symbols(inputs):
        if definition.formula is not None or definition.key in ("Pow", "Mod", "Max", "Min"):
            dims = _broadcast_operands(inputs)
        elif definition.key in _DIMS:
            dims = _DIMS[definition.key](inputs, **attributes)
    if dims is not None and definition.key in ("Concat", "MatMul") and inputs[0]:
        # Runs check that the sizes agree, which the rule could only guess at.
        specs = [Spec(trace.types[inputs[0]].dtype, dims)]
    else:
        specs = infer(definition.shape, inputs, attributes, dims)
    if _can_fold(definition, inputs, specs):
        arrays = [value and value.spec and value.spec.value for value in inputs]
        results = as_tuple(definition.reference(*arrays, **attributes))
        return tuple(trace.constant(x, spec.dtype) for x, spec in zip(results, specs, strict=False))
    return append(definition.key, inputs, specs, attributes, NodeOrigin.SYNTHETIC)


def append(
    op: str,
    inputs: Sequence[Value | None],
    specs: Sequence[Spec],
    attributes: Mapping[str, object],
    origin: NodeOrigin,
) -> tuple[Value, ...]:
    """Adds a node with the outputs that `infer` gave."""
    trace = current()
    node = trace.append(op, inputs, specs, attributes, origin)
    if op in _INDEXING:
        trace.checks.add(node)
    for value, spec in zip(node.writes(), specs, strict=True):
        sizes = enumerate(spec.shape)
        spec.shape = tuple(trace.size_of_axis(value, at) if d is _OPEN else d for at, d in sizes)
    return tuple(node.writes())


#: Stands for a size until the value whose axis it is exists.
_OPEN = -MAX_DIM


def infer(
    rule: Callable[..., Any],
    inputs: Sequence[Value | None],
    attributes: Mapping[str, object],
    dims: Shape | None = None,
) -> list[Spec]:
    """What the rule says of the outputs. Where it had to guess, their dims are left open."""
    trace = current()
    guessed: list[Expr] = []
    relying, trace.guesses.rely_on = trace.guesses.rely_on, lambda size, _: guessed.append(size)
    try:
        results = rule(*(value and trace.types[value] for value in inputs), **attributes)
    except NeedsValue:
        refuse("the shape of its result depends on the elements of an array")
    finally:
        trace.guesses.rely_on = relying
    specs = []
    for result in results if isinstance(results, list) else as_tuple(results):
        shape = [_OPEN] * result.ndim if guessed else map(simplify, result.shape)
        specs.append(Spec(result.dtype, shape if dims is None else dims))
    return specs


def as_values(definition: Operator, given: Sequence[object]) -> list[Value | None]:
    """A list of dims is an int64 vector, and a Python number takes the dtype of the data."""
    trace = current()
    dtypes = [trace.types[x].dtype if isinstance(x, Value) else None for x in given]
    values: list[Value | None] = []
    for position, operand in enumerate(given):
        if operand is None or isinstance(operand, Value):
            values.append(operand)
        elif isinstance(operand, list | tuple) and all(type(x) in (int, Expr) for x in operand):
            values.append(trace.integers(operand))
        elif isinstance(operand, Expr):
            dtype, value = definition.signature.data_dtype(dtypes, position), trace.integer(operand)
            is_cast = dtype is not None and dtype != INT64
            values.append(add("Cast", [value], {"to": number_of(dtype)})[0] if is_cast else value)
        elif type(operand) in (bool, int, float):
            values.append(
                trace.constant(operand, definition.signature.data_dtype(dtypes, position))
            )
        else:
            values.append(trace.constant(operand))
    return values


def _can_fold(definition: Operator, inputs: Sequence[Value | None], specs: Sequence[Spec]) -> bool:
    if not definition.pure or not all(value.spec for value in inputs if value):
        return False
    return all(type(spec.size) is int and 0 <= spec.size <= _MAX_FOLDED for spec in specs)


def _has_symbols(inputs: Sequence[Value | None]) -> bool:
    return any(
        value.spec is None and (_has_items(value) or any(type(d) is Expr for d in _dims(value)))
        for value in inputs
        if value
    )


def _has_items(value: Value) -> bool:
    return items_of(current().types[value]) is not None


def _dims(value: Value | None) -> Shape:
    assert value is not None
    return tuple(map(simplify, current().types[value].shape))


def require_equal(a: Dim, b: Dim) -> Dim:
    """The simpler of two sizes that every valid call has equal."""
    trace = current()
    holds = trace.compare(a - b, Relation.ZERO)
    if holds is False:
        raise ShapeError("the sizes of two axes differ")
    trace.require(holds)
    return b if isinstance(b, int) else a


def broadcast_dims(*shapes: Shape) -> Shape:
    """NumPy's broadcasting. An operand may yet have to be `stretched` to the result."""
    trace = current()
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, dim in enumerate(map(simplify, shape), len(result) - len(shape)):
            other = result[axis]
            if same(dim, 1) or same(dim, other):
                continue
            if isinstance(dim, int) and isinstance(other, int) and other != 1:
                raise ShapeError(f"the shapes {describe(*shapes)} do not broadcast")
            if same(other, 1) or isinstance(dim, int):
                result[axis] = dim
            elif isinstance(other, Expr) and not trace.speculate(dim - other, Relation.ZERO):
                is_one = trace.compare(other - 1, Relation.ZERO)
                (chosen,) = add("Where", [is_one, trace.integer(dim), trace.integer(other)], {}, ())
                result[axis] = trace.dim_in(chosen, 0, MAX_DIM)
    return tuple(result)


def stretched(value: Value, target: Shape) -> Value:
    """The value, with each dim a static 1 or else equal to the target's on every run."""
    trace, own = current(), _dims(value)
    if len(own) > len(target):
        raise ShapeError(f"{describe(own)} does not broadcast to {describe(target)}")
    dims, must_expand = list(own), False
    for axis, (dim, wanted) in enumerate(zip(own, target[len(target) - len(own) :], strict=True)):
        if same(dim, 1) or trace.speculate(dim - wanted, Relation.ZERO):
            continue
        fits = [trace.compare(dim - size, Relation.ZERO) for size in (1, wanted)]
        if fits == [False, False]:
            raise ShapeError(f"{describe(own)} does not broadcast to {describe(target)}")
        trace.require(add("Or", [np.array(x) if type(x) is bool else x for x in fits], {}, ())[0])
        dims[axis], must_expand = wanted, True
    if not must_expand:
        return value
    return trace.emit("Expand", [value, trace.integers(dims)], Spec(trace.types[value].dtype, dims))


def _broadcast_operands(inputs: list[Value | None]) -> Shape:
    dims = broadcast_dims(*(_dims(value) for value in inputs if value))
    inputs[:] = [value and stretched(value, dims) for value in inputs]
    return dims


def _matmul_dims(inputs: list[Value | None]) -> Shape:
    a, b = map(_dims, inputs)
    if not a or not b:
        raise ShapeError("a scalar has no matrix product")
    require_equal(a[-1], b[-2] if len(b) > 1 else b[0])
    batch = broadcast_dims(a[:-2], b[:-2])
    for at, (value, dims) in enumerate(zip(inputs, (a, b), strict=True)):
        if value and len(dims) > 2:
            inputs[at] = stretched(value, (*batch, *dims[-2:]))
    return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _concat_dims(inputs: list[Value | None], *, axis: int) -> Shape:
    first, *others = map(_dims, inputs)
    dims, axis = list(first), range(len(first))[axis]
    for other in others:
        for at, (dim, size) in enumerate(zip(dims, other, strict=True)):
            dims[at] = dim + size if at == axis else require_equal(dim, size)
    return tuple(dims)


def _operand(value: Value | None) -> Shape:
    assert value is not None
    return tuple(map(simplify, ints(current().types[value])))


def _reshape_dims(inputs: list[Value | None], *, allowzero: int = 0) -> Shape | None:
    trace, size, dims = current(), math.prod(_dims(inputs[0])), list(_operand(inputs[1]))
    if not allowzero:
        return None
    for dim in dims:
        if isinstance(dim, Expr):
            trace.require_not_negative(dim)
    inferred = [at for at, dim in enumerate(dims) if isinstance(dim, int) and dim < 0]
    if len(inferred) == 1:
        dims[inferred[0]] = size // math.prod(d for at, d in enumerate(dims) if at != inferred[0])
        inputs[1] = trace.integers(dims)
    require_equal(size, math.prod(dims))
    return tuple(dims)


def _expand_dims(inputs: list[Value | None]) -> Shape:
    trace, wanted = current(), _operand(inputs[1])
    for dim in wanted:
        trace.require_not_negative(dim)
    dims = broadcast_dims(wanted, _dims(inputs[0]))
    assert inputs[0] is not None
    if not same_shape(dims, wanted):
        inputs[1] = trace.integers(dims)
    inputs[0] = stretched(inputs[0], dims)
    return dims


def _gather_dims(inputs: list[Value | None], *, axis: int = 0) -> Shape:
    dims, picked = map(_dims, inputs)
    axis = range(len(dims))[axis]
    return (*dims[:axis], *picked, *dims[axis + 1 :])


def _position_dims(inputs: list[Value | None], *, axis: int = 0, keepdims: int = 1) -> Shape:
    trace, dims = current(), _dims(inputs[0])
    axis = range(len(dims))[axis]
    trace.require_not_negative(dims[axis] - 1)
    return (*dims[:axis], *[1] * keepdims, *dims[axis + 1 :])


def _top_dims(inputs: list[Value | None], *, axis: int = -1, **_: int) -> Shape:
    trace, dims, (count,) = current(), list(_dims(inputs[0])), _operand(inputs[1])
    for margin in (count, dims[axis] - count):
        trace.require_not_negative(margin)
    dims[axis] = count
    return tuple(dims)


#: The dims of ops whose rules compare sizes. These add the checks, and may restate the inputs.
_DIMS: dict[str, Callable[..., Shape | None]] = {
    "ArgMax": _position_dims,
    "ArgMin": _position_dims,
    "Concat": _concat_dims,
    "Expand": _expand_dims,
    "Gather": _gather_dims,
    "MatMul": _matmul_dims,
    "Reshape": _reshape_dims,
    "TopK": _top_dims,
}
