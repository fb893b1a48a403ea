"""Which variables a piece of syntax binds and reads."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and all below them, but for the insides of what they define."""
    for node in nodes:
        yield node
        if isinstance(node, ast.comprehension):
            yield from in_scope([node.iter, *node.ifs])
        elif not isinstance(node, (*DEFINITIONS, ast.Lambda)):
            yield from in_scope(ast.iter_child_nodes(node))


def bound_names(nodes: Iterable[ast.AST]) -> list[str]:
    """The names that they assign to or delete, each as often as they do."""
    names = []
    for node in in_scope(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.append(node.id)
        elif isinstance(node, ast.alias):
            names.append(node.asname or node.name.partition(".")[0])
        elif isinstance(node, (*DEFINITIONS, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)):
            names += filter(None, [node.name])
        elif isinstance(node, ast.MatchMapping):
            names += filter(None, [node.rest])
    return names


def declared(body: Iterable[ast.AST], kind: type[ast.Global | ast.Nonlocal]) -> set[str]:
    return {name for node in in_scope(body) if isinstance(node, kind) for name in node.names}


def read_names(node: ast.AST) -> set[str]:
    """The names that it may read from its scope, in the functions that it defines too."""
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Store) else {node.id}
    names = {name for child in ast.iter_child_nodes(node) for name in read_names(child)}
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        names.add(node.target.id)
    elif isinstance(node, COMPREHENSIONS):
        names -= set(bound_names(each.target for each in node.generators))
        names |= read_names(node.generators[0].iter)
    elif isinstance(node, ast.Lambda | ast.FunctionDef):
        body = node.body if isinstance(node.body, list) else [node.body]
        own = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
        names -= (own | set(bound_names(body))) - declared(body, ast.Nonlocal)
        names |= read_names(node.args) | declared(body, ast.Nonlocal)
    return names


def surely_bound(block: Iterable[ast.stmt]) -> set[str]:
    """The names that have been assigned to by the time that control leaves the block."""
    names: set[str] = set()
    for statement in block:
        if has_jump([statement]):
            break
        match statement:
            case ast.Assign(targets):
                names.update(bound_names(x for x in targets if not _has_walrus(x)))
            case ast.AugAssign(ast.Name(name)) | ast.FunctionDef(name):
                names.add(name)
            case ast.AnnAssign(ast.Name(name), value=ast.expr()):
                names.add(name)
            case ast.Import() | ast.ImportFrom():
                names.update(bound_names([statement]))
            case ast.If(_, then, otherwise):
                names |= surely_bound(then) & surely_bound(otherwise)
    return names


def exposed_reads(block: Iterable[ast.stmt]) -> set[str]:
    """The names that the block may read before it has assigned to them."""
    exposed: set[str] = set()
    bound: set[str] = set()
    for statement in block:
        match statement:
            case ast.If(test, body, otherwise) | ast.While(test, body, otherwise):
                reads = read_names(test) | exposed_reads(body) | exposed_reads(otherwise)
            case ast.For(target, iterable, body, otherwise):
                reads = read_names(iterable) | read_names(target) | exposed_reads(otherwise)
                reads |= exposed_reads(body) - set(bound_names([target]))
            case _:
                reads = read_names(statement)
        exposed |= reads - bound
        bound |= surely_bound([statement])
    return exposed


def has_jump(nodes: Iterable[ast.AST]) -> bool:
    """Whether a `break` or a `continue` among them belongs to a loop around them."""
    for node in nodes:
        if isinstance(node, ast.Break | ast.Continue):
            return True
        is_loop = isinstance(node, ast.For | ast.While)
        if has_jump(node.orelse if is_loop else ast.iter_child_nodes(node)):  # type: ignore[attr-defined]
            return True
    return False


def _has_walrus(node: ast.AST) -> bool:
    return any(isinstance(each, ast.NamedExpr) for each in ast.walk(node))
