"""Rewrites a function so that one of its lines runs as Python, and the rest as compiled pieces.

The *driver* is the function with runs of statements, and parts of expressions, replaced by calls
of *pieces*. Each piece is a function of its own, which is captured, and so may be split in turn.
"""

from __future__ import annotations

import ast
import builtins
import copy
import enum
import types
import warnings
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Any

from ms_dispatch.tracing.definitions import FUTURE_FLAGS, Definition, known_definition, remember
from ms_dispatch.tracing.names import (
    COMPREHENSIONS,
    DEFINITIONS,
    bound_names,
    declared,
    exposed_reads,
    has_jump,
    in_scope,
    read_names,
    surely_bound,
)
from ms_dispatch.tracing.refusals import Location

Function = Callable[..., Any]
#: These look at their caller's variables, which would then be elsewhere.
_INTROSPECTION = {
    *("locals", "vars", "dir", "eval", "exec", "breakpoint"),
    *("_getframe", "currentframe"),
}
_OPERATIONS = (ast.BinOp, ast.AugAssign, ast.Call, ast.Compare, ast.Subscript)
#: Fewer operations than this are quicker in Python than the call of a piece is.
_MIN_OPERATIONS = 2
#: These go through a generator at once.
_CONSUMERS = {"sum", "any", "all", "min", "max", "list", "tuple", "dict", "sorted"}
_ENTER, _UNBOUND, _IS_UNBOUND = "<enter>", "<unbound>", "<is unbound>"
_NAME_ERROR = "<NameError>"
_Marker = enum.Enum("_Marker", "UNBOUND")


@dataclass(frozen=True, eq=False)
class Split:
    """What runs in place of a function, and the captured functions that it has called or may."""

    driver: Function
    parts: Callable[[], Sequence[Any]]


def split(
    function: types.FunctionType,
    location: Location,
    capture: Callable[[Function], Function],
    enter: Callable[[Any], Any],
) -> tuple[Function, list[Function]] | None:
    """The driver and its pieces, or None where nothing would be left to compile.

    Where the trouble lies inside a function that is called, `enter(callee)` is called instead.
    """
    original = known_definition(function)
    if original is None or location.node is None:
        return None
    copies: dict[int, Any] = {}
    definition = Definition(copy.deepcopy(original.node, copies), original.file)
    culprit = copies.get(id(location.node))
    if culprit is None and isinstance(location.node, ast.Return):
        culprit = definition.body[0] if isinstance(definition.node, ast.Lambda) else None
    words = {getattr(x, "id", getattr(x, "attr", "")) for x in ast.walk(definition.node)}
    if culprit is None or getattr(culprit, "is_added", False) or words & _INTROSPECTION:
        return None
    rewriter = _Rewriter(definition, culprit, location.is_in_callee)
    body = rewriter.block(definition.body, set(definition.parameters), set(), set(), is_tail=True)
    if not rewriter.pieces and not rewriter.enters:
        return None
    code = function.__code__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    pieces = {}
    for name, node in rewriter.pieces.items():
        piece = _function(node, function, cells)
        remember(piece.__code__, Definition(node, definition.file))
        pieces[name] = capture(piece)
    helpers: dict[str, Any] = {_ENTER: enter, _UNBOUND: _Marker.UNBOUND, _NAME_ERROR: NameError}
    cells |= {name: types.CellType(each) for name, each in (pieces | helpers).items()}
    driver = _function(rewriter.define(definition.node.args, body), function, cells)
    driver.__defaults__, driver.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return driver, list(pieces.values())


