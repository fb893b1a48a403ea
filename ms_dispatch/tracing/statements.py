"""Interprets statements, and so inlines the call of a Python function."""

from __future__ import annotations

import ast
import functools
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ms_dispatch.tracing import control, operations
from ms_dispatch.tracing.aliases import StandIn
from ms_dispatch.tracing.attributes import get_attribute, set_attribute
from ms_dispatch.tracing.calls import call
from ms_dispatch.tracing.containers import delete_item, get_item, set_item
from ms_dispatch.tracing.control import Flag
from ms_dispatch.tracing.expressions import OPERATORS, Evaluator
from ms_dispatch.tracing.frames import Frame, Jump, bound_arguments
from ms_dispatch.tracing.iteration import iterate, while_true
from ms_dispatch.tracing.objects import ABSENT, Either, Function, Generator
from ms_dispatch.tracing.refusals import Raises, Refusal
from ms_dispatch.tracing.scalars import as_bool
from ms_dispatch.tracing.table import traces
from ms_dispatch.tracing.trace import current, refuse
from ms_dispatch.tracing.tracer import Tracer

_MAX_DEPTH = 24


@traces("inline")
def inline(
    function: Function, arguments: Sequence[StandIn], keywords: Mapping[str, StandIn]
) -> StandIn:
    """The result of a call of a Python function."""
    definition = function.definition()
    bound = bound_arguments(function, definition, arguments, keywords)
    if definition.is_generator:
        return Generator(functools.partial(_run_body, function, bound))
    return _run_body(function, bound, None)


def _run_body(
    function: Function, bound: Mapping[str, object], consumer: Callable[[StandIn], Flag] | None
) -> StandIn:
    trace = current()
    outer, definition = trace.location, function.definition()
    if trace.depth == _MAX_DEPTH:
        # With no node to blame, the function is not split, which would only slow each level down.
        reason = f"calls are nested more than {_MAX_DEPTH} deep, as in a recursion"
        raise Refusal(reason, outer._replace(node=None))
    frame = Frame(function, definition.locals, is_root=outer.node is None)
    frame.consumer = consumer
    for name, content in bound.items():
        frame.variables.set(name, content)
    trace.depth += 1
    try:
        Executor(frame).run(definition.body)
    finally:
        trace.depth -= 1
    if not frame.is_root:
        trace.location = outer
    result = frame.result.content
    if isinstance(result, Either) and _never_ends(definition.body):
        # No run comes to the end without a result, though the flags cannot show that.
        options = tuple(option for option in result.options if option[1] is not ABSENT)
        result = Either(options) if len(options) > 1 else options[0][1]
    return control.or_default(result, None)


def _never_ends(body: Sequence[ast.stmt]) -> bool:
    last = body[-1] if body else None
    if isinstance(last, ast.While) and isinstance(last.test, ast.Constant) and last.test.value:
        return not any(isinstance(node, ast.Break) for node in ast.walk(last))
    return _always_jumps(body)


def _always_jumps(block: Sequence[ast.stmt]) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return _always_jumps(last.body) and _always_jumps(last.orelse)
    return isinstance(last, ast.Return | ast.Break | ast.Continue | ast.Raise)


def _shown_not_none(test: ast.expr, outcome: bool) -> str | None:
    match test:
        case ast.Compare(ast.Name(name), [relation], [ast.Constant(None)]):
            return name if isinstance(relation, ast.IsNot if outcome else ast.Is) else None
        case ast.BoolOp(relation, [first, *_]) if isinstance(relation, ast.And) == outcome:
            return _shown_not_none(first, outcome)
    return None


