"""Compiles an Expression to a program of the interpreter in kernels/elementwise/pointwise.c."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from ms_dispatch.errors import UnsupportedError
from ms_dispatch.graph.formulas import BOOL, Expression, Term

# These follow the enums and limits of pointwise_program.h.
DOMAINS = ("float32", "float64", "int32", "int64", "uint64", "narrow_types")
OPERATIONS = (
    *("copy", "where", "equal", "not_equal", "less", "less_equal"),
    *("add", "subtract", "multiply", "divide", "remainder", "power", "negative", "absolute"),
    *("maximum", "minimum", "multiply_add", "clamp"),
    *("and", "or", "xor", "shift_left", "shift_right"),
    *("copysign", "floor", "ceil", "rint", "sqrt", "exp", "expm1", "log", "log1p", "tanh"),
    *("sigmoid", "erf", "gelu", "gelu_tanh", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "asinh", "acosh", "atanh"),
    *("log2", "log10", "exp2", "cbrt", "erfc", "atan2"),
    *("to_float32", "to_float64", "to_int32", "to_int64", "to_uint64"),
    *("to_float16", "to_odd_float32", "to_int8", "to_int16"),
    *("from_bool", "from_int8", "from_uint8", "from_int16", "from_uint16", "from_uint32"),
    "from_float16",
    *("row_sum", "row_mean", "row_max", "row_min", "spread"),
)
_SCRATCH_BYTES, _SLOT_PADDING = 32768, 64
_LONGEST_BLOCK, _SHORTEST_BLOCK = 1024, 16

#: Each dtype that the interpreter takes, and the domain that it computes that dtype in.
DOMAIN_OF = {
    np.dtype(dtype): domain
    for domain, dtypes in {
        "float32": ("float32", "float16"),
        "float64": ("float64",),
        "int32": ("int32", "bool", "int8", "uint8", "int16", "uint16"),
        "int64": ("int64", "uint32"),
        "uint64": ("uint64",),
    }.items()
    for dtype in dtypes
}
_WIDTH = {domain: np.dtype(domain).itemsize for domain in DOMAINS[:-1]}
_OPCODE = {operation: number for number, operation in enumerate(OPERATIONS)}
#: Their results fit the type of their arguments, however narrow that is.
_EXACT = frozenset(("where", "maximum", "minimum", "and", "or", "xor", "shift_right", "spread"))
#: These take about a cycle for a vector; the others, ten or more.
_CHEAP = _EXACT.union(
    OPERATIONS[: _OPCODE["divide"]], ("negative", "absolute", "multiply_add", "clamp")
)


class Bytecode(NamedTuple):
    params: tuple[int, ...]
    #: The inputs that are no longer read once the first output has been written.
    spent_inputs: tuple[int, ...]
    reduces_rows: bool


class _Step:
    """A block of elements of `width` bytes: an instruction's result, an input or a literal."""

    __slots__ = ("arguments", "domain", "literal", "operation", "per_row", "width")

    def __init__(
        self,
        operation: str,
        domain: str,
        width: int,
        per_row: bool,
        arguments: tuple[_Step, ...] = (),
        literal: Any = None,
    ) -> None:
        self.operation, self.domain, self.width, self.per_row = operation, domain, width, per_row
        self.arguments, self.literal = arguments, literal


_MAX_REMEMBERED = 256
_compiled: dict[Hashable, Bytecode] = {}


def compile_expression(expression: Expression) -> Bytecode:
    """Layer after layer has the same formulas, so the latest are remembered."""
    form = expression.form()
    code = _compiled.get(form)
    if code is None:
        if len(_compiled) >= _MAX_REMEMBERED:
            _compiled.clear()
        code = _compiled[form] = _compile(expression)
    return code


