"""A captured function: compiles variants on demand, and decides what runs as Python."""

from __future__ import annotations

import functools
import inspect
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, overload

from ms_dispatch.dispatch.forks import lock_held_across_forks
from ms_dispatch.errors import CaptureError
from ms_dispatch.graph.traced import FrozenFunction
from ms_dispatch.tracing import float_errors
from ms_dispatch.tracing._entry import Entry, Variant, watch_error_state
from ms_dispatch.tracing.classes import binds
from ms_dispatch.tracing.contest import Contest
from ms_dispatch.tracing.execution import Declined, Runner
from ms_dispatch.tracing.explanation import Explanation
from ms_dispatch.tracing.history import History
from ms_dispatch.tracing.interpreter import Notes, interpret
from ms_dispatch.tracing.refusals import Location, PythonLine, Refusal
from ms_dispatch.tracing.splitting import Split, split

Function = Callable[..., Any]
Arguments = tuple[Any, ...]

_MAX_VARIANTS = 8
#: Beyond so many, a function is compiled again only if it has served calls enough to pay for it.
_FREE_COMPILATIONS, _CALLS_PER_COMPILATION = 32, 1000
#: A variant is replaced once more than one in so many of its runs fail for nothing.
_CALLS_PER_FAILURE = 8
_MAX_SPLITS, _MAX_CALLEES = 32, 64
#: What may not pay meets the plain function after so many calls, and as they grow so.
_FIRST_REVIEW, _REVIEW_GROWTH = 3, 32
#: By what factor the plain function must then be quicker.
_MARGIN_OVER_PIECES, _MARGIN_OVER_WHOLE = 1.05, 1.5
_compiling = lock_held_across_forks()

# NumPy has no public name for it. Without it, each call asks np.geterr().
if variable := getattr(sys.modules.get("numpy._core.umath"), "_extobj_contextvar", None):
    watch_error_state(variable)


