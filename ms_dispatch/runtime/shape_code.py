"""Compiles symbolic dims into straight-line integer code."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from ms_dispatch.errors import Error
from ms_dispatch.graph import Dim, Expr, Guard
from ms_dispatch.graph.assumptions import Relation
from ms_dispatch.graph.atoms import Application, Atom
from ms_dispatch.graph.dims import Monomial
from ms_dispatch.runtime.image import Instruction, Opcode

_REQUIREMENTS = {
    Relation.ZERO: Opcode.REQUIRE_EQUAL,
    Relation.NOT_ZERO: Opcode.REQUIRE_NOT_EQUAL,
    Relation.NOT_NEGATIVE: Opcode.REQUIRE_AT_LEAST,
}


class ShapeCode:
    """Registers, the code that fills them, and the words that are copied out of them.

    Everything is computed once. Code that is emitted before `end_guards` runs on every call with
    other sizes than the last; the rest runs only if the guards have held.
    """

    def __init__(self, probe_count: int) -> None:
        self.registers = [0] * probe_count
        self.guard_code: list[Instruction] = []
        self.layout_code: list[Instruction] = []
        self.words: list[int] = []
        self._code = self.guard_code
        self._atoms: dict[Atom, int] = {}
        self._constants: dict[int, int] = {}
        self._expressions: dict[Hashable, int] = {}
        self._computed: dict[tuple[Opcode, int, int], int] = {}
        self._runs: dict[tuple[int, ...], int] = {}

    def bind(self, symbol: Atom, probe: int) -> None:
        self._atoms[symbol] = probe

    def require(self, guard: Guard) -> None:
        self._code.append(
            (_REQUIREMENTS[guard.relation], 0, self._register(guard.expr), self._constant(0))
        )

    def require_equal(self, probe: int, dim: Dim) -> None:
        register = self._register(dim)
        if register != probe:
            self._code.append((Opcode.REQUIRE_EQUAL, 0, probe, register))

    def end_guards(self) -> None:
        self._code = self.layout_code

    def words_of(self, dims: Iterable[Dim]) -> int:
        """The first of a run of words that hold `dims`."""
        run = tuple(map(self._register, dims))
        first = self._runs.get(run)
        if first is None:
            first = self._runs[run] = len(self.words)
            self.words += run
        return first

    def _register(self, dim: Dim) -> int:
        if not isinstance(dim, Expr):
            return self._constant(dim)
        register = self._expressions.get(dim.key)
        if register is None:
            register, *others = (self._term(*term) for term in dim.terms.items())
            for other in others:
                register = self._emit(Opcode.ADD, register, other)
            self._expressions[dim.key] = register
        return register

    def _term(self, monomial: Monomial, coefficient: int) -> int:
        factors = [self._atom(atom) for atom in monomial]
        if coefficient != 1 or not factors:
            factors.append(self._constant(coefficient))
        product = factors[0]
        for factor in factors[1:]:
            product = self._emit(Opcode.MULTIPLY, product, factor)
        return product

    def _atom(self, atom: Atom) -> int:
        """Works through nested applications with a stack, as they can be as deep as a graph."""
        pending = [atom]
        while pending:
            top = pending[-1]
            if top in self._atoms:
                pending.pop()
                continue
            if not isinstance(top, Application):
                raise Error(f"a Program uses the size {top}, which none of its inputs gives")
            missing = [inner for inner in _operand_atoms(top) if inner not in self._atoms]
            if missing:
                pending += missing
            else:
                left, right = self._register(top.left), self._register(top.right)
                self._atoms[top] = self._emit(Opcode[top.operation.name], left, right)
        return self._atoms[atom]

    def _constant(self, value: int) -> int:
        register = self._constants.get(value)
        if register is None:
            if -(2**63) <= value < 2**63:
                register = self._new_register(int(value))
            else:
                high, low = divmod(int(value), 2**62)
                shifted = self._emit(Opcode.MULTIPLY, self._constant(high), self._constant(2**62))
                register = self._emit(Opcode.ADD, shifted, self._constant(low))
            self._constants[value] = register
        return register

    def _emit(self, opcode: Opcode, left: int, right: int) -> int:
        target = self._computed.get((opcode, left, right))
        if target is None:
            target = self._computed[opcode, left, right] = self._new_register(0)
            self._code.append((opcode, target, left, right))
        return target

    def _new_register(self, value: int) -> int:
        self.registers.append(value)
        return len(self.registers) - 1


def _operand_atoms(application: Application) -> list[Atom]:
    sides = [side for side in (application.left, application.right) if isinstance(side, Expr)]
    return [atom for side in sides for monomial in side.terms for atom in monomial]
