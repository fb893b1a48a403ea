"""Branches and loops on what only a run can tell, as If and Loop nodes."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from ms_dispatch.graph import Dim, Graph, Node, Spec, Value, same
from ms_dispatch.graph.dims import MAX_DIM, bounds
from ms_dispatch.graph.traced import REQUIRE
from ms_dispatch.tracing.aliases import StandIn
from ms_dispatch.tracing.junctions import Junction
from ms_dispatch.tracing.objects import ABSENT, Either, Mutable, Unusable, options_of
from ms_dispatch.tracing.refusals import Raises, Refusal
from ms_dispatch.tracing.trace import BOOL, INT64, Scope, Slot, current, refuse, tick
from ms_dispatch.tracing.tracer import lift, node

#: A bool scalar, or a bool that is known.
Flag = Value | bool
_MAX_PASSES = 7
#: A branch of so few of these ops, on scalars, is cheaper to compute than to jump over.
_MAX_FLATTENED = 24
_HARMLESS = frozenset(
    "Abs Add And Cast Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Max Min Mul Neg "
    f"Not Or Reshape Shape Sub Where Xor {REQUIRE}".split()
)


def settled(flag: Flag) -> Flag:
    """A bool, if the flag is a constant."""
    known = None if isinstance(flag, bool) else current().types[flag].value
    return flag if known is None else bool(known)


def as_flag(truth: StandIn) -> Flag:
    """A bool of Python's or of NumPy's."""
    return settled(lift(truth).value)


def negation(flag: Flag) -> Flag:
    return not flag if isinstance(flag, bool) else current().negation(flag)


def any_of(flags: Sequence[Flag]) -> Flag:
    result: Flag = False
    for flag in map(settled, flags):
        if flag is True or result is False:
            result = flag
        elif flag is not False and result is not True:
            result = node("Or", result, flag).value
    return result


def flag_where(content: object, test: Callable[[StandIn], bool]) -> Flag:
    """Whether the object that it is in the run passes the test."""
    options = options_of(content)
    passing = [flag or True for flag, option in options if test(option)]
    return len(passing) == len(options) or any_of(passing)


def is_absent(content: object) -> Flag:
    return flag_where(content, lambda option: option is ABSENT)


def is_present(content: object) -> Flag:
    return flag_where(content, lambda option: option is not ABSENT)


def or_default(content: object, default: object) -> StandIn:
    """What a slot holds, or `default` on the runs on which it is empty."""
    return for_each_option(lambda option: default if option is ABSENT else option, content)


def without(content: object, test: Callable[[StandIn], bool]) -> StandIn:
    """What it is where it is known not to pass the test."""
    options = [(flag, option) for flag, option in options_of(content) if not test(option)]
    return options[0][1] if len(options) == 1 else Either(tuple(options))  # type: ignore[arg-type]


def require_usable(content: object) -> None:
    for _, option in options_of(content):
        if isinstance(option, Unusable):
            raise option.refusal


def present(content: object, error: Exception) -> StandIn:
    """What a slot holds, for code that raises `error` if it is empty."""
    if not isinstance(content, Either | Unusable):
        if content is ABSENT:
            raise error
        return content
    require_usable(content)
    current().require(negation(is_absent(content)))
    return without(content, lambda option: option is ABSENT)


def for_each_option(function: Callable[..., Any], *operands: StandIn) -> StandIn:
    """`function(*operands)`, with a branch for each thing that an operand may be."""
    for at, operand in enumerate(operands):
        if isinstance(operand, Either):
            (flag, first), *others = operand.options
            rest = others[0][1] if len(others) == 1 else Either(tuple(others))

            def given(option: object, at: int = at) -> Callable[[], StandIn]:
                return lambda: for_each_option(
                    function, *operands[:at], option, *operands[at + 1 :]
                )

            return branch(flag, given(first), given(rest))
    return function(*operands)


def branch(
    flag: Flag, then: Callable[[], StandIn], otherwise: Callable[[], StandIn] = lambda: None
) -> StandIn:
    """The result of one or the other. Runs fail that take a side which raises."""
    trace, flag = current(), settled(flag)
    if isinstance(flag, bool):
        return then() if flag else otherwise()
    location, result = trace.location, Slot(None, tick())
    born, paths = tick(), []
    for side, other, is_other in ((then, otherwise, False), (otherwise, then, True)):
        try:
            with trace.inside(Scope(trace.scope)) as scope:
                trace.write(result, side())
        except (Refusal, RecursionError):
            raise
        except Exception as error:
            if not isinstance(error, Raises):
                trace.doubts.append(Refusal(f"{type(error).__name__}: {error}", trace.location))
            trace.location = location
            trace.require(flag if is_other else negation(flag))
            return other()
        paths.append(scope)
        trace.location = location
    junction = Junction(born, paths)
    outputs = [junction.pack(0), junction.pack(1)]
    is_scalar = not any(cell.dims for cell in junction.cells.values())
    if is_scalar and all(map(_is_cheap, paths)):
        junction.unpack(dict(zip(junction.cells, _flattened(flag, paths, outputs), strict=True)))
        return result.content
    values = junction.new_values()
    graphs = [Graph([], each, path.nodes) for each, path in zip(outputs, paths, strict=True)]
    added = trace.append("If", [flag], [], {"then_branch": graphs[0], "else_branch": graphs[1]})
    added.outputs = list(values.values())
    junction.unpack(values)
    return result.content


def _is_cheap(scope: Scope) -> bool:
    types = current().types

    def is_harmless(each: Node) -> bool:
        spec = types[next(each.writes())] if each.outputs else None
        if spec is None or (spec.ndim and each.op != "Shape"):
            return False
        return each.op in _HARMLESS or (each.op == "Div" and spec.dtype.kind == "f")

    return len(scope.nodes) <= _MAX_FLATTENED and all(map(is_harmless, scope.nodes))


def _flattened(flag: Value, paths: Sequence[Scope], outputs: Sequence[list[Value]]) -> list[Value]:
    """Computes both sides, and picks among their results."""
    trace, sides = current(), []
    for path, results, is_first in zip(paths, outputs, (True, False), strict=True):
        moved: dict[Value, Value] = {}
        for each in path.nodes:
            inputs = [moved.get(value, value) for value in each.inputs if value]
            (output,) = each.writes()
            if each.op == REQUIRE:
                trace.require(any_of([negation(flag) if is_first else flag, inputs[0]]))
            else:
                spec = Spec(trace.types[output].dtype, trace.types[output].shape)
                moved[output] = trace.emit(each.op, inputs, spec, **each.attributes)
        sides.append([moved.get(value, value) for value in results])
    return [_picked(flag, first, second) for first, second in zip(*sides, strict=True)]


def _picked(flag: Value, first: Value, second: Value) -> Value:
    trace = current()
    if first is second:
        return first
    if first is trace.constant(True) and second is trace.constant(False):
        return flag
    if first is trace.constant(False) and second is trace.constant(True):
        return trace.negation(flag)
    return trace.emit("Where", [flag, first, second], Spec(trace.types[first].dtype, ()))


def loop(count: Dim | None, starts: Flag, make_trip: Callable[[Dim], Flag]) -> None:
    """Makes up to `count` trips, for as long as each says that another follows.

    The body is gone through until what it leaves in the slots is of the kinds that it found there.
    """
    trace = current()
    outer = trace.stacks_lists
    try:
        has_settled = _try_loop(count, starts, make_trip)
        if not has_settled and not outer:
            # A list that is made anew on each trip, as by `items + [item]`, may grow all the same.
            trace.stacks_lists = True
            has_settled = _try_loop(count, starts, make_trip)
    finally:
        trace.stacks_lists = outer
    if not has_settled:
        refuse("the types of what this loop changes do not settle")


def _try_loop(count: Dim | None, starts: Flag, make_trip: Callable[[Dim], Flag]) -> bool:
    trace = current()
    location, born = trace.location, tick()
    paths = [Scope(trace.scope)]
    junction = Junction(born, paths, is_loop=True)
    for _ in range(_MAX_PASSES):
        with trace.inside(Scope(trace.scope)) as body:
            trip = trace.new_value(Spec(INT64, ()))
            most = MAX_DIM * MAX_DIM if count is None else bounds(count)[1]
            head = junction.new_values()
            junction.unpack(head)
            goes_on = settled(make_trip(trace.dim_in(trip, 0, max(most - 1, 1))))
            _merge_new_objects([slot for slot in body.changes if slot.born < born], born)
        trace.location, paths = location, [*paths, body]
        narrower, junction = junction, Junction(born, paths, is_loop=True)
        if junction.signature == narrower.signature:
            break
        if junction.has_lists_of_many_lengths and not trace.stacks_lists:
            return False
    else:
        return False

    if count is None and starts is True and goes_on is True:
        refuse("only an exception or another thread can end this loop")
    last = len(paths) - 1
    initial, carried = junction.pack(0), junction.pack(last)
    trace.scope.nodes += paths[0].nodes
    inputs = [trip, trace.new_value(Spec(BOOL, ())), *(head[name] for name in junction.cells)]
    graph = Graph(inputs, [_as_value(goes_on), *carried], body.nodes)
    limit = None if count is None else trace.integer(count)
    condition = None if starts is True and goes_on is True else _as_value(starts)
    added = trace.append("Loop", [limit, condition, *initial], [], {"body": graph})
    is_whole = count is not None and condition is None
    ends = zip(junction.cells, initial, inputs[2:], carried, strict=True)
    values = junction.new_values(_final_sizes(count, ends) if is_whole else {})
    added.outputs = list(values.values())
    makes_a_trip = starts is True and (count is None or trace.makes_a_trip(count))
    junction.unpack(values, [last] if makes_a_trip else None)
    return True


def _merge_new_objects(slots: Sequence[Slot], born: int) -> None:
    """Makes one list or instance of several that a variable may hold, if nothing else holds them.

    Or else each pass over `if done: break` and `state = State(...)` would add an option.
    """
    holders: collections.Counter[Mutable] = collections.Counter()
    waiting = [slot.content for slot in slots]
    while waiting:
        for _, x in options_of(waiting.pop()):
            if isinstance(x, tuple):
                waiting += x
            elif isinstance(x, Mutable) and x.born > born:
                holders[x] += 1
                waiting += x.contents() if holders[x] == 1 else ()

    def is_own(x: object) -> bool:
        return isinstance(x, Mutable) and holders[x] == 1

    for slot in slots:
        if sum(is_own(option) for _, option in options_of(slot.content)) > 1:
            merged = for_each_option(lambda x: x.copied() if is_own(x) else x, slot.content)
            current().write(slot, merged)


def _as_value(flag: Flag) -> Value:
    return current().constant(flag) if isinstance(flag, bool) else flag


def _final_sizes(
    count: Any, ends: Iterable[tuple[Hashable, Value, Value, Value]]
) -> dict[tuple[Hashable, int], Dim]:
    """The sizes that grow by a constant on each of `count` trips, as a list's length may."""
    types, sizes = current().types, {}
    for name, *values in ends:
        shapes = zip(*(types[value].shape for value in values), strict=True)
        for axis, (first, before, after) in enumerate(shapes):
            if isinstance(after - before, int) and not same(first, before):
                sizes[name, axis] = first + (after - before) * count
    return sizes


def all_or_nothing(run: Callable[[], None]) -> None:
    """Keeps what `run` does, unless it raises."""
    trace = current()
    with trace.inside(Scope(trace.scope)) as scope:
        run()
    _adopt(scope)


def _adopt(scope: Scope) -> None:
    trace = current()
    trace.scope.nodes += scope.nodes
    for slot, content in scope.changes.items():
        trace.write(slot, content)


def attempt(run: Callable[[], Flag]) -> Flag | None:
    """Keeps what `run` does, and gives its flag, only if that takes no node."""
    trace = current()
    with trace.inside(Scope(trace.scope)) as scope:
        goes_on = run()
    if scope.nodes:
        return None
    _adopt(scope)
    return goes_on
