"""Interprets expressions, and assignments to targets."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ms_dispatch.tracing import control, lists, operations
from ms_dispatch.tracing.aliases import StandIn
from ms_dispatch.tracing.attributes import get_attribute, set_attribute
from ms_dispatch.tracing.calls import call_with
from ms_dispatch.tracing.containers import get_item, pairs_of, set_item
from ms_dispatch.tracing.control import Flag
from ms_dispatch.tracing.definitions import Definition, FunctionNode
from ms_dispatch.tracing.frames import Frame
from ms_dispatch.tracing.iteration import as_list, items_of, iterate
from ms_dispatch.tracing.names import bound_names
from ms_dispatch.tracing.objects import DictObject, Function, Generator, ListObject, Primitive
from ms_dispatch.tracing.refusals import Location
from ms_dispatch.tracing.scalars import as_bool
from ms_dispatch.tracing.trace import Slot, current, refuse, tick
from ms_dispatch.tracing.trials import allow_for_reuse

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow,
    ast.MatMult: operator.matmul, ast.BitAnd: operator.and_, ast.BitOr: operator.or_,
    ast.BitXor: operator.xor, ast.LShift: operator.lshift, ast.RShift: operator.rshift,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge, ast.USub: operator.neg, ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
}  # fmt: skip
_CONVERSIONS = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


class Evaluator:
    """Interprets the expressions of one frame."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self._is_library = frame.definition.is_library

    def at(self, node: ast.expr | ast.stmt) -> None:
        """Notes where any node or refusal that follows comes from."""
        trace, frame = current(), self.frame
        if frame.is_root:
            trace.location = Location(frame.definition.file, node.lineno, node)
        elif not self._is_library:
            trace.location = Location(frame.definition.file, node.lineno, trace.location.node, True)

    def evaluate(self, node: ast.expr) -> StandIn:
        trace = current()
        outer = trace.location
        self.at(node)
        handler = getattr(self, f"_{type(node).__name__}", None)
        if handler is None:
            refuse(f"a {type(node).__name__} expression is not compiled")
        result = handler(node)
        control.require_usable(result)
        trace.location = outer
        return result

    def condition(self, node: ast.expr) -> Flag:
        """Only whether it is true, which takes fewer branches than its value would."""
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return control.negation(self.condition(node.operand))
        if not isinstance(node, ast.BoolOp):
            return control.settled(operations.truth(self.evaluate(node)))
        is_and = isinstance(node.op, ast.And)

        def rest(operands: Sequence[ast.expr]) -> Flag:
            flag = self.condition(operands[0])
            if len(operands) == 1:
                return flag
            goes_on = flag if is_and else control.negation(flag)
            result = control.branch(
                goes_on, lambda: as_bool(rest(operands[1:])), lambda: not is_and
            )
            return control.as_flag(result)

        return rest(node.values)

    def assign(self, target: ast.expr, content: StandIn) -> None:
        match target:
            case ast.Name(name):
                self.frame.store(name, content)
            case ast.Attribute(owner, name):
                set_attribute(self.evaluate(owner), name, content)
            case ast.Subscript(container, key):
                set_item(self.evaluate(container), self.evaluate(key), content)
            case ast.Tuple(targets) | ast.List(targets):
                items = control.for_each_option(functools.partial(_unpacked, targets), content)
                for each, item in zip(targets, items, strict=True):
                    self.assign(each.value if isinstance(each, ast.Starred) else each, item)

    def function(self, node: FunctionNode) -> Function:
        """One that the frame defines."""
        frame, parameters = self.frame, node.args
        defaults = tuple(map(self.evaluate, parameters.defaults))
        named = zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True)
        keyword_defaults = {each.arg: self.evaluate(given) for each, given in named if given}
        definition = Definition(node, frame.definition.file)
        return Function(
            getattr(node, "name", "<lambda>"),
            lambda: definition,
            frame.function.globals,
            lambda: defaults,
            lambda: keyword_defaults,
            frame.holder_of,
        )

    def _spread(self, nodes: Sequence[ast.expr]) -> list[StandIn]:
        items: list[StandIn] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items += items_of(self.evaluate(node.value))
            else:
                items.append(self.evaluate(node))
        return items

    def _Constant(self, node: ast.Constant) -> StandIn:
        return node.value

    def _Name(self, node: ast.Name) -> StandIn:
        return self.frame.load(node.id)

    def _Attribute(self, node: ast.Attribute) -> StandIn:
        return get_attribute(self.evaluate(node.value), node.attr)

    def _Subscript(self, node: ast.Subscript) -> StandIn:
        return get_item(self.evaluate(node.value), self.evaluate(node.slice))

    def _Slice(self, node: ast.Slice) -> StandIn:
        return slice(
            *(each and self.evaluate(each) for each in (node.lower, node.upper, node.step))
        )

    def _Tuple(self, node: ast.Tuple) -> StandIn:
        return tuple(self._spread(node.elts))

    def _List(self, node: ast.List) -> StandIn:
        parts: list[StandIn] = []
        for each in node.elts:
            if isinstance(each, ast.Starred):
                parts += lists.parts_of(as_list(self.evaluate(each.value)))
            else:
                parts.append(self.evaluate(each))
        return ListObject(parts)

    def _Dict(self, node: ast.Dict) -> StandIn:
        items: dict[Hashable, StandIn] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            if key is None:
                items |= self._mapping(value)
            else:
                name = operations.dict_key(self.evaluate(key))
                items[name] = self.evaluate(value)
        return DictObject.of(items)

    def _mapping(self, node: ast.expr) -> dict[Any, StandIn]:
        mapping = self.evaluate(node)
        if not isinstance(mapping, DictObject):
            refuse("** is compiled for dicts")
        return pairs_of(mapping)

    def _UnaryOp(self, node: ast.UnaryOp) -> StandIn:
        if isinstance(node.op, ast.Not):
            return as_bool(self.condition(node))
        return operations.unary(OPERATORS[type(node.op)], self.evaluate(node.operand))

    def _BinOp(self, node: ast.BinOp) -> StandIn:
        left, right = self.evaluate(node.left), self.evaluate(node.right)
        result = operations.binary(OPERATORS[type(node.op)], left, right)
        for spelling, operand in ((node.left, left), (node.right, right)):
            if (
                not isinstance(spelling, ast.Name | ast.Attribute)
                and type(node.op) is not ast.MatMult
            ):
                allow_for_reuse(operand, result)
        return result

    def _BoolOp(self, node: ast.BoolOp) -> StandIn:
        def rest(operands: Sequence[ast.expr]) -> StandIn:
            first = self.evaluate(operands[0])
            if len(operands) == 1:
                return first
            flag = operations.truth(first)
            goes_on = flag if isinstance(node.op, ast.And) else control.negation(flag)
            return control.branch(goes_on, lambda: rest(operands[1:]), lambda: first)

        return rest(node.values)

    def _Compare(self, node: ast.Compare) -> StandIn:
        def rest(left: StandIn, at: int) -> StandIn:
            operand, op = node.comparators[at], node.ops[at]
            if isinstance(operand, ast.Set) and isinstance(op, ast.In | ast.NotIn):
                right = tuple(self._spread(operand.elts))
            else:
                right = self.evaluate(operand)
            result = _compared(op, left, right)
            if at + 1 == len(node.ops):
                return result
            flag = operations.truth(result)
            return control.branch(flag, lambda: rest(right, at + 1), lambda: result)

        return rest(self.evaluate(node.left), 0)

    def _IfExp(self, node: ast.IfExp) -> StandIn:
        sides = (functools.partial(self.evaluate, side) for side in (node.body, node.orelse))
        return control.branch(self.condition(node.test), *sides)

    def _NamedExpr(self, node: ast.NamedExpr) -> StandIn:
        content = self.evaluate(node.value)
        self.assign(node.target, content)
        return content

    def _Lambda(self, node: ast.Lambda) -> StandIn:
        return self.function(node)

    def _JoinedStr(self, node: ast.JoinedStr) -> StandIn:
        return "".join(map(self.evaluate, node.values))

    def _FormattedValue(self, node: ast.FormattedValue) -> StandIn:
        content = self.evaluate(node.value)
        if type(content) not in (str, int, float, bool, type(None)):
            refuse("a value is put into a string")
        content = _CONVERSIONS[node.conversion](content) if node.conversion > 0 else content
        return format(content, self.evaluate(node.format_spec) if node.format_spec else "")

    def _Call(self, node: ast.Call) -> StandIn:
        if not isinstance(node.func, ast.Attribute):
            return self._call(node, self.evaluate(node.func))
        name = node.func.attr
        return control.for_each_option(
            lambda owner: self._call(node, get_attribute(owner, name)),
            self.evaluate(node.func.value),
        )

    def _call(self, node: ast.Call, callee: StandIn) -> StandIn:
        arguments = self._spread(node.args)
        is_append = isinstance(callee, Primitive) and getattr(node.func, "attr", "") == "append"
        if is_append and len(node.args) == len(arguments) == 1:
            _as_item(node.args[0], arguments[0])
        keywords: dict[str, StandIn] = {}
        for each in node.keywords:
            added = {each.arg: self.evaluate(each.value)} if each.arg else self._mapping(each.value)
            if not keywords.keys().isdisjoint(added):
                raise TypeError("a keyword is given twice")
            keywords |= added
        if callee is super and not arguments:
            names = ("__class__", self.frame.definition.parameters[0])
            arguments = [*map(self.frame.load, names)]
        return call_with(callee, arguments, keywords)

    def _generate(
        self, loops: Sequence[ast.comprehension], element: Callable[[Evaluator], StandIn]
    ) -> Generator:
        """A comprehension's items. Only its first iterable is evaluated at once."""
        first = self.evaluate(loops[0].iter)

        def run(consumer: Callable[[StandIn], Flag]) -> None:
            inner = Evaluator(self.frame.nested(set(bound_names(each.target for each in loops))))
            goes_on = Slot(True, tick())

            def visit(at: int, item: StandIn) -> Flag:
                goes_on.assign(True)
                inner.assign(loops[at].target, item)
                keep(at, loops[at].ifs)
                return operations.truth(goes_on.content)

            def keep(at: int, tests: Sequence[ast.expr]) -> None:
                if tests:
                    control.branch(inner.condition(tests[0]), lambda: keep(at, tests[1:]))
                elif at + 1 < len(loops):
                    iterate(inner.evaluate(loops[at + 1].iter), functools.partial(visit, at + 1))
                else:
                    goes_on.assign(as_bool(consumer(element(inner))))

            iterate(first, functools.partial(visit, 0))

        return Generator(run)

    def _GeneratorExp(self, node: ast.GeneratorExp) -> Generator:
        return self._generate(node.generators, lambda inner: inner.evaluate(node.elt))

    def _ListComp(self, node: ast.ListComp) -> ListObject:
        return as_list(
            self._generate(node.generators, lambda x: _as_item(node.elt, x.evaluate(node.elt)))
        )

    def _DictComp(self, node: ast.DictComp) -> DictObject:
        made = DictObject(dict)

        def add(pair: tuple[StandIn, StandIn]) -> Flag:
            made.set(operations.dict_key(pair[0]), pair[1])
            return True

        pairs = self._generate(
            node.generators, lambda x: (x.evaluate(node.key), x.evaluate(node.value))
        )
        iterate(pairs, add)
        return made


def _as_item(node: ast.expr, item: StandIn) -> StandIn:
    """What the expression gave, which goes straight into a list."""
    if isinstance(node, ast.List | ast.Dict):
        item.is_unshared = True
    return item


def _compared(op: ast.cmpop, left: StandIn, right: StandIn) -> StandIn:
    if isinstance(op, ast.Is | ast.IsNot):
        result = operations.identical(left, right)
    elif isinstance(op, ast.In | ast.NotIn):
        result = operations.contains(right, left)
    else:
        return operations.binary(OPERATORS[type(op)], left, right)
    is_negated = isinstance(op, ast.IsNot | ast.NotIn)
    return as_bool(control.negation(operations.truth(result))) if is_negated else result


def _unpacked(targets: Sequence[ast.expr], content: StandIn) -> tuple[StandIn, ...]:
    """An item for each target."""
    stars = [at for at, target in enumerate(targets) if isinstance(target, ast.Starred)]
    if not stars:
        return items_of(content, len(targets))
    items, first = items_of(content), stars[0]
    end = len(items) - (len(targets) - 1 - first)
    if end < first:
        raise ValueError("not enough values to unpack")
    return (*items[:first], ListObject(items[first:end]), *items[end:])
