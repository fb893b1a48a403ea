"""Prints loops over strided tensors, and pointwise expressions within them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ms_dispatch.codegen import spelling
from ms_dispatch.codegen.context import Context
from ms_dispatch.graph import Shape
from ms_dispatch.graph.formulas import Expression, Term, variable
from ms_dispatch.graph.formulas_c import spell, spell_read, spell_value
from ms_dispatch.program import Tensor

#: What each row reduction combines with.
_FOLDS = {"sum": "add", "mean": "add", "max": "maximum", "min": "minimum", "product": "multiply"}
#: A longer row of float32 is summed in double precision.
LONGEST_SINGLE_SUM = 4096


def bind(context: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[str]:
    """Declares a pointer to each tensor, and gives their names."""
    names = []
    for letter, qualifier, tensors in (("x", "const ", inputs), ("y", "", outputs)):
        for index, tensor in enumerate(tensors):
            names.append(f"{letter}{index}" if len(tensors) > 1 else letter)
            kind, pointer = context.c_type(tensor), context.pointer(tensor)
            context.emit(f"{qualifier}{kind} *{names[-1]} = {pointer};")
    return names


def element(name: str, tensor: Tensor) -> str:
    """The element that the indices of `nested` point at."""
    steps = [
        f"i{axis}" if stride == 1 else f"i{axis} * {stride}"
        for axis, (size, stride) in enumerate(zip(tensor.shape, tensor.strides, strict=True))
        if size != 1 and stride != 0
    ]
    return f"{name}[{' + '.join(steps) or 0}]"


def nested(shape: Shape, body: Sequence[str], first_axis: int = 0) -> list[str]:
    """`body` in a loop for each axis of more than one element."""
    lines = list(body)
    for axis, size in reversed(list(enumerate(shape, first_axis))):
        if size != 1:
            head = f"for (int32_t i{axis} = 0; i{axis} < {size}; i{axis}++) {{"
            lines = [head, *spelling.indented(lines), "}"]
    return lines


class ExpressionPrinter:
    """Prints a pointwise task. Each row reduction is a pass over the row, as is the last store."""

    def __init__(
        self, context: Context, expression: Expression, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        self._context, self._expression, self._terms = context, expression, expression.terms()
        self._names = {term.serial: f"v{index}" for index, term in enumerate(self._terms)}
        used = [
            (term, x)
            for term, x in zip(expression.inputs, inputs, strict=True)
            if term.serial in self._names
        ]
        pointers = bind(context, [x for _, x in used], outputs)
        self._reads = {
            term.serial: element(name, x) for (term, x), name in zip(used, pointers, strict=False)
        }
        self._writes = list(map(element, pointers[len(used) :], outputs))
        self._shape = inputs[0].shape if inputs else outputs[0].shape
        has_rows = any(term.per_row for term in self._terms)
        self._shared = {
            term.serial
            for term in self._terms
            if has_rows and (term.per_row or term.operation == "literal")
        }

    def print(self) -> None:
        if any(term.dtype == np.float16 for term in self._terms):
            self._context.include_source("simd/half.h")
        stores = list(zip(self._expression.outputs, self._writes, strict=True))
        columns = [(term, write) for term, write in stores if not term.per_row]
        last_pass = self._statements(term for term, _ in columns) + self._stores(columns)
        if not self._shared:
            self._context.emit(*nested(self._shape, last_pass))
            return
        row: list[str] = []
        for term in self._terms:
            if term.operation.startswith("row_"):
                row += self._reduction(term)
            elif term.serial in self._shared:
                row += self._definition(term)
        row += self._along_row(last_pass) if columns else []
        row += self._stores([(term, write) for term, write in stores if term.per_row])
        self._context.emit(*nested(self._shape[:-1], row))

    def _along_row(self, body: list[str]) -> list[str]:
        if self._shape[-1] == 1:
            return ["{", *spelling.indented(body), "}"]
        return nested(self._shape[-1:], body, len(self._shape) - 1)

    def _stores(self, stores: Sequence[tuple[Term, str]]) -> list[str]:
        return [f"{write} = {self._value(term)};" for term, write in stores]

    def _value(self, term: Term) -> str:
        if term.operation == "spread":
            return self._value(term.arguments[0])
        return self._names[term.serial]

    def _statements(self, roots: Iterable[Term]) -> list[str]:
        """Computes `roots` and what they need, but for the terms that the whole row shares."""
        needed: dict[int, Term] = {}
        pending = list(roots)
        while pending:
            term = pending.pop()
            if term.serial not in needed and term.serial not in self._shared:
                needed[term.serial] = term
                pending += term.arguments
        return [line for _, term in sorted(needed.items()) for line in self._definition(term)]

    def _definition(self, term: Term) -> list[str]:
        name, kind = self._names[term.serial], spelling.c_type(term.dtype)
        if term.operation == "spread":
            return []
        if term.operation == "input":
            return [f"const {kind} {name} = {spell_read(term, self._reads[term.serial])};"]
        if term.operation == "literal":
            return [f"const {kind} {name} = {spelling.literal(term.value)};"]
        arguments = [*map(self._value, term.arguments)]
        if term.dtype.kind == "f" or term.operation not in ("divide", "remainder", "power"):
            return [f"const {kind} {name} = {spell_value(term, arguments)};"]
        # For integers these take several statements, and may fail.
        operands = tuple(variable(x.dtype) for x in term.arguments)
        alone = Expression(operands, (Term(term.operation, term.dtype, operands),))
        lines, (result,) = spell(alone, arguments)
        return [f"{kind} {name};", "{", *spelling.indented([*lines, f"{name} = {result};"]), "}"]

    def _reduction(self, term: Term) -> list[str]:
        kind, name = term.operation.removeprefix("row_"), self._names[term.serial]
        length, dtype = self._shape[-1], term.dtype
        if _FOLDS[kind] == "add" and dtype == np.float32 and length > LONGEST_SINGLE_SUM:
            dtype = np.dtype(np.float64)
        start, total = spelling.literal(_identity(kind, dtype)), f"{name}_all"
        step = Term(_FOLDS[kind], dtype, term.arguments * 2)
        body = self._statements(term.arguments)
        body += [f"{total} = {spell_value(step, [total, self._value(term.arguments[0])])};"]
        result = f"{total} / {length}.0f" if kind == "mean" else total
        return [
            f"{spelling.c_type(dtype)} {total} = {start};",
            *self._along_row(body),
            f"const {spelling.c_type(term.dtype)} {name} = {result};",
        ]


def _identity(kind: str, dtype: np.dtype[Any]) -> np.generic:
    if kind not in ("max", "min"):
        return dtype.type(kind == "product")
    if dtype.kind == "f":
        return dtype.type(-np.inf if kind == "max" else np.inf)
    return dtype.type(np.iinfo(dtype).min if kind == "max" else np.iinfo(dtype).max)