def _compile(expression: Expression) -> Bytecode:
    selector = _Selector(expression)
    outputs = selector.outputs()
    steps = _combine(_needed(selector.steps, outputs), outputs)
    literals = [step for step in steps if step.operation == "literal"]
    instructions = [step for step in steps if step.arguments]
    tensors = [*selector.inputs, *outputs]
    slots = _assign_slots([*tensors, *literals], instructions)

    slot_count, widest = max(slots.values()) + 1, max(step.width for step in slots)
    cost = len(tensors) * 2 + sum(2 if step.operation in _CHEAP else 20 for step in instructions)

    params = header(slot_count, widest, cost, len(literals), len(instructions))
    params += [int(step.per_row) for step in tensors]
    for step in literals:
        pattern = step.literal.tobytes() * (8 // step.width)
        params += [step.width, int.from_bytes(pattern, "little", signed=True)]
    for step in instructions:
        # Spreading gives full rows, but walks them one by one.
        by_row = step.per_row or step.operation == "spread"
        arguments = (*step.arguments, step.arguments[0], step.arguments[0])[:3]
        params += [DOMAINS.index(step.domain), _OPCODE[step.operation], int(by_row), slots[step]]
        params += [slots[argument] for argument in arguments]

    later = instructions[instructions.index(outputs[0]) + 1 :]
    still_read = {argument for step in later for argument in step.arguments}
    spent = tuple(at for at, step in enumerate(selector.inputs) if step not in still_read)
    return Bytecode(tuple(params), spent, any(step.per_row for step in slots))


def header(
    slot_count: int, widest: int, cost: int, literal_count: int = 0, instruction_count: int = 0
) -> list[int]:
    """A program's Header, with the longest block that its slots leave room for."""
    block = (_SCRATCH_BYTES // slot_count - _SLOT_PADDING) // widest
    block = min(_LONGEST_BLOCK, block - block % _SHORTEST_BLOCK)
    if block < _SHORTEST_BLOCK:
        raise UnsupportedError(f"a pointwise kernel cannot hold {slot_count} values at once")
    return [literal_count, instruction_count, slot_count, widest, block, cost]


class _Selector:
    """Turns Terms into steps, adding conversions and sharing what is computed twice."""

    def __init__(self, expression: Expression) -> None:
        self._expression = expression
        self.inputs = [_Step("input", "", x.dtype.itemsize, x.per_row) for x in expression.inputs]
        self.steps: list[_Step] = []
        self._shared: dict[Hashable, _Step] = {}
        #: Each Term in its domain, and some also as they lie in a tensor; by serial.
        self._wide: dict[int, _Step] = {}
        self._stored = {
            x.serial: step for x, step in zip(expression.inputs, self.inputs, strict=True)
        }
        for term in expression.terms():
            self._wide[term.serial] = self._select(term)

    def outputs(self) -> list[_Step]:
        """A step of its own for each output."""
        outputs: list[_Step] = []
        for term in self._expression.outputs:
            wide, domain = self._wide[term.serial], DOMAIN_OF[term.dtype]
            step = self._stored.get(term.serial) or self._narrow(wide, term.dtype)
            if not step.arguments or step in outputs:
                if term.dtype.name == domain:
                    step = _Step("copy", domain, wide.width, term.per_row, (wide,))
                else:
                    model = self._narrow(wide, term.dtype)
                    step = _Step(model.operation, model.domain, model.width, term.per_row, (wide,))
                self.steps.append(step)
            outputs.append(step)
        return outputs

    def _select(self, term: Term) -> _Step:
        domain = DOMAIN_OF[term.dtype]
        if term.operation == "input":
            return self._widen(self._stored[term.serial], term.dtype)
        if term.operation == "literal":
            return self._literal(term.value, domain)
        arguments = tuple(self._wide[argument.serial] for argument in term.arguments)
        source = term.arguments[-1].dtype
        if term.operation == "cast":
            result = self._convert(arguments[0], source, term.dtype)
            is_exact = np.can_cast(source, term.dtype)
        else:
            operation, width = term.operation, _WIDTH[domain]
            result = self._step(operation, DOMAIN_OF[source], width, term.per_row, arguments)
            is_exact = operation in _EXACT
        if is_exact or term.dtype == BOOL or term.dtype.name == domain:
            return result
        self._stored[term.serial] = self._narrow(result, term.dtype)
        return self._widen(self._stored[term.serial], term.dtype)

    def _convert(self, x: _Step, source: np.dtype[Any], target: np.dtype[Any]) -> _Step:
        before, after = DOMAIN_OF[source], DOMAIN_OF[target]
        if target == BOOL:
            return self._step("not_equal", before, 4, x.per_row, (x, self._literal(0, before)))
        if before == "float64" and target == np.float16:
            return self._step("to_odd_float32", "narrow_types", 4, x.per_row, (x,))
        if before == after:
            return x
        return self._step(f"to_{after}", before, _WIDTH[after], x.per_row, (x,))

    def _widen(self, x: _Step, dtype: np.dtype[Any]) -> _Step:
        domain = DOMAIN_OF[dtype]
        if dtype.name == domain:
            return x
        return self._step(f"from_{dtype.name}", "narrow_types", _WIDTH[domain], x.per_row, (x,))

    def _narrow(self, x: _Step, dtype: np.dtype[Any]) -> _Step:
        if dtype.name == DOMAIN_OF[dtype]:
            return x
        operation = "to_float16" if dtype.kind == "f" else f"to_int{8 * dtype.itemsize}"
        domain = "int64" if dtype == np.uint32 else "narrow_types"
        return self._step(operation, domain, dtype.itemsize, x.per_row, (x,))

    def _literal(self, value: Any, domain: str) -> _Step:
        number = np.dtype(domain).type(value)
        step = _Step("literal", domain, number.itemsize, False, (), number)
        return self._share(number.tobytes() + domain.encode(), step)

    def _step(
        self, operation: str, domain: str, width: int, per_row: bool, arguments: tuple[_Step, ...]
    ) -> _Step:
        step = _Step(operation, domain, width, per_row, arguments)
        return self._share((operation, domain, per_row, arguments), step)

    def _share(self, key: Hashable, step: _Step) -> _Step:
        if self._shared.setdefault(key, step) is step:
            self.steps.append(step)
        return self._shared[key]


def _needed(steps: list[_Step], outputs: list[_Step]) -> list[_Step]:
    needed = set(outputs)
    for step in reversed(steps):
        if step in needed:
            needed.update(step.arguments)
    return [step for step in steps if step in needed]


def _combine(steps: list[_Step], outputs: list[_Step]) -> list[_Step]:
    """Joins a step with one that only it reads, where the interpreter has a step for the pair."""
    readers = Counter([*outputs, *(argument for step in steps for argument in step.arguments)])

    def absorbs(inner: _Step, operation: str) -> bool:
        return inner.operation == operation and readers[inner] == 1

    def is_bound(step: _Step) -> bool:
        return step.literal is not None and step.literal == step.literal

    for step in steps:
        if step.operation == "add":
            for product, addend in (step.arguments, step.arguments[::-1]):
                if absorbs(product, "multiply"):
                    step.operation, step.arguments = "multiply_add", (*product.arguments, addend)
                    break
        elif step.operation == "minimum":
            raised, high = step.arguments
            if absorbs(raised, "maximum") and is_bound(raised.arguments[1]) and is_bound(high):
                step.operation, step.arguments = "clamp", (*raised.arguments, high)
    return _needed(steps, outputs)


def _assign_slots(fixed: list[_Step], instructions: list[_Step]) -> dict[_Step, int]:
    """Gives intermediate results the slots after the fixed ones, reusing each as soon as may be."""
    slots = {step: slot for slot, step in enumerate(fixed)}
    last_reader = {argument: step for step in instructions for argument in step.arguments}
    free: list[int] = []
    slot_count = len(fixed)
    for step in instructions:
        dying = [
            argument
            for argument in dict.fromkeys(step.arguments)
            if last_reader[argument] is step and slots[argument] >= len(fixed)
        ]
        # A result may overwrite only an argument whose elements lie where its own do.
        alike = [x for x in dying if (x.width, x.per_row) == (step.width, step.per_row)]
        free += [slots[argument] for argument in alike]
        if step not in slots:
            slots[step] = free.pop() if free else slot_count
            slot_count = max(slot_count, slots[step] + 1)
        free += [slots[argument] for argument in dying if argument not in alike]
    return slots
