"""Finds activation functions that were written out, so that an epilogue can absorb them.

Exporters order the factors of a product as they please, so the patterns compare algebra rather
than trees: a product is a number and its other factors, and an argument is a polynomial.
"""

from __future__ import annotations

import math

import numpy as np

from ms_dispatch.fusion.editor import Editor
from ms_dispatch.fusion.rewriting import Stage, rewrite
from ms_dispatch.graph import Node, Value, same_shape

#: Coefficients by power.
Polynomial = dict[int, float]

#: How nearly a constant must match: the rounding of the type, and of a few products in it.
_TOLERANCE = {np.dtype(np.float32): 1e-6, np.dtype(np.float64): 2e-15}
_MAX_DEPTH = 6
_TANH_SCALE = math.sqrt(2 / math.pi)
_GELU_ARGUMENTS: dict[str, tuple[str, Polynomial]] = {
    "Erf": ("none", {1: math.sqrt(0.5)}),
    "Tanh": ("tanh", {1: _TANH_SCALE, 3: _TANH_SCALE * 0.044715}),
}


@rewrite("Mul", "Div", stage=Stage.NAMED, priority=50)
def name_product(g: Editor, node: Node) -> Value | None:
    """GELU, SiLU, hard-swish and hard-sigmoid."""
    if g.spec(node.outputs[0]).dtype not in _TOLERANCE:
        return None
    coefficient, factors = _factors(g, node, _MAX_DEPTH)
    if len(factors) == 1:
        return _hard_sigmoid(g, node, coefficient, factors[0])
    if len(factors) != 2:
        return None
    for x, gate in (factors, factors[::-1]):
        result = _fits(g, node, x) and _gated(g, x, coefficient, gate)
        if result:
            return result
    return None


@rewrite("Div", "Reciprocal", stage=Stage.NAMED, priority=40)
def name_logistic(g: Editor, node: Node) -> Value | None:
    """1 / (1 + exp(-x)) and x / (1 + exp(-alpha x))."""
    if g.spec(node.outputs[0]).dtype not in _TOLERANCE:
        return None
    scale, offset, core = _affine(g, node.inputs[-1])
    exp = g.sole_producer(core, "Exp")
    if exp is None or (scale, offset) != (1, 1):
        return None
    if node.op == "Reciprocal" or g.scalar(node.inputs[0]) == 1:
        negation = g.producer(exp.inputs[0], "Neg", "Mul")
        coefficient, factors = _factors(g, negation, 0) if negation else (0, [])
        if coefficient == -1 and len(factors) == 1 and _fits(g, node, factors[0]):
            return g.add("Sigmoid", factors[0])
        return None
    x = node.inputs[0]
    argument = _polynomial(g, exp.inputs[0], x)
    if argument and set(argument) == {1} and _fits(g, node, x):
        return g.add("Swish", x, alpha=-argument[1])
    return None


@rewrite("Clip", "Max", "Min", stage=Stage.NAMED)
def name_clamp(g: Editor, node: Node) -> Value | None:
    """Hard-sigmoid with nothing after its clamp, and a Clip made of a Max and a Min."""
    if g.spec(node.outputs[0]).dtype not in _TOLERANCE:
        return None
    x, low, high = _clamp(g, node)
    if x is None or not _fits(g, node, x) or math.isinf(low) or math.isinf(high):
        return None
    scale, offset, core = _affine(g, x)
    if (low, high) == (0, 1) and 0 < offset < 1 and _fits(g, node, core):
        return g.add("HardSigmoid", core, alpha=scale, beta=offset)
    return None if x in node.inputs else g.add("Clip", x, low, high)


def _gated(g: Editor, x: Value, coefficient: float, gate: Value) -> Value | None:
    """The op that computes coefficient * x * gate."""

    def is_near(found: Polynomial | None, wanted: Polynomial) -> bool:
        tolerance = _TOLERANCE[g.spec(x).dtype]
        return (found or {}).keys() == wanted.keys() and all(
            math.isclose(c, wanted[power], rel_tol=tolerance) for power, c in (found or {}).items()
        )

    scale, offset, core = _affine(g, gate)
    function = g.sole_producer(core)
    if function is None:
        return None
    outer = {power: c * coefficient for power, c in ((0, offset), (1, scale)) if c}
    if function.op in _GELU_ARGUMENTS:
        approximate, wanted = _GELU_ARGUMENTS[function.op]
        # Far below zero the two terms must cancel exactly, or the result would grow with x.
        is_share = offset == scale and is_near(outer, {0: 0.5, 1: 0.5})
        if is_share and is_near(_polynomial(g, function.inputs[0], x), wanted):
            return g.add("Gelu", x, approximate=approximate)
    elif function.op == "Sigmoid":
        argument = _polynomial(g, function.inputs[0], x)
        if outer == {1: 1} and argument and set(argument) == {1}:
            return g.add("Swish", x, alpha=argument[1])
    elif function.op == "HardSigmoid":
        ramp = {0: function.attributes.get("beta", 0.5), 1: function.attributes.get("alpha", 0.2)}
        if outer == {1: 1} and function.inputs[0] is x and is_near(ramp, {0: 0.5, 1: 1 / 6}):
            return g.add("HardSwish", x)
    else:
        inner, low, high = _clamp(g, function)
        is_relu6 = (low, high) == (0, 6) and is_near(_polynomial(g, inner, x), {0: 3, 1: 1})
        if is_relu6 and is_near(outer, {1: 1 / 6}):
            return g.add("HardSwish", x)
    return None


