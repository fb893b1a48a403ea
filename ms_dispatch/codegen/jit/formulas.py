"""Pointwise formulas as arrays whose elements are computed when they are read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ms_dispatch import operators
from ms_dispatch.codegen.jit.arrays import Array, Computed, Reader, View, derived, size_of
from ms_dispatch.codegen.jit.memory import Memory
from ms_dispatch.codegen.jit.source import Index, spell_dim
from ms_dispatch.fusion.c_source import VECTOR_FUNCTIONS
from ms_dispatch.graph import Node, Shape, Spec, Value, same
from ms_dispatch.graph.formulas import Expression, Term, literal, variable
from ms_dispatch.graph.formulas_c import c_type, spell, spell_literal, spell_value

_LOGIC = {"and": "&", "or": "|", "xor": "!="}


def expression_of(types: Mapping[Value, Spec], node: Node) -> Expression | None:
    """With a Term for each input that is present. None for a node that has no formula."""
    definition = operators.load(node.op)
    values = [*filter(None, node.inputs), *node.writes()]
    if not (definition and definition.formula) or any(types[x].dtype.kind == "c" for x in values):
        return None
    terms: list[Term | None] = []
    for value in node.inputs:
        constant = None if value is None else types[value].value
        if constant is not None and constant.size == 1:
            terms.append(literal(constant.flat[0], constant.dtype))
        else:
            terms.append(value and variable(types[value].dtype))
    result = definition.formula(*terms, **node.attributes)
    return Expression(tuple(term for term in terms if term is not None), (result,))


def is_arithmetic(types: Mapping[Value, Spec], node: Node) -> bool:
    """Whether the node is a formula that takes no pass of its own."""
    expression = expression_of(types, node)
    return expression is not None and not any(map(_takes_a_pass, expression.terms()))


def computed(
    memory: Memory, expression: Expression, operands: Sequence[Array], dims: Shape
) -> Array:
    """The expression's one output, over operands that broadcast to `dims`."""
    spread = {x: memory.broadcast(x, dims) for x in dict.fromkeys(operands)}
    arrays = {term.serial: spread[x] for term, x in zip(expression.inputs, operands, strict=True)}
    for term in expression.terms():
        if term.serial in arrays:
            continue
        arguments = [arrays[argument.serial] for argument in term.arguments]
        if term.operation == "literal":
            arrays[term.serial] = _literal(term, dims)
        elif term.operation in VECTOR_FUNCTIONS and not same(size_of(arguments[0]), 1):
            arrays[term.serial] = _mapped(memory, term, arguments[0])
        elif _takes_a_pass(term) and dims:
            arrays[term.serial] = memory.copy(_operation(term, arguments, dims))
        else:
            arrays[term.serial] = _operation(term, arguments, dims)
    return arrays[expression.outputs[0].serial]


def _takes_a_pass(term: Term) -> bool:
    """A function of vectors does, and so does whatever may fail or loop for an element."""
    return term.operation in VECTOR_FUNCTIONS or _is_checked(term)


def _is_checked(term: Term) -> bool:
    return term.dtype.kind != "f" and term.operation in ("divide", "remainder", "power")


def _literal(term: Term, dims: Shape) -> Array:
    text = f"(({c_type(term.dtype)}){spell_literal(term.value)})"
    return Computed(term.dtype, dims, lambda reader, index: text)


def _operation(term: Term, arguments: Sequence[Array], dims: Shape) -> Array:
    def compute(reader: Reader, index: Index) -> str:
        source, names = reader.source, [reader.read(x, index) for x in arguments]
        if term.dtype.kind == "b":
            return source.let("_Bool", _spell_truth(term, names))
        if not _is_checked(term):
            return source.let(c_type(term.dtype), spell_value(term, names))
        inputs = tuple(variable(x.dtype) for x in arguments)
        alone = Expression(inputs, (Term(term.operation, term.dtype, inputs),))
        # The statements name their own constants t0, t1 and so on.
        copies = [source.declare(c_type(term.dtype), name) for name in names]
        lines, (result,) = spell(alone, copies, "return MSD_FAILED;")
        with source.block():
            source.emit(*lines, f"{copies[0]} = {result};")
        return copies[0]

    return derived(term.dtype, dims, arguments, compute)


def _spell_truth(term: Term, names: Sequence[str]) -> str:
    """A truth that is never taken for a byte stays a mask in a vectorised loop."""
    symbol = _LOGIC.get(term.operation)
    return f" {symbol} ".join(names) if symbol else spell_value(term, names)


def _mapped(memory: Memory, term: Term, argument: Array) -> View:
    """The argument is stored, and the function is applied to whole vectors of it."""
    given = memory.dense(argument)
    result = memory.allocate(term.dtype, given.dims) if given is argument else given
    kind, prefix = c_type(term.dtype), "vf" if term.dtype.itemsize == 4 else "vd"
    source, size = memory.source, size_of(given)
    source.define('#include "jit/mapping.h"', f"DEFINE_MAP({kind}, {prefix}, {term.operation})")
    source.charge(8 * size)
    source.emit(
        f"map_{prefix}_{term.operation}({given.pointer()}, {result.pointer()}, {spell_dim(size)});"
    )
    return result
