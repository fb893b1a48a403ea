"""Makes a whole op of a formula: its reference, its shape rule and its native kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ms_dispatch.dispatch.places import precision_of
from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Shape, Spec, describe
from ms_dispatch.graph.formulas import Element, Expression, Term, cast, literal, variable
from ms_dispatch.lowering.bytecode import DOMAIN_OF, compile_expression
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.interpreter import emit_interpreted, make_loop
from ms_dispatch.opdef.definition import Operator, operator
from ms_dispatch.opdef.rules import broadcast_shapes
from ms_dispatch.program import Tensor

Formula = Callable[..., Element]

#: The kinds of data that an op takes, as NumPy's letters.
FLOATS, INTEGERS, NUMBERS, TRUTHS, ANYTHING = "f", "iu", "fiu", "b", "fiubcO"
_FLOAT32 = np.dtype(np.float32)
#: An eager call copies strided inputs for a native kernel. NumPy reads longer ones where they lie.
_MAX_COPIED = 4096


def pointwise(
    key: str, kinds: str = FLOATS, *, operands: Sequence[int] = (), broadcasts: bool = True
) -> Callable[[Formula], Operator]:
    """Defines the op `key` from a formula over the primitives of `graph.formulas`.

    All its inputs but the `operands` have one dtype, of one of `kinds`, and unless it `broadcasts`
    they have one shape. Floats narrower than float32 are computed as float32 and rounded once.
    """

    def define(written: Formula) -> Operator:
        formula = _in_single_precision(written, operands)

        @functools.wraps(written)
        def reference(*inputs: Array | None, **attributes: Any) -> Array:
            shape: Any = _result_shape(inputs, broadcasts)
            try:
                with np.errstate(all="ignore"):
                    result = formula(*_promoted(inputs, kinds, operands), **attributes)
            except TypeError:
                _check_types(inputs, kinds, operands)
                raise
            return np.asarray(result) if result.shape == shape else np.broadcast_to(result, shape)

        def shape(*inputs: Spec | None, **attributes: Any) -> Spec:
            _check_types(inputs, kinds, operands)
            result = formula(*(x and variable(x.dtype) for x in inputs), **attributes)
            return Spec(result.dtype, _result_shape(inputs, broadcasts))

        op = operator(key, shape=shape, operands=operands)(reference)
        when = _has_native_operands if operands else None
        needs_attributes = written.__code__.co_kwonlyargcount > len(written.__kwdefaults__ or ())
        add_kernels(op, formula, kinds, when=when, is_direct=not operands and not needs_attributes)
        return op

    return define


def add_kernels(
    op: Operator,
    formula: Formula,
    kinds: str,
    *,
    when: Callable[..., bool] | None,
    is_direct: bool = False,
) -> None:
    """Registers the interpreter for `op`. A direct op is called eagerly with no Program."""

    def lower(ctx: LoweringContext, *inputs: Tensor | None, **attributes: Any) -> Tensor:
        terms = {x: _term_for(x) for x in inputs if x}
        read = [x for x, term in terms.items() if term.operation == "input"]
        if not read:
            read = [next(iter(terms))]
            terms[read[0]] = variable(read[0].dtype)
        computed = formula(*(x and terms[x] for x in inputs), **attributes)
        expression = Expression(tuple(terms[x] for x in read), (computed,))
        loop, (result,) = make_loop(ctx, expression, read, ctx.specs[0].shape)
        emit_interpreted(ctx, loop)
        return result

    def elementwise(dtype: np.dtype[Any]) -> tuple[str, Sequence[int], np.dtype[Any], int]:
        inputs = tuple(variable(dtype) for _ in range(len(op.signature.inputs) or 2))
        result: Term = formula(*inputs)
        params = compile_expression(Expression(inputs, (result,))).params
        return "pointwise_flat", params, result.dtype, len(inputs)

    lower.__name__ = op.reference.__name__.rstrip("_")
    op.formula = formula
    precisions = [precision_of(dtype) for dtype in DOMAIN_OF if dtype.kind in kinds]
    op.native(*precisions, when=when, elementwise=elementwise if is_direct else None)(lower)
    if reals := [name for name in ("float32", "float64") if name in precisions]:
        name, fits = f"{lower.__name__}_strided", functools.partial(_is_small_and_strided, when)
        op.native(*reals, name=name, layouts=("any",), when=fits, eager_only=True)(lower)


def _is_small_and_strided(
    when: Callable[..., bool] | None, /, *inputs: Any, **attributes: Any
) -> bool:
    arrays = [x for x in inputs if isinstance(x, np.ndarray)]
    if all(x.flags.c_contiguous for x in arrays) or any(x.size > _MAX_COPIED for x in arrays):
        return False
    return when is None or when(*inputs, **attributes)


def _term_for(x: Tensor) -> Term:
    value = x.value if x.is_constant and x.size == 1 else None
    return variable(x.dtype) if value is None else literal(value.flat[0], x.dtype)


def kind_of(dtype: np.dtype[Any]) -> str:
    """NumPy's letter for the kind of a dtype, also for those of ml_dtypes."""
    if dtype.kind != "V":
        return dtype.kind
    return "f" if "float" in dtype.name else "u" if dtype.name.startswith("uint") else "i"


def _in_single_precision(formula: Formula, operands: Sequence[int]) -> Formula:
    def compute(*inputs: Element, **attributes: Any) -> Element:
        if not any(x is not None and _is_narrow_float(x.dtype) for x in inputs):
            return formula(*inputs, **attributes)
        data = next(x for at, x in enumerate(inputs) if at not in operands).dtype
        widened = [
            cast(x, _FLOAT32) if x is not None and _is_narrow_float(x.dtype) else x for x in inputs
        ]
        result = formula(*widened, **attributes)
        return cast(result, data) if result.dtype == _FLOAT32 else result

    return compute


def _is_narrow_float(dtype: np.dtype[Any]) -> bool:
    return dtype.itemsize < 4 and kind_of(dtype) == "f"


def _promoted(inputs: Sequence[Any], kinds: str, operands: Sequence[int]) -> list[Any]:
    """An eager call may mix dtypes, which a model may not; NumPy's rules then apply."""
    data = [x.dtype for at, x in enumerate(inputs) if x is not None and at not in operands]
    dtype = np.result_type(*data)
    if kinds == FLOATS and dtype.kind in "biu":
        dtype = np.result_type(dtype, np.float16)
    return [
        x if x is None or at in operands else x.astype(dtype, copy=False)
        for at, x in enumerate(inputs)
    ]


def _result_shape(inputs: Sequence[Any], broadcasts: bool) -> Shape:
    shapes = [x.shape for x in inputs if x is not None]
    if not broadcasts and any(shape != shapes[0] for shape in shapes):
        raise ShapeError(f"its inputs must have one shape, but are {describe(*shapes)}")
    return broadcast_shapes(*shapes)


def _check_types(inputs: Sequence[Any], kinds: str, operands: Sequence[int]) -> None:
    first, *others = (
        x.dtype for at, x in enumerate(inputs) if x is not None and at not in operands
    )
    if kind_of(first) not in kinds:
        raise ShapeError(f"it takes no inputs of type {first}")
    for other in others:
        if other != first:
            raise ShapeError(f"its inputs must have one type, but are {first} and {other}")


def _has_native_operands(*inputs: Any, **attributes: Any) -> bool:
    return all(x.dtype in DOMAIN_OF for x in inputs if hasattr(x, "dtype"))