class Captured(Entry):
    """Behaves like the function that it wraps. See `capture`."""

    __name__: str
    __qualname__: str

    def __init__(self, function: Function, strict: bool = False, depth: int = 0) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._strict, self._binds = function, strict, binds(function)
        #: How many splits it has come out of. Only the user's own function, at 0, warns.
        self._depth = depth
        self._history, self._splits = History(), dict[object, Split | None]()
        self._retired_calls, self._has_warned = 0, False
        #: Why it has stopped compiling, if it has.
        self._surrender: Notes | None = None

    def explain(self, /, *arguments: Any, **keywords: Any) -> Explanation:
        """What the latest call ran. Arguments, if given, are run first."""
        if arguments or keywords:
            self(*arguments, **keywords)
        if self._latest is None and self._surrender is None:
            raise CaptureError(
                "there is nothing to explain yet: call the function, or pass arguments"
            )
        tasks = tuple(task for runner in self._runners() for task in runner.report().tasks)
        return Explanation(tasks, python_lines=tuple(dict.fromkeys(self._python_lines())))

    def _freeze(self, callee: Function, example: Arguments) -> FrozenFunction:
        from ms_dispatch.tracing.freezing import freeze

        return freeze(callee, example, _start_of(self._function))

    def _parts(self) -> Iterator[tuple[Variant | None, Notes]]:
        """What served its latest call, and then those of the pieces that it is split into."""
        variant = None if self._surrender else self._latest
        notes = self._surrender or (variant and variant.notes)
        if notes:
            yield variant, notes
            is_split = notes.split and variant and variant.forward is not self._function
            for part in notes.split.parts() if notes.split and is_split else ():
                yield from part._parts()

    def _runners(self) -> list[Runner]:
        return [x.runner for x, _ in self._parts() if x and x.runner and x.forward is None]

    def _python_lines(self) -> list[PythonLine]:
        return [notes.refusal.python_line for _, notes in self._parts() if notes.refusal]

    @functools.cached_property
    def _heeding(self) -> Variant:
        """Stands for a call that ran as Python so that NumPy could report its errors."""
        variant = Variant((), ())
        variant.notes = Notes(refusal=Refusal(float_errors.REASON, _start_of(self._function)))
        return variant

    def _compile(self, arguments: Arguments, keywords: dict[str, Any]) -> Variant | None:
        """Called where no variant serves. With None, the plain function runs."""
        with _compiling:
            calls = self._retired_calls + sum(variant.calls for variant in self._variants)
            if self._history.compilations >= _FREE_COMPILATIONS + calls // _CALLS_PER_COMPILATION:
                self._stop_compiling()
                return None
            start = _start_of(self._function)
            variant = interpret(self._function, arguments, keywords, self._history, start)
            notes: Notes = variant.notes
            if notes.is_error:
                variant.forward = functools.partial(self._confirm_error, variant)
            elif notes.refusal:
                self._leave_to_python(variant)
            elif self._depth and not notes.is_worthwhile:
                variant.forward = self._function
            elif variant.runner and not self._strict and _needs_review(variant):
                variant.next_review = _FIRST_REVIEW
            for oldest in self._variants[_MAX_VARIANTS - 1 :]:
                self._retire(oldest)
            self._variants = (variant, *self._variants)
        return variant

    def _retire(self, variant: Variant) -> None:
        with _compiling:
            self._retired_calls += variant.calls
            self._variants = tuple(each for each in self._variants if each is not variant)

    def _stop_compiling(self) -> None:
        reason = "what it reads changes its types or its structure too often"
        refusal = Refusal(reason, _start_of(self._function))
        if self._strict:
            raise CaptureError(str(refusal.python_line))
        self._surrender, self._forward = Notes(refusal=refusal), self._function
        self._warn(refusal.python_line)

    def _confirm_error(self, variant: Variant, /, *arguments: Any, **keywords: Any) -> Any:
        """Interpreting raised. If the plain function does not, that was a limit of ours."""
        try:
            result = self._function(*arguments, **keywords)
        except BaseException:
            # Its guards need not tell a bad call from a good one, so it cannot be kept for long.
            self._history.errors += 1
            if self._history.errors < _MAX_VARIANTS:
                self._history.compilations -= 1
                self._retire(variant)
            raise
        if variant.calls > 1:
            self._retire(variant)
        else:
            self._leave_to_python(variant)
        return result

    def _recover(
        self, variant: Variant, failure: Exception, arguments: Arguments, keywords: dict[str, Any]
    ) -> Any:
        """A run has failed, and changed nothing. The plain function most likely raises."""
        result = self._function(*arguments, **keywords)
        notes: Notes = variant.notes
        if isinstance(failure, Declined):
            return result
        notes.failures += 1
        reason = f"a compiled run could not go on ({str(failure).partition(chr(10))[0]})"
        notes.refusal = (*notes.doubts, Refusal(reason, notes.blame(failure)))[0]
        if notes.failures > 1 and notes.failures * _CALLS_PER_FAILURE > variant.calls:
            if notes.has_speculated and self._history.speculates:
                self._history.distrust(str(notes.refusal.location))
                self._retire(variant)
            else:
                self._leave_to_python(variant)
        return result

    def _leave_to_python(self, variant: Variant) -> None:
        notes: Notes = variant.notes
        assert notes.refusal is not None
        if self._strict:
            self._retire(variant)
            self._history.compilations -= 1
            raise CaptureError(str(notes.refusal.python_line)) from notes.refusal.__cause__
        notes.refusal.__cause__ = notes.refusal.__context__ = notes.refusal.__traceback__ = None
        notes.split = self._split(notes.refusal.location)
        if notes.split is None:
            variant.forward = self._function
            self._warn(notes.refusal.python_line)
        else:
            variant.forward = functools.partial(self._try_split, variant)

    def _try_split(self, variant: Variant, /, *arguments: Any, **keywords: Any) -> Any:
        """The first call of a driver shows whether any of its pieces compiles."""
        notes: Notes = variant.notes
        assert notes.split is not None
        variant.forward, variant.next_review = notes.split.driver, variant.calls + _FIRST_REVIEW
        result = notes.split.driver(*arguments, **keywords)
        lines = self._python_lines()
        is_compiled = self._runners() or any(x.reason == float_errors.REASON for x in lines)
        if lines and not is_compiled:
            if all(part._latest for part in notes.split.parts()):
                variant.forward = self._function
            self._warn(lines[0])
        return result

    def _review(self, variant: Variant) -> None:
        """Small pieces, and copies of large arguments, can cost more than compiling saves."""
        notes: Notes = variant.notes
        parts = [x for each in notes.split.parts() for x, _ in each._parts()] if notes.split else []
        runners = [x.runner for x in (variant, *parts) if x and x.runner]
        if any(x.is_compiling for x in runners) or (notes.gate is variant and not runners):
            variant.next_review += _FIRST_REVIEW
        elif notes.split and runners:
            settle = functools.partial(self._settle, variant)
            margin = _MARGIN_OVER_WHOLE if notes.gate is variant else _MARGIN_OVER_PIECES
            variant.forward = Contest(notes.split.driver, self._function, margin, settle)
        elif notes.gate and variant.forward is None and _may_not_pay(variant):
            self._close_gate(notes.gate, variant)

    def _close_gate(self, gate: Variant, variant: Variant) -> None:
        """Guards are part of the cost, so the contest is held ahead of the costly ones."""
        behind = Captured(self._function, depth=self._depth + 1)
        behind._variants, behind._latest, behind._forward = self._variants, variant, self._function
        gate.notes, gate.forward = Notes(split=Split(behind, lambda: [behind]), gate=gate), behind
        gate.next_review = gate.calls + 1
        with _compiling:
            self._variants = (gate, *self._variants)

    def _settle(self, variant: Variant, winner: Function, is_close: bool) -> None:
        variant.forward = winner
        if is_close:
            variant.next_review = variant.calls * _REVIEW_GROWTH
        if variant.notes.gate is variant and winner is self._function:
            reason = "passing its data to compiled code and back costs more than that saves"
            variant.notes.refusal = Refusal(reason, _start_of(self._function))
        elif variant.notes.gate is variant:
            self._retire(variant)

    def _split(self, location: Location) -> Split | None:
        function = self._function
        if self._depth >= _MAX_SPLITS:
            return None
        callees = _Callees(self._depth + 1)
        if not isinstance(function, types.FunctionType):
            inner = callees.enter(function)
            return None if inner is function else Split(inner, callees.parts)
        defaults = (function.__defaults__, function.__kwdefaults__)
        key = (location.node, location.is_in_callee, *map(id, defaults))
        if key not in self._splits:
            found = split(function, location, callees.capture, callees.enter)
            self._splits[key] = found and Split(found[0], lambda: [*found[1], *callees.parts()])
        return self._splits[key]

    def _warn(self, line: PythonLine) -> None:
        if not self._depth and not self._has_warned:
            self._has_warned = True
            name = getattr(self, "__qualname__", type(self._function).__name__)
            message = f"the captured function {name} runs as Python, because of {line}"
            warnings.warn_explicit(message, RuntimeWarning, line.file, line.line)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return types.MethodType(self, instance) if instance is not None and self._binds else self

    def __reduce__(self) -> Any:
        """As a decorator it has taken its function's name, and is found by that."""
        holder: Any = sys.modules.get(self.__module__)
        for name in getattr(self, "__qualname__", "").split("."):
            holder = getattr(holder, name, None)
        return self.__qualname__ if holder is self else (Captured, (self._function, self._strict))

    def __repr__(self) -> str:
        return f"<captured {self._function!r}>"


