"""The graph and the mutable state that interpreting a function builds up."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

import numpy as np

from ms_dispatch.graph import (
    Array,
    Dim,
    Expr,
    Node,
    NodeOrigin,
    Spec,
    Symbol,
    Value,
    constant_spec,
    items_of,
    learn,
)
from ms_dispatch.graph.assumptions import Relation
from ms_dispatch.graph.atoms import INT64_BOUNDS, Application, Atom, Operation
from ms_dispatch.graph.dims import MAX_DIM, bounds, simplify
from ms_dispatch.graph.dtypes import is_numeric
from ms_dispatch.graph.traced import REQUIRE
from ms_dispatch.opdef.rules import frozen
from ms_dispatch.tracing.guesses import Guesses, symbols_in
from ms_dispatch.tracing.history import History
from ms_dispatch.tracing.refusals import Location, Raises, Refusal

Cached = TypeVar("Cached")

BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)
#: Constants of up to this many bytes are one Value wherever they are equal.
_MAX_SHARED_BYTES = 64
_MAX_NODES = 50_000
_active: contextvars.ContextVar[Trace] = contextvars.ContextVar("trace")
#: Gives rising numbers, by which to tell what existed before a branch or a loop began.
tick = itertools.count(1).__next__


class Slot:
    """A place whose content can change: a variable, an attribute, an item or an array's data."""

    __slots__ = ("_loaded", "born", "content", "load", "location", "was_loaded")

    def __init__(self, content: Any, born: int, load: Callable[[], object] | None = None) -> None:
        self.content, self.born = content, born
        #: For a slot that starts unread: reads what the outside object holds there.
        self.load, self.was_loaded = load, False
        #: Where the function last assigned to it.
        self.location: Location | None = None

    def assign(self, content: object) -> None:
        trace = current()
        self.location = trace.location
        trace.write(self, content)

    def blame(self) -> None:
        """Makes a refusal that follows name the line that last assigned to it."""
        current().location = self.location or current().location

    def loaded(self) -> Any:
        """What the outside object holds there. That is read, and so guarded, on first use."""
        if not self.was_loaded:
            assert self.load is not None
            self._loaded, self.was_loaded = self.load(), True
        return self._loaded


@dataclass(eq=False)
class Scope:
    """The function's top level, a branch, or one pass over a loop's body."""

    parent: Scope | None
    born: int = field(default_factory=tick)
    nodes: list[Node] = field(default_factory=list)
    cache: dict[Hashable, Any] = field(default_factory=dict)
    #: While it is open, what older slots held before. Once it is closed, what it left in them.
    changes: dict[Slot, Any] = field(default_factory=dict)