def _hard_sigmoid(g: Editor, node: Node, coefficient: float, clamped: Value) -> Value | None:
    """coefficient * clip(a x + b, 0, 1 / coefficient)."""
    clamp = g.sole_producer(clamped)
    inner, low, high = _clamp(g, clamp) if clamp else (None, 0, 0)
    # The top must be 1 exactly, as a model may go on to take it from 1.
    top = high * coefficient
    if inner is None or low != 0 or not 0 < top < 2 or g.spec(clamped).dtype.type(top) != 1:
        return None
    scale, offset, x = _affine(g, inner)
    if not 0 < offset < high or not _fits(g, node, x):
        return None
    return g.add("HardSigmoid", x, alpha=scale * coefficient, beta=offset * coefficient)


def _fits(g: Editor, node: Node, x: Value | None) -> bool:
    """A constant of one element may still add axes to the result."""
    return same_shape(g.spec(x).shape, g.spec(node.outputs[0]).shape)


def _number(g: Editor, value: Value | None) -> float | None:
    """A constant that algebra can be done with: no product of a few of them overflows."""
    number = g.scalar(value)
    return number if number is not None and 1e-6 < abs(number) < 1e6 else None


def _factors(g: Editor, node: Node, depth: int) -> tuple[float, list[Value]]:
    """A Mul, Div or Neg as a number times other values."""
    coefficient, operands = -1.0 if node.op == "Neg" else 1.0, node.inputs
    if node.op == "Div":
        divisor = _number(g, node.inputs[1])
        if divisor is None:
            return 1.0, list(node.writes())
        coefficient, operands = 1 / divisor, node.inputs[:1]
    factors: list[Value] = []
    for operand in filter(None, operands):
        number, inner = _number(g, operand), g.sole_producer(operand, "Mul", "Div", "Neg")
        if number is not None:
            coefficient *= number
        elif inner and depth and operands.count(operand) == 1 and len(factors) <= 2:
            number, more = _factors(g, inner, depth - 1)
            coefficient, factors = coefficient * number, factors + more
        else:
            factors.append(operand)
    return coefficient, factors


def _affine(g: Editor, value: Value | None) -> tuple[float, float, Value | None]:
    """(scale, offset, core) such that value is scale * core + offset."""
    scale, offset = 1.0, 0.0
    for _ in range(_MAX_DEPTH):
        node = g.sole_producer(value, "Add", "Mul", "Div")
        if node is None:
            break
        swaps = node.op != "Div" and _number(g, node.inputs[0]) is not None
        inner, constant = node.inputs[::-1] if swaps else node.inputs
        number = _number(g, constant)
        if number is None or (node.op == "Add" and offset):
            break
        if node.op == "Add":
            offset = scale * number
        else:
            scale *= number if node.op == "Mul" else 1 / number
        value = inner
    return scale, offset, value


def _polynomial(
    g: Editor, value: Value | None, x: Value | None, depth: int = _MAX_DEPTH
) -> Polynomial | None:
    """`value` as a polynomial in `x`. Terms never merge, since infinities would not cancel."""
    if value is x:
        return {1: 1.0}
    if (number := _number(g, value)) is not None:
        return {0: number}
    node = g.producer(value, "Add", "Mul", "Div", "Pow", "Neg")
    left = _polynomial(g, node.inputs[0], x, depth - 1) if node and depth else None
    if node is None or left is None:
        return None
    if node.op == "Pow":
        exponent = g.scalar(node.inputs[1])
        return {int(exponent): 1.0} if exponent in (2, 3) and left == {1: 1} else None
    right = {0: -1.0} if node.op == "Neg" else _polynomial(g, node.inputs[1], x, depth - 1)
    if right is None:
        return None
    if node.op == "Add":
        return None if left.keys() & right.keys() else left | right
    if node.op == "Div":
        return {power: c / right[0] for power, c in left.items()} if set(right) == {0} else None
    if len(left) > 1 and len(right) > 1:
        return None
    return {i + j: a * b for i, a in left.items() for j, b in right.items()}


def _clamp(g: Editor, node: Node) -> tuple[Value | None, float, float]:
    """(x, low, high) for one or two nodes that clamp x to constant bounds; x is None for others."""
    x, low, high = _bounds(g, node)
    inner = g.sole_producer(x) if math.isinf(low) != math.isinf(high) else None
    if inner is not None:
        source, inner_low, inner_high = _bounds(g, inner)
        both = max(low, inner_low), min(high, inner_high)
        if source is not None and both[0] < both[1]:
            return source, *both
    return x, low, high


def _bounds(g: Editor, node: Node) -> tuple[Value | None, float, float]:
    x, low, high = node.inputs[0], -math.inf, math.inf
    if node.op == "Relu":
        return x, 0.0, high
    if node.op == "Clip":
        given = [*node.inputs[1:], None, None]
        low, high = (
            g.scalar(v) if v else bound for v, bound in zip(given, (low, high), strict=False)
        )
    elif node.op in ("Max", "Min") and len(node.inputs) == 2:
        x, bound = node.inputs if g.scalar(x) is None else node.inputs[::-1]
        low, high = (g.scalar(bound), high) if node.op == "Max" else (low, g.scalar(bound))
    else:
        x = None
    is_known = low is not None and high is not None and low < high
    return (x, low, high) if is_known else (None, -math.inf, math.inf)