class _Callees:
    """Captures the functions that a driver calls, each once."""

    def __init__(self, depth: int) -> None:
        self.capture = functools.partial(Captured, depth=depth)
        self._captured: dict[types.FunctionType, Captured] = {}

    def parts(self) -> list[Captured]:
        return list(self._captured.values())

    def enter(self, callee: Any) -> Any:
        """What does the same as the callee, and is compiled where it can be."""
        cls = type(callee)
        if cls is types.FunctionType:
            if callee not in self._captured and len(self._captured) < _MAX_CALLEES:
                self._captured[callee] = self.capture(callee)
            return self._captured.get(callee, callee)
        if cls is types.MethodType:
            return types.MethodType(self.enter(callee.__func__), callee.__self__)
        if cls is Captured:
            return self.enter(callee._function)
        if cls is functools.partial:
            inner = self.enter(callee.func)
            return lambda *given, **named: inner(*callee.args, *given, **callee.keywords | named)
        method = inspect.getattr_static(cls, "__call__", None)
        is_python = isinstance(method, types.FunctionType)
        return types.MethodType(self.enter(method), callee) if is_python else callee


def _needs_review(variant: Variant) -> bool:
    """Whether an update is a copy shows only once the variant has been planned."""
    return variant.runner.updates_an_argument or _may_not_pay(variant)


def _may_not_pay(variant: Variant) -> bool:
    notes: Notes = variant.notes
    return notes.copies_much or variant.runner.copies_an_argument or not notes.is_worthwhile


def _start_of(function: Any) -> Location:
    function = function.func if type(function) is functools.partial else function
    inner = function if hasattr(function, "__code__") else type(function).__call__
    code = getattr(inner, "__code__", None)
    return Location(code.co_filename, code.co_firstlineno) if code else Location("<built-in>", 0)


@overload
def capture(function: Function, *, strict: bool = False) -> Captured: ...
@overload
def capture(*, strict: bool = False) -> Callable[[Function], Captured]: ...
def capture(
    function: Function | types.EllipsisType = ..., *, strict: bool = False
) -> Captured | Callable[[Function], Captured]:
    """Compiles a function of NumPy arrays and Python numbers, with its loops and its state.

    The result does what the function does, on every call. What cannot be compiled runs as Python,
    and `explain()` tells where and why. With `strict`, that raises an `msd.Error` instead.
    Without a function it gives a decorator, as in `@capture(strict=True)`.
    """
    if function is ...:
        return functools.partial(capture, strict=strict)
    if not callable(function):
        raise CaptureError(f"capture takes a function, not {type(function).__name__}")
    return Captured(function, strict)
