"""How Terms are spelled in strict C99.

The code needs <math.h> and <stdint.h>, and "simd/half.h" where it meets float16, which it holds
as uint16_t bits. It contains no text but our own and numbers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ms_dispatch.graph.formulas import BOOL, Expression, Term

_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<="}
#: In these {f} stands for the suffix of single precision. The other primitives are in libm.
_OF_FLOATS = {
    "divide": "{0} / {1}",
    "remainder": "fmod{f}({0}, {1})",
    "power": "pow{f}({0}, {1})",
    "negative": "-{0}",
    "absolute": "fabs{f}({0})",
    "maximum": "(({0} > {1}) | ({0} != {0})) ? {0} : {1}",
    "minimum": "(({0} < {1}) | ({0} != {0})) ? {0} : {1}",
    "sigmoid": "{0} < 0 ? exp{f}({0}) / (1 + exp{f}({0})) : 1 / (1 + exp{f}(-{0}))",
    "gelu": "{0} * 0.5{f} * erfc{f}({0} * -0.7071067811865476{f})",
    "gelu_tanh": "{0} / (1 + exp{f}(-1.5957691216057308{f} * {0} * (1 + 0.044715{f} * {0} * {0})))",
}
#: In these {U} stands for an unsigned type, in which overflow is defined.
_OF_INTEGERS = {
    "divide": "{0} / {1}",
    "remainder": "{0} % {1}",
    "negative": "0 - ({U}){0}",
    "absolute": "{0}",
    "maximum": "{0} > {1} ? {0} : {1}",
    "minimum": "{0} < {1} ? {0} : {1}",
    "shift_left": "({U}){1} < {bits} ? ({U}){0} << ({U}){1} : 0",
    "shift_right": "({U}){1} < {bits} ? {0} >> ({U}){1} : 0",
}
_OF_SIGNED_INTEGERS = _OF_INTEGERS | {
    "remainder": "{1} == -1 ? 0 : {0} % {1}",
    "absolute": "{0} < 0 ? 0 - ({U}){0} : ({U}){0}",
    "shift_right": "({U}){1} < {bits} ? {0} >> ({U}){1} : -({0} < 0)",
}


def c_type(dtype: np.dtype[Any]) -> str:
    names = {"bool": "uint8_t", "float16": "uint16_t", "float32": "float", "float64": "double"}
    return names.get(dtype.name, f"{dtype.name}_t")


def spell(
    expression: Expression, reads: Sequence[str], on_error: str = "return 1;"
) -> tuple[list[str], list[str]]:
    """Statements that compute one element of each output, and the names that then hold those.

    `reads` are C expressions for the inputs' elements. `on_error` is run on an integer division
    that has no result. The expression must not reduce rows.
    """
    read = {term.serial: text for term, text in zip(expression.inputs, reads, strict=True)}
    names: dict[int, str] = {}
    lines: list[str] = []
    for term in expression.terms():
        name = names[term.serial] = f"t{len(names)}"
        if term.operation == "input":
            lines.append(
                f"const {c_type(term.dtype)} {name} = {spell_read(term, read[term.serial])};"
            )
        else:
            lines += _statements(term, name, [names[x.serial] for x in term.arguments], on_error)
    return lines, [names[term.serial] for term in expression.outputs]


def spell_read(term: Term, element: str) -> str:
    """Any byte but zero is a truth."""
    return f"{element} != 0" if term.dtype == BOOL else element


def _statements(term: Term, name: str, arguments: Sequence[str], on_error: str) -> list[str]:
    """Statements that declare `name` as the value of `term`, given its arguments' names."""
    kind, dtype = c_type(term.dtype), term.dtype
    if dtype.kind == "f" or term.operation not in ("divide", "remainder", "power"):
        return [f"const {kind} {name} = {spell_value(term, arguments)};"]
    a, b = arguments
    if term.operation == "power":
        vanishes = f"{b} < 0 && {a} != 1 && {a} != -1 ? 0 : " if dtype.kind == "i" else ""
        return [
            f"uint64_t {name}_product = 1, {name}_square = (uint64_t){a};",
            f"for (uint64_t bits = (uint64_t){b}; bits != 0; bits >>= 1) {{",
            f"  if (bits & 1) {name}_product *= {name}_square;",
            f"  {name}_square *= {name}_square;",
            "}",
            f"const {kind} {name} = ({kind})({vanishes}{name}_product);",
        ]
    failure = f"{b} == 0"
    if term.operation == "divide" and dtype.kind == "i" and dtype.itemsize >= 4:
        failure += f" || ({b} == -1 && {a} == {dtype.name.upper()}_MIN)"
    return [f"if ({failure}) {on_error}", f"const {kind} {name} = {spell_value(term, arguments)};"]