class Executor(Evaluator):
    """Interprets the statements of one frame."""

    def run(self, block: Sequence[ast.stmt]) -> None:
        for at, statement in enumerate(block):
            self.at(statement)
            rest = block[at + 1 :]
            if isinstance(statement, ast.If) and rest:
                # What follows a side that leaves belongs to the other side alone.
                sides = [statement.body, statement.orelse]
                if any(map(_always_jumps, sides)):
                    return self._choose(statement, *([*side, *rest] for side in sides))
            handler = getattr(self, f"_{type(statement).__name__}", None)
            if handler is None:
                refuse(f"a {type(statement).__name__} statement is not compiled")
            handler(statement)
            if self.frame.jump.content is not Jump.NONE:
                return self._unless_jumping(rest)
        return None

    def _is_jump(self, *kinds: Jump) -> Flag:
        return control.flag_where(self.frame.jump.content, lambda jump: jump in kinds)

    def _unless_jumping(self, block: Sequence[ast.stmt]) -> None:
        def go_on() -> None:
            self.frame.jump.assign(Jump.NONE)
            self.run(block)

        if block:
            control.branch(self._is_jump(Jump.NONE), go_on)

    def _land(self, jump: Jump) -> None:
        """Ends a jump of that kind."""
        slot = self.frame.jump
        if slot.content is jump or isinstance(slot.content, Either):
            landed = control.for_each_option(lambda x: Jump.NONE if x is jump else x, slot.content)
            slot.assign(landed)

    def _choose(
        self, node: ast.If, then: Sequence[ast.stmt], otherwise: Sequence[ast.stmt]
    ) -> None:
        flag = self.condition(node.test)
        control.branch(
            flag,
            lambda: self._run_knowing(node.test, True, then),
            lambda: self._run_knowing(node.test, False, otherwise),
        )

    def _run_knowing(self, test: ast.expr, outcome: bool, block: Sequence[ast.stmt]) -> None:
        """Where the test has shown that a variable is not None, the block need not allow for it."""
        name, variables = _shown_not_none(test, outcome), self.frame.variables
        if name is None or not isinstance(whole := variables.get(name), Either):
            return self.run(block)
        variables.set(name, rest := control.without(whole, lambda option: option is None))
        self.run(block)
        if variables.get(name) is rest:
            variables.set(name, whole)
        return None

    def _If(self, node: ast.If) -> None:
        self._choose(node, node.body, node.orelse)

    def _trip(self, body: Sequence[ast.stmt]) -> Flag:
        self.frame.jump.assign(Jump.NONE)
        if self.frame.result.content is not ABSENT:
            # A trip that returned was the last.
            self.frame.result.assign(ABSENT)
        self.run(body)
        self._land(Jump.CONTINUE)
        return self._is_jump(Jump.NONE)

    def _after_loop(self, node: ast.For | ast.While) -> None:
        """The `else` clause. A `break` in it belongs to an outer loop."""
        self.at(node)
        if node.orelse:
            broke = self._is_jump(Jump.BREAK)
            control.branch(
                broke,
                lambda: self.frame.jump.assign(Jump.NONE),
                lambda: self._unless_jumping(node.orelse),
            )
        else:
            self._land(Jump.BREAK)

    def _For(self, node: ast.For) -> None:
        def visit(item: StandIn) -> Flag:
            self.at(node)
            self.assign(node.target, item)
            goes_on = self._trip(node.body)
            self.at(node)
            return goes_on

        iterate(self.evaluate(node.iter), visit)
        self._after_loop(node)

    def _While(self, node: ast.While) -> None:
        def test() -> StandIn:
            return as_bool(self.condition(node.test))

        def trip() -> Flag:
            goes_on = self._trip(node.body)
            self.at(node)
            return control.as_flag(control.branch(goes_on, test, lambda: False))

        while_true(self.condition(node.test), trip)
        self._after_loop(node)

    def _Return(self, node: ast.Return) -> None:
        self.frame.result.assign(node.value and self.evaluate(node.value))
        self.frame.jump.assign(Jump.RETURN)

    def _Break(self, node: ast.Break) -> None:
        self.frame.jump.assign(Jump.BREAK)

    def _Continue(self, node: ast.Continue) -> None:
        self.frame.jump.assign(Jump.CONTINUE)

    def _Raise(self, node: ast.Raise) -> None:
        raise Raises("it raises an exception")

    def _Assert(self, node: ast.Assert) -> None:
        if not sys.flags.optimize:
            current().require(self.condition(node.test))

    def _Match(self, node: ast.Match) -> None:
        subject = self.evaluate(node.subject)

        def matches(pattern: ast.pattern) -> Flag:
            match pattern:
                case ast.MatchValue(value):
                    return operations.truth(
                        operations.binary(operator.eq, subject, self.evaluate(value))
                    )
                case ast.MatchSingleton(constant):
                    return operations.truth(operations.identical(subject, constant))
                case ast.MatchOr(patterns):
                    return control.any_of([*map(matches, patterns)])
                case ast.MatchAs(None, None):
                    return True
            refuse("a match statement is compiled for literals, named constants and `_`")

        def try_case(at: int) -> None:
            if at < len(node.cases):
                case = node.cases[at]
                if case.guard is not None:
                    refuse("a case with a guard is not compiled")
                control.branch(
                    matches(case.pattern), lambda: self.run(case.body), lambda: try_case(at + 1)
                )

        try_case(0)

    def _Try(self, node: ast.Try) -> None:
        """Handlers never run natively: where anything would raise, the whole run fails."""
        if self.frame.consumer is not None:
            refuse("a try statement in a generator is not compiled")
        self.run(node.body)
        self._unless_jumping(node.orelse)
        if node.finalbody:
            jump, result = self.frame.jump.content, self.frame.result.content
            self.frame.jump.assign(Jump.NONE)
            self.run(node.finalbody)
            if self.frame.jump.content is not Jump.NONE:
                refuse("a jump out of a finally clause is not compiled")
            self.frame.jump.assign(jump)
            self.frame.result.assign(result)

    def _With(self, node: ast.With) -> None:
        """Even "warn" is left to Python, as a warnings filter may make an error of it."""
        for item in node.items:
            match item:
                case ast.withitem(ast.Call(callee, [], settings), None) if (
                    self.evaluate(callee) is np.errstate
                ):
                    for setting in settings:
                        self._require_ignored(setting)
                case _:
                    refuse("a with statement is compiled only for np.errstate")
        self.run(node.body)

    def _require_ignored(self, setting: ast.keyword) -> None:
        mode = self.evaluate(setting.value)
        is_ignored = isinstance(mode, str) and mode == "ignore"
        if not is_ignored or setting.arg not in ("all", *np.geterr()):
            refuse("np.errstate asks for floating-point errors to be reported")

    def _Expr(self, node: ast.Expr) -> None:
        match node.value:
            case ast.Yield(item):
                self._yield(item and self.evaluate(item))
            case ast.YieldFrom(items):
                iterate(self.evaluate(items), self._yield)
            case _:
                self.evaluate(node.value)

    def _yield(self, item: StandIn) -> Flag:
        """The consumer's loop runs here, and where it ends, the generator returns."""
        trace, consumer = current(), self.frame.consumer
        assert consumer is not None
        location, goes_on = trace.location, consumer(item)
        trace.location = location
        control.branch(goes_on, lambda: None, lambda: self.frame.jump.assign(Jump.RETURN))
        return goes_on

    def _Assign(self, node: ast.Assign) -> None:
        content = self.evaluate(node.value)
        for target in node.targets:
            self.assign(target, content)

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self.assign(node.target, self.evaluate(node.value))

    def _AugAssign(self, node: ast.AugAssign) -> None:
        def updated(old: StandIn) -> StandIn:
            return operations.in_place(OPERATORS[type(node.op)], old, self.evaluate(node.value))

        match node.target:
            case ast.Name(name):
                self.frame.store(name, updated(self.frame.load(name)))
            case ast.Attribute(owner, name):
                holder = self.evaluate(owner)
                set_attribute(holder, name, updated(get_attribute(holder, name)))
            case ast.Subscript(container, index):
                holder, key = self.evaluate(container), self.evaluate(index)
                control.for_each_option(functools.partial(_update_item, updated), holder, key)

    def _Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if isinstance(target, ast.Subscript):
                delete_item(self.evaluate(target.value), self.evaluate(target.slice))
            elif isinstance(target, ast.Name) and target.id in self.frame.names:
                self.frame.load(target.id)
                self.frame.store(target.id, ABSENT)
            else:
                refuse("this del statement is not compiled")

    def _FunctionDef(self, node: ast.FunctionDef) -> None:
        decorators = [*map(self.evaluate, node.decorator_list)]
        function: StandIn = self.function(node)
        for decorator in decorators[::-1]:
            function = call(decorator, function)
        self.frame.store(node.name, function)

    def _Import(self, node: ast.Import) -> None:
        for alias in node.names:
            top = alias.name.partition(".")[0]
            _imported(alias.name)
            self.frame.store(alias.asname or top, _imported(alias.name if alias.asname else top))

    def _ImportFrom(self, node: ast.ImportFrom) -> None:
        module = _imported("." * node.level + (node.module or ""))
        for alias in node.names:
            self.frame.store(alias.asname or alias.name, get_attribute(module, alias.name))

    def _Pass(self, node: ast.stmt) -> None:
        pass

    _Global = _Nonlocal = _Pass


def _update_item(updated: Callable[[StandIn], StandIn], holder: StandIn, key: StandIn) -> None:
    old = get_item(holder, key)
    new = updated(old)
    # A view has been changed in place, and assigning it to itself would add nothing.
    is_view = isinstance(holder, Tracer) and isinstance(new, Tracer) and new.memory is holder.memory
    if not (is_view and new is old):
        set_item(holder, key, new)


def _imported(name: str) -> Any:
    if sys.modules.get(name) is None:
        refuse(f"the module {name} is not imported yet")
    return sys.modules[name]
