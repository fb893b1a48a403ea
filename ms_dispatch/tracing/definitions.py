"""The syntax tree of a function, where its source is at hand and is still what runs."""

from __future__ import annotations
import __future__

import ast
import copy
import functools
import inspect
import linecache
import os
import types
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ms_dispatch.tracing.names import bound_names, declared, in_scope
from ms_dispatch.tracing.trace import refuse

FunctionNode = ast.FunctionDef | ast.Lambda
_SUSPENDS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
FUTURE_FLAGS = __future__.annotations.compiler_flag
_MAX_FILES = 32
_STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")
_PACKAGE = os.path.join(Path(__file__).parent.parent, "")


@dataclass(frozen=True, eq=False)
class Definition:
    """A `def` or a lambda. Private names are already mangled in it."""

    node: FunctionNode
    file: str

    @functools.cached_property
    def body(self) -> list[ast.stmt]:
        if isinstance(self.node, ast.Lambda):
            return [ast.copy_location(ast.Return(self.node.body), self.node.body)]
        return self.node.body

    @functools.cached_property
    def parameters(self) -> list[str]:
        given = self.node.args
        listed = [*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg]
        return [each.arg for each in listed if each]

    @functools.cached_property
    def is_library(self) -> bool:
        """Whether it is ours, Python's or SciPy's, so that its caller's line answers for it."""
        folders = Path(self.file).parts
        if "site-packages" in folders and "scipy" in folders:
            return True
        is_standard = self.file.startswith(_STANDARD_LIBRARY) and "site-packages" not in folders
        return is_standard or self.file.startswith(_PACKAGE)

    @functools.cached_property
    def is_generator(self) -> bool:
        return any(isinstance(each, ast.Yield | ast.YieldFrom) for each in in_scope(self.body))

    @functools.cached_property
    def globals(self) -> set[str]:
        return declared(self.body, ast.Global)

    @functools.cached_property
    def locals(self) -> set[str]:
        names = {*self.parameters, *bound_names(self.body)}
        return names - self.globals - declared(self.body, ast.Nonlocal)


#: Code objects compare by content, so they are kept by identity.
_definitions: dict[int, Definition] = {}


def remember(code: types.CodeType, definition: Definition) -> None:
    _definitions[id(code)] = definition
    weakref.finalize(code, _definitions.pop, id(code), None)


def known_definition(function: types.FunctionType) -> Definition | None:
    return _definitions.get(id(function.__code__))


def definition_of(function: types.FunctionType) -> Definition:
    code, name = function.__code__, function.__qualname__
    if id(code) not in _definitions:
        if code.co_flags & _SUSPENDS:
            refuse(f"{name} is a coroutine")
        text = "".join(linecache.getlines(code.co_filename, function.__globals__))
        if not text:
            refuse(f"the source of {name} is not available")
        node = _find(text, code)
        if node is None:
            refuse(f"the source of {name} is not what was imported")
        remember(code, Definition(node, code.co_filename))
    return _definitions[id(code)]


def _find(text: str, code: types.CodeType) -> FunctionNode | None:
    try:
        module = _parsed(text)
    except (SyntaxError, ValueError):
        return None
    imports = [each for each in module.body if not isinstance(each, ast.FunctionDef | ast.ClassDef)]
    imports = [node for each in imports for node in _imports_in(each)]
    for statement in module.body:
        if not _first_line(statement) <= code.co_firstlineno <= (statement.end_lineno or 0):
            continue
        # A call through a name that the module imports is compiled in a way of its own, and a
        # notebook compiles each statement by itself.
        for body in ([*imports, statement], [statement]):
            if any(_is_same(code, other) for other in _compiled(body, code)):
                return _node_of(statement, code)
    return None


@functools.lru_cache(_MAX_FILES)
def _parsed(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(text)


def _imports_in(node: ast.AST) -> Iterator[ast.stmt]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        if getattr(node, "module", None) != "__future__":
            yield node
    elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
        for child in ast.iter_child_nodes(node):
            yield from _imports_in(child)


def _compiled(body: list[ast.stmt], like: types.CodeType) -> Iterator[types.CodeType]:
    flags = like.co_flags & FUTURE_FLAGS | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    try:
        with warnings.catch_warnings(action="ignore"):
            waiting = [compile(ast.Module(body, []), like.co_filename, "exec", flags, True)]
    except SyntaxError:
        return
    while waiting:
        code = waiting.pop()
        waiting += [each for each in code.co_consts if isinstance(each, types.CodeType)]
        yield code


def _is_same(a: types.CodeType, b: types.CodeType) -> bool:
    """Code objects are equal only if their instructions, constants, names and positions are."""
    return a == b and list(a.co_positions()) == list(b.co_positions())


def _first_line(node: ast.stmt | FunctionNode) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _node_of(statement: ast.stmt, code: types.CodeType) -> FunctionNode | None:
    found = [
        (node, owner)
        for node, owner in _functions_in(statement, None)
        if _first_line(node) == code.co_firstlineno
        and getattr(node, "name", "<lambda>") == code.co_name
    ]
    if len(found) > 1:
        found = [each for each in found if _spans(each[0], code)][-1:]
    if not found:
        return None
    node, owner = found[0]
    return _mangled(node, owner) if owner else node


def _functions_in(node: ast.AST, owner: str | None) -> Iterator[tuple[FunctionNode, str | None]]:
    """Outer ones first, each with the name of the class around it."""
    if isinstance(node, FunctionNode):
        yield node, owner
    for child in ast.iter_child_nodes(node):
        yield from _functions_in(child, node.name if isinstance(node, ast.ClassDef) else owner)


def _spans(node: FunctionNode, code: types.CodeType) -> bool:
    """Whether a lambda's body holds every instruction, which tells it from others on its line."""
    body = node.body
    assert isinstance(body, ast.expr)
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    spans = [
        ((line, column), (last_line, last_column))
        for line, last_line, column, last_column in code.co_positions()
        if last_column
    ]
    own = (node.lineno, node.col_offset)
    inside = [start <= first and last <= end for first, last in spans if first != own]
    return bool(inside) and all(inside)


def _mangled(function: FunctionNode, owner: str) -> FunctionNode:
    fields: dict[type, str] = {ast.Attribute: "attr", ast.Name: "id", ast.arg: "arg"}

    def private(root: ast.AST) -> Iterator[tuple[ast.AST, str, str]]:
        for node in ast.walk(root):
            name = getattr(node, fields.get(type(node), ""), "")
            if name.startswith("__") and not name.endswith("__"):
                yield node, fields[type(node)], name

    if not owner.lstrip("_") or not any(private(function)):
        return function
    function = copy.deepcopy(function)
    for node, field, name in private(function):
        setattr(node, field, f"_{owner.lstrip('_')}{name}")
    return function