class Trace:
    """The nodes, types and checks of one pass over a function. `current()` gives it meanwhile."""

    def __init__(self, location: Location, history: History) -> None:
        self.location, self._history = location, history
        self.has_speculated = False
        #: Whether it may take a mean or a variance of too few elements, of which NumPy warns.
        self.has_statistics = False
        #: The errors in branches that runs are expected not to take.
        self.doubts: list[Refusal] = []
        self.scope = Scope(None)
        #: How many copies unrolling makes of the present line, and whether a loop around it could
        #: yet be unrolled.
        self.copies, self.can_unroll = 1, False
        #: Whether even a list of known length leaves a branch as a Stack.
        self.stacks_lists = False
        #: How many calls are being inlined.
        self.depth = 0
        self.types: dict[Value, Spec] = {}
        self.symbols: dict[Symbol, tuple[Value, int | None]] = {}
        self.checks: set[Node] = set()
        self.locations: dict[Node, Location] = {}
        self.guesses = Guesses(self._rely_on)
        #: For an input: guards on its element, or on the size of an axis, and gives that.
        self.pins: dict[Value, Callable[[int | None], Any]] = {}
        #: The elements that have been guarded in that way.
        self.pinned: dict[Value, Array] = {}
        self._constants: dict[Hashable, Value] = {}
        self._node_count = 0

    @property
    def speculates(self) -> bool:
        """Whether it may rely here on what is usual, and have runs check that."""
        return self._history.speculates and str(self.location) not in self._history.unusual

    def makes_a_trip(self, count: Dim) -> bool:
        """Whether a loop of that many trips may be taken to make one."""
        if bounds(count)[0] > 0:
            return True
        may_guess = self._history.expects_trips and self.guesses.is_seen(count)
        return may_guess and self.speculate(count - 1, Relation.NOT_NEGATIVE)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    @contextlib.contextmanager
    def inside(self, scope: Scope) -> Iterator[Scope]:
        """Adds to a scope, in the state that it last had. Older slots are restored afterwards."""
        outer, self.scope = self.scope, scope
        _exchange(scope.changes)
        try:
            yield scope
        finally:
            _exchange(scope.changes)
            self.scope = outer

    def write(self, slot: Slot, content: object) -> None:
        if slot.born < self.scope.born:
            self.scope.changes.setdefault(slot, slot.content)
        slot.content = content

    def cached(self, key: Hashable, compute: Callable[[], Cached]) -> Cached:
        """What `compute` gave for this key in the current scope, or in one around it."""
        scope: Scope | None = self.scope
        while scope is not None:
            if key in scope.cache:
                found: Cached = scope.cache[key]
                return found
            scope = scope.parent
        result = self.scope.cache[key] = compute()
        return result

    def new_value(self, spec: Spec) -> Value:
        value = Value()
        self.types[value] = spec
        return value

    def constant(self, content: object, dtype: np.dtype[Any] | None = None) -> Value:
        array = np.array(content, dtype, order="C")
        require_numeric(array.dtype)
        is_small = array.nbytes <= _MAX_SHARED_BYTES
        key = frozen(array) if is_small else tick()
        if key not in self._constants:
            value = self._constants[key] = Value(spec=constant_spec(array))
            assert value.spec is not None
            self.types[value] = value.spec
        return self._constants[key]

    def append(
        self,
        op: str,
        inputs: Sequence[Value | None],
        specs: Sequence[Spec],
        attributes: Mapping[str, object] | None = None,
        origin: NodeOrigin = NodeOrigin.SYNTHETIC,
    ) -> Node:
        """Adds a node whose outputs are known to have these specs."""
        self._node_count += 1
        if self._node_count > _MAX_NODES:
            refuse(f"it unrolls to more than {_MAX_NODES:,} nodes")
        outputs: list[Value | None] = [*map(self.new_value, specs)]
        names = (str(self.location),)
        node = Node(op, list(inputs), outputs, dict(attributes or {}), names, origin=origin)
        self.scope.nodes.append(node)
        self.locations[node] = self.location
        return node

    def emit(
        self,
        op: str,
        inputs: Sequence[Value | None],
        spec: Spec,
        may_fail: bool = False,
        **attributes: Any,
    ) -> Value:
        """The one output of such a node, which is added unless it exists."""
        key = (op, *inputs, frozen(attributes))
        node = self.cached(key, lambda: self.append(op, inputs, [spec], attributes))
        if may_fail:
            self.checks.add(node)
        return next(node.writes())

    def require(self, condition: Value | bool) -> None:
        """Makes a run fail unless a bool scalar is true."""
        known = condition if isinstance(condition, bool) else self.types[condition].value
        if known is not None:
            if not known:
                raise Raises("it raises an exception")
            return
        assert isinstance(condition, Value)
        node = self.cached(
            (REQUIRE, condition), lambda: self.append(REQUIRE, [condition], [Spec(BOOL, ())])
        )
        self.checks.add(node)

    def require_not_negative(self, margin: Dim) -> None:
        self.require(self.compare(margin, Relation.NOT_NEGATIVE))

    def size_of_axis(self, value: Value, axis: int, example: int | None = None) -> Expr:
        """A new symbol for the size of that axis."""
        size = self.guesses.symbol(f"n{len(self.symbols)}", 0, MAX_DIM, example)
        self.symbols[size.symbol] = (value, axis)
        return size

    def dim_in(
        self,
        value: Value,
        low: int = INT64_BOUNDS[0],
        high: int = INT64_BOUNDS[1],
        example: int | None = None,
    ) -> Dim:
        """The element of an int64 scalar, which is known to lie within these bounds."""
        spec = self.types[value]
        if spec.value is not None:
            return int(spec.value)
        if (items := items_of(spec)) is not None:
            return simplify(items.item())
        dim = self.guesses.symbol(f"i{len(self.symbols)}", low, high, example)
        self.symbols[dim.symbol] = (value, None)
        learn(spec, items=np.array(dim, object))
        return dim

    def integer(self, dim: Dim) -> Value:
        """An int64 scalar that holds the dim."""
        dim = simplify(dim)
        if not isinstance(dim, Expr):
            return self.constant(dim, INT64)
        return self.cached(dim.key, functools.partial(self._compute, dim))

    def integers(self, dims: Sequence[Dim]) -> Value:
        """An int64 vector that holds the dims."""
        dims = [simplify(dim) for dim in dims]
        if not any(isinstance(dim, Expr) for dim in dims):
            return self.constant(dims, INT64)
        one = self.constant([1], INT64)
        parts = [
            self.emit("Reshape", [self.integer(dim), one], _holding([dim]))
            if isinstance(dim, Expr)
            else self.constant([dim], INT64)
            for dim in dims
        ]
        return parts[0] if len(parts) == 1 else self.emit("Concat", parts, _holding(dims), axis=0)

    def compare(self, difference: Dim, relation: Relation) -> Value | bool:
        """Whether the relation holds, as a bool where the bounds settle it."""
        difference = simplify(difference)
        low, high = bounds(difference)
        if relation is Relation.NOT_NEGATIVE and (low >= 0 or high < 0):
            return low >= 0
        if relation is not Relation.NOT_NEGATIVE and (low == high or low > 0 or high < 0):
            return (low == high == 0) == (relation is Relation.ZERO)
        assert isinstance(difference, Expr)
        added = sum(Expr({m: c}, self.guesses) if m else c for m, c in _terms(difference, 1))
        sides = [self.integer(added), self.integer(added - difference)]
        op = "GreaterOrEqual" if relation is Relation.NOT_NEGATIVE else "Equal"
        result = self.emit(op, sides, Spec(BOOL, ()))
        return self.negation(result) if relation is Relation.NOT_ZERO else result

    def negation(self, flag: Value) -> Value:
        known = self.types[flag].value
        return self.emit("Not", [flag], Spec(BOOL, ())) if known is None else self.constant(~known)

    def speculate(self, difference: Dim, relation: Relation) -> bool:
        """Whether the caller may rely on a relation that usually holds. Runs then check it."""
        holds = self.compare(difference, relation)
        if isinstance(holds, bool):
            return holds
        assert isinstance(difference, Expr)
        example = difference.hint
        is_so_now = example >= 0 if relation is Relation.NOT_NEGATIVE else example == 0
        if not self.speculates or (self.guesses.is_seen(difference) and not is_so_now):
            return False
        self.has_speculated = True
        self.require(holds)
        return True

    def pin(self, dim: Dim) -> int:
        """The dim as an int, under guards on the inputs that it follows from."""
        dim = simplify(dim)
        if not isinstance(dim, Expr):
            return dim
        if not self.guesses.is_seen(dim):
            refuse("an integer that is computed as it runs decides the structure")
        for symbol in symbols_in(dim):
            value, axis = self.symbols[symbol]
            self.pins[value](axis)
            self.guesses.fix(symbol)
        return dim.hint

    def _rely_on(self, difference: Expr, relation: Relation) -> None:
        self.has_speculated = True
        self.require(self.compare(difference, relation))

    def _compute(self, dim: Expr) -> Value:
        (monomial, coefficient), *others = [*_terms(dim, 1), *_terms(dim, -1)][::-1]
        if others:
            last = Expr({monomial: coefficient}, self.guesses) if monomial else coefficient
            op = "Sub" if coefficient < 0 else "Add"
            operands = dim - last, -last if coefficient < 0 else last
        elif coefficient != 1:
            op, operands = "Mul", (Expr({monomial: 1}, self.guesses), coefficient)
        elif len(monomial) > 1:
            head, tail = (Expr({x: 1}, self.guesses) for x in (monomial[:-1], monomial[-1:]))
            op, operands = "Mul", (head, tail)
        else:
            return self._compute_atom(monomial[0], dim)
        return self.emit(op, [*map(self.integer, operands)], _holding(dim))

    def _compute_atom(self, atom: Atom, dim: Expr) -> Value:
        if isinstance(atom, Symbol):
            value, axis = self.symbols[atom]
            if axis is None:
                return value
            shape = self.emit("Shape", [value], _holding([dim]), start=axis, end=axis + 1)
            return self.emit("Reshape", [shape, self.constant([], INT64)], _holding(dim))
        assert isinstance(atom, Application)
        left, right = atom.left, atom.right
        may_round_up = bounds(left)[0] < 0 or bounds(right)[0] < 0
        if atom.operation is Operation.FLOOR_DIVIDE and may_round_up:
            left = left - self.guesses.apply(Operation.MODULO, left, right)
        operands = [self.integer(left), self.integer(right)]
        return self.emit(_OPS[atom.operation], operands, _holding(dim))


_OPS = {
    Operation.FLOOR_DIVIDE: "Div",
    Operation.MODULO: "Mod",
    Operation.MINIMUM: "Min",
    Operation.MAXIMUM: "Max",
}


def _terms(dim: Expr, sign: int) -> list[tuple[tuple[Atom, ...], int]]:
    return [term for term in dim.terms.items() if term[1] * sign > 0]


def _holding(dims: Dim | Sequence[Dim]) -> Spec:
    items = np.array(dims, object)
    return learn(Spec(INT64, items.shape), items=items)


def _exchange(changes: dict[Slot, Any]) -> None:
    for slot, content in changes.items():
        slot.content, changes[slot] = content, slot.content


def current() -> Trace:
    return _active.get()


def require_numeric(dtype: np.dtype[Any]) -> None:
    if not is_numeric(dtype) or not dtype.isnative:
        refuse(f"arrays of {dtype} are not compiled")


def refuse(reason: str) -> NoReturn:
    """Makes the expression or statement that is being interpreted run as Python."""
    raise Refusal(reason, current().location)