class _Rewriter:
    def __init__(self, definition: Definition, culprit: ast.AST, is_in_callee: bool) -> None:
        self._definition, self._culprit, self._is_in_callee = definition, culprit, is_in_callee
        self.pieces: dict[str, ast.FunctionDef] = {}
        self.enters = False
        body, self._locals = definition.body, definition.locals
        self._declarations = [
            kind(sorted(names))
            for kind in (ast.Global, ast.Nonlocal)
            if (names := declared(body, kind))
        ]
        #: The variables that a function made here can see. Only the driver can give them a value.
        self._shared = _seen_by_closures(body) & set(bound_names(body)) & self._locals
        #: Those that may be read after an exception in the present block, which a piece would lose.
        self._handled: Set[str] = set()
        #: The variables that may lose their value again.
        self._fleeting = {
            getattr(node, "id", getattr(node, "name", None))
            for node in ast.walk(definition.node)
            if isinstance(node, ast.ExceptHandler) or isinstance(getattr(node, "ctx", 0), ast.Del)
        }
        for node in in_scope(body):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "super":
                first = ["__class__", *definition.parameters[:1]]
                node.args = node.args or [ast.copy_location(_load(name), node) for name in first]

    def define(self, parameters: ast.arguments, body: list[ast.stmt]) -> ast.FunctionDef:
        template = ast.parse("def piece(): pass").body[0]
        assert isinstance(template, ast.FunctionDef)
        template.args = parameters
        template.body = [*map(copy.copy, self._declarations), *map(_Undeclare().visit, body)]
        return ast.fix_missing_locations(ast.copy_location(template, body[0]))

    def block(
        self,
        block: list[ast.stmt],
        bound: Set[str],
        live: Set[str],
        kept: Set[str],
        is_tail: bool = False,
    ) -> list[ast.stmt]:
        """`bound` have values before it. `live` may be read after it, and `kept` after a jump."""
        result: list[ast.stmt] = []
        # Statements are rewritten in place, so this is worked out first.
        bound_before = [bound | surely_bound(block[:at]) for at in range(len(block))]
        at = 0
        while at < len(block):
            before = bound_before[at]
            end = at
            while end < len(block) and self._may_move(block[end]):
                end += 1
                if self._shared.intersection(bound_names(block[end - 1 : end])):
                    break
            for stop in range(end, at, -1):
                after = _live_before(block[stop:], live) | kept
                call = self._piece(block[at:stop], before, after, is_tail and stop == len(block))
                if call is not None:
                    result += call
                    at = stop
                    break
            else:
                after = _live_before(block[at + 1 :], live)
                result.append(self._in_python(block[at], before, after, kept))
                at += 1
        return result

    def _holds_culprit(self, node: ast.AST) -> bool:
        return any(each is self._culprit for each in ast.walk(node))

    def _may_move(self, node: ast.AST) -> bool:
        is_simple = isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign)
        return not (
            self._holds_culprit(node)
            or has_jump([node])
            or self._shared & _seen_by_closures([node])
            or (self._shared.intersection(bound_names([node])) and not is_simple)
            or any(isinstance(each, DEFINITIONS) for each in in_scope([node]))
            or self._fleeting.intersection(bound_names([node]))
        )

    def _piece(
        self, block: list[ast.stmt], bound: Set[str], live: Set[str], is_last: bool
    ) -> list[ast.stmt] | None:
        """Statements that do what these do by calling a piece, if they can be one."""
        returns = any(isinstance(node, ast.Return) for node in in_scope(block))
        if returns and not (is_last or isinstance(block[-1], ast.Return)):
            return None
        assigned = self._locals.intersection(bound_names(block))
        if (returns and assigned & self._shared) or assigned & self._handled:
            return None
        outputs = [] if returns else sorted(assigned & (live | self._shared))
        body = [*block, _added_return(_names(outputs, ast.Load), block[-1])] if outputs else block
        doubtful = (exposed_reads(body) & self._locals) - (bound - self._fleeting)
        needed = doubtful & exposed_reads(block)
        if not _is_worthwhile(block) or (doubtful - needed) & self._shared:
            return None
        if needed & assigned and len(block) > 1:
            # Such a variable most likely gets its first value here, as in a loop.
            return None
        in_python = [*map(_Undeclare().visit, copy.deepcopy(block))] if needed else []
        call = self._call(body)
        statement: ast.stmt = ast.Return(call) if returns else ast.Expr(call)
        result = [ast.Assign([_names(outputs, ast.Store)], call) if outputs else statement]
        # A variable that the piece may leave without a value goes through it as a marker.
        for name in sorted(doubtful - needed):
            mark = ast.Assign([_names([name], ast.Store)], _load(_UNBOUND))
            is_marked = ast.Compare(_load(name), [ast.Is()], [_load(_UNBOUND)])
            unmark = ast.If(is_marked, [ast.Delete([_names([name], ast.Del)])], [])
            result = [_if_unbound([name], [mark], []), *result, unmark]
        if needed:
            result = [_if_unbound(sorted(needed), in_python, result)]
        return [ast.copy_location(each, block[0]) for each in result]

    def _call(self, body: list[ast.stmt]) -> ast.expr:
        inputs, name = sorted(exposed_reads(body) & self._locals), f"<piece {len(self.pieces)}>"
        parameters = ast.arguments([], [*map(ast.arg, inputs)], None, [], [], None, [])
        self.pieces[name] = self.define(parameters, body)
        return ast.copy_location(ast.Call(_load(name), [*map(_load, inputs)], []), body[0])

    def _in_python(
        self, node: ast.stmt, bound: Set[str], live: Set[str], kept: Set[str]
    ) -> ast.stmt:
        """The statement, with pieces in what it holds."""
        if isinstance(node, ast.For | ast.While):
            ahead = live | exposed_reads([node])
            inside = bound | set(bound_names([node.target] if isinstance(node, ast.For) else []))
            node.body = self.block(node.body, inside, ahead, ahead | kept)
            node.orelse = self.block(node.orelse, bound, live, kept)
        elif isinstance(node, ast.If):
            node.body = self.block(node.body, bound, live, kept)
            node.orelse = self.block(node.orelse, bound, live, kept)
        elif isinstance(node, ast.With):
            # Its manager may swallow an exception.
            outer, self._handled = self._handled, self._handled | live | kept | self._shared
            node.body = self.block(node.body, bound, live, kept)
            self._handled = outer
        elif not isinstance(
            node, ast.Assign | ast.AugAssign | ast.Expr | ast.Return | ast.AnnAssign
        ):
            return node
        for field in ("value", "test", "iter"):
            if (expression := getattr(node, field, None)) is not None:
                setattr(node, field, self._expression(expression, bound))
        return node

    def _expression(self, node: Any, bound: Set[str]) -> Any:
        computes = isinstance(
            node, ast.BinOp | ast.Call | ast.Compare | ast.Subscript | ast.ListComp
        )
        if computes and self._may_move(node) and not bound_names([node]):
            body = [_added_return(node, node)]
            if _is_worthwhile(body) and read_names(node) & self._locals <= bound - self._fleeting:
                return self._call(body)
            return node
        if not isinstance(node, ast.AST) or isinstance(node, (ast.Lambda, *COMPREHENSIONS)):
            return node
        for field, child in ast.iter_fields(node):
            if isinstance(child, list):
                child[:] = [self._expression(each, bound) for each in child]
            else:
                setattr(node, field, self._expression(child, bound))
        if node is self._culprit and self._is_in_callee and isinstance(node, ast.Call):
            node.func, self.enters = ast.Call(_load(_ENTER), [node.func], []), True
        return node


