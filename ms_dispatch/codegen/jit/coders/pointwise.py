"""The coder of every op that is a formula."""

from __future__ import annotations

from ms_dispatch.codegen.jit.arrays import Array
from ms_dispatch.codegen.jit.formulas import computed, expression_of
from ms_dispatch.codegen.jit.printer import Printer, coder
from ms_dispatch.graph import Node
from ms_dispatch.operators import elementwise

#: Those of the family that have no formula.
_OTHERS = (
    *("BitCast", "CastLike", "Dropout", "Pack", "Unpack"),
    *("ms_dispatch::Complex", "ms_dispatch::Parts"),
)


@coder(*(op for ops in elementwise.OPS.values() for op in ops.split() if op not in _OTHERS))
def formula(printer: Printer, node: Node, *inputs: Array | None, **_: object) -> Array | None:
    expression = expression_of(printer.types, node)
    if expression is None:
        return None
    operands = [x for x in inputs if x is not None]
    return computed(printer.memory, expression, operands, printer.dims(node.outputs[0]))