def spell_literal(value: np.generic) -> str:
    """An exact C constant."""
    dtype: np.dtype[Any] = value.dtype
    if dtype == np.float16:
        return str(value.view(np.uint16))
    number: Any = value.item()
    if dtype.kind != "f":
        if dtype.kind == "i" and number == np.iinfo(dtype).min:
            return f"{dtype.name.upper()}_MIN"
        return f"{dtype.name.upper()}_C({number})" if dtype.itemsize == 8 else f"{number:d}"
    if not np.isfinite(number):
        return "NAN" if number != number else "INFINITY" if number > 0 else "-INFINITY"
    digits, _, exponent = number.hex().partition("p")
    return f"{digits.rstrip('0').rstrip('.')}p{exponent}{'f' if dtype == np.float32 else ''}"


def spell_value(term: Term, arguments: Sequence[str]) -> str:
    """A C expression of its arguments' names. It checks no divisor, and knows no integer power."""
    operation, dtype = term.operation, term.dtype
    if operation == "literal":
        return spell_literal(term.value)
    if operation == "cast":
        return _converted(arguments[0], term.arguments[0].dtype, dtype)
    if operation == "where":
        return "{} ? {} : {}".format(*arguments)
    if operation in _COMPARISONS:
        return f" {_COMPARISONS[operation]} ".join(arguments)
    if dtype.kind == "f":
        if operation in _OPERATORS:
            return f" {_OPERATORS[operation]} ".join(arguments)
        suffix = "f" if dtype == np.float32 else ""
        call = f"{operation}{suffix}({', '.join(arguments)})"
        return _OF_FLOATS.get(operation, call).format(*arguments, f=suffix)
    unsigned = "uint64_t" if dtype.itemsize == 8 else "uint32_t"
    if operation in _OPERATORS:
        text = f" {_OPERATORS[operation]} ".join(f"({unsigned}){x}" for x in arguments)
    else:
        template = (_OF_SIGNED_INTEGERS if dtype.kind == "i" else _OF_INTEGERS)[operation]
        text = template.format(*arguments, U=unsigned, bits=8 * dtype.itemsize)
    return f"({c_type(dtype)})({text})"


def _converted(x: str, source: np.dtype[Any], target: np.dtype[Any]) -> str:
    """As `formulas.cast` says."""
    if source == np.float16:
        x = f"half_to_float({x})"
    if target == BOOL:
        return f"{x} != 0"
    if target == np.float16:
        single = f"float_rounded_to_odd({x})" if source == np.float64 else f"(float){x}"
        return f"half_from_float({single})"
    if source.kind != "f" or target.kind == "f":
        return f"({c_type(target)}){x}"
    bits = 32 if np.can_cast(target, np.int32) else 64
    limit = f"0x1p{bits - 1}f"
    truncated = f"(int{bits}_t)((({x} < {limit}) & ({x} > -{limit})) ? {x} : -{limit})"
    if target == np.uint64:
        return f"{x} >= {limit} && {x} < 0x1p64f ? (uint64_t){x} : (uint64_t){truncated}"
    return f"({c_type(target)}){truncated}"
