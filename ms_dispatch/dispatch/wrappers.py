"""Kernels that reach `next` through a variable, which a later definition may take over.

A notebook cell that is run again leaves the earlier wrapper calling the newer one's `next`, and
that would lead back to the earlier wrapper without end.
"""

from __future__ import annotations

import contextlib
import dis
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ms_dispatch.dispatch.entries import KernelEntry

_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def calls_next_of(caller: KernelEntry, kernel: KernelEntry) -> bool:
    """Whether the caller's code says `name.next`, with a name that now means `kernel`."""
    return any(_value_of(name, function) is kernel.public for function, name in _next_uses(caller))


def is_superseded(old: KernelEntry, new: KernelEntry) -> bool:
    """Whether `new` is the wrapper `old` defined again, and so takes its global name from it."""
    name = getattr(new.function, "__qualname__", "")
    if not name.isidentifier() or old.function is new.function:
        return False
    if old.builtin or _definition(old) != _definition(new):
        return False
    namespaces = [function.__globals__ for function in _functions_of(new)]
    return any(
        variable == name and any(function.__globals__ is each for each in namespaces)
        for function, variable in _next_uses(old)
    )


def _definition(kernel: KernelEntry) -> tuple[object, ...]:
    """Kernels that differ in this serve different calls."""
    condition = getattr(kernel.when, "__code__", None)
    test = (
        (condition.co_code, condition.co_consts, condition.co_names) if condition else kernel.when
    )
    qualified_name = getattr(kernel.function, "__qualname__", None)
    return qualified_name, kernel.name, kernel.place, kernel.inputs, kernel.opsets, test


def _next_uses(kernel: KernelEntry) -> Iterator[tuple[FunctionType, str]]:
    """Each variable whose `next` the kernel reads, itself or in helpers that it names."""
    functions = [] if kernel.builtin else _functions_of(kernel)
    for function in functions:
        for name, attribute in _variable_reads(function.__code__):
            if attribute == "next":
                yield function, name
            helper = _value_of(name, function)
            if type(helper) is FunctionType and helper not in functions:
                is_enclosed = name in function.__code__.co_freevars
                if is_enclosed or helper.__globals__ is function.__globals__:
                    functions.append(helper)


def _functions_of(kernel: KernelEntry) -> list[FunctionType]:
    """The kernel's Python code: itself, what it decorates or binds, or its methods."""
    subject = inspect.unwrap(kernel.function)
    subject = getattr(subject, "func", getattr(subject, "__func__", subject))
    if isinstance(subject, FunctionType):
        return [subject]
    classes = (subject if isinstance(subject, type) else type(subject)).__mro__
    return [each for cls in classes for each in vars(cls).values() if type(each) is FunctionType]


def _variable_reads(code: CodeType) -> Iterator[tuple[str, str | None]]:
    """The global and enclosed variables that it reads, each with the attribute that follows."""
    instructions = (x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG")
    for first, second in itertools.pairwise(instructions):
        if first.opname in _VARIABLE_LOADS:
            yield first.argval, second.argval if second.opname in _ATTRIBUTE_LOADS else None
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _variable_reads(constant)


def _value_of(name: str, function: FunctionType) -> object:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if name not in cells:
        return function.__globals__.get(name)
    with contextlib.suppress(ValueError):  # The variable has no value yet.
        return cells[name].cell_contents
    return None
