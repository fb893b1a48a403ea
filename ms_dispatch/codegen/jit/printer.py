"""Walks a segment's graphs, and has each node printed by its coder."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from ms_dispatch.codegen.jit import formulas
from ms_dispatch.codegen.jit.arrays import (
    Array,
    Buffer,
    Computed,
    DType,
    Reader,
    Storage,
    View,
    scalar,
    vector_of,
)
from ms_dispatch.codegen.jit.call_outs import CallOuts
from ms_dispatch.codegen.jit.hoisting import CountedLoop
from ms_dispatch.codegen.jit.memory import Frame, Memory
from ms_dispatch.codegen.jit.source import Source, spell_dim
from ms_dispatch.codegen.jit.uses import Uses
from ms_dispatch.codegen.registry import coders
from ms_dispatch.codegen.target import CAPTURE
from ms_dispatch.dispatch.places import ANY
from ms_dispatch.errors import UnsupportedError
from ms_dispatch.graph import Dim, Expr, Graph, Node, Shape, Symbol, Value, items_of, same_shape
from ms_dispatch.graph.atoms import Application, Atom
from ms_dispatch.graph.dims import simplify
from ms_dispatch.graph.elements import Array as Elements
from ms_dispatch.graph.formulas_c import c_type, spell_literal
from ms_dispatch.graph.traced import TracedSegment

#: `coder(printer, node, *arrays, **attributes)` gives the outputs, or None having printed nothing.
Coder: TypeAlias = Callable[..., Array | Sequence[Array] | None]

#: An element of more operations is stored, which bounds the depth of its expression.
_MAX_COST = 48
#: The coders that need not be told the sizes of their results.
_FINDING_SIZES: set[Coder] = set()


def coder(*ops: str, finds_sizes: bool = False) -> Callable[[Coder], Coder]:
    def register(function: Coder) -> Coder:
        if finds_sizes:
            _FINDING_SIZES.add(function)
        for op in ops:
            coders.add((CAPTURE, ANY, op), function)
        return function

    return register


class _Unbound(Exception):
    """A symbol has no C variable yet."""


class Printer:
    """`is_overridden(node)` says whether a kernel other than ours must run a node."""

    def __init__(self, segment: TracedSegment, is_overridden: Callable[[Node], bool]) -> None:
        self.types, self._is_overridden = segment.types, is_overridden
        self.source = Source()
        self.memory = Memory(self.source)
        self.call_outs = CallOuts(self.memory)
        #: The constant arrays that the code reads. They follow the arguments.
        self.constants: dict[Value, View] = {}
        #: The checks that have been printed on every path to here, each with what it gave.
        self.checked: dict[Hashable, Dim] = {}
        #: The loop whose every trip runs the node being printed, if it is known how many it makes.
        self.counted: CountedLoop | None = None
        #: The captures of the node being printed that nothing after it reads.
        self.dying: list[Value] = []
        self._argument_count = len(segment.graph.inputs)
        self._sizes: dict[Symbol, Dim] = {}
        self._defined: dict[Value, list[tuple[Symbol, int | None]]] = {}
        for symbol, (value, axis) in segment.symbols.items():
            self._defined.setdefault(value, []).append((symbol, axis))

    def dims(self, value: Value | None) -> Shape:
        assert value is not None
        return tuple(map(self._dim, self.types[value].shape))

    def known_dims(self, value: Value) -> list[Dim | None]:
        """With None for each size that cannot be told before the value exists."""
        return [self._dim_if_known(dim) for dim in self.types[value].shape]

    def dtype(self, value: Value | None) -> DType:
        assert value is not None
        return self.types[value].dtype

    def constant(self, value: Value | None) -> Elements | None:
        return None if value is None else self.types[value].value

    def integer(self, value: Value | None, array: Array) -> Dim:
        """An integer scalar as a dim, in terms of other dims where it follows from them."""
        if (constant := self.constant(value)) is not None:
            return int(constant.item())
        items = None if value is None else items_of(self.types[value])
        dim = None if items is None else self._dim_if_known(items.item())
        return self.as_dim(Reader(self.source).read(array)) if dim is None else dim

    def integers(self, value: Value | None, array: Array) -> Shape:
        """Likewise for a vector of fixed length."""
        assert value is not None
        constant, items = self.constant(value), items_of(self.types[value])
        if constant is not None:
            return tuple(constant.tolist())
        if items is not None:
            return tuple(map(self._dim, items))
        reader = Reader(self.source)
        return tuple(self.as_dim(reader.read(array, (at,))) for at in range(int(array.dims[0])))

    def as_dim(self, element: str) -> Expr:
        return self.source.as_dim(self.source.let("int64_t", element))

    def print_graph(self, graph: Graph, frame: Frame) -> list[Array]:
        """The outputs of a graph that owns the values in `frame`, its inputs among them."""
        nodes = [node for node in graph.nodes if not self._gives_sizes(node)]
        uses = Uses(nodes, graph.outputs, self._passes_through)
        frame = {value: array for value, array in frame.items() if uses.is_read(value)}
        checked, self.checked = self.checked, dict(self.checked)
        self.memory.frames.append(frame)
        for node in nodes:
            with self.memory.pinning():
                self._print_node(node, frame, uses)
        outputs = [self.lookup(value) for value in graph.outputs]
        self.memory.frames.pop()
        self.checked = checked
        return outputs

    @contextlib.contextmanager
    def within(self, loop: CountedLoop | None) -> Iterator[None]:
        """Brackets the printing of a subgraph."""
        outer, self.counted = self.counted, loop
        try:
            yield
        finally:
            self.counted = outer

    def define(self, values: Sequence[Value], arrays: Sequence[Array]) -> Frame:
        """Binds the symbols that the values define, and gives their arrays in terms of those."""
        arrays = [x if x.dims else self._evaluated(x) for x in arrays]
        for value, array in zip(values, arrays, strict=True):
            for symbol, axis in self._defined.get(value, ()):
                if axis is None:
                    name = Reader(self.source).read(array)
                    is_trip = self.counted is not None and name == str(self.counted.trip)
                    name = name if is_trip else self.source.let("int64_t", name)
                    self._sizes[symbol] = self.source.as_dim(name, symbol.low)
                else:
                    self._sizes[symbol] = array.dims[axis]
        return {value: self._conformed(value, x) for value, x in zip(values, arrays, strict=True)}

    def lookup(self, value: Value) -> Array:
        for frame in reversed(self.memory.frames):
            if value in frame:
                return frame[value]
        spec = self.types[value]
        if (constant := spec.value) is not None:
            return self._constant(value, constant)
        items = items_of(spec)
        assert items is not None, "a value is read before it is computed"
        return vector_of([*map(self._dim, items)])

    def _print_node(self, node: Node, frame: Frame, uses: Uses) -> None:
        operands = [value and self.lookup(value) for value in node.inputs]
        self.memory.pin(filter(None, operands))
        captured = {value for graph in node.subgraphs() for value in graph.captures}
        self.dying = [value for value in uses.dying[node] if value in captured and value in frame]
        for value in uses.dying[node]:
            if value not in captured:
                frame.pop(value, None)
        results = self._coded(node, operands)
        for value in uses.dying[node]:
            frame.pop(value, None)
        self.memory.pin(results)
        for value, array in self.define([*node.writes()], results).items():
            if uses.is_read(value):
                is_stored = array.cost > (_MAX_COST if value in uses.fused else 0)
                frame[value] = self.memory.copy(array) if is_stored else array

    def _coded(self, node: Node, operands: Sequence[Array | None]) -> Sequence[Array]:
        is_open = any(dim is None for value in node.writes() for dim in self.known_dims(value))
        if not self._is_overridden(node):
            first = next(filter(None, operands), None)
            precisions = (ANY,) if first is None else (first.dtype.name, ANY)
            for each in (x for at in precisions for x in coders.lookup(CAPTURE, at, node.op)):
                if is_open and each not in _FINDING_SIZES:
                    continue
                if (results := each(self, node, *operands, **node.attributes)) is not None:
                    return [results] if isinstance(results, View | Computed) else results
        if node.subgraphs():
            raise UnsupportedError(f"no coder prints {node.op}")
        return self.call_out(node, operands)

    def call_out(self, node: Node, operands: Sequence[Array | None]) -> list[View]:
        """Has the node run by the kernel that the planner picks for it."""
        pairs = zip(node.inputs, operands, strict=True)
        given = {value: x for value, x in pairs if value and x and value.spec is None}
        return self.call_outs.print(node, given, [self.types[value] for value in node.writes()])

    def _gives_sizes(self, node: Node) -> bool:
        """Whether its result is a vector of dims, which `lookup` makes for whoever reads it."""
        if len(node.outputs) != 1 or node.subgraphs() or (value := node.outputs[0]) is None:
            return False
        spec = self.types[value]
        return spec.ndim == 1 and spec.dtype == "int64" and items_of(spec) is not None

    def _passes_through(self, node: Node) -> bool:
        is_array = bool(self.types[next(node.writes())].ndim)
        return is_array and formulas.is_arithmetic(self.types, node)

    def _evaluated(self, array: Array) -> Array:
        return scalar(array.dtype, Reader(self.source).read(array))

    def _conformed(self, value: Value, array: Array) -> Array:
        dims = self.dims(value)
        if same_shape(array.dims, dims):
            return array
        for size, dim in zip(array.dims, dims, strict=True):
            self.source.require_equal(size, dim)
        if isinstance(array, View) and array.is_dense:
            return replace(View.of(array.buffer, dims), offset=array.offset)
        return replace(array, dims=dims)

    def _constant(self, value: Value, content: Elements) -> Array:
        if content.dtype.kind != "c" and _is_uniform(content):
            element = scalar(
                content.dtype, f"(({c_type(content.dtype)}){spell_literal(content.flat[0])})"
            )
            return replace(element, dims=content.shape)
        if value not in self.constants:
            buffer = Buffer(self.source.name("c"), content.dtype, Storage.BORROWED)
            data = f"run->inputs[{self._argument_count + len(self.constants)}].data"
            kind = c_type(content.dtype)
            self.memory.declarations.append(f"const {kind} *const {buffer.name} = {data};")
            self.constants[value] = View.of(buffer, content.shape)
        return self.constants[value]

    def _dim_if_known(self, dim: Dim) -> Dim | None:
        try:
            return self._dim(dim)
        except _Unbound:
            return None

    def _dim(self, dim: Dim) -> Dim:
        """One of the segment's dims in terms of C variables."""
        dim = simplify(dim)
        if not isinstance(dim, Expr):
            return int(dim)
        total: Dim = 0
        for atoms, factor in dim.terms.items():
            term: Dim = factor
            for atom in atoms:
                term = term * self._atom(atom)
            total = total + term
        return total

    def _atom(self, atom: Atom) -> Dim:
        if isinstance(atom, Application):
            left, right = (spell_dim(self._dim(each)) for each in (atom.left, atom.right))
            return self.source.as_dim(f"dim_{atom.operation.value}({left}, {right})", atom.low)
        assert isinstance(atom, Symbol)
        if atom not in self._sizes:
            raise _Unbound(f"the size {atom} is not known")
        return self._sizes[atom]


def _is_uniform(content: Elements) -> bool:
    bits = content.reshape(-1).view(f"u{content.itemsize}")
    return bool(bits.size and (bits == bits[0]).all())