class _Undeclare(ast.NodeTransformer):
    """Drops `global` and `nonlocal`, which come first in each function that is made."""

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Global | ast.Nonlocal):
            return ast.copy_location(ast.Pass(), node)
        return node if isinstance(node, DEFINITIONS) else self.generic_visit(node)


def _live_before(block: Sequence[ast.stmt], live: Set[str]) -> set[str]:
    return exposed_reads(block) | (live - surely_bound(block))


def _seen_by_closures(nodes: Sequence[ast.AST]) -> set[str]:
    scope = list(in_scope(nodes))
    calls = [
        x for x in scope if isinstance(x, ast.Call) and getattr(x.func, "id", "") in _CONSUMERS
    ]
    used_up = [each for call in calls for each in (*call.args, *(x.value for x in call.keywords))]
    closures = (x for x in scope if isinstance(x, (ast.Lambda, ast.GeneratorExp, *DEFINITIONS)))
    return {name for x in closures if x not in used_up for name in read_names(x)}


def _is_worthwhile(body: Sequence[ast.stmt]) -> bool:
    nodes = list(in_scope(body))
    has_loop = any(isinstance(node, ast.For | ast.While | ast.comprehension) for node in nodes)
    calls_helper = any(isinstance(x, ast.Call) and not _is_library_call(x) for x in nodes)
    count = sum(isinstance(node, _OPERATIONS) for node in nodes)
    return has_loop or calls_helper or count >= _MIN_OPERATIONS


def _is_library_call(call: ast.Call) -> bool:
    """A guess from its spelling, which decides only whether compiling is tried."""
    root = call.func
    while isinstance(root, ast.Attribute):
        root = root.value
    name = getattr(root, "id", "")
    return name in ("np", "numpy", "math") or hasattr(builtins, name)


def _added_return(value: ast.expr, place: ast.AST) -> ast.stmt:
    """A refusal of this one is final: splitting there would only make the same piece again."""
    statement = ast.copy_location(ast.Return(value), place)
    statement.is_added = True  # type: ignore[attr-defined]
    return statement


def _if_unbound(names: Sequence[str], then: list[ast.stmt], otherwise: list[ast.stmt]) -> ast.stmt:
    """The `then` is no handler, so that what it raises has no NameError for its context."""
    note = [
        ast.Assign([_names([_IS_UNBOUND], ast.Store)], ast.Constant(flag)) for flag in (False, True)
    ]
    handler = ast.ExceptHandler(_load(_NAME_ERROR), None, [note[1]])
    probe = ast.Try([ast.Expr(_names(names, ast.Load)), note[0]], [handler], [], [])
    return ast.If(ast.Constant(True), [probe, ast.If(_load(_IS_UNBOUND), then, otherwise)], [])


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _names(names: Sequence[str], context: type[ast.expr_context]) -> ast.expr:
    items: list[ast.expr] = [ast.Name(name, context()) for name in names]
    return items[0] if len(items) == 1 else ast.Tuple(items, context())


def _function(
    node: ast.FunctionDef, like: types.FunctionType, cells: dict[str, types.CellType]
) -> types.FunctionType:
    """The definition as a function that has the globals, the name and the cells of another."""
    module = ast.parse("def outer(): pass")
    outer: Any = module.body[0]
    outer.args.args, outer.body = [*map(ast.arg, cells)], [node]
    node.name, flags = "<function>", like.__code__.co_flags & FUTURE_FLAGS
    with warnings.catch_warnings(action="ignore"):
        code = compile(
            ast.fix_missing_locations(module), like.__code__.co_filename, "exec", flags, True
        )
    for name in ("outer", node.name):
        code = next(x for x in code.co_consts if getattr(x, "co_name", None) == name)
    code = code.replace(co_name=like.__code__.co_name, co_qualname=like.__code__.co_qualname)
    closure = tuple(cells[name] for name in code.co_freevars)
    return types.FunctionType(code, like.__globals__, like.__name__, None, closure)
